"""Whether a source's file is still the one that was extracted."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from flobject_scale.files.disk import Disk
from flobject_scale.settings import Access
from flobject_scale.store.originals import FileState
from tests.support.films import shot, write_video
from tests.support.s3 import proxy, upload
from tests.support.stores import quick_store

ACCESS = Access()


@pytest.fixture
def film(tmp_path):
    """A video of 3.5 MB, which is two blocks."""
    return write_video(tmp_path / "films/a.y4m", shot(7, 30, 320, 240), codec="rawvideo")


def extracted(tmp_path, films, **settings):
    """The catalogue of a store of those films, and its one source."""
    store = quick_store(tmp_path / "store", **settings)
    store.extract(films)
    catalogue = store.reader.catalogue()
    [source] = catalogue.sources.rows()
    return catalogue, source


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_touched_file_is_hashed_once_and_an_untouched_one_never(tmp_path, film, monkeypatch):
    catalogue, source = extracted(tmp_path, film)
    fetched = []
    read = Disk.read

    def counting(self, uri, *span):
        data = read(self, uri, *span)
        if uri == str(film):
            fetched.append(len(data))
        return data

    monkeypatch.setattr(Disk, "read", counting)
    assert catalogue.unchanged_file(source, ACCESS).uri == str(film)
    assert fetched == []
    os.utime(film, (1, 1))
    with ThreadPoolExecutor(4) as threads:
        files = list(threads.map(lambda _: catalogue.unchanged_file(source, ACCESS), range(8)))
    assert {file.uri for file in files} == {str(film)}
    assert sum(fetched) == source.size


@pytest.mark.parametrize("at", [100, 2_500_000, -1])
@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_other_bytes_of_the_same_size_do_not_pass(tmp_path, film, at, keeps_its_time):
    catalogue, source = extracted(tmp_path, film)
    before = film.stat()
    flip_byte(film, at)
    if keeps_its_time:
        os.utime(film, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert catalogue.unchanged_file(source, ACCESS) is None
    assert catalogue.is_gone(source, ACCESS)


def test_each_name_has_its_own_state(tmp_path, film):
    changed, deleted, looping = (shutil.copy(film, film.with_stem(name)) for name in "bcd")
    catalogue, source = extracted(tmp_path, film.parent)
    flip_byte(changed, -1)
    deleted.unlink()
    looping.unlink()
    looping.symlink_to(looping)  # an error that root meets too
    states = [original.state for original in catalogue.originals(source, ACCESS)]
    assert states == [FileState.SAME, FileState.DIFFERENT, FileState.MISSING, FileState.UNREACHABLE]
    film.unlink()
    assert not catalogue.is_gone(source, ACCESS)
    looping.unlink()
    assert catalogue.is_gone(source, ACCESS)


def test_without_a_whole_digest_a_touched_file_is_neither_proved_nor_gone(tmp_path, film):
    catalogue, source = extracted(tmp_path, film, extract__frames="key")
    assert source.spots
    film.chmod(0o600)
    assert catalogue.unchanged_file(source, ACCESS)
    os.utime(film, (1, 1))
    assert [original.state for original in catalogue.originals(source, ACCESS)] == [FileState.UNPROVEN]
    flip_byte(film, -1)
    assert catalogue.is_gone(source, ACCESS)


@pytest.mark.parametrize("fault", [(403, "AccessDenied"), (503, "SlowDown"), (404, "NoSuchBucket"), "drop request"])
def test_an_error_of_s3_does_not_make_a_source_gone(tmp_path, s3, bucket, fault):
    write_video(tmp_path / "films/a.mp4", shot(1, 5))
    catalogue, source = extracted(tmp_path, upload(s3, tmp_path / "films", bucket, "films"))
    with proxy(s3.meta.endpoint_url, lambda *_: fault) as server:
        assert not catalogue.is_gone(source, Access(endpoint_url=server.url, retry_seconds=0))
    s3.delete_object(Bucket=bucket, Key="films/a.mp4")
    assert catalogue.is_gone(source, ACCESS)
