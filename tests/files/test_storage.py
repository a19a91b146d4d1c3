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


def test_many_files_are_deleted_and_no_others(place):
    storage = storage_for(place, Access())
    for name in [*NAMES, "kept"]:
        storage.write(f"{place}/{name}", b"x")
    storage.delete_many(f"{place}/{name}" for name in [*NAMES, "never there"])
    assert [info.uri for info in storage.walk(place)] == [f"{place}/kept"]


def winners(storage, uri):
    with ThreadPoolExecutor(6) as threads:
        won = list(threads.map(lambda number: storage.create(uri, bytes([number])), range(6)))
    return [bytes([number]) for number in range(6) if won[number]]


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
