"""A source is known by its content, whatever it is called and wherever it is."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import numpy as np
import pytest

from flobject_scale.errors import UsageError
from flobject_scale.files import storage
from flobject_scale.files.disk import Disk
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import upload
from tests.support.stores import flobject, make_corpus, quick_store, rows
from tests.support.streets import imported, street, write_streets


@pytest.fixture
def fetched(monkeypatch):
    """The bytes that are read from disk, by file name."""
    counts, read = Counter(), Disk.read

    def counting(self, uri, *span):
        counts[Path(uri).name] += len(data := read(self, uri, *span))
        return data

    monkeypatch.setattr(Disk, "read", counting)
    return counts


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Large files are those that a worker cannot keep at hand, and here they start at 6 kB."""
    if request.param == "large":
        for module in ("files.storage", "store.digests"):
            monkeypatch.setattr(f"flobject_scale.{module}.BLOCK", 2048)
        for module in ("extract_task", "identity.identifying"):
            monkeypatch.setattr(f"flobject_scale.ingest.{module}.SMALL_BYTES", 3 * 2048)
        monkeypatch.setattr(storage, "CACHED_BLOCKS", 10_000)


@pytest.fixture
def films(tmp_path):
    return make_corpus(tmp_path / "films", range(3))


@pytest.fixture
def store(films, tmp_path):
    store = quick_store(tmp_path / "store")
    store.run(films)
    return store


def best(store, seed):
    return store.search(scenery(seed))[0].source


def raw_video(path, pictures):
    """Its size depends on its shape and length alone."""
    return write_video(path, pictures, codec="rawvideo", pix_fmt="yuv420p")


def move(films):
    return films.rename(films.with_name("moved"))


def touch(films):
    for path in films.iterdir():
        os.utime(path, (1, 1))
    return films


def restore(films):
    backup = shutil.copytree(films, films.with_name("backup"), copy_function=shutil.copyfile)
    shutil.rmtree(films)
    return backup.rename(films)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("change", [move, touch, restore])
def test_rows_and_removals_outlast_a_change_that_keeps_the_bytes(store, films, decoded, change):
    store.remove(films / "clip2.mp4")
    before, films = rows(store), change(films)
    intake = store.run(films)
    assert decoded == []
    assert intake.recognised == 2
    assert rows(store) == before
    assert best(store, 1) == str(films / "clip1.mp4")
    assert store.status().gone == 0


def test_a_copy_in_s3_is_the_same_source(store, films, s3, bucket, decoded):
    before, prefix = rows(store), upload(s3, films, bucket, "films")
    shutil.rmtree(films)
    store.run(prefix)
    assert decoded == []
    assert rows(store) == before
    assert best(store, 1) == f"{prefix}/clip1.mp4"


def test_labels_and_annotations_follow_a_move(tmp_path, quick_detectors):
    (data := tmp_path / "data").mkdir()
    store = quick_store(tmp_path / "store")
    imported(store, write_streets(data))
    store.run(write_video(data / "images/car.mp4", [street(60)[0]] * 12))
    store.annotate("detect")
    before = store.having("car")
    store.run(touch(move(data) / "images"))
    assert store.having("car") == [each | {"source": each["source"].replace("/data/", "/moved/")} for each in before]


@pytest.mark.usefixtures("either_size")
def test_identical_files_are_stored_once_under_all_their_names(films, tmp_path, decoded):
    shutil.copy(films / "clip1.mp4", films / "twin.mp4")
    store = quick_store(tmp_path / "store")
    store.run(films)
    assert decoded.count("piece") == 3
    assert store.search(scenery(0), sources=films / "twin.mp4")[0].source == str(films / "clip1.mp4")
    (films / "clip1.mp4").unlink()
    store.run(films)
    assert best(store, 1) == str(films / "twin.mp4")


def test_removing_all_names_and_undoing_lets_all_back(store, films):
    shutil.copy(films / "clip1.mp4", films / "twin.mp4")
    store.run(films)
    names = [str(films / "clip1.mp4"), str(films / "twin.mp4")]
    assert store.remove(films / "twin.mp4", all_names=True) == names
    assert store.remove(films / "clip1.mp4", undo=True) == names
    assert store.run(films).usable == 4


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("in_one_run", [True, False])
def test_one_changed_frame_at_the_same_size_is_another_source(tmp_path, in_one_run):
    pictures, store = list(shot(1, 12, 96, 64)), quick_store(tmp_path / "store")
    first = raw_video(tmp_path / "in/a.y4m", pictures)
    if not in_one_run:
        store.extract(first)
    second = raw_video(tmp_path / "in/b.y4m", [*pictures[:7], pictures[7] ^ np.uint8(4), *pictures[8:]])
    assert first.stat().st_size == second.stat().st_size
    store.extract(tmp_path / "in")
    assert store.status().videos == 2


def test_a_change_is_seen_though_size_and_modification_time_are_kept(tmp_path):
    film, store = raw_video(tmp_path / "a.y4m", shot(1, 12, 96, 64)), quick_store(tmp_path / "store")
    store.extract(film)
    before, times = rows(store), film.stat()
    os.utime(raw_video(film, shot(2, 12, 96, 64)), ns=(times.st_atime_ns, times.st_mtime_ns))
    store.extract(film)
    assert {row["image"] for row in rows(store)}.isdisjoint(row["image"] for row in before)


@pytest.mark.usefixtures("either_size")
def test_files_that_take_each_others_names_are_not_decoded(store, films, decoded):
    before = rows(store)
    for old, new in ((2, 3), (1, 2), (0, 1)):
        (films / f"clip{old}.mp4").rename(films / f"clip{new}.mp4")
    store.run(films)
    assert decoded == []
    assert rows(store) == before
    assert [Path(best(store, seed)).name for seed in range(3)] == ["clip1.mp4", "clip2.mp4", "clip3.mp4"]


@pytest.mark.usefixtures("either_size")
def test_a_first_run_fetches_each_file_once_and_the_next_none(films, tmp_path, fetched):
    store = quick_store(tmp_path / "store")
    for _ in range(2):
        store.run(films)
        assert {path.name: fetched[path.name] for path in films.iterdir()} == {
            path.name: path.stat().st_size for path in films.iterdir()
        }


@pytest.mark.usefixtures("either_size")
def test_a_film_of_several_pieces_is_known_after_a_move(tmp_path, decoded):
    store = quick_store(tmp_path / "store", extract__every=20)
    store.extract(write_video(tmp_path / "in/film.mp4", shot(1, 250 * 2, 96, 64), rate=2))
    decoded.clear()
    assert store.extract(move(tmp_path / "in")).recognised == 1
    assert decoded == []


def test_relocate_without_a_check_reads_nothing(store, films, fetched):
    new = shutil.copytree(films, films.with_name("new"), copy_function=shutil.copyfile)
    (new / "clip2.mp4").unlink()
    result = store.relocate(films, new, check=False)
    assert result.missing == [str(films / "clip2.mp4")]
    store.run(new)
    assert [name for name in fetched if name.endswith(".mp4")] == []
    assert best(store, 1) == str(new / "clip1.mp4")
    with pytest.raises(UsageError, match="none of the 2 files"):
        store.relocate(new, films.with_name("mistyped"))


def test_relocate_reads_nothing_of_a_folder_that_was_renamed(store, films, fetched):
    assert store.relocate(films, move(films)).moved == 3
    assert [name for name in fetched if name.endswith(".mp4")] == []


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_relocate_leaves_a_file_that_has_other_content_of_the_same_size(store, films, keeps_its_time, fetched):
    new = shutil.copytree(films, films.with_name("new"))
    data = bytearray((new / "clip1.mp4").read_bytes())
    data[-1] ^= 1
    (new / "clip1.mp4").write_bytes(data)
    if keeps_its_time:
        shutil.copystat(films / "clip1.mp4", new / "clip1.mp4")
    result = store.relocate(films, new)
    assert result.moved == 2
    assert result.different == [str(films / "clip1.mp4")]
    assert best(store, 1) == str(films / "clip1.mp4")
    fetched.clear()
    store.run([new / "clip0.mp4", new / "clip2.mp4"])
    assert [name for name in fetched if name.endswith(".mp4")] == []


def test_sources_that_are_gone_are_counted_and_can_be_forgotten_without_a_ban(store, films):
    data = (films / "clip1.mp4").read_bytes()
    (films / "clip1.mp4").unlink()
    assert store.status(check=True).gone == 1
    store.run(films)
    assert store.status().gone == 1
    result = flobject("remove", "--gone", "--store", store.folder.uri, "--json")
    assert json.loads(result.stdout) == {"removed": [str(films / "clip1.mp4")]}
    assert store.status().videos == 2
    (films / "clip1.mp4").write_bytes(data)
    assert store.run(films).processed == 1


def test_duckdb_joins_frames_to_their_sources_current_names(store, films):
    films, root = move(films), store.folder.uri
    store.run(films)
    query = f"""
        SELECT s.source, s.codec, s.rate, s.duration, s.size, count(*)
        FROM '{root}/frames/*.parquet' f JOIN '{root}/sources/*.parquet' s ON s.source_id = f.frame_id[:32]
        GROUP BY ALL ORDER BY 1"""
    assert duckdb.sql(query).fetchall() == [
        (str(path), "h264", 25, 1.2, path.stat().st_size, 6) for path in sorted(films.iterdir())
    ]


def test_a_flawed_film_and_a_whole_one_can_swap_names(tmp_path):
    whole, cut = (write_video(tmp_path / f"in/{seed}.mkv", shot(seed, 100)) for seed in (1, 2))
    os.truncate(cut, cut.stat().st_size // 2)
    store = quick_store(tmp_path / "store")
    store.run(tmp_path / "in")
    before, spare = rows(store), whole.rename(tmp_path / "spare")
    cut.rename(whole)
    spare.rename(cut)
    store.run(tmp_path / "in")
    assert rows(store) == before
    assert best(store, 1) == str(cut)


def test_a_removed_copys_path_is_free_for_another_film(store, films):
    for name in ("junk.mp4", "downloading.mp4"):
        (films / name).touch()
    store.extract(films)
    store.remove(films / "junk.mp4", all_names=True)
    write_video(films / "downloading.mp4", shot(9, 10))
    assert store.extract(films).usable == 4


def test_labels_outlast_an_edit_though_a_copy_keeps_the_old_bytes(tmp_path, quick_detectors):
    (data := tmp_path / "data").mkdir()
    store = quick_store(tmp_path / "store")
    imported(store, write_streets(data))
    before, backup = store.labels(), shutil.copytree(data / "images", data / "backup")
    store.run([data / "images", backup])
    (data / "images/1.png").write_bytes((data / "images/1.png").read_bytes() + b"!")
    store.run([data / "images", backup])
    shutil.rmtree(backup)
    store.remove(backup, gone=True, with_labels=True)
    assert store.labels() == before
