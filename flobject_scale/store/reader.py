"""Reading a store while a writer may be at work."""

from collections.abc import Callable
from typing import TypeVar

from flobject_scale.errors import DamagedStoreError, UsageError
from flobject_scale.store import log
from flobject_scale.store.folder import Folder

Result = TypeVar("Result")


def current_state(folder: Folder) -> log.State:
    state = log.load(folder)
    if not state.length:
        log.check_whole(folder, state)
    if not state.length:
        raise UsageError(f"there is no store at {folder.uri}; make one with `flobject run SOURCE --store {folder.uri}`")
    return state


def consistently(folder: Folder, read: Callable[[log.State], Result]) -> Result:
    """Read from one state. If a file has gone because the store moved on, start again from the newer state."""
    state = current_state(folder)
    while True:
        try:
            return read(state)
        except DamagedStoreError:
            length = state.length
            if log.caught_up(folder, state).length == length:
                raise
