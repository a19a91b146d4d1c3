"""Signs of life of a writer. They only decide who is asked to wait; the log alone keeps writers apart."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import Claim

BEAT_SECONDS = 10
LAPSE_SECONDS = 45

_given_up: set[Claim] = set()  # by this process, which may have been unable to write their release


def new_claim(number: int, command: str = "") -> Claim:
    me = psutil.Process()
    host = socket.gethostname()
    return Claim(
        number=number, host=host, machine=_machine(), pid=me.pid, born=_birth(me), time=time.time(), command=command
    )


def is_alive(folder: Folder, claim: Claim) -> bool:
    if claim.machine == _machine() and (claim in _given_up or not _is_running(claim)):
        return False
    try:
        last_beat = float(folder.read(beat_path(claim)))
    except (MissingError, ValueError):
        last_beat = claim.time
    return abs(time.time() - last_beat) < LAPSE_SECONDS


@contextmanager
def beating(folder: Folder, claim: Claim) -> Iterator[None]:
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(BEAT_SECONDS):
            with suppress(StorageError):
                folder.write(beat_path(claim), repr(time.time()).encode())

    thread = threading.Thread(target=beat, name="flobject-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        _given_up.add(claim)


def beat_path(claim: Claim) -> str:
    return f"lease/c{claim.number:010d}-{0:016x}.txt"


def _machine() -> str:
    """Containers can share a host name, and still not see each other's processes."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


def _birth(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _is_running(claim: Claim) -> bool:
    try:
        process = psutil.Process(claim.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_birth(process) - claim.born) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
