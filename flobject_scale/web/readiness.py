"""Whether the server can read its store."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress
from flobject_scale.store.reader import Reader

_FRESH_SECONDS = 1  # for which a check's result is given again
_PATIENCE_SECONDS = 4  # less than a probe waits


class StoreCheck(NamedTuple):
    problem: str  # why the store cannot be read; empty if it can
    frames: int = 0


class Readiness:
    """Reads the store's log on request. Only the event loop calls it.

    The probe needs no token, so all who ask at once share one check. That has a thread of its own: a server with full
    queues is busy, not broken, and taking it out of service would only overload the others.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._thread = ThreadPoolExecutor(1)
        self._latest: asyncio.Future[StoreCheck] | None = None
        self._last_read = StoreCheck("")  # the result of the last read that ended
        self._read_at = -math.inf
        self._logged_problem = ""

    async def check(self) -> StoreCheck:
        """Return the result of a recent check. A change is logged."""
        if self._latest is None or (self._latest.done() and time.monotonic() > self._read_at + _FRESH_SECONDS):
            self._latest = asyncio.wrap_future(self._thread.submit(self._read))
        try:
            result = await asyncio.wait_for(asyncio.shield(self._latest), _PATIENCE_SECONDS)
        except TimeoutError:  # a bucket that is down fails only after its retries, so an earlier read knows the cause
            result = StoreCheck(self._last_read.problem or f"the store has not answered in {_PATIENCE_SECONDS} s")
        if result.problem != self._logged_problem:
            self._logged_problem = result.problem
            Progress().note(f"warning: not ready: {result.problem}" if result.problem else "ready again")
        return result

    def _read(self) -> StoreCheck:
        try:
            self._last_read = StoreCheck("", self._reader.catalogue().total("frames"))
        except (FlobjectError, OSError) as error:
            self._last_read = StoreCheck(str(error))
        self._read_at = time.monotonic()
        return self._last_read
