"""One export at a time in a folder. The lock is a numbered claim file, which lapses unless its heartbeat goes on."""

import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pydantic import ValidationError

from flobject_scale.errors import MissingError, StorageError, StoreBusyError
from flobject_scale.progress import Progress
from flobject_scale.store import lease
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import Claim

_CLAIM = re.compile(r"lease/(\d+)\.json")
_POLL_SECONDS = 0.5


@contextmanager
def locked(folder: Folder, progress: Progress) -> Iterator[Callable[[], None]]:
    """Wait for the lock, and hold it for the block. The block gets a function that raises if it has been lost."""
    claim = _acquire(folder, progress)

    def check() -> None:
        if _read(folder, claim.number) != claim:
            raise StoreBusyError("another export took over the folder while this one was paused; run it again")

    try:
        with lease.beating(folder, claim):
            yield check
    finally:
        with suppress(StorageError, StoreBusyError):  # a claim that is left behind lapses
            check()
            _delete(folder, claim)


def _acquire(folder: Folder, progress: Progress) -> Claim:
    """Wait until no live export has a claim on the folder, and return a new claim. Say once who is waited for."""
    announced = None
    while True:
        numbers = _claim_numbers(folder)
        holder = _live_claim(folder, numbers)
        if holder:
            if holder != announced:
                progress.note(f"export: waiting for process {holder.pid} on {holder.host}, which has this folder")
            announced = holder
        else:
            claim = _try_claim(folder, max(numbers, default=0) + 1)
            if claim:
                return claim
        time.sleep(random.uniform(0, _POLL_SECONDS))


def _try_claim(folder: Folder, number: int) -> Claim | None:
    """Create the claim of that number, and clear away dead ones. Return None if another export got in first."""
    claim = lease.new_claim(number)
    if not folder.create(_path(number), claim.model_dump_json().encode()):
        return None
    # A rival that listed the claims at another moment may have created one with a different number. If so, give way.
    others = [other for other in _claim_numbers(folder) if other != number]
    if _live_claim(folder, others):
        _delete(folder, claim)
        return None
    for other in others:
        other_claim = _read(folder, other)
        if other_claim and not lease.is_alive(folder, other_claim):
            _delete(folder, other_claim)
    return claim


def _live_claim(folder: Folder, numbers: list[int]) -> Claim | None:
    """Return the first of the numbered claims whose export is still running, if any is."""
    claims = (_read(folder, number) for number in numbers)
    return next((claim for claim in claims if claim and lease.is_alive(folder, claim)), None)


def _claim_numbers(folder: Folder) -> list[int]:
    """Return the numbers of the claim files in the folder."""
    matches = map(_CLAIM.fullmatch, folder.paths("lease"))
    return [int(match[1]) for match in matches if match]


def _read(folder: Folder, number: int) -> Claim | None:
    """Read a claim, or return None if its file is missing or damaged."""
    with suppress(MissingError, ValidationError):
        return Claim.model_validate_json(folder.read(_path(number)))
    return None


def _delete(folder: Folder, claim: Claim) -> None:
    """Delete a claim's heartbeat and its file."""
    folder.delete(lease.beat_path(claim))  # first, or the next claim of this number would have a stale beat
    folder.delete(_path(claim.number))


def _path(number: int) -> str:
    """Return the path of a claim's file."""
    return f"lease/{number}.json"
