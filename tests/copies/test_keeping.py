"""Deleting the copies of a file that is `keep` loses nothing."""

import os
import shutil
from functools import partial
from itertools import chain, combinations, islice
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.degradations import degraded_encodings, write_tune, x264
from flobject_scale.copies.duplicates.evidence import Comparison, Evidence, Link
from flobject_scale.copies.duplicates.keeping import CopyGroups
from flobject_scale.copies.duplicates.listing import listed_pairs
from flobject_scale.copies.duplicates.losses import Verdict
from flobject_scale.copies.duplicates.merit import Merit
from flobject_scale.copies.duplicates.spans import SharedSpan
from flobject_scale.errors import StorageError
from flobject_scale.files.disk import Disk
from flobject_scale.media import jpeg
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.store import tables
from flobject_scale.store.entries import Source
from tests.support.broadcast import ffmpeg
from tests.support.films import fixed_camera, handheld, scenery, write_video
from tests.support.stores import flobject, quick_store

sized_store = partial(quick_store, extract__size=180, extract__every=1)

# What each copy is found to lack. They are finer encodings than their masters, and mostly the larger files.
REASONS = {
    "blurred upscale": "is enlarged, and has less detail",
    "half the frames, doubled": "has fewer frames",
    "grey": "has no colour",
    "sepia": "has no colour",
    "watermark": "has an overlay",
    "cropped": "shows less of the picture",
    "silent": "has no sound",
    "a word muted": "lacks some of the sound",
    "a few frames dropped": "has fewer frames",
    "mono": "has fewer channels of sound",
    "muffled": "has duller sound",
}


def master_in(folder, seed):
    picture = write_video(folder / "picture.mkv", handheld(seed, 70))
    tune = write_tune(folder / "tune.wav", np.random.default_rng(seed))
    master = ffmpeg("-i", picture, "-i", tune, "-c:v", "copy", "-c:a", "aac", "-shortest", folder / "master.mp4")
    picture.unlink()
    tune.unlink()
    return master


def pairs_in(folder, *, prefer=()):
    store = sized_store(folder / ".store")
    store.extract(folder)
    return store.duplicates(prefer=prefer)


def kept(pairs):
    return {pair.keep and Path(pair.keep).name for pair in pairs}


@pytest.fixture(scope="module")
def degraded(tmp_path_factory):
    """The pair of each kind of copy and its master."""
    folder = tmp_path_factory.mktemp("degraded")
    encodings = degraded_encodings(np.random.default_rng(0), 25)
    for seed, kind in enumerate((*REASONS, "graded")):
        ffmpeg("-i", master_in(folder / kind, seed), *encodings[kind][1], folder / kind / "copy.mp4")
    return {Path(pair.a).parent.name: pair for pair in pairs_in(folder)}


@pytest.mark.parametrize("kind", REASONS)
def test_the_master_is_kept_with_the_reason(degraded, kind):
    assert kept([degraded[kind]]) == {"master.mp4"}
    assert REASONS[kind] in degraded[kind].b_reason


def test_of_two_gradings_none_is_kept(degraded):
    assert (degraded["graded"].kind, degraded["graded"].keep) == ("whole", None)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    ffmpeg("-i", master_in(folder, 30), "-vf", "scale=240:136", *x264(26), "-c:a", "copy", folder / "proxy.mp4")
    return folder


@pytest.fixture
def films(originals, tmp_path):
    """A folder with a master and its proxy."""
    return shutil.copytree(originals, tmp_path / "films")


def test_if_each_file_has_something_of_its_own_none_is_kept(films):
    ffmpeg("-i", films / "master.mp4", "-an", "-c:v", "copy", films / "mute.mp4")
    (films / "master.mp4").unlink()
    assert kept(pairs_in(films)) == {None}
    assert flobject("duplicates", "--store", films / ".store", "--workers=0").stdout.splitlines()[:3] == [
        "no file has all that the others have, as far as is known:",
        f"      {films}/mute.mp4  (has no sound)",
        f"      {films}/proxy.mp4  (has less detail)",
    ]


VOICE = "sine=310:d=2.8,vibrato=3:1,tremolo=4:1[voice];[0:a][voice]amix=normalize=0:duration=first"
# Options that make a second file, which has something that the master lacks or may be the better in some way.
RIVALS = {
    "voice-over": ["-filter_complex", VOICE, *x264(30)],
    "sound late": ["-af", "adelay=180:all=1", "-c:v", "copy"],
    "squeezed": ["-c", "copy", "-aspect", "4:3"],
    "other caption": ["-vf", "drawbox=20:150:60:14:white:fill:enable='between(t,1,2)'", *x264(30), "-c:a", "copy"],
}


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    for seed, (kind, options) in enumerate(RIVALS.items(), 70):
        ffmpeg("-i", master_in(folder / kind, seed), *options, folder / kind / "rival.mp4")
    fields = write_video(folder / "interlaced/fields.mkv", handheld(79, 140), rate=50)
    woven = ["-vf", "tinterlace=interleave_top,setfield=tff", "-flags", "+ilme+ildct", *x264(18)]
    master = ffmpeg("-i", fields, *woven, fields.with_name("master.mp4"))
    ffmpeg("-i", master, "-vf", "yadif", *x264(12), fields.with_name("rival.mp4"))
    fields.unlink()
    return {Path(pair.a).parent.name: pair for pair in pairs_in(folder)}, sized_store(folder / ".store")


@pytest.mark.parametrize("kind", RIVALS)
def test_none_is_kept_if_either_file_may_be_the_one_to_keep(rivals, kind):
    pairs, _ = rivals
    assert (pairs[kind].kind, pairs[kind].keep) == ("whole", None)


def test_an_interlaced_master_is_kept_before_half_of_its_fields(rivals):
    pairs, _ = rivals
    assert kept([pairs["interlaced"]]) == {"master.mp4"}


def test_copies_whose_pictures_differ_in_a_part_are_no_repeats(rivals):
    pairs, store = rivals
    pair = pairs["other caption"]
    assert {shot.source for shot in store.shots(without_repeats=True)} >= {pair.a, pair.b}


def test_a_softer_copy_stays_in_place_of_a_silent_one(films):
    ffmpeg("-i", films / "master.mp4", "-an", "-c:v", "copy", films / "mute.mp4")
    (films / "master.mp4").unlink()
    pairs_in(films)
    assert {Path(shot.source).name for shot in sized_store(films / ".store").shots(without_repeats=True)} == {
        "proxy.mp4"
    }


def test_a_damaged_file_is_not_kept(films):
    ffmpeg("-i", films / "master.mp4", *x264(8), "-g", 10, "-c:a", "copy", films / "damaged.ts")
    data = (films / "damaged.ts").read_bytes()
    (films / "damaged.ts").write_bytes(data[: len(data) // 2] + bytes(4000) + data[len(data) // 2 + 4000 :])
    (films / "master.mp4").unlink()
    assert "damaged.ts" not in kept(pairs_in(films))


def test_a_touched_master_is_still_kept(films):
    store = sized_store(films / ".store")
    store.extract(films)
    os.utime(films / "master.mp4", (1e9, 1e9))
    assert kept(store.duplicates()) == {"master.mp4"}


def test_a_master_that_is_out_of_reach_does_not_give_way_to_its_proxy(films, monkeypatch):
    store = sized_store(films / ".store")
    store.extract(films)
    stat = Disk.stat

    def failing(self, uri):
        if uri.endswith("master.mp4"):
            raise StorageError("the server is down")
        return stat(self, uri)

    with monkeypatch.context() as patch:
        patch.setattr(Disk, "stat", failing)
        assert [(pair.keep, pair.a_reason) for pair in store.duplicates()] == [(None, "could not be read")]
    assert kept(store.duplicates()) == {"master.mp4"}
    monkeypatch.setattr(Disk, "stat", failing)
    assert kept(store.duplicates()) == {"master.mp4"}


def test_a_run_chooses_again_when_the_kept_file_has_gone(films):
    pairs_in(films)
    (films / "master.mp4").unlink()
    store = sized_store(films / ".store")
    store.run(films)
    assert kept(listed_pairs(store.reader.catalogue(), (), (), store.settings().source)) == {"proxy.mp4"}


def test_a_name_that_now_holds_something_else_is_no_copy(films):
    pairs_in(films)
    write_video(films / "proxy.mp4", handheld(31, 30))
    assert sized_store(films / ".store").duplicates() == []


def test_a_link_is_not_kept_in_place_of_its_file(films):
    (films / "a-link.mp4").symlink_to(films / "master.mp4")
    assert kept(pairs_in(films)) == {"master.mp4"}


@pytest.mark.parametrize(
    ("preferred", "keep"), [("same.mp4", "same.mp4"), ("remuxed.mkv", "remuxed.mkv"), ("proxy.mp4", "master.mp4")]
)
def test_a_preferred_folder_wins_only_among_equals(films, preferred, keep):
    (films / "z").mkdir()
    if preferred == "remuxed.mkv":
        ffmpeg("-i", films / "master.mp4", "-c", "copy", films / "z" / preferred)
    else:
        shutil.copy(films / preferred.replace("same", "master"), films / "z" / preferred)
    assert kept(pairs_in(films, prefer=films / "z")) == {keep}


def test_a_run_goes_by_the_last_preference(films):
    (films / "z").mkdir()
    shutil.copy(films / "master.mp4", films / "z/same.mp4")
    pairs_in(films, prefer=films / "z")
    store = sized_store(films / ".store")
    store.run(films)
    assert kept(listed_pairs(store.reader.catalogue(), (), (), store.settings().source)) == {"same.mp4"}


def test_pairs_of_an_earlier_release_advise_nothing_until_they_are_compared(films):
    pairs_in(films)
    store = sized_store(films / ".store")
    added = ("speed", "view", "is_inset", "a_reason", "b_reason", "is_repeat")
    with store._editing() as work:
        work.commit(drop=work.state.of_kind("comparisons"))
        for kind in ("links", "duplicates"):
            [file] = work.state.of_kind(kind)
            table = pq.read_table(f"{store.folder.uri}/{file.path}")
            data = tables.encoded(table.select([name for name in table.column_names if name not in added]))
            work.commit([work.outbox.put(kind, "parquet", data, notes={"repeats": "1"})], [file])
    assert kept(listed_pairs(store.reader.catalogue(), (), (), store.settings().source)) == {None}
    assert {Path(shot.source).name for shot in store.shots(without_repeats=True)} == {"master.mp4"}
    assert kept(store.duplicates()) == {"master.mp4"}


def edit(seeds, frames=50):
    return chain.from_iterable(handheld(seed, frames) for seed in seeds)


@pytest.fixture(scope="module")
def edits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    write_video(folder / "seven/a.mp4", edit([40, 41, 42, 43, 44, 45, 46]))
    write_video(folder / "seven/b.mp4", edit([40, 51, 42, 53, 44, 55, 46]))
    long = list(handheld(47, 150))
    write_video(folder / "cutaway/a.mp4", long)
    write_video(folder / "cutaway/b.mp4", [*long[:55], *handheld(57, 15), *long[70:]])
    take = list(fixed_camera(48, 0, 150))
    write_video(folder / "take/a.mp4", take)
    write_video(folder / "take/b.mp4", [*take[:55], *islice(fixed_camera(48, 0, 400), 300, 315), *take[70:]])
    store = sized_store(folder / ".store")
    store.extract(folder)
    store.index()
    return folder, store, store.duplicates()


@pytest.mark.parametrize(
    ("name", "bounds"),
    [("seven", [0, 2, 4, 6, 8, 10, 12, 14]), ("cutaway", [0, 2.2, 2.8, 6]), ("take", [0, 2.2, 2.8, 6])],
)
def test_edits_share_only_what_they_have_in_common(edits, name, bounds):
    pairs = [pair for pair in edits[2] if Path(pair.a).parent.name == name]
    assert {(pair.kind, pair.keep) for pair in pairs} == {("partial", None)}
    assert [time for pair in pairs for time in (pair.a_start, pair.a_end)] == pytest.approx(bounds, abs=0.15)


def test_each_shot_of_two_edits_is_no_repeat_once(edits):
    folder, store, _ = edits
    starts = sorted(shot.start for shot in store.shots(sources=folder / "seven", without_repeats=True))
    assert starts == [0, 2, 2, 4, 6, 6, 8, 10, 10, 12]


@pytest.mark.parametrize(("name", "bounds"), [("seven", [0, 2, 4, 6, 8, 10, 12, 14]), ("cutaway", [0, 2.2, 2.8, 6])])
def test_a_match_does_not_reach_across_other_footage(edits, name, bounds):
    folder, store, _ = edits
    matches = store.match(folder / name / "b.mp4", sources=folder / name / "a.mp4")
    assert sorted(time for match in matches for time in (match.start, match.end)) == pytest.approx(bounds, abs=0.15)


def test_a_burst_and_an_inset_are_no_repeats(tmp_path):
    for number, picture in enumerate(islice(fixed_camera(60, 0, 9), 0, 9, 4)):
        (tmp_path / f"{number}.jpg").write_bytes(jpeg.encode(picture, 90))
    write_video(tmp_path / "original.mp4", handheld(61, 100))
    hosts = list(handheld(62, 100))
    for host, picture in zip(hosts, handheld(61, 100), strict=True):
        host[:106, -188:] = cv2.resize(picture, (188, 106), interpolation=cv2.INTER_AREA)
    write_video(tmp_path / "reaction.mp4", hosts)
    assert {pair.kind for pair in pairs_in(tmp_path)} == {"partial"}
    hits = sized_store(tmp_path / ".store").search(scenery(60), 20, without_repeats=True)
    assert {Path(hit.source).stem for hit in hits} == {"0", "1", "2", "original", "reaction"}


QUALITIES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 9)), min_size=2, max_size=12)


@given(QUALITIES)
def test_a_file_is_kept_exactly_if_it_is_best_in_everything(files):
    """Each file has a level of detail, a level of sound, and a size that says nothing of either."""
    levels = {f"{number:02d}": file for number, file in enumerate(files)}
    sources = {key: Source(source_id=key, source=key, names=(key,), kind="video", duration=9) for key in levels}
    links = [
        Link(a, SharedSpan(0, 9, b, TimeMap(), 1), np.eye(3)) for a, b in combinations(levels, 2) if int(b) < int(a) + 3
    ]
    evidence = Evidence(links, sources, {key: Merit(size=size) for key, (_, _, size) in levels.items()})

    def lacks(own, other):
        return [name for name, ours, theirs in zip("ds", levels[own], levels[other], strict=False) if ours < theirs]

    while due := CopyGroups(evidence).due(()):
        for (a, b), alignment in due.items():
            evidence.comparisons[a, b] = Comparison(alignment, Verdict((lacks(a, b), lacks(b, a))))
    [advice] = CopyGroups(evidence).advice()
    best = {key for key in levels if not any(lacks(key, other) for other in levels)}
    assert advice.keep in (best or {None})


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("msvd/videos/7NNg0_n-bS8_21_30.mp4", x264(28)),
        ("msvd/videos/sZf3VDsdDPM_107_114.mp4", ["-vf", "scale=800:360:flags=lanczos", *x264(14)]),
        ("motion-masks/videos/cdnet-highway.mp4", ["-vf", "select='mod(n,14)-5'", "-vsync", "vfr", *x264(12)]),
        ("motion-masks/videos/cdnet-highway.mp4", x264(25)),
    ],
    ids=["noise in repeated frames", "a soft picture enlarged", "frames dropped where little moves", "noise in leaves"],
)
def test_a_copy_whose_flaws_pass_for_content_is_not_kept(real_data, tmp_path, source, options):
    master = ffmpeg("-i", real_data / source, "-t", 5, "-c", "copy", tmp_path / "master.mp4")
    ffmpeg("-i", master, *options, tmp_path / "copy.mp4")
    assert kept(pairs_in(tmp_path)) in ({"master.mp4"}, {None})


def test_a_store_that_is_made_again_in_one_process_finds_its_own_duplicates(films, tmp_path):
    pairs_in(films)
    shutil.rmtree(films)
    ffmpeg("-i", master_in(films, 31), "-vf", "scale=240:136", *x264(26), "-c:a", "copy", films / "other.mp4")
    assert kept(pairs_in(films)) == {"master.mp4"}


def test_a_photograph_is_kept_before_its_grey_copy(real_data, tmp_path):
    master = shutil.copy(min((real_data / "coco100").rglob("*.jpg")), tmp_path / "master.jpg")
    grey = cv2.cvtColor(cv2.imread(str(master)), cv2.COLOR_BGR2GRAY)
    cv2.imwrite(str(tmp_path / "grey.jpg"), grey, [cv2.IMWRITE_JPEG_QUALITY, 97])
    assert kept(pairs_in(tmp_path)) == {"master.jpg"}


def test_a_smaller_copy_whose_shape_is_rounded_differs_in_no_part(tmp_path):
    pictures = list(fixed_camera(1, 0, 60, 640, 360))
    for picture in pictures:
        picture[10:80, 240:400] = 40 + 180 * (np.arange(160)[:, None] // 6 % 2)  # railings, in the middle
    write_video(tmp_path / "films/large.mp4", pictures)
    ffmpeg("-i", tmp_path / "films/large.mp4", "-vf", "scale=426:240", tmp_path / "films/small.mp4")
    store = sized_store(tmp_path / "store")
    store.extract(tmp_path / "films")
    assert [Path(pair.keep or "").name for pair in store.duplicates()] == ["large.mp4"]
