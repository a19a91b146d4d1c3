"""One export at a time in a folder. The lock is a numbered claim, which lapses as a store's lease does."""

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
    announced = None
    while True:
        numbers = _numbers(folder)
        if holder := _live_claim(folder, numbers):
            if holder != announced:
                progress.note(f"export: waiting for process {holder.pid} on {holder.host}, which has this folder")
            announced = holder
        elif claim := _try_claim(folder, max(numbers, default=0) + 1):
            return claim
        time.sleep(random.uniform(0, _POLL_SECONDS))


def _try_claim(folder: Folder, number: int) -> Claim | None:
    claim = lease.new_claim(number)
    if not folder.create(_path(number), claim.model_dump_json().encode()):
        return None
    # Numbers are used again after a release, so a rival with an older listing may have taken another.
    others = [other for other in _numbers(folder) if other != number]
    if _live_claim(folder, others):
        _delete(folder, claim)
        return None
    for other in others:
        if (dead := _read(folder, other)) and not lease.is_alive(folder, dead):
            _delete(folder, dead)
    return claim


def _live_claim(folder: Folder, numbers: list[int]) -> Claim | None:
    claims = (_read(folder, number) for number in numbers)
    return next((claim for claim in claims if claim and lease.is_alive(folder, claim)), None)


def _numbers(folder: Folder) -> list[int]:
    return [int(name[1]) for path in folder.paths("lease") if (name := _CLAIM.fullmatch(path))]


def _read(folder: Folder, number: int) -> Claim | None:
    with suppress(MissingError, ValidationError):
        return Claim.model_validate_json(folder.read(_path(number)))
    return None


def _delete(folder: Folder, claim: Claim) -> None:
    folder.delete(lease.beat_path(claim))  # first, or the next claim of this number would have a stale beat
    folder.delete(_path(claim.number))


def _path(number: int) -> str:
    return f"lease/{number}.json"
