"""A writer's heartbeat. It only decides whether another writer is told to wait; the log alone keeps writers apart."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.repeating import repeating
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import Claim

BEAT_SECONDS = 10
LAPSE_SECONDS = 45  # without a heartbeat, after which a writer counts as dead
_START_TOLERANCE = 2  # seconds by which two readings of one process's start may differ

_given_up: set[Claim] = set()  # by this process, which may have been unable to write their release


def new_claim(number: int, command: str = "") -> Claim:
    """Return this process's claim, to be written as the log record of that number."""
    me = psutil.Process()
    host = socket.gethostname()
    return Claim(
        number=number,
        host=host,
        machine=_machine(),
        pid=me.pid,
        born=_start_time(me),
        time=time.time(),
        command=command,
    )


def is_alive(folder: Folder, claim: Claim) -> bool:
    """Tell whether a claim's writer is still at work: it has a recent heartbeat and, if it is local, a process."""
    if claim.machine == _machine() and (claim in _given_up or not _is_running(claim)):
        return False
    try:
        last_beat = float(folder.read(beat_path(claim)))
    except (MissingError, ValueError):
        last_beat = claim.time
    return abs(time.time() - last_beat) < LAPSE_SECONDS


@contextmanager
def beating(folder: Folder, claim: Claim) -> Iterator[None]:
    """Write a claim's heartbeat from a background thread, for as long as the block lasts."""

    def beat() -> None:
        with suppress(StorageError):  # a failed write is only a missed beat
            folder.write(beat_path(claim), repr(time.time()).encode())

    try:
        with repeating(beat, BEAT_SECONDS):
            yield
    finally:
        _given_up.add(claim)


def beat_path(claim: Claim) -> str:
    """Return the path of a claim's heartbeat. It is named like a data file, so that it is collected like one."""
    return f"lease/c{claim.number:010d}-{0:016x}.txt"


def _machine() -> str:
    """Return the host name with the PID namespace. Containers can share a name, and not see each other's processes."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


def _start_time(process: psutil.Process) -> float:
    """Return when a process started, in seconds after the machine did. Setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()


def _is_running(claim: Claim) -> bool:
    """Tell whether a claim's process exists on this machine, and is not a later one with the same id."""
    try:
        process = psutil.Process(claim.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_start_time(process) - claim.born) < _START_TOLERANCE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
