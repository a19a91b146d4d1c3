import os
import secrets
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from flobject_scale.media.sandbox.decoder import Decoder
from tests.support import emulators
from tests.support import s3 as s3_support
from tests.support.stores import contents, make_corpus, quick_store
from tests.support.streets import few_negatives
from tests.support.traffic import tracked_store

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_index_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOBJECT_INDEX_CACHE", str(tmp_path_factory.mktemp("index-cache")))
        yield


@pytest.fixture
def index_cache(tmp_path, monkeypatch):
    """The folder of the machine's cache of indexes, which does not exist yet."""
    monkeypatch.setenv("FLOBJECT_INDEX_CACHE", str(tmp_path / "index-cache"))
    return tmp_path / "index-cache"


@pytest.fixture(scope="session")
def real_data():
    if "FLOBJECT_DATA" not in os.environ:
        pytest.skip("FLOBJECT_DATA does not name the folder of real data sets")
    return Path(os.environ["FLOBJECT_DATA"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Six short clips. Tests do not change them."""
    return make_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def reference(corpus, tmp_path_factory):
    """A finished store of `corpus`. Tests do not change it."""
    store = quick_store(tmp_path_factory.mktemp("reference"))
    with threadpool_limits(2, "blas"):  # other stores are made with one thread, and must come out the same
        store.run(corpus)
    return store


@pytest.fixture(scope="session")
def expected(reference):
    return contents(reference)


@pytest.fixture
def store(reference, tmp_path):
    """A copy of `reference`."""
    return quick_store(shutil.copytree(reference.folder.uri, tmp_path / "store"))


@pytest.fixture(scope="session")
def tracked(tmp_path_factory):
    """A store in which the film of `traffic.THINGS` has been tracked. Tests do not change it."""
    return tracked_store(tmp_path_factory.mktemp("tracked"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_support.s3_server(tmp_path_factory.mktemp("s3")) as client, pytest.MonkeyPatch.context() as patch:
        for name, value in (s3_support.ENVIRONMENT | {"AWS_ENDPOINT_URL": client.meta.endpoint_url}).items():
            patch.setenv(name, value)
        yield client


@pytest.fixture
def bucket(s3):
    name = f"bucket-{secrets.token_hex(4)}"
    s3.create_bucket(Bucket=name)
    return name


def _emulated(cloud, tmp_path_factory):
    if not emulators.is_installed(cloud):
        pytest.skip(f"needs the emulator for {cloud}://")
    with emulators.emulator(cloud, tmp_path_factory.mktemp(cloud)) as server:
        yield server


@pytest.fixture(scope="session")
def gs(tmp_path_factory):
    yield from _emulated("gs", tmp_path_factory)


@pytest.fixture(scope="session")
def az(tmp_path_factory):
    yield from _emulated("az", tmp_path_factory)


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder or prefix."""
    if request.param in ("gs", "az"):  # for tests that ask for them
        return request.getfixturevalue(request.param).new_bucket(f"bucket-{secrets.token_hex(4)}") + "/place"
    return str(tmp_path / "place") if request.param == "disk" else f"s3://{request.getfixturevalue('bucket')}/place"


@pytest.fixture
def default_threads(monkeypatch):
    """Child processes have as many BLAS and OpenMP threads as a user's would."""
    monkeypatch.delenv("OMP_NUM_THREADS")


@pytest.fixture
def quick_detectors():
    with few_negatives():
        yield


@pytest.fixture
def decoded(monkeypatch):
    """An entry for each request to the decoder."""
    jobs, ask = [], Decoder._ask
    monkeypatch.setattr(Decoder, "_ask", lambda self, job, *more: jobs.append(job) or ask(self, job, *more))
    return jobs
