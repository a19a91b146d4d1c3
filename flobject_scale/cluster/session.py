"""Joining a Ray cluster, or starting a private one that never leaves this machine."""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.files.room import writing_in

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory, films included
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
    "RAY_AUTH_MODE": "token",
    # Ray would start an idle process for each core, which our workers cannot use, as they have a runtime environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_TOKEN = secrets.token_hex(32)  # one for the process, because Ray keeps the first that it sees
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOG_BYTES = 10**7  # with no room for its logs, Ray only says that its start timed out
_MAX_SOCKET_FOLDER = 35  # Ray adds about 65 characters, and a socket's path may have 103
_FOLDER_NAME_LENGTH = 11  # a slash, "fl", and the eight characters that `mkdtemp` adds


@contextmanager
def session(address: str | None, cpus: int | None) -> Iterator[bool]:
    """Connect to Ray for the block, and yield whether it is an embedded one.

    The first choice is a Ray that the program has started, and the second the cluster at `address` or around this job.
    Otherwise a private one is started, with that many CPUs.
    """
    if _is_connected():
        yield False
    elif not would_embed(address):
        with environment(_ALWAYS), _notices_on_stderr(), _joined(address or "auto"):
            yield False
    else:
        with environment(_ALWAYS | _EMBEDDED | {"RAY_AUTH_TOKEN": _TOKEN}), _notices_on_stderr(), _embedded(cpus):
            yield True


def would_embed(address: str | None) -> bool:
    """Tell whether `session` would start a private Ray, as there is no cluster to use."""
    return not (address or _is_connected() or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ)


def _is_connected() -> bool:
    """Tell whether this process is connected to Ray already, without importing it."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _notices_on_stderr() -> AbstractContextManager[Any]:
    """Send Ray's notices, such as of a lost node, to stderr. On stdout they would spoil the results."""
    return redirect_stdout(sys.stderr)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    """Join the cluster at an address for the block."""
    if address.lower().startswith(("http:", "https:")):
        raise UsageError(f"that is a dashboard's address; use it with `flobject submit --address {address} -- ...`")
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FlobjectError(f"cannot join Ray at {address}: {reason}; check the address and RAY_AUTH_TOKEN") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded(cpus: int | None) -> Iterator[None]:
    """Run a private Ray for the block. A janitor process ends what is left of it, even if this one is killed."""
    import ray
    from ray._private import ray_constants

    folder = _make_ray_folder()
    script = str(Path(__file__).with_name("janitor.py"))
    janitor = subprocess.Popen([sys.executable, "-P", script, folder, str(os.getpid())], stdin=subprocess.PIPE)
    real_home = str(Path.home())
    clusters_allowed = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray reads its variable only at import, which may have been earlier
    try:
        # Ray starts with the folder as its home, where a file stops it from asking cloud metadata services where it
        # runs. The workers get the real home back.
        with environment({"HOME": folder}):
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=128 * 2**20,  # only receipts and count tables pass through it
                runtime_env={"env_vars": {"HOME": real_home}},
                _temp_dir=folder,
                **_QUIET,
            )
        yield
    finally:
        ray.shutdown()
        ray_constants.ENABLE_RAY_CLUSTER = clusters_allowed
        janitor.communicate()  # closes its stdin, which tells it to clean up


def _make_ray_folder() -> str:
    """Make a temporary folder for an embedded Ray's sockets, logs and home, and return its path."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(parent) + _FOLDER_NAME_LENGTH > _MAX_SOCKET_FOLDER:  # Ray's socket paths would be too long
        parent = "/tmp"
    with writing_in(parent, "RAY_TMPDIR", _LOG_BYTES):
        folder = tempfile.mkdtemp(prefix="fl", dir=parent)
        # A head asks three cloud metadata services where it runs, unless it finds this file in its home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return folder


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and then put them back as they were."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
