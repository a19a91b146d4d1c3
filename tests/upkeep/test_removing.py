"""What is removed is gone, wherever the store had put it."""

import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

from flobject_scale.errors import DamagedStoreError
from flobject_scale.store import log
from tests.support.films import scenery, shot
from tests.support.stores import contents, flobject, make_corpus, quick_store, rows, traces


def test_no_picture_is_left_among_the_damaged_copies(store, corpus):
    store.compact()
    [shard] = Path(store.folder.uri).glob("frames/*")
    shard.write_bytes(b"!" + shard.read_bytes()[1:])
    store.verify()
    store.run(corpus)
    pictures = [row["image"] for row in rows(store) if row["source"].endswith("clip2.mp4")]
    assert traces(pictures, Path(store.folder.uri, "damaged"))
    store.remove(corpus / "clip2.mp4")
    assert traces(pictures, store.folder.uri) == []
    [copy] = Path(store.folder.uri).glob("damaged/*.parquet")
    assert len(pq.read_table(copy)) == 30


def test_no_vector_is_left_in_the_copy_of_an_index_in_s3(bucket, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("flobject_scale.search.blocks._MAPPED_BYTES", 1)
    store = quick_store(f"s3://{bucket}/store")
    store.run(corpus)
    [hit] = store.search(scenery(2), k=1)
    assert traces([hit.source_id.encode()], tmp_path / "flobject")
    store.remove(corpus / "clip2.mp4")
    assert list(tmp_path.glob("flobject/*/*")) == []


@pytest.mark.parametrize("is_a_source_too", [False, True])
def test_an_image_goes_from_the_pairs_that_it_is_second_in(tmp_path, is_a_source_too):
    for name, picture in zip("ab", shot(1, 2), strict=True):
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("image,next_image\na.png,b.png\n" + "b.png,\n" * is_a_source_too)
    store = quick_store(tmp_path / "store", extract__keep_pairs=True)
    store.run(tmp_path / "list.csv")
    second = [row["next_image"] for row in rows(store) if row["next_image"]]
    assert traces(second, store.folder.uri)
    store.remove(tmp_path / "b.png")
    assert traces(second, store.folder.uri) == []
    store.run(tmp_path / "list.csv")
    assert store.status().pairs == 0
    store.remove(tmp_path / "b.png", undo=True)
    store.run(tmp_path / "list.csv")
    assert store.status().pairs == 1


@pytest.fixture
def library(tmp_path):
    make_corpus(tmp_path / "lib", [0])
    (tmp_path / "lib/private").symlink_to(make_corpus(tmp_path / "other-disk", [1]))
    return tmp_path / "lib"


def test_search_and_remove_follow_a_linked_folder(library, tmp_path):
    store = quick_store(tmp_path / "store")
    store.run(library)
    for name in (library, library / "private", library / "p*/*.mp4"):
        assert Path(store.search(scenery(1), sources=name)[0].source).name == "clip1.mp4"
    shutil.rmtree(tmp_path / "other-disk")  # as if unmounted
    store.remove(library)
    assert store.status().frames == 0


@pytest.mark.parametrize("pattern", ["private", "private/*.mp4", "{}/private", "{}/priv*"])
def test_exclude_knows_a_linked_folder_by_its_links_name(library, tmp_path, pattern):
    (library / "alias").symlink_to(tmp_path / "other-disk")
    assert quick_store(tmp_path / "store").extract(library, exclude=pattern.format(library)).listed == 1


def test_files_that_a_backup_kept_are_reported_and_cleared(store, corpus, tmp_path):
    shutil.copytree(store.folder.uri, tmp_path / "backup")
    store.remove(corpus / "clip2.mp4")
    backup = quick_store(shutil.copytree(store.folder.uri, tmp_path / "backup", dirs_exist_ok=True))
    assert {damage.problem for damage in backup.verify()} == {"left over"}
    backup.run(corpus)
    assert contents(backup) == contents(store)


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("lost", ["the last run", "the end of the last run", "one in the middle"])
def test_a_log_that_lost_records_stops_every_command_and_costs_no_file(store, tmp_path, lost, has_length):
    root, first_run = Path(store.folder.uri), log.load(store.folder).length
    store.run(make_corpus(tmp_path / "more", [6, 7]))
    records, start = sorted(root.glob("log/*.json")), first_run + 2 * (lost != "the last run")
    numbers = range(start, start + 1 if lost == "one in the middle" else int(records[-1].stem) + 1)
    snapshot = max(root.glob("log/snapshots/*"))
    for path in (*(root / log.record_path(n) for n in numbers), snapshot, *[root / "commits.txt"][has_length:]):
        os.remove(path)
    files = sorted(root.rglob("*"))
    fresh = quick_store(root)
    for command in (fresh.status, fresh.verify, fresh.compact, lambda: fresh.run(tmp_path / "more")):
        with pytest.raises(DamagedStoreError, match=rf"{start:010d}\.json is missing"):
            command()
    assert "nothing was deleted" in flobject("labels", "--store", root).stderr
    assert sorted(root.rglob("*")) == files
