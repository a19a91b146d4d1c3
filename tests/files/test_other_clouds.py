"""GCS and Azure keep the promises that S3 keeps. `test_storage.py` has those that a disk keeps too."""

import gzip
import json
import random
import secrets
import sys
import traceback
from contextlib import contextmanager
from functools import partial

import pytest

from flobject_scale.errors import MissingError, StorageError, UnavailableError, UsageError
from flobject_scale.files import bucket as bucket_module
from flobject_scale.files import retries, storage
from flobject_scale.files.clouds import cloud_of
from flobject_scale.files.key_ranges import in_ranges
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.settings import Access
from tests.support.emulators import AZURE_ACCOUNT, AZURE_KEY, azure_connection, upload
from tests.support.films import scenery
from tests.support.s3 import STALLS, at_first, free_port, proxy, random_faults
from tests.support.stores import quick_store

DATA = random.Random(0).randbytes(1000)
PART = 5 * 2**20
LARGE = DATA * 11_000


def only(cloud):
    return pytest.mark.parametrize("server", [cloud], indirect=True)


@pytest.fixture(params=["gs", "az"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def uri(server):
    """A file in a new bucket."""
    uri = server.new_bucket(f"bucket-{secrets.token_hex(4)}") + "/file"
    storage_for(uri, Access()).write(uri, DATA)
    return uri


def new_client(uri, **settings):
    """A client that reads the variables anew."""
    return storage._cloud_storage.__wrapped__(cloud_of(uri), Access(**settings))


@pytest.fixture
def through(server, uri, monkeypatch):
    """Gives a new client whose requests meet faults."""

    @contextmanager
    def client(fault, dialect=None, **settings):
        with proxy(server.url, fault, dialect) as relay:
            for name, value in server.variables(relay.url).items():
                monkeypatch.setenv(name, value)
            yield new_client(uri, **settings)

    return client


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0)


def test_a_doubled_slash_is_part_of_a_name(uri):
    client = storage_for(uri, Access())
    client.write(f"{uri}s/a//b", b"x")
    assert [(file.uri, client.read(file.uri)) for file in client.walk(f"{uri}s")] == [(f"{uri}s/a//b", b"x")]


@pytest.mark.parametrize("is_flat", [False, True])
def test_pages_follow_each_other(uri, is_flat):
    client = storage_for(uri, Access())
    uris = [f"{uri}s/{number:02d}" for number in range(24)]
    for each in uris:
        client.write(each, b"x")
    assert [file.uri for file in client._list(f"{uri}s", is_flat=is_flat, size=2)] == uris
    fetch = partial(client._page, f"{uri}s", is_flat=is_flat, size=2)
    assert [file.uri for file in in_ranges(fetch, f"{uri}s/")] == uris


def test_the_probe_accepts_the_server_and_leaves_nothing(uri):
    client = storage_for(uri, Access())
    client.check_exclusive(f"{uri}s/probe")
    assert not client.is_folder(f"{uri}s")


def test_the_probe_refuses_a_server_that_ignores_the_condition(uri, monkeypatch):
    client = new_client(uri)
    put = client._put
    monkeypatch.setattr(client, "_put", lambda uri, data, _: put(uri, data, is_exclusive=False))
    with pytest.raises(StorageError, match=f"does not honour {client.condition}"):
        client.check_exclusive(f"{uri}s/probe")


def test_random_faults_lose_nothing(through, uri):
    with through(random_faults(0.3, seed=0, throttling=[(429, "TooManyRequests")])) as client:
        for number in range(8):
            assert client.create(f"{uri}s/{number}", DATA)
            assert client.read(f"{uri}s/{number}") == DATA
            assert len(list(client.walk(f"{uri}s"))) == number + 1


def test_a_body_that_is_cut_short_is_not_taken_for_the_file(through, uri):
    with through(at_first("cut answer")) as client:
        assert client.read(uri, 10, 900) == DATA[10:900]


def test_a_commit_whose_answer_was_lost_still_counts(through, uri):
    with through(at_first("drop answer")) as client:
        assert client.create(f"{uri}2", DATA)


@pytest.mark.parametrize("stall", STALLS)
def test_a_stalled_read_is_retried(through, uri, stall):
    with through(at_first(stall), stall_seconds=0.2) as client:
        assert client.read(uri) == DATA


def test_a_stalled_upload_is_retried(through, uri):
    with through(at_first("stall upload"), stall_seconds=0.3) as client:
        assert client.create(f"{uri}2", DATA)


@only("az")  # both clouds send through one kind of session
def test_a_slow_upload_is_not_cut_off(through, uri):
    with through(at_first("slow"), stall_seconds=1.6, retry_seconds=0) as client:
        assert client.create(f"{uri}2", DATA * 40_000)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stall request", "stalled"),
        ("drop request", "check the endpoint"),
        ((503, "ServerBusy", "its own words"), "503 ServerBusy: its own words"),
        ((401, "required"), "no valid keys"),
    ],
    ids=str,
)
def test_a_lasting_fault_is_never_blamed_on_the_file(through, uri, fault, message):
    with through(lambda *_: fault, stall_seconds=0.2, retry_seconds=0) as client:
        for request in (lambda: client.read(uri), lambda: client.absent([uri]), lambda: client.create(f"{uri}2", DATA)):
            with pytest.raises(StorageError, match=message) as raised:
                request()
            assert not isinstance(raised.value, UnavailableError)


@pytest.mark.parametrize(
    ("server", "fault", "message"),
    [
        ("gs", (403, "forbidden"), "denied"),
        ("az", (403, "AuthorizationPermissionMismatch"), "denied"),
        ("az", (409, "BlobArchived"), "archived"),
    ],
    indirect=["server"],
)
def test_a_forbidden_file_is_unavailable_and_not_absent(through, uri, fault, message):
    with through(lambda *_: fault) as client:
        for request in (client.read, client.stat):
            with pytest.raises(UnavailableError, match=message):
                request(uri)
        assert not client.absent([uri])


def test_files_of_a_bucket_that_is_not_there_are_not_absent(uri):
    with pytest.raises(StorageError, match="there is no bucket"):
        storage_for(uri, Access()).absent([uri.replace("bucket-", "other-")])


def test_a_large_file_outlasts_lost_answers_and_is_created_once(through, uri, monkeypatch):
    monkeypatch.setattr(bucket_module, "_PART_BYTES", PART)
    with through(at_first(None, "drop answer", None, "drop request", None, "drop answer")) as client:
        assert client.create(f"{uri}2", LARGE)
        assert not client.create(f"{uri}2", LARGE[1:])
        assert client.read(f"{uri}2") == LARGE


def test_a_large_file_that_fails_leaves_the_old_one(through, uri, monkeypatch):
    monkeypatch.setattr(bucket_module, "_PART_BYTES", PART)
    with through(at_first(None, None, (400, "invalid"))) as client, pytest.raises(StorageError, match="refused"):
        client.write(uri, LARGE)
    assert storage_for(uri, Access()).read(uri) == DATA


@only("az")
def test_a_compressed_blob_is_read_as_it_is_stored(uri):
    from azure.storage.blob import ContentSettings

    client = storage_for(uri, Access())
    packed = gzip.compress(DATA)
    blob = client._client.get_blob_client(*uri.split("/")[2:])
    blob.upload_blob(packed, overwrite=True, content_settings=ContentSettings(content_encoding="gzip"))
    assert client.read(uri) == packed


@only("az")
def test_a_directory_of_a_hierarchical_account_is_no_file(uri):
    client = storage_for(uri, Access())
    container = uri.split("/")[2]
    client._client.get_blob_client(container, "films").upload_blob(b"", metadata={"hdi_isfolder": "true"})
    assert [file.uri for file in client.walk(f"az://{container}")] == [uri]
    with pytest.raises(MissingError):
        client.stat(f"az://{container}/films")


@pytest.fixture
def azure_variables(server, uri, monkeypatch):
    """The account is named as for the `az` command, with no key."""
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", f"{server.url}/{AZURE_ACCOUNT}")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")  # and so never a metadata server
    return monkeypatch


def signature():
    from azure.storage.blob import generate_account_sas

    return generate_account_sas(AZURE_ACCOUNT, AZURE_KEY, "sco", "rl", "2100-01-01T00:00:00Z")


@only("az")
@pytest.mark.parametrize("name", ["AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"])
def test_the_variables_of_the_az_command_are_used(uri, azure_variables, name):
    azure_variables.setenv(name, AZURE_KEY if name == "AZURE_STORAGE_KEY" else signature())
    assert new_client(uri).read(uri) == DATA


@only("az")
def test_no_traceback_shows_a_signature(uri, azure_variables, impatient):
    token = signature()
    azure_variables.setenv("AZURE_STORAGE_SAS_TOKEN", token)
    azure_variables.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", f"http://127.0.0.1:{free_port()}/{AZURE_ACCOUNT}")
    with pytest.raises(StorageError, match="check the endpoint") as raised:
        new_client(uri).read(uri)
    assert token.partition("sig=")[2][:20] not in "".join(traceback.format_exception(raised.value))


@only("az")
def test_another_account_is_not_given_these_keys(uri, azure_variables):
    azure_variables.setenv("AZURE_STORAGE_SAS_TOKEN", signature())
    assert new_client(uri, azure_account="other")._client.url == "https://other.blob.core.windows.net/"


@only("az")
def test_no_identity_is_a_clear_error(uri, azure_variables, impatient):
    azure_variables.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", f"https://127.0.0.1:{free_port()}/{AZURE_ACCOUNT}")
    with pytest.raises(StorageError, match=r"no valid keys.*az login"):
        new_client(uri).read(uri)


@only("az")
def test_a_wrong_key_is_not_blamed_on_the_file(server, uri, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(server.url, key="d3Jvbmc="))
    with pytest.raises(StorageError, match="no valid keys"):
        new_client(uri).find([uri])


@pytest.fixture
def google_keys(uri, tmp_path, monkeypatch):
    """The only place where keys are looked for. It does not exist yet."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "keys.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "payer")
    return tmp_path / "keys.json"


@only("gs")
def test_googles_default_credentials_sign_requests_and_name_the_payer(server, uri, google_keys, monkeypatch):
    user = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    google_keys.write_text(json.dumps(user | {"token": "sesame", "expiry": "2100-01-01T00:00:00Z"}))  # needs no refresh
    tokens = []

    def note_token(_, headers):
        tokens.append(headers["authorization"])

    with proxy(server.url, dialect=note_token) as relay:
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", relay.url)
        new_client(uri, requester_pays=True).read(uri)
    assert tokens == ["Bearer sesame"]
    assert "userProject=payer" in relay.requests[0][1]


@only("gs")
def test_no_google_credentials_are_a_clear_error(uri, google_keys, impatient):
    with pytest.raises(StorageError, match=r"no valid keys.*gcloud auth"):
        new_client(uri).read(uri)


@pytest.mark.parametrize(("scheme", "extra", "library"), [("gs", "gcs", "google.auth"), ("az", "azure", "azure.core")])
def test_a_missing_extra_is_named_with_its_install_command(monkeypatch, scheme, extra, library):
    monkeypatch.delitem(sys.modules, f"flobject_scale.files.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(StorageError, match=rf'pip install ".\[{extra}\]"'):
        new_client(f"{scheme}://bucket")


@pytest.mark.parametrize(
    "address", ["az://c/a?sv=1&sig=secret", "https://a.example/c?sig=secret", "gs://me:secret@b/a", "az://secret@c/a"]
)
def test_an_address_with_a_key_is_refused_and_not_repeated(address):
    with pytest.raises(UsageError) as raised:
        absolute(address)
    assert "secret" not in str(raised.value)


def hits_of(store):
    return [(hit.source.rpartition("/")[2], hit.time, hit.score) for hit in store.search(scenery(2))]


@pytest.mark.parametrize(("first", "second"), [("gs", "az"), ("az", "gs")])
def test_the_main_job_runs_from_one_cloud_to_another(request, first, second, corpus, reference):
    source = upload(corpus, request.getfixturevalue(first).new_bucket("films") + "/a b")
    target = request.getfixturevalue(second).new_bucket("stores")
    store = quick_store(f"{target}/main")
    store.run(source)
    assert hits_of(store) == hits_of(reference)
    store.export_clips(f"{target}/clips", sources=[f"{source}/clip0.mp4"])
    assert any(file.uri.endswith(".mp4") for file in store.folder.storage.walk(f"{target}/clips"))
