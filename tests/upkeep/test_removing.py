"""What is removed is gone, wherever the store had put it."""

import errno
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

from flobject_scale.errors import DamagedStoreError, FlobjectError, StorageError, UsageError
from flobject_scale.store import log
from tests.support.films import scenery, shot, write_video
from tests.support.s3 import upload
from tests.support.stores import contents, flobject, make_corpus, quick_store, rows, traces
from tests.support.streets import imported, street, write_streets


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
def paired(tmp_path):
    """A store of the pair a and b, and of b as a still."""
    for name, picture in zip("ab", shot(1, 2), strict=True):
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("image,next_image\na.png,b.png\nb.png,\n")
    store = quick_store(tmp_path / "store", extract__keep_pairs=True)
    store.run(tmp_path / "list.csv")
    return store


def test_a_pair_that_became_a_still_lends_no_motion(paired, tmp_path):
    assert [row["moving"] for row in rows(paired) if row["next_image"]] == [True]
    paired.remove(tmp_path / "b.png")
    with pytest.raises(FlobjectError, match="no video with motion"):
        paired.motion(tmp_path / "a.png")


def test_a_pair_that_became_a_still_goes_with_a_copy_of_it(paired, tmp_path):
    paired.run(shutil.copy(tmp_path / "a.png", tmp_path / "copy.png"))
    for name in ("b.png", "copy.png"):
        paired.remove(tmp_path / name, all_names=True)
    assert rows(paired) == []


def test_a_refused_partner_is_not_taken_for_the_stored_one(paired, tmp_path):
    (tmp_path / "bad.png").write_text("junk")
    (tmp_path / "list.csv").write_text("image,next_image\na.png,bad.png\n")
    assert [paired.run(tmp_path / "list.csv").processed for _ in range(2)] == [1, 0]
    with pytest.raises(UsageError, match="is not a source"):
        paired.remove(tmp_path / "bad.png")
    paired.remove(tmp_path / "b.png")
    paired.run(tmp_path / "a.png")
    assert [row["next_image"] for row in rows(paired)] == [None]


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_source_whose_frames_were_damaged_takes_its_annotations_along(tmp_path, is_mended, quick_detectors):
    store, film = quick_store(tmp_path / "store"), write_video(tmp_path / "car.mp4", [street(60)[0]] * 12)
    imported(store, write_streets(tmp_path))
    before = set(Path(store.folder.uri).glob("frames/*"))
    store.run(film)
    store.annotate("detect", sources=film)
    [shard] = set(Path(store.folder.uri).glob("frames/*")) - before
    os.truncate(shard, 99)
    store.verify()
    if is_mended:
        store.run(film)
    store.remove(film)
    assert rows(store, "annotations") == []


def test_damaged_labels_are_kept_while_no_image_is_removed(tmp_path, quick_detectors):
    store = quick_store(tmp_path / "store")
    imported(store, write_streets(tmp_path))
    os.truncate(next(Path(store.folder.uri).glob("labels/*")), 99)
    store.verify()
    store.remove(gone=True)
    assert len(list(Path(store.folder.uri).glob("damaged/*.parquet"))) == 1


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_a_file_that_cannot_be_reached_is_not_gone(store, monkeypatch, number):
    def failing(path, *more, stat=os.stat, **options):
        if str(path).endswith("clip2.mp4"):
            raise OSError(number, os.strerror(number))
        return stat(path, *more, **options)

    monkeypatch.setattr(os, "stat", failing)
    assert store.remove(gone=True) == []


def test_a_folder_without_files_is_gone_only_if_it_is_named(tmp_path):
    store, films = quick_store(tmp_path / "store"), make_corpus(tmp_path / "mount/films", range(1))
    store.extract(films)
    shutil.rmtree(films)
    assert store.remove(gone=True) == []
    assert store.remove(tmp_path / "mount", gone=True) == [str(films / "clip0.mp4")]


@pytest.mark.parametrize("stray", ["NOT_MOUNTED", "below/notes.txt", "stray.mp4"])
def test_a_file_in_the_mount_point_does_not_show_that_the_disk_is_there(tmp_path, stray):
    store = quick_store(tmp_path / "store")
    mount = make_corpus(tmp_path / "mount", range(2))
    store.extract(mount)
    mount.rename(tmp_path / "unplugged")
    write_video(mount / "stray.mp4", shot(9, 5))
    (mount / stray).parent.mkdir(exist_ok=True)
    (mount / "stray.mp4").rename(mount / stray)
    assert store.remove(gone=True) == []
    if stray.endswith(".mp4"):
        store.extract(mount)
        assert store.remove(gone=True) == []


def test_most_of_a_folder_can_be_gone_while_an_earlier_file_is_there(tmp_path):
    store = quick_store(tmp_path / "store")
    films = make_corpus(tmp_path / "films", range(3))
    store.extract(films)
    deleted = [films / "clip1.mp4", films / "clip2.mp4"]
    for film in deleted:
        film.unlink()
    assert store.remove(gone=True) == list(map(str, deleted))


def test_a_link_to_a_disk_that_is_not_mounted_is_not_gone(tmp_path):
    store = quick_store(tmp_path / "store")
    films = make_corpus(tmp_path / "films", [0])
    (films / "linked.mp4").symlink_to(write_video(tmp_path / "mount/film.mp4", shot(1, 5)))
    store.extract(films)
    shutil.rmtree(tmp_path / "mount")
    assert store.remove(gone=True) == []


def test_labels_outlast_the_removal_of_a_copy_and_a_move_until_they_are_given_up(tmp_path, quick_detectors):
    store = quick_store(tmp_path / "store")
    imported(store, write_streets(tmp_path))
    before = store.labels()
    keeper = shutil.copy(tmp_path / "images/1.png", tmp_path / "images/keeper.png")
    store.extract(keeper)
    store.remove(tmp_path / "images/1.png", only_these=True)
    assert str(keeper) in {place["source"] for place in store.having("road")}

    moved = keeper.rename(tmp_path / "moved.png")
    assert store.remove(gone=True) == []
    assert store.remove(tmp_path / "images", gone=True) == []
    store.extract(moved)
    assert store.labels() == before
    moved.unlink()
    assert store.remove(moved, gone=True, with_labels=True, dry_run=True) == [str(moved)]


def test_a_bucket_that_is_not_at_this_endpoint_is_not_gone(s3, bucket, tmp_path):
    store, films = quick_store(tmp_path / "store"), make_corpus(tmp_path / "films", range(1))
    store.extract(prefix := upload(s3, films, bucket, "films"))
    s3.delete_object(Bucket=bucket, Key="films/clip0.mp4")
    assert store.status(check=True).gone == 1
    s3.delete_bucket(Bucket=bucket)
    with pytest.raises(StorageError, match="there is no bucket"):
        store.remove(prefix, gone=True)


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


def test_exclude_knows_a_listed_file_by_the_path_in_the_list(library, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/a.csv").write_text("path\n../lib/clip0.mp4\n../lib/private/clip1.mp4\n")
    assert quick_store(tmp_path / "store").extract(tmp_path / "lists/a.csv", exclude="private").listed == 1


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
