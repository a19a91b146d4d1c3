"""The local copies of an S3 store's files, with several readers at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from flobject_scale.settings import Access
from flobject_scale.store import mirror
from flobject_scale.store.folder import Folder, Outbox
from tests.support.s3 import proxy

DATA = b"an index" * 100


@pytest.fixture
def server(s3):
    with proxy(s3.meta.endpoint_url) as server:
        yield server


@pytest.fixture
def folder(server, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Folder(f"s3://{bucket}/store", Access(endpoint_url=server.url))


@pytest.fixture
def file(folder):
    return Outbox(folder, 0).put("index/gist", "arrow", DATA)


def test_a_reader_of_another_commit_spares_a_copy_in_progress(server, folder, file):
    has_begun = threading.Event()
    may_go_on = threading.Event()

    def hold(*_):
        has_begun.set()
        may_go_on.wait(60)

    server.fault = hold
    with ThreadPoolExecutor(1) as thread:
        copying = thread.submit(mirror.local_path, folder, file)
        has_begun.wait(60)
        mirror.drop_unlisted(folder, [])
        may_go_on.set()
        assert Path(copying.result()).read_bytes() == DATA


def test_a_copy_that_is_deleted_before_it_is_mapped_is_fetched_again(folder, file):
    listings = iter([[], [file]])

    def map_after_another_reader(path):
        mirror.drop_unlisted(folder, next(listings))
        return pa.memory_map(path)

    assert mirror.mapped(folder, file, map_after_another_reader).read() == DATA


def test_what_a_killed_copy_left_is_deleted_at_once(folder, file):
    copy = Path(mirror.local_path(folder, file))
    scratch = copy.with_suffix(".abandoned")
    scratch.mkdir()
    (scratch / "copy").write_bytes(DATA[:10])
    mirror.drop_unlisted(folder, [file])
    assert list(copy.parent.iterdir()) == [copy]
