"""A pass over key frames, and the full run that follows it."""

import json
import shutil

import numpy as np
import pytest

from flobject_scale.files.disk import Disk
from flobject_scale.files.s3 import S3
from flobject_scale.files.storage import BLOCK
from flobject_scale.ingest import extract
from flobject_scale.planning.trial import try_extraction
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.writer import Writer
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import upload
from tests.support.stores import contents, flobject, frames_by_source, make_corpus, quick_store, rows


def key_pass(store):
    return quick_store(store.folder.uri, extract__frames="key")


def marks(store):
    return [row["key_frames_only"] for row in rows(store, "sources")]


def counted(monkeypatch, storage, suffix):
    """The size of each read from a file with that suffix."""
    sizes, read = [], storage.read

    def counting(self, uri, *span):
        data = read(self, uri, *span)
        sizes.append(len(data) * uri.endswith(suffix))
        return data

    monkeypatch.setattr(storage, "read", counting)
    return sizes


@pytest.fixture
def films(tmp_path):
    return make_corpus(tmp_path / "films", range(3))


@pytest.fixture
def store(films, tmp_path):
    store = quick_store(tmp_path / "store")
    key_pass(store).run(films)
    return store


@pytest.fixture(scope="module", params=["mp4", "mkv"])
def heavy(request, tmp_path_factory):
    """About 19 MB of noisy video, with 4 key frames."""
    random = np.random.default_rng(0)
    noisy = (picture + random.integers(15, size=picture.shape, dtype=np.uint8) for picture in shot(1, 500, 256, 144))
    path = tmp_path_factory.mktemp("heavy") / f"film.{request.param}"
    return write_video(path, noisy, options={"preset": "ultrafast", "crf": "0", "g": "125"})


@pytest.fixture
def heavy_store(heavy, tmp_path):
    """A store of its key frames, and the file that it was made from."""
    (tmp_path / "films").mkdir()
    film, store = shutil.copy(heavy, tmp_path / "films" / heavy.name), quick_store(tmp_path / "store")
    key_pass(store).extract(film.parent)
    return store, film


def test_sources_are_marked(store):
    assert marks(store) == [True] * 3


def test_hits_are_marked(store):
    assert store.search(scenery(0))[0].approximate


def test_status_counts_them_and_names_the_cure(store):
    status = json.loads(flobject("status", "--store", store.folder.uri, "--json").stdout)
    assert status["key_frames_only"] == 3
    assert status["upgrade"] in flobject("status", "--store", store.folder.uri).stdout


def test_the_setting_is_not_remembered(store):
    assert "extract.frames" not in store.status().settings


def test_a_repeated_pass_does_nothing(store, films):
    before = store.reader.state().length
    key_pass(store).run(films)
    assert store.reader.state().length == before


def test_a_full_run_gives_the_rows_that_it_would_have_alone(store, films, tmp_path):
    store.run(films)
    (direct := quick_store(tmp_path / "direct")).run(films)
    ours, theirs = contents(store), contents(direct)
    assert all(ours[part] == theirs[part] for part in ("frames", "sources", "indexed"))
    assert store.status().upgrade is None
    assert not store.search(scenery(0))[0].approximate


def test_only_the_sources_that_a_run_names_are_upgraded(store, films):
    store.run(films / "clip0.mp4")
    assert store.status().key_frames_only == 2


def test_every_name_of_a_source_is_upgraded(store, films):
    shutil.copy(films / "clip0.mp4", films / "copy.mp4")
    key_pass(store).run(films)
    store.run(films / "copy.mp4")
    found = frames_by_source(store)
    assert len(found[str(films / "clip0.mp4")]) == len(found[str(films / "copy.mp4")]) == 6


def test_each_commit_shows_one_whole_and_indexed_version_of_each_source(store, films, monkeypatch):
    seen, commit = [], Writer.commit

    def watched(self, *arguments, **parts):
        commit(self, *arguments, **parts)
        seen.append(frames_by_source(store))

    monkeypatch.setattr(Writer, "commit", watched)
    store.run(films)
    counts = {tuple(sorted(sum(indexed for *_, indexed in each) for each in view.values())) for view in seen}
    assert counts == {(1, 1, 1), (1, 1, 6), (1, 6, 6), (6, 6, 6)}


def test_an_interrupted_upgrade_keeps_what_it_finished(store, films, monkeypatch):
    def once(*arguments):
        monkeypatch.setattr(extract.Dispatcher, "waves", interrupt)
        return upgrade(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    upgrade = extract.upgrade
    monkeypatch.setattr(extract, "upgrade", once)
    with pytest.raises(KeyboardInterrupt):
        store.run(films)
    assert sorted(marks(store)) == [False, True, True]


def test_a_key_pass_downgrades_nothing(store, films):
    store.run(films)
    write_video(films / "clip0.mp4", shot(7, 40))
    write_video(films / "new.mp4", shot(8, 30))
    key_pass(store).run(films)
    assert [row["source"] for row in rows(store, "sources") if row["key_frames_only"]] == [str(films / "new.mp4")]


def test_damage_between_key_frames_does_not_stop_an_upgrade(tmp_path):
    film, store = write_video(tmp_path / "a.mp4", shot(1, 50)), quick_store(tmp_path / "store")
    data = film.read_bytes()
    at = data.index(b"moov") - 1500
    film.write_bytes(data[:at] + b"\xff" * 400 + data[at + 400 :])
    key_pass(store).extract(film)
    store.extract(film)
    assert marks(store) == [False]
    assert len(store.status().partial) == 1


def test_most_of_a_file_on_disk_is_not_read(heavy, tmp_path, monkeypatch):
    sizes = counted(monkeypatch, Disk, heavy.suffix)
    key_pass(quick_store(tmp_path / "store")).extract(heavy)
    assert BLOCK < sum(sizes) < heavy.stat().st_size / 2


def test_most_of_a_file_in_s3_is_not_read(heavy, tmp_path, monkeypatch, s3, bucket):
    source, sizes = upload(s3, heavy.parent, bucket, "films"), counted(monkeypatch, S3, heavy.suffix)
    key_pass(quick_store(tmp_path / "store")).extract(source)
    assert BLOCK < sum(sizes) < heavy.stat().st_size / 2


@pytest.mark.parametrize("verb", [shutil.move, shutil.copy])
def test_a_file_under_another_name_is_recognised(heavy_store, verb):
    store, film = heavy_store
    verb(film, film.with_stem("other"))
    key_pass(store).extract(film.parent)
    [source] = rows(store, "sources")
    assert source["names"] == sorted(map(str, film.parent.iterdir()))


def test_a_file_that_only_starts_alike_is_another_source(heavy_store):
    store, film = heavy_store
    data = bytearray(film.read_bytes())
    data[(BLOCK + len(data)) // 2 - 100] ^= 1
    film.unlink()
    film.with_stem("other").write_bytes(data)
    key_pass(store).extract(film.parent)
    assert len(rows(store, "sources")) == 2


def test_a_moved_file_is_upgraded_and_gets_its_whole_digest(heavy_store):
    store, film = heavy_store
    film.rename(film.with_stem("other"))
    store.extract(film.parent)
    [source] = rows(store, "sources")
    assert not source["key_frames_only"]
    assert not source["content"].endswith("-")


def test_a_plan_counts_key_frames(films):
    settings = Settings.of({"extract.frames": "key", "features.set": "classic", "features.words": 40})
    assert try_extraction([str(films)], [], settings, 3, Progress(quiet=True)).totals.frames == 3


def test_a_file_that_moved_before_it_was_removed_stays_out(heavy_store):
    store, film = heavy_store
    film.rename(film.with_stem("other"))
    store.remove(film)
    assert store.extract(film.parent).excluded == 1
    store.remove(film, undo=True)
    assert store.extract(film.parent).usable == 1
