import json
import shutil

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.export import track_formats
from flobject_scale.export.track_formats import pixel_values
from flobject_scale.export.tracked_video import TrackedVideo, _cutout
from flobject_scale.files.storage import storage_for
from flobject_scale.vision.boxes import overlaps
from tests.support.films import write_video
from tests.support.stores import flobject, quick_store
from tests.support.traffic import HEIGHT, RATE, THINGS, WIDTH, road, write_road

FRAMES = 7 * RATE
BUSY_FRAME = 22  # which shows both things


def true_boxes(frame):
    return np.array([thing.box_at(frame / RATE) for thing in THINGS], float)


def box_in(lines, frame):
    """The first track's box in a frame that is counted from 0."""
    return lines[(lines[:, 0] == frame + 1) & (lines[:, 1] == 1), 2:6][0]


def exported(store, out, kind, **filters):
    store.export_tracks(out, kind, **filters)
    return out


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("[!.]*"))


def frames_of(path):
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


@pytest.fixture(scope="module")
def mixed(tracked, tmp_path_factory):
    """Adds a still `ROAD.mp4`, a turned film with wide pixels and a late, uneven clock, and an untracked one."""
    folder = tmp_path_factory.mktemp("mixed")
    store = quick_store(shutil.copytree(tracked.folder.uri, folder / "store"))

    def turn(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = 2

    times = 10 + np.arange(40) / RATE + np.arange(40) % 2 * 0.03
    write_video(folder / "odd.mp4", road(THINGS[:1], seconds=4), rate=RATE, times=times, prepare=turn)
    write_road(folder / "ROAD.mp4", things=(), seconds=1, seed=1)
    write_road(folder / "later.mp4", seconds=4, seed=2)
    store.extract([folder / name for name in ("odd.mp4", "ROAD.mp4", "later.mp4")])
    store.track([folder / "odd.mp4", folder / "ROAD.mp4"])
    return store, folder


@pytest.fixture
def without_file(tmp_path):
    """Returns a function that hides a file until the test ends."""
    hidden = []
    yield lambda path: hidden.append((shutil.move(path, tmp_path / "hidden"), path))
    for place, path in hidden:
        shutil.move(place, path)


def test_mot_lines_have_each_thing_in_frames_counted_from_one(tracked, tmp_path):
    result = flobject("export", "tracks", "--store", tracked.folder.uri, "--out", tmp_path, "--json")
    lines = np.loadtxt(tmp_path / "road.txt", delimiter=",")
    track = tracked.tracks()[0]
    assert json.loads(result.stdout) == {"videos": 1, "tracks": 2, "failed": [], "folder": str(tmp_path)}
    assert lines.shape[1] == 10
    assert box_in(lines, round(track.time * RATE)) == pytest.approx(track.box, abs=0.51)
    assert set(np.diff(lines[lines[:, 1] == 1, 0])) == {1}


def test_mot_lines_decode_no_picture(tracked, tmp_path, decoded):
    tracked.export_tracks(tmp_path, "mot")
    assert decoded == ["survey", "timeline"]


@pytest.mark.parametrize(("filters", "ids"), [({"max_duration": 6}, {"1", "2"}), ({"min_duration": 60}, set())])
def test_limits_on_duration_choose_tracks_and_not_videos(tracked, tmp_path, filters, ids):
    lines = (exported(tracked, tmp_path, "mot", **filters) / "road.txt").read_text().splitlines()
    assert {line.split(",")[1] for line in lines} == ids


def test_davis_has_an_indexed_mask_for_every_frame(tracked, tmp_path):
    paths = sorted(exported(tracked, tmp_path, "davis").glob("road/*"))
    busy = Image.open(paths[BUSY_FRAME])
    boxes = np.array([cv2.boundingRect((np.asarray(busy) == value).view(np.uint8)) for value in (1, 2)], float)
    assert [path.name for path in paths] == [f"{frame:05d}.png" for frame in range(FRAMES)]
    assert (busy.mode, busy.size) == ("P", (WIDTH, HEIGHT))
    assert busy.getpalette()[:12] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]
    assert overlaps(true_boxes(BUSY_FRAME), boxes).diagonal().min() > 0.5
    assert not np.asarray(Image.open(paths[0])).any()


def test_coco_has_the_masks_of_davis_in_clips_that_have_tracks(tracked, tmp_path, monkeypatch):
    monkeypatch.setattr(track_formats, "_CLIP_FRAMES", 8)
    dataset = json.loads((exported(tracked, tmp_path, "coco") / "instances.json").read_text())
    davis = np.asarray(Image.open(exported(tracked, tmp_path, "davis") / f"road/{BUSY_FRAME:05d}.png"))
    clip = next(clip for clip in dataset["videos"] if clip["first_frame"] == 16)
    first, second = (each for each in dataset["annotations"] if each["video_id"] == clip["id"])
    assert dataset["videos"][0]["first_frame"] == 8
    assert all((tmp_path / name).exists() for name in clip["file_names"])
    assert np.array_equal(rle.decode(first["segmentations"][BUSY_FRAME - 16]), davis == 1)
    assert second["segmentations"][0] is None
    assert first["category_id"] in [category["id"] for category in dataset["categories"]]


def test_a_video_is_drawn_on_only_where_there_are_tracks(tracked, tmp_path):
    frames = frames_of(exported(tracked, tmp_path, "video") / "road.mp4")
    originals = frames_of(tracked.tracks()[0].source)
    changes = [cv2.absdiff(drawn, plain).max(axis=2) for (_, drawn), (_, plain) in zip(frames, originals, strict=True)]
    x, y, width, height = THINGS[0].box_at(BUSY_FRAME / RATE)
    assert changes[BUSY_FRAME][y : y + height, x : x + width].mean() > 30
    assert changes[0].mean() < 10


def test_an_odd_film_is_numbered_by_frame_and_measured_as_it_is_shown(mixed, tmp_path):
    store, folder = mixed
    for kind in ("mot", "davis", "video"):
        store.export_tracks(tmp_path, kind, sources=folder / "odd.mp4")
    lines = np.loadtxt(tmp_path / "odd.txt", delimiter=",")
    x, y, width, height = THINGS[0].box_at(BUSY_FRAME / RATE)
    shown = np.array([[y, 2 * (WIDTH - x - width), height, 2 * width]], float)
    track = store.tracks(sources=folder / "odd.mp4")[0]
    assert overlaps(shown, box_in(lines, BUSY_FRAME)[None]) > 0.4
    assert box_in(lines, round(track.time * RATE)) == pytest.approx(track.box, abs=0.51)
    assert [Image.open(path).size for path in tmp_path.glob("odd/*")] == [(HEIGHT, 2 * WIDTH)] * 40
    source_times = [time - 10 for time, _ in frames_of(folder / "odd.mp4")]
    assert [time for time, _ in frames_of(tmp_path / "odd.mp4")] == pytest.approx(source_times, abs=1e-3)


def test_shared_stems_get_ids_an_empty_video_an_empty_file_and_an_untracked_one_none(mixed, tmp_path):
    store, folder = mixed
    result = flobject("export", "tracks", "--store", store.folder.uri, "--out", tmp_path)
    (empty,) = tmp_path.glob("ROAD-*.txt")
    assert result.returncode == 1
    assert f"left out: {folder}/later.mp4: it is not tracked yet" in result.stdout
    assert [name[:4] for name in listing(tmp_path)] == ["ROAD", "mani", "odd.", "road"]
    assert empty.read_text() == ""


def test_an_export_replaces_the_last_and_leaves_other_files(mixed, place):
    store, folder = mixed
    storage = storage_for(place, store.folder.access)
    storage.write(f"{place}/notes.txt", b"mine")
    store.export_tracks(place, "mot", sources=folder / "odd.mp4")
    store.export_tracks(place, "mot", sources=folder / "ROAD.mp4")
    names = {file.uri.removeprefix(f"{place}/") for file in storage.walk(place)}
    assert names == {"notes.txt", "ROAD.txt", "manifest-mot.json"}


def test_a_lost_ledger_costs_no_file_of_the_user(tracked, tmp_path):
    shutil.rmtree(exported(tracked, tmp_path, "mot") / ".flobject")
    (tmp_path / "notes.txt").write_text("mine")
    assert listing(exported(tracked, tmp_path, "mot")) == ["manifest-mot.json", "notes.txt", "road.txt"]


def test_a_source_is_never_overwritten_by_its_video(mixed):
    store, folder = mixed
    with pytest.raises(UsageError, match="in the way"):
        store.export_tracks(folder, "video", sources=folder / "odd.mp4")


@pytest.mark.parametrize(("kind", "name"), [("mot", "odd.txt"), ("coco", "instances.json")])
def test_a_source_that_is_gone_is_reported_and_keeps_its_files(mixed, tmp_path, without_file, kind, name):
    store, folder = mixed
    out = exported(store, tmp_path / "out", kind, sources=folder / "odd.mp4")
    before = listing(out), (out / name).read_bytes()
    without_file(folder / "odd.mp4")
    (failure,) = store.export_tracks(out, kind, sources=folder / "odd.mp4").failed
    assert "missing" in failure.reason
    assert (listing(out), (out / name).read_bytes()) == before


def test_nothing_is_written_for_a_store_that_is_not_tracked(reference, tmp_path):
    with pytest.raises(FlobjectError, match="not tracked yet"):
        reference.export_tracks(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_later_tracks_take_the_values_that_have_been_free_longest():
    tracks = [{"id": number, "end": 999 if number == 1 else number} for number in range(1, 601)]
    values = pixel_values(tracks)
    assert [values[number] for number in (1, 254, 255, 256, 508)] == [1, 254, 2, 3, 2]


def test_a_mask_is_enlarged_in_place_and_without_steps():
    def disc(scale):
        y, x = (np.indices((40 * scale, 60 * scale)) + 0.5) / scale
        return np.hypot(x - 52, y - 17) < 12

    cutout = _cutout(disc(1), (360, 240))
    enlarged = np.zeros((240, 360), bool)
    enlarged[cutout.window] = cutout.mask
    in_steps = disc(1).repeat(6, axis=0).repeat(6, axis=1)
    assert (enlarged ^ disc(6)).sum() < 0.7 * (in_steps ^ disc(6)).sum()


def test_a_track_without_a_mask_is_drawn_as_its_box(tracked, tmp_path, monkeypatch):
    monkeypatch.setattr(TrackedVideo, "masks", lambda video: ({} for _ in video.times))
    _, drawn = frames_of(exported(tracked, tmp_path / "video", "video") / "road.mp4")[BUSY_FRAME]
    _, plain = frames_of(tracked.tracks()[0].source)[BUSY_FRAME]
    lines = np.loadtxt(exported(tracked, tmp_path / "mot", "mot") / "road.txt", delimiter=",")
    for x, y, _, height in lines[lines[:, 0] == BUSY_FRAME + 1, 2:6].round().astype(int):
        assert cv2.absdiff(drawn, plain).max(axis=2)[y : y + height, x].mean() > 30


def test_a_zone_chooses_the_tracks_to_export(tracked, tmp_path):
    said = flobject(
        "export", "tracks", "--store", tracked.folder.uri, "--out", tmp_path, "--zone=100,100,1,1", "--json"
    )
    assert json.loads(said.stdout)["tracks"] == 1
