"""Reading a store while a writer may be at work."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

from flobject_scale.errors import DamagedStoreError, FlobjectError, MissingError, UsageError
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.store import log
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.legacy import format1
from flobject_scale.store.weight_files import offer, stored_weights

Result = TypeVar("Result")


class _Known(NamedTuple):
    """What a reader saw at its last call."""

    catalogue: Catalogue
    state: log.State  # as the log has it, before any upgrade in memory
    last_record: bytes | None


class Reader:
    """Follows the log, so that a question costs two small reads however large the store is. Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: _Known | None = None

    def catalogue(self) -> Catalogue:
        """Return the catalogue of the newest commit. That object never changes afterwards.

        If the log has not grown since the last call, the same catalogue is returned. If it has, only the new records
        are read. The log is loaded afresh if the last record seen has been pruned or replaced.
        """
        known = self._known
        next_record = self._record(known.state.length) if known else None
        # The log is pruned from its start, so while the last known record is there, so are the ones after it.
        # It is compared, because the folder may hold another store by now.
        if known and known.last_record and self._record(known.state.length - 1) == known.last_record:
            if next_record is None:
                return known.catalogue
            state = log.caught_up(self._folder, known.state)
        else:
            state = log.load(self._folder)
        if not state.length:
            uri = self._folder.uri
            raise UsageError(f"there is no store at {uri}; make one with `flobject run SOURCE --store {uri}`")
        catalogue = Catalogue(self._folder, format1.as_current(self._folder, state))
        offer(*stored_weights(self._folder, state))
        # A claim can outlast the pruning of the records after it, so it cannot serve as the last record in that test.
        ends_with_claim = state.claim and state.claim.number == state.length - 1
        self._known = _Known(catalogue, state, None if ends_with_claim else self._record(state.length - 1))
        return catalogue

    def state(self) -> log.State:
        return self.catalogue().state

    def consistently(self, read: Callable[[Catalogue], Result]) -> Result:
        """Read from one commit. If a file has gone because the store moved on, start again from the newer one."""
        catalogue = self.catalogue()
        while True:
            try:
                return read(catalogue)
            except DamagedStoreError:
                newest = self.catalogue()
                if newest.state.length == catalogue.state.length:
                    raise
                catalogue = newest

    def optimistically(self, read: Callable[[Catalogue], Result]) -> Result:
        """Like `consistently`, for a short read in a bucket: look for a newer commit meanwhile, and not beforehand.

        If there is one, the result is discarded and that commit is read.
        """
        known = self._known
        if known and is_in_bucket(self._folder.uri):
            with ThreadPoolExecutor(1) as thread:
                newest = thread.submit(self.catalogue)
                try:
                    result = read(known.catalogue)
                    if newest.result() is known.catalogue:
                        return result
                except DamagedStoreError:
                    pass  # the store may have moved on since that look
                except FlobjectError:
                    if newest.result() is known.catalogue:
                        raise
        return self.consistently(read)

    def _record(self, number: int) -> bytes | None:
        """Return the bytes of a log record, or None if it does not exist."""
        with suppress(MissingError):
            return self._folder.read(log.record_path(number))
        return None


def stored_files(catalogue: Catalogue) -> dict[str, Blob]:
    """Return every file that a reader's catalogue needs in the store's folder, by path."""
    return {file.path: file for file in catalogue.files()} | format1.files_before_upgrade(catalogue)
