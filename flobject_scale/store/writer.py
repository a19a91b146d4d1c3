"""The one writer of a store: it claims, commits, and in the end deletes what no commit lists."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Self

from flobject_scale.errors import FlobjectError, StoreBusyError, UsageError
from flobject_scale.store import lease, log
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import FORMAT, Claim, Record, Run

_SNAPSHOT_EVERY = 100


class Writer:
    """A context manager. Nothing is written, not even the claim, until there is something to write."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.state = folder, log.load(folder)
        self.run: Run | None = None  # recorded as it lets go
        self._claim: Claim | None = None
        self._held: Record | None = None
        self._heart = ExitStack()
        written = dict(folder.written())
        log.check_end(folder, self.state, written)
        self._has_leftovers = not self.state.files.keys() >= written.keys()
        if not self.state.length:
            self._refuse_foreign_folder()
        if (other := self.state.claim) and lease.is_alive(folder, other):
            raise StoreBusyError(
                f"process {other.pid} on {other.host} is writing to {folder.uri}; wait for it to finish, "
                f"or {lease.LAPSE_SECONDS} s after it has stopped"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None and self.state.length and (self.state.claim or self._has_leftovers):
            self._claimed()  # there may be nothing to do but tidy up, after a dead writer or a restored backup
        self._heart.close()
        if self._claim:
            with suppress(*([FlobjectError] if error else [])):
                self._finish(self._claim)

    @property
    def outbox(self) -> Outbox:
        return Outbox(self.folder, self._claimed().number)

    def commit(self, add: Iterable[File] = (), drop: Iterable[File] = (), **parts: Any) -> None:
        """Make all of a change visible at once. `parts` are further fields of `Record`."""
        record = Record(format=FORMAT, add=list(add), drop=[file.path for file in drop], **parts)
        self._claimed()
        if self._held is None:
            self._append(record)
            return
        self.state.apply(record)
        self._held = self._held.model_copy(update=parts)
        self._held.add = [file for file in self._held.add if file.path not in record.drop] + record.add
        self._held.drop += record.drop

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Join the commits inside into one. Meanwhile, only this writer sees them."""
        self._claimed()
        if self._held is not None:
            yield
            return
        before = self.state
        self.state, self._held = before.copied(), Record(format=FORMAT)
        try:
            yield
        finally:
            self.state, record, self._held = before, self._held, None
        self._append(record)

    def _claimed(self) -> Claim:
        if self._claim is None:
            # Hidden and always the same, so that one left by a kill is no foreign file, and goes at the next claim.
            self.folder.storage.check_exclusive(f"{self.folder.uri}/lease/.probe")
            claim = lease.new_claim(self.state.length)
            self._claim = claim
            self._append(Record(format=FORMAT, claim=claim))
            self._heart.enter_context(lease.beating(self.folder, claim))
        return self._claim

    def _append(self, record: Record) -> None:
        if not log.append(self.folder, self.state, record):
            raise StoreBusyError(f"another writer has taken over {self.folder.uri}; what was committed is safe")
        if record.release or self.state.length % _SNAPSHOT_EVERY == 0:
            log.snapshot(self.folder, self.state)

    def _finish(self, claim: Claim) -> None:
        # The log is read afresh, because a commit that seemed to fail may have arrived.
        self.state = log.load(self.folder)
        record = self.folder.read(log.record_path(claim.number))
        if Record.model_validate_json(record).claim != claim:
            return  # another writer won the race for this number, and the files that carry it are theirs
        log.record_length(self.folder, self.state)
        for path, number in self.folder.written():
            if number <= claim.number and path not in self.state.files:
                self.folder.delete(path)
        if self.state.claim == claim:
            self._append(Record(format=FORMAT, release=True, run=self.run))

    def _refuse_foreign_folder(self) -> None:
        if self.folder.storage.find([self.folder.uri]):
            raise UsageError(f"{self.folder.uri} is a file; --store takes a folder")
        if next(self.folder.paths(), None) is not None and not log.caught_up(self.folder, self.state).length:
            raise UsageError(f"{self.folder.uri} holds other files and is not a store; name a new or empty folder")
