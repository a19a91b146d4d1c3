"""S3 servers that differ from AWS, or are slow, busy or reached with late keys."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from flobject_scale.errors import StorageError, UnavailableError
from flobject_scale.files import retries
from flobject_scale.files.s3 import S3
from flobject_scale.settings import Access
from flobject_scale.store.folder import Folder
from flobject_scale.store.writer import Writer
from tests.support.s3 import (
    KEYS,
    STALLS,
    THROTTLING,
    at_first,
    free_port,
    like_backblaze,
    like_gcs,
    like_no_bulk_deletes,
    like_requester_pays,
    proxy,
    random_faults,
    upload,
)
from tests.support.stores import quick_store

DATA = random.Random(0).randbytes(1000)
LARGE = DATA * 40_000  # more than the sockets' buffers hold


@pytest.fixture
def uri(s3, bucket):
    s3.put_object(Bucket=bucket, Key="file", Body=DATA)
    return f"s3://{bucket}/file"


def through(server, **settings):
    return S3(Access(endpoint_url=server.url, **settings))


def objects(s3, bucket):
    return {item["Key"]: item["LastModified"] for item in s3.list_objects_v2(Bucket=bucket).get("Contents", ())}


def commit(bucket, **settings):
    with Writer(Folder(f"s3://{bucket}/store", Access(**settings))) as writer:
        writer.commit([writer.outbox.put("labels", "parquet", DATA)])


@pytest.mark.parametrize("dialect", [like_gcs, like_backblaze])
@pytest.mark.parametrize("exists", [False, True])
def test_a_server_without_conditions_is_refused_as_a_store_and_left_unharmed(s3, bucket, dialect, exists):
    if exists:
        commit(bucket)
    before = objects(s3, bucket)
    with proxy(s3.meta.endpoint_url, dialect=dialect) as server, pytest.raises(StorageError, match="If-None-Match"):
        commit(bucket, endpoint_url=server.url)
    assert objects(s3, bucket) == before


def test_a_probe_that_was_cut_off_is_cleared_by_the_next_writer(s3, bucket):
    with (
        proxy(s3.meta.endpoint_url, lambda method, _: "drop request" if method == "DELETE" else None) as server,
        pytest.raises(StorageError),
    ):
        commit(bucket, endpoint_url=server.url, retry_seconds=0)
    [probe] = objects(s3, bucket)
    commit(bucket)
    assert probe not in objects(s3, bucket)


def test_writers_that_probe_at_once_all_accept_the_server(s3, bucket):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(S3(Access()).check_exclusive, [f"s3://{bucket}/probe"] * 3))
    assert not objects(s3, bucket)


def test_a_server_like_gcs_works_as_a_source(s3, bucket, corpus, tmp_path):
    source = upload(s3, corpus, bucket, "films")
    with proxy(s3.meta.endpoint_url, dialect=like_gcs) as server:
        store = quick_store(tmp_path / "store", source__endpoint_url=server.url)
        store.extract(f"{source}/clip0.mp4")
    assert store.status().videos == 1


def test_bodies_are_plain(s3, uri):
    with proxy(s3.meta.endpoint_url, dialect=like_gcs) as server:
        through(server).write(uri, b"plain")
    assert S3(Access()).read(uri) == b"plain"


def test_404_on_a_delete_means_done(s3, bucket):
    with proxy(s3.meta.endpoint_url, dialect=like_gcs) as server:
        through(server).delete(f"s3://{bucket}/gone")


def test_only_a_large_body_waits_for_leave_to_be_sent(s3, uri):
    expectations = []
    with proxy(s3.meta.endpoint_url, dialect=lambda _, headers: expectations.append(headers.get("expect"))) as server:
        through(server).write(uri, DATA)
        through(server).write(uri, DATA * 9000)
    assert expectations == [None, "100-continue"]


@pytest.mark.parametrize(("dialect", "methods"), [(None, ["POST"]), (like_no_bulk_deletes, ["POST", *["DELETE"] * 2])])
def test_deletions_share_a_request_where_the_server_can(s3, bucket, uri, dialect, methods):
    with proxy(s3.meta.endpoint_url, dialect=dialect) as server:
        through(server).delete_many([uri, f"{uri}2"])
    assert [method for method, *_ in server.requests] == methods
    assert not objects(s3, bucket)


def test_the_requester_pays_only_when_told_to(s3, bucket, uri):
    with proxy(s3.meta.endpoint_url, dialect=like_requester_pays) as server:
        with pytest.raises(UnavailableError, match="denied"):
            through(server).read(uri)
        commit(bucket, endpoint_url=server.url, requester_pays=True)
        assert through(server, requester_pays=True).read(uri) == DATA


@pytest.mark.parametrize("stall", STALLS)
def test_a_stalled_read_is_retried_though_it_outlasts_the_retry_time(s3, uri, stall):
    with proxy(s3.meta.endpoint_url, at_first(stall)) as server:
        assert through(server, stall_seconds=0.3, retry_seconds=0.2).read(uri) == DATA


@pytest.mark.parametrize(
    ("stall", "data"),
    [("stall request", DATA), ("stall upload", LARGE), ("stall answer", DATA)],
    ids=["request", "upload", "answer"],
)
def test_a_stalled_write_is_retried(s3, uri, stall, data):
    with proxy(s3.meta.endpoint_url, at_first(stall)) as server:
        assert through(server, stall_seconds=0.5).create(f"{uri}2", data)
    assert S3(Access()).read(f"{uri}2") == data


def test_a_lasting_stall_ends_in_one_clear_error(s3, uri):
    with (
        proxy(s3.meta.endpoint_url, lambda *_: "stall request") as server,
        pytest.raises(StorageError, match="stalled"),
    ):
        through(server, stall_seconds=0.1, retry_seconds=0.1).read(uri)


def test_slow_transfers_are_not_cut_off(s3, uri):
    with proxy(s3.meta.endpoint_url, lambda *_: "slow") as server:
        storage = through(server, stall_seconds=1.8, retry_seconds=0)
        storage.write(uri, LARGE)
        assert storage.read(uri) == LARGE


def test_a_busy_server_is_waited_for_from_the_first_request(s3, uri, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0)
    with proxy(s3.meta.endpoint_url, at_first(*[(503, "SlowDown")] * 2)) as server:
        assert through(server).read(uri) == DATA


def test_a_server_that_never_answered_is_not_waited_for(s3, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0)
    storage = S3(Access(endpoint_url=f"http://127.0.0.1:{free_port()}", retry_seconds=10**6))
    for _ in range(2):
        with pytest.raises(StorageError, match="check the endpoint"):
            storage.read("s3://bucket/file")


@pytest.mark.parametrize("fault", THROTTLING, ids=str)
def test_throttling_is_retried_also_where_the_answer_has_no_body(s3, uri, fault):
    with proxy(s3.meta.endpoint_url, at_first(fault, fault, fault)) as server:
        assert through(server).stat(uri) == S3(Access()).stat(uri)


def test_another_400_is_explained_and_not_retried(s3, uri):
    with (
        proxy(s3.meta.endpoint_url, lambda *_: (400, "ExpiredToken")) as server,
        pytest.raises(StorageError, match="ExpiredToken"),
    ):
        through(server).stat(uri)
    assert [method for method, *_ in server.requests].count("GET") == 1


def test_random_stalls_and_throttling_lose_nothing(s3, bucket):
    with proxy(s3.meta.endpoint_url, random_faults(0.3, seed=0, stalls=True, throttling=THROTTLING)) as server:
        storage = through(server, stall_seconds=0.2)
        for number in range(12):
            assert storage.create(f"s3://{bucket}/{number}", DATA)
            assert storage.read(f"s3://{bucket}/{number}") == DATA
    assert {fault for *_, fault in server.requests} & {*STALLS}
    assert {fault for *_, fault in server.requests} & {*THROTTLING}


@pytest.fixture
def aws_config(uri, tmp_path, monkeypatch):
    """The only place where keys are looked for. It does not exist yet."""
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def test_keys_that_appear_late_are_found(uri, aws_config, monkeypatch):
    keys = "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items())
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: aws_config.write_text(f"[default]\n{keys}"))
    assert S3(Access()).read(uri) == DATA


def test_a_credential_process_that_fails_at_first_is_asked_again(uri, aws_config, tmp_path):
    keys = json.dumps({"Version": 1} | dict(zip(["AccessKeyId", "SecretAccessKey"], KEYS.values(), strict=True)))
    script = tmp_path / "keys.py"
    script.write_text(f"open(__file__, 'w').write({f'print({keys!r})'!r}); raise SystemExit('not yet')")
    aws_config.write_text(f"[default]\ncredential_process = {sys.executable} {script}\n")
    assert S3(Access()).read(uri) == DATA


def test_missing_keys_are_not_waited_for(uri, aws_config, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0)
    with pytest.raises(StorageError, match="no valid keys"):
        S3(Access(retry_seconds=10**6)).read(uri)


@pytest.mark.parametrize(
    "answer", [(403, "AccessDenied"), (403, "ExpiredToken"), (400, "KMS.DisabledException"), (507, "XMinioStorageFull")]
)
def test_an_error_gives_the_reason_of_the_server(s3, uri, answer):
    with proxy(s3.meta.endpoint_url, lambda *_: (*answer, "the server's\n own words")) as server:
        storage = through(server, retry_seconds=0)
        for request in (storage.read, storage.delete, storage.is_folder, lambda uri: storage.write(uri, DATA)):
            with pytest.raises(StorageError, match=f"{answer[0]} {answer[1]}: the server's own words"):
                request(uri)


def test_a_refused_head_request_gives_the_reason_too(s3, uri):
    with (
        proxy(s3.meta.endpoint_url, lambda *_: (403, "AccessDenied", "explicit deny in a policy")) as server,
        pytest.raises(UnavailableError, match="explicit deny in a policy"),
    ):
        through(server).stat(uri)
