import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.files.storage import storage_for
from flobject_scale.settings import Access
from tests.support.s3 import proxy, random_faults

NAMES = ["a b.MP4", "[1] (2)/x*.mp4", "100%25 #1 & co+.mp4", "видео/映画.mp4", "what?versionId=1.mp4"]
everywhere = pytest.mark.parametrize("place", ["disk", "s3", "gs", "az"], indirect=True)


@everywhere
def test_odd_names_are_taken_literally(place):
    storage = storage_for(place, Access())
    for name in [*NAMES, ".hidden/a.mp4"]:
        storage.write(f"{place}/{name}", name.encode())
    assert sorted(info.uri for info in storage.walk(place)) == sorted(f"{place}/{name}" for name in NAMES)
    for info in list(storage.walk(place)):
        assert storage.stat(info.uri) == info
        assert storage.read(info.uri, 1, 4) == info.uri.removeprefix(f"{place}/").encode()[1:4]
        storage.delete(info.uri)
        with pytest.raises(MissingError):
            storage.read(info.uri)


@everywhere
def test_many_files_are_deleted_and_no_others(place):
    storage = storage_for(place, Access())
    for name in [*NAMES, "kept"]:
        storage.write(f"{place}/{name}", b"x")
    storage.delete_many(f"{place}/{name}" for name in [*NAMES, "never there"])
    assert [info.uri for info in storage.walk(place)] == [f"{place}/kept"]


@everywhere
def test_a_version_changes_with_the_contents(place):
    storage = storage_for(place, Access())
    storage.write(f"{place}/a", b"one")
    before = storage.stat(f"{place}/a")
    time.sleep(0.01)  # a disk's clock is coarse
    storage.write(f"{place}/a", b"two")
    assert storage.stat(f"{place}/a").version != before.version


@everywhere
@pytest.mark.parametrize(
    ("data", "start", "stop"), [(b"", 0, None), (b"", 0, 0), (b"abc", 0, 1), (b"abc", 1, None), (b"\r\n\r", 1, 99)]
)
def test_a_range_is_a_slice(place, data, start, stop):
    storage = storage_for(place, Access())
    storage.write(f"{place}/a", data)
    assert storage.read(f"{place}/a", start, stop) == data[start:stop]


@everywhere
@pytest.mark.parametrize("count", [2, 10])
def test_files_are_found_or_known_to_be_absent(place, count):
    storage = storage_for(place, Access())
    uris = [f"{place}/{folder}/{number}" for folder in "ab" for number in range(count)]
    for uri in [*uris[::2], f"{place}/a/1/below"]:
        storage.write(uri, b"x")
    assert storage.find(uris) == {uri: storage.stat(uri) for uri in uris[::2]}
    assert storage.absent(uris) == set(uris[1::2])


@everywhere
def test_a_glob_takes_matching_files_and_folders(place):
    storage = storage_for(place, Access())
    for name in ["a/x.mp4", "a/x.txt", "a/.x.mp4", "a/y.mp4/z", "b/c/x.mp4", "x.mp4"]:
        storage.write(f"{place}/{name}", b"x")
    assert sorted(info.uri for info in storage.glob(place, "*/*.mp4")) == [f"{place}/a/x.mp4", f"{place}/a/y.mp4/z"]


def winners(storage, uri):
    with ThreadPoolExecutor(6) as threads:
        won = list(threads.map(lambda number: storage.create(uri, bytes([number])), range(6)))
    return [bytes([number]) for number in range(6) if won[number]]


@everywhere
def test_one_of_many_creators_wins(place):
    storage = storage_for(place, Access())
    assert winners(storage, f"{place}/record") == [storage.read(f"{place}/record")]


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("locks", ["work", "ENOSYS", "ENOLCK"])
@pytest.mark.parametrize("links", ["EPERM", "ENOSYS", "EXDEV", "EMLINK"])
def test_one_wins_on_a_disk_without_links(tmp_path, monkeypatch, links, locks):
    def flock(descriptor, operation, real=fcntl.flock):
        on_mount = locks != "work" and os.path.samestat(os.fstat(descriptor), tmp_path.stat())
        (failing(getattr(errno, locks)) if on_mount else real)(descriptor, operation)

    def rename(*paths, real=os.rename):
        time.sleep(0.02)  # lets in whoever no lock keeps out
        real(*paths)

    monkeypatch.setattr(os, "link", failing(getattr(errno, links)))
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "rename", rename)
    assert winners(storage_for("/", Access()), f"{tmp_path}/record") == [(tmp_path / "record").read_bytes()]
    assert os.listdir(tmp_path) == ["record"]


def test_a_failing_disk_is_not_taken_for_one_without_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EIO))
    with pytest.raises(StorageError, match="cannot write"):
        storage_for("/", Access()).create(f"{tmp_path}/record", b"x")


def test_passing_faults_are_retried(s3, bucket):
    with proxy(s3.meta.endpoint_url, random_faults(0.3, seed=0)) as flaky:
        storage = storage_for("s3://", Access(endpoint_url=flaky.url))
        for number in range(12):
            assert storage.create(f"s3://{bucket}/{number}", b"x" * 1000)
            assert storage.read(f"s3://{bucket}/{number}") == b"x" * 1000
    assert len({fault for *_, fault in flaky.requests}) > 4


def test_a_commit_whose_answer_was_lost_still_counts(s3, bucket):
    faults = iter(["drop answer"])
    with proxy(s3.meta.endpoint_url, lambda *_: next(faults, None)) as flaky:
        assert storage_for("s3://", Access(endpoint_url=flaky.url)).create(f"s3://{bucket}/record", b"mine")


def test_a_lasting_outage_ends_in_one_clear_error(s3, bucket):
    with (
        proxy(s3.meta.endpoint_url, lambda *_: (503, "SlowDown")) as down,
        pytest.raises(StorageError, match="S3 failed"),
    ):
        storage_for("s3://", Access(endpoint_url=down.url, retry_seconds=0.2)).read(f"s3://{bucket}/a")
