"""Reading a store while a writer may be at work."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from flobject_scale.errors import DamagedStoreError, MissingError, UsageError
from flobject_scale.store import log
from flobject_scale.store.folder import Folder

Result = TypeVar("Result")


def current_state(folder: Folder) -> log.State:
    state = log.load(folder)
    if not state.length:
        raise UsageError(f"there is no store at {folder.uri}; make one with `flobject run SOURCE --store {folder.uri}`")
    return state


class Reader:
    """Follows the log, so that a question costs two small reads however large the store is. Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: tuple[log.State, bytes | None] | None = None

    def state(self) -> log.State:
        """The newest. It is never changed afterwards."""
        # The last record is compared, because the folder may hold another store by now.
        if self._known and self._known[1] and self._record(self._known[0].length - 1) == self._known[1]:
            state = self._known[0]
            if self._record(state.length) is None:
                return state
            state = log.caught_up(self._folder, state.copied())
        else:
            state = current_state(self._folder)
        self._known = state, self._record(state.length - 1)
        return state

    def consistently(self, read: Callable[[log.State], Result]) -> Result:
        """Read from one state. If a file has gone because the store moved on, start again from the newer state."""
        state = self.state()
        while True:
            try:
                return read(state)
            except DamagedStoreError:
                length, state = state.length, self.state()
                if state.length == length:
                    raise

    def _record(self, number: int) -> bytes | None:
        with suppress(MissingError):
            return self._folder.read(log.record_path(number))
        return None
