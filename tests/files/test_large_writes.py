"""Writes that are too large for one request. The sizes are scaled down to S3's least part, 5 MiB."""

import random

import pytest

from flobject_scale.errors import StorageError
from flobject_scale.files import bucket as bucket_module
from flobject_scale.files.s3 import S3
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder, Outbox
from tests.support.s3 import HAS_MINIO, like_object_lock, proxy

PART = 5 * 2**20
DATA = random.Random(0).randbytes(2 * PART + 1)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(bucket_module, "_PART_BYTES", PART)


def refusing_large_bodies(method, headers):
    return (400, "EntityTooLarge") if int(headers.get("content-length", 0)) > PART else None


def is_joining(method, path):
    return method == "POST" and "uploadId=" in path


def test_a_store_file_may_be_larger_than_one_request(s3, bucket):
    with proxy(s3.meta.endpoint_url, dialect=refusing_large_bodies) as server:
        folder = Folder(f"s3://{bucket}/store", Access(endpoint_url=server.url))
        assert folder.fetch(Outbox(folder, 0).put("index/gist", "faiss", DATA)) == DATA


@pytest.mark.skipif(not HAS_MINIO, reason="needs MinIO")
def test_a_large_file_is_created_only_once(s3, bucket):
    storage = S3(Access())
    assert storage.create(f"s3://{bucket}/file", DATA)
    assert not storage.create(f"s3://{bucket}/file", DATA[1:])
    assert storage.read(f"s3://{bucket}/file") == DATA
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket, Prefix="file")


def test_parts_grow_so_that_there_are_not_too_many(s3, bucket, monkeypatch):
    monkeypatch.setattr(bucket_module, "_MAX_PARTS", 2)
    S3(Access()).write(f"s3://{bucket}/file", DATA)
    assert s3.head_object(Bucket=bucket, Key="file")["ETag"].endswith('-2"')


@pytest.mark.skipif(not HAS_MINIO, reason="needs MinIO")
def test_a_lost_answer_to_joining_the_parts_is_no_failure(s3, bucket):
    faults = iter(["drop answer"])
    with proxy(s3.meta.endpoint_url, lambda *request: next(faults, None) if is_joining(*request) else None) as server:
        S3(Access(endpoint_url=server.url)).write(f"s3://{bucket}/file", DATA)
    assert sum(is_joining(method, path) for method, path, *_ in server.requests) == 2
    assert S3(Access()).read(f"s3://{bucket}/file") == DATA


def test_an_older_file_does_not_pass_for_an_upload_that_was_lost(s3, bucket):
    S3(Access()).write(f"s3://{bucket}/file", DATA[::-1])
    with (
        proxy(s3.meta.endpoint_url, lambda *request: (404, "NoSuchUpload") if is_joining(*request) else None) as server,
        pytest.raises(StorageError, match="NoSuchUpload"),
    ):
        S3(Access(endpoint_url=server.url)).write(f"s3://{bucket}/file", DATA)


@pytest.mark.parametrize("size", [10, len(DATA)])
def test_every_body_has_the_checksum_that_object_lock_needs(s3, bucket, size):
    with proxy(s3.meta.endpoint_url, dialect=like_object_lock) as server:
        S3(Access(endpoint_url=server.url)).write(f"s3://{bucket}/file", DATA[:size])
    assert S3(Access()).read(f"s3://{bucket}/file") == DATA[:size]
