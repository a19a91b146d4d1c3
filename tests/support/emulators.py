"""A server on loopback for each cloud, behind one interface. Clients get an address and keys, so look for none."""

import base64
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tenacity import Retrying, stop_after_delay, wait_fixed

from flobject_scale.files.overlap import overlapped
from flobject_scale.files.storage import storage_for
from flobject_scale.settings import Access
from tests.support import s3

AZURE_ACCOUNT = "testaccount"
AZURE_KEY = base64.b64encode(b"test-password").decode()


class Emulator(NamedTuple):
    url: str
    variables: Callable[[str], dict]  # that point a client at this URL, or at a proxy's
    new_bucket: Callable[[str], str]  # returns its URI


def is_installed(cloud):
    if cloud == "az":
        return bool(shutil.which("azurite-blob") and find_spec("azure"))
    return cloud == "s3" or bool(find_spec("gcp_storage_emulator"))


def upload(folder, uri):
    """Copy a folder's files to any cloud."""
    storage = storage_for(uri, Access())
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    overlapped(lambda path: storage.write(f"{uri}/{path.relative_to(folder)}", path.read_bytes()), files)
    return uri


@contextmanager
def serving(command, port, folder, **variables):
    """Run a server for the length of the block, and yield its URL once it listens."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, cwd=folder, env=os.environ | variables, **quiet)
    try:
        connect = Retrying(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)
        connect(socket.create_connection, ("127.0.0.1", port)).close()
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


@contextmanager
def _s3(folder):
    with s3.s3_server(folder) as client:

        def new_bucket(name):
            client.create_bucket(Bucket=name)
            return f"s3://{name}"

        yield Emulator(client.meta.endpoint_url, lambda url: s3.ENVIRONMENT | {"AWS_ENDPOINT_URL": url}, new_bucket)


@contextmanager
def _gcs(folder):
    import requests

    port = s3.free_port()
    with serving([sys.executable, "-P", Path(__file__).with_name("gcs_emulator.py"), str(port)], port, folder) as url:

        def new_bucket(name):
            requests.post(f"{url}/storage/v1/b", json={"name": name}, timeout=60).raise_for_status()
            return f"gs://{name}"

        yield Emulator(url, lambda url: {"STORAGE_EMULATOR_HOST": url}, new_bucket)


def azure_connection(url, key=AZURE_KEY):
    return f"AccountName={AZURE_ACCOUNT};AccountKey={key};BlobEndpoint={url}/{AZURE_ACCOUNT}"


@contextmanager
def _azure(folder):
    from azure.storage.blob import BlobServiceClient

    port = s3.free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with serving(command, port, folder, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}") as url:

        def new_bucket(name):
            BlobServiceClient.from_connection_string(azure_connection(url)).create_container(name)
            return f"az://{name}"

        yield Emulator(url, lambda url: {"AZURE_STORAGE_CONNECTION_STRING": azure_connection(url)}, new_bucket)


@contextmanager
def emulator(cloud, folder):
    """Serve "s3", "gs" or "az", and point this process and its children at it."""
    start = {"s3": _s3, "gs": _gcs, "az": _azure}[cloud]
    with start(folder) as server, mock.patch.dict(os.environ, server.variables(server.url)):
        yield server
