"""Tar shards, as WebDataset and Ray Data read them, through changes to the corpus, kills and other people's files."""

import io
import json
import os
import shutil
import tarfile
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import av
import cv2
import numpy as np
import pytest
import webdataset

from flobject_scale.cluster.session import session
from flobject_scale.errors import UsageError
from flobject_scale.export import packing
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder
from tests.shots.test_clips import BITS, manifest, numbered
from tests.support.films import shot, write_video
from tests.support.stores import dying_run, flobject, quick_store

OPTIONS = {"format": "webdataset", "window": 0.4, "size": "96x64", "fps": 10, "shard_size": 0.03}
WORDS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
CLIPS_A_FILM = 6


def film(path, seed):
    """2.4 s at twice the clips' size. Each frame shows its number."""
    pictures = numbered(shot(seed, 60, 96, 64, 1))
    return write_video(path, (cv2.resize(picture, (192, 128), interpolation=cv2.INTER_NEAREST) for picture in pictures))


def seven(frames):
    return [7.0] * len(frames)


def shards_in(folder):
    return sorted(Path(folder).rglob("*.tar"))


def samples_in(folder):
    return list(webdataset.WebDataset(list(map(str, shards_in(folder))), shardshuffle=False))


def versions(folder):
    """The time of writing of each file but the card, which tells of the last run."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.stem != "card")
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in paths}


def assert_is_its_span(video, row):
    with av.open(io.BytesIO(video)) as container:
        lumas = np.array([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
    assert lumas.shape == (4, 64, 96) == (row["frames"], row["height"], row["width"])
    numbers = (lumas[:, 4, 4 : 8 * BITS : 8] > 128) @ 2 ** np.arange(BITS)
    assert np.abs(numbers - 25 * (row["start"] + np.arange(4) / row["fps"])).max() <= 1


def assert_is_whole(folder, clips):
    """The shards have that many clips, each once and as the manifest says, and nothing else is left."""
    samples = samples_in(folder)
    assert [json.loads(sample["json"]) for sample in samples] == manifest(folder)
    assert len({sample["__key__"] for sample in samples}) == len(samples) == clips
    for sample, row in zip(samples, manifest(folder), strict=True):
        assert (sample["__url__"], f"{sample['__key__']}.mp4") == (str(folder / row["shard"]), row["file"])
        assert_is_its_span(sample["mp4"], row)
    for side in {path.parent for path in shards_in(folder)}:
        names = sorted(path.name for path in side.glob("*.tar"))
        assert names == [f"shard-{number:06d}.tar" for number in range(len(names))]
    assert {name for name in versions(folder) if not name.endswith(".tar")} == {
        "manifest.parquet",
        ".flobject/shards.json.gz",
    }


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    for seed, name in enumerate(["a", "b.take.2", "c"]):
        film(root / f"films/{name}.mp4", seed)
    quick_store(root / "store").extract(root / "films")
    return root


@pytest.fixture
def store(made, tmp_path):
    """A store of three films, which are in `films`."""
    store = quick_store(shutil.copytree(made / "store", tmp_path / "store"))
    store.relocate(made / "films", shutil.copytree(made / "films", tmp_path / "films"))
    return store


@pytest.fixture
def out(store, tmp_path):
    store.export_clips(tmp_path / "out", **OPTIONS)
    return tmp_path / "out"


def test_webdataset_reads_every_clip_and_a_repeat_writes_nothing(store, out):
    assert_is_whole(out, 3 * CLIPS_A_FILM)
    assert len({row["source"] for row in manifest(out) if row["shard"] == "shard-000000.tar"}) > 1
    before = versions(out)
    again = flobject("export", "clips", f"--store={store.folder.uri}", f"--out={out}", "--workers=0", *WORDS)
    assert f"shards: {len(shards_in(out))}\n" in again.stdout
    assert versions(out) == before


def test_ray_data_reads_the_shards_that_workers_wrote(store, tmp_path):
    pytest.importorskip("pandas", reason="Ray Data needs pandas; `make test` runs this test apart, with it")
    with session(None, 1):
        import ray

        quick_store(store.folder.uri, workers=1).export_clips(tmp_path / "out", **OPTIONS)
        samples = ray.data.read_webdataset(str(tmp_path / "out"), file_extensions=["tar"]).take_all()
    rows = {row["file"]: row for row in manifest(tmp_path / "out")}
    assert sorted(sample["json"]["file"] for sample in samples) == sorted(rows)
    for sample in samples:
        assert_is_its_span(sample["mp4"], rows[f"{sample['__key__']}.mp4"])


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_bucket_gets_the_same_shards(store, tmp_path, place):
    for target in (place, tmp_path / "out"):
        store.export_clips(target, **OPTIONS)
        assert store.export_clips(target, **OPTIONS | {"shard_size": 0.05}).written == 0
    bucket = Folder(place, Access())
    shards = {path: bucket.read(path) for path in bucket.paths(hidden=True) if path.endswith((".tar", ".mp4"))}
    assert shards == {path.name: path.read_bytes() for path in shards_in(tmp_path / "out")}


def test_only_new_clips_are_encoded_as_the_corpus_and_the_filters_change(store, out, tmp_path):
    first_version = versions(out)["shard-000000.tar"]
    store.extract(film(tmp_path / "films/d.mp4", 7))
    assert store.export_clips(out, **OPTIONS).written == CLIPS_A_FILM
    assert versions(out)["shard-000000.tar"] == first_version
    assert_is_whole(out, 4 * CLIPS_A_FILM)

    store.remove(tmp_path / "films/a.mp4")
    (tmp_path / "films/c.mp4").rename(tmp_path / "films/e.mp4")
    store.extract(tmp_path / "films/e.mp4")
    done = store.export_clips(out, end=2, **OPTIONS)
    assert (done.written, done.removed) == (0, CLIPS_A_FILM + 3)
    assert {row["file"].partition("_")[0] for row in manifest(out)} == {"b-take-2", "d", "e"}
    assert_is_whole(out, 15)


def test_clips_change_sides_without_being_encoded_again(store, out):
    for split in ({"train": 1}, {"a": 0.5, "b": 0.5}):
        done = store.export_clips(out, split=split, **OPTIONS)
        assert done.written == 0
        assert sum(done.shards.values()) == len(shards_in(out))
        assert all(row["split"] in split and row["shard"].startswith(f"{row['split']}/") for row in manifest(out))
        assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_a_new_column_reaches_the_json_without_the_sources(store, out, tmp_path):
    store.compute(seven)
    shutil.rmtree(tmp_path / "films")
    assert not store.export_clips(out, **OPTIONS).failed
    assert {row["seven"] for row in manifest(out)} == {7}
    assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_a_failure_that_would_cost_good_clips_leaves_the_shards_as_they_were(store, out, tmp_path):
    store.export_clips(out, **OPTIONS | {"size": 32})
    before = {path: path.read_bytes() for path in [*shards_in(out), out / "manifest.parquet"]}
    (tmp_path / "films/a.mp4").rename(tmp_path / "away.mp4")
    done = store.export_clips(out, **OPTIONS)
    assert done.is_unfinished
    assert [failure.clips for failure in done.failed] == [CLIPS_A_FILM]
    assert {path: path.read_bytes() for path in before} == before

    (tmp_path / "away.mp4").rename(tmp_path / "films/a.mp4")
    assert store.export_clips(out, **OPTIONS).written == CLIPS_A_FILM
    assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_a_missing_source_is_reported_and_the_rest_are_packed(store, tmp_path):
    (tmp_path / "films/a.mp4").unlink()
    assert [failure.clips for failure in store.export_clips(tmp_path / "out", **OPTIONS).failed] == [CLIPS_A_FILM]
    assert_is_whole(tmp_path / "out", 2 * CLIPS_A_FILM)


def test_a_clip_that_cannot_be_cut_is_reported_and_holds_nothing_up(store, out):
    write_clips = Video.write_clips

    def without_first(video, clips, settings):
        return ["damaged", *write_clips(video, clips[1:], settings)]

    with patch.object(Video, "write_clips", without_first):
        done = quick_store(store.folder.uri, clips__crf=20).export_clips(out, **OPTIONS)
    assert [(failure.reason, failure.clips) for failure in done.failed] == [("damaged", 1)] * 3
    assert_is_whole(out, 3 * (CLIPS_A_FILM - 1))


def test_a_damaged_shard_is_written_again(store, out):
    clips = sum(row["shard"] == "shard-000001.tar" for row in manifest(out))
    os.truncate(out / "shard-000001.tar", 3000)
    assert store.export_clips(out, **OPTIONS).written == clips
    assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_a_stop_at_any_write_while_packing_costs_no_clip(store, out, tmp_path):
    """From the stop on, nothing more reaches the ledger or the manifest, as after a kill."""
    write = Folder.write
    allowed = 0

    def stopping(folder, path, data):
        nonlocal allowed
        allowed -= path.endswith((".json.gz", ".parquet"))
        if allowed < 0:
            raise KeyboardInterrupt
        write(folder, path, data)

    shutil.rmtree(tmp_path / "films")
    for stop in range(9):
        options = OPTIONS | {"shard_size": 0.031 + stop / 1000}
        allowed = stop
        with patch.object(Folder, "write", stopping), pytest.raises(KeyboardInterrupt):
            store.export_clips(out, **options)
        assert not store.export_clips(out, **options).failed
        assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_a_killed_export_resumes(store, tmp_path):
    out = tmp_path / "out"
    command = ["export", "clips", "--store", store.folder.uri, "--out", out, "--workers=0", *WORDS]
    status, _ = dying_run(command, tmp_path / "journal", below="manifest", at=1, side="after")
    assert status == -9
    (out / ".shard-000000.tar.0a1b2c3d.tmp").write_bytes(b"half a shard")
    assert store.export_clips(out, **OPTIONS).written == 0
    assert_is_whole(out, 3 * CLIPS_A_FILM)


def test_the_two_formats_do_not_share_a_folder(store, out, tmp_path):
    with pytest.raises(UsageError, match="holds shards"):
        store.export_clips(out)
    store.export_clips(tmp_path / "files", end=0.4, window=0.4)
    with pytest.raises(UsageError, match="holds MP4 files"):
        store.export_clips(tmp_path / "files", **OPTIONS)


def test_other_peoples_shards_are_safe(store, made, out):
    with pytest.raises(UsageError, match="from another store"):
        quick_store(made / "store").export_clips(out, **OPTIONS)
    theirs = out / f"shard-{len(shards_in(out)):06d}.tar"
    theirs.write_text("mine")
    with pytest.raises(UsageError, match="is in the way"):
        store.export_clips(out, **OPTIONS | {"shard_size": 0.01})
    assert theirs.read_text() == "mine"
    with tarfile.open(out / "shard-000000.tar", "a") as tar:
        tar.add(store.shots()[0].source, "mine.mp4")
    with pytest.raises(UsageError, match="has been changed"):
        store.export_clips(out, **OPTIONS)


@pytest.mark.parametrize("sizes", [[1], [1, 10], [10, 100, 300], [3, 450]])
def test_shards_have_one_size_but_for_the_last(sizes):
    random = np.random.default_rng(0)
    clips = np.ceil(random.choice(sizes, 5000) * random.uniform(0.5, 1.5, 5000)).astype(int)
    shards = packing.dealt(clips.tolist(), 1000)
    assert sorted(chain(*shards)) == list(range(5000))
    assert all(750 <= clips[shard].sum() <= 1250 for shard in shards[:-1])


def test_a_clip_that_is_larger_than_a_shard_has_its_own():
    assert packing.dealt([5, 5000, 5, 5], 10) == [[1], [0, 2], [3]]


@pytest.mark.parametrize(
    "options", [{"format": "tar"}, {"shard_size": 5}, {"format": "webdataset", "shard_size": float("nan")}]
)
def test_bad_options_are_refused(made, tmp_path, options):
    with pytest.raises(UsageError, match=r"--format|--shard-size"):
        quick_store(made / "store").export_clips(tmp_path / "out", **options)
