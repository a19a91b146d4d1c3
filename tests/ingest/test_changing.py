"""Sources whose files change. Their rows go only in the commit that adds whole new ones."""

import errno
import os
from pathlib import Path

import pytest
from PIL import Image

from flobject_scale.errors import StorageError
from flobject_scale.store import log
from flobject_scale.store.folder import Folder
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import proxy, upload
from tests.support.stores import contents, make_corpus, quick_store, rows
from tests.support.streets import imported, street, write_streets


@pytest.fixture
def films(tmp_path):
    write_video(tmp_path / "films/film.mkv", shot(7, 100))
    return make_corpus(tmp_path / "films", range(2))


@pytest.fixture
def store(films, tmp_path):
    store = quick_store(tmp_path / "store")
    store.run(films)
    return store


def test_every_commit_has_a_sources_old_rows_or_its_new_ones(tmp_path, monkeypatch):
    film = write_video(tmp_path / "film.mp4", shot(1, 250 * 2, 96, 64), rate=2)
    store, seen, create = quick_store(tmp_path / "store", extract__every=20), set(), Folder.create
    store.run(film)
    write_video(film, shot(2, 130 * 2, 96, 64), rate=2)

    def watching(folder, path, data):
        created, status = create(folder, path, data), store.status()
        seen.add((status.frames, status.indexed))
        return created

    monkeypatch.setattr(Folder, "create", watching)
    store.run(film)
    assert seen == {(13, 13), (7, 7)}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_run_that_stops_while_replacing_loses_nothing(store, films, monkeypatch, error):
    before, replace = contents(store), os.replace
    for film in films.iterdir():
        write_video(film, shot(9, 10))

    def failing(staged, target):
        if "/frames/" in target:
            raise error
        replace(staged, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises((KeyboardInterrupt, StorageError)):
        store.run(films)
    assert contents(store) == before


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"junk" * 999, "not a video"),
    ],
)
def test_an_unusable_new_version_keeps_the_old_rows_and_is_reported(store, films, spoil, reason):
    before, film = contents(store), films / "film.mkv"
    film.write_bytes(spoil(film.read_bytes()))
    assert store.run(films).failed == 1
    assert contents(store) == before
    [trouble] = store.status().quarantined
    assert reason in trouble.reason
    assert store.run(films).processed == 0

    write_video(film, shot(8, 10))
    store.run(films)
    assert store.status().quarantined == []
    assert store.search(scenery(8))[0].source == str(film)


def test_a_copy_that_took_its_size_first_keeps_the_old_rows(tmp_path):
    film, store = write_video(tmp_path / "film.wmv", shot(7, 200), codec="wmv2"), quick_store(tmp_path / "store")
    store.extract(film)
    before, data = rows(store), film.read_bytes()
    film.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    store.extract(film)
    assert rows(store) == before


@pytest.mark.parametrize("name", ["still.jpg", "still.bmp", "film.gif"])
def test_a_format_that_cannot_tell_a_half_copy_keeps_the_old_rows_too(tmp_path, name):
    first, *rest = map(Image.fromarray, shot(7, 60, 96, 64))
    first.save(file := tmp_path / name, **({"append_images": rest, "duration": 100} if "gif" in name else {}))
    store = quick_store(tmp_path / "store")
    store.extract(file)
    before, data = rows(store), file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert store.extract(file).failed == 1
    assert rows(store) == before


def test_the_first_part_of_a_stream_is_no_new_version_of_it(tmp_path, monkeypatch):
    for module in ("files.storage", "store.digests"):
        monkeypatch.setattr(f"flobject_scale.{module}.BLOCK", 2048)
    film, store = (
        write_video(tmp_path / "a.y4m", shot(7, 60, 96, 64), codec="rawvideo"),
        quick_store(tmp_path / "store"),
    )
    store.extract(film)
    before, data = rows(store), film.read_bytes()
    film.write_bytes(b"FRAME".join(data.split(b"FRAME")[:20]))
    assert store.extract(film).failed == 1
    assert rows(store) == before


def test_a_recording_that_is_still_growing_is_taken_again(tmp_path):
    whole, store = write_video(tmp_path / "whole.mkv", shot(7, 200)).read_bytes(), quick_store(tmp_path / "store")
    counts = []
    for thirds in (1, 2):
        (tmp_path / "film.mkv").write_bytes(whole[: len(whole) * thirds // 3])
        store.extract(tmp_path / "film.mkv")
        counts.append(store.status().frames)
    assert 0 < counts[0] < counts[1]


def test_an_archived_new_version_keeps_the_old_rows(s3, bucket, films, tmp_path):
    source, faults = upload(s3, films, bucket, "films"), {}
    with proxy(s3.meta.endpoint_url, lambda method, path: faults.get((method, Path(path).name))) as server:
        store = quick_store(tmp_path / "store", source__endpoint_url=server.url)
        store.run(source)
        before = contents(store)
        s3.put_object(
            Bucket=bucket, Key="films/film.mkv", Body=write_video(films / "film.mkv", shot(8, 9)).read_bytes()
        )
        faults["GET", "film.mkv"] = 403, "InvalidObjectState"
        store.run(source)
        assert contents(store) == before
        assert "archived" in store.status().skipped[0].reason
        faults.clear()
        store.run(source)
    assert store.search(scenery(8))[0].source.endswith("film.mkv")


def test_an_unusable_new_version_keeps_its_annotations(tmp_path, quick_detectors):
    store, film = quick_store(tmp_path / "store"), write_video(tmp_path / "car.mp4", [street(60)[0]] * 12)
    imported(store, write_streets(tmp_path))
    store.run(film)
    store.annotate("detect")
    film.write_bytes(b"")
    store.run(film)
    assert str(film) in [each["source"] for each in store.having("car")]


def test_labels_outlast_pairing_and_unpairing(tmp_path, quick_detectors):
    store = quick_store(tmp_path / "store")
    imported(store, write_streets(tmp_path))
    before = store.labels()
    for partner in ("images/2.png", ""):
        (tmp_path / "list.csv").write_text(f"image,next_image\nimages/1.png,{partner}\n")
        store.run(tmp_path / "list.csv")
        assert store.status().pairs == bool(partner)
        assert store.labels() == before


def test_a_later_reader_retries_once_what_an_earlier_one_refused(tmp_path, monkeypatch):
    Image.fromarray(scenery(1)).save(tmp_path / "good.png")
    (tmp_path / "bad.mp4").write_text("junk")
    store = quick_store(tmp_path / "store")
    store.extract(tmp_path)
    for module in ("listing.planning", "extract_task"):
        monkeypatch.setattr(f"flobject_scale.ingest.{module}.READER_VERSION", 99)
    assert [store.extract(tmp_path).processed for _ in range(2)] == [1, 0]


def test_a_setting_is_remembered_though_nothing_needs_making(store):
    before = rows(store)
    quick_store(store.folder.uri, index__type="ivf").index()
    assert log.load(store.folder).settings["index.type"] == "ivf"
    assert rows(store) == before
