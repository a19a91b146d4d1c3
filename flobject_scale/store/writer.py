"""The one writer of a store: it claims, commits, and deletes what no commit lists."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Self

from flobject_scale.errors import FlobjectError, MissingError, StorageError, StoreBusyError, UsageError
from flobject_scale.store import lease, log
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Content, Name, Shard, Source, Trouble
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.legacy import format1
from flobject_scale.store.log import Claim, Record, Run, State
from flobject_scale.store.pages import Row

_SNAPSHOT_EVERY = 100
_LEAST_FOLDED, _FOLDED_SHARE = 10_000, 20  # changes wait in the log until they are this many, and 1 in 20 of all rows
_LISTED_ALWAYS = 10_000  # files; a larger store is searched for leftovers only where there is a reason
_PROBE = "lease/.probe"  # hidden and always the same: one left by a kill is no foreign file, and goes at the next claim


class Writer:
    """A context manager. Nothing is written, not even the claim, until there is something to write."""

    def __init__(self, folder: Folder, command: str = "") -> None:
        self.folder, self.catalogue = folder, Catalogue(folder, log.load(folder))
        self.run: Run | None = None  # recorded as it lets go
        self.when_claimed: Callable[[], None] = lambda: None  # called once, before any of its changes can be seen
        self._command = command
        self._claim: Claim | None = None
        self._has_claimed = False
        self._held: Record | None = None
        self._garbage: set[str] = set()  # paths that its commits have dropped
        self._heart = ExitStack()
        state = self.state
        if not state.length:
            self._refuse_foreign_folder()
        if (other := state.claim) and lease.is_alive(folder, other):
            raise StoreBusyError(
                f"process {other.pid} on {other.host} is writing to {folder.uri}; wait for it to finish, "
                f"or {lease.LAPSE_SECONDS} s after it has stopped"
            )
        self.needs_garbage_collection = (
            bool(state.claim) or state.untidy
        )  # set it to have all folders searched for leftovers
        is_thorough = self.needs_garbage_collection or self._is_small or format1.needs_upgrade(state)
        written = dict(folder.written() if is_thorough else folder.written(["sources", "catalogue"]))
        log.check_end(folder, state, written)
        is_littered = is_thorough and written.keys() - {file.path for file in self.catalogue.files()}
        self._has_leftovers = bool(state.length and (self.needs_garbage_collection or is_littered))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None and (self._has_leftovers or self.run):
            self._claimed()  # there may be nothing to do but record a run, or tidy up after a dead writer or a restore
        with self._heart, suppress(*([FlobjectError] if error else [])):
            if self._claim:
                self._finish(self._claim, has_failed=error is not None)

    @property
    def state(self) -> State:
        return self.catalogue.state

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the store remembers, as they will be after `upgrade`."""
        return format1.settings_of(self.state)

    @property
    def outbox(self) -> Outbox:
        return Outbox(self.folder, self._claimed().number)

    def upgrade(self) -> None:
        """Bring an older store to the present format, in one commit."""
        if format1.needs_upgrade(self.state):
            self._claimed()
            self.needs_garbage_collection = True  # for the features that no shard takes over
            self._append(format1.upgrade(self.folder, self.state), fold=True)

    def commit(
        self,
        add: Iterable[File] = (),
        drop: Iterable[File] = (),
        put: Iterable[Row] = (),
        delete: Iterable[Row] = (),
        **parts: Any,
    ) -> None:
        """Make all of a change to files and rows visible at once. `parts` are further fields of `Record`."""
        self._claimed()
        rows, freed = self.catalogue.record_of(put, delete)
        record = Record(add=list(add), drop=[file.path for file in drop], **parts).then(rows)
        if self._held is None:
            self._append(record, freed)
        else:
            self._held = self._held.then(record)
            self._move_to(self.state.after(record), freed)

    def mark(self, *, damaged: list[str], untidy: bool) -> None:
        """Record what the next writer is to mend, and let go without mending or deleting anything."""
        self._claimed()
        self._append(Record(damaged=damaged, untidy=untidy, release=True))
        self._claim, self._has_leftovers = None, False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Join the commits inside into one. Meanwhile, only this writer sees them."""
        self._claimed()
        if self._held is not None:
            yield
            return
        before, garbage = self.catalogue, self._garbage
        self._held, self._garbage = Record(), set()
        try:
            yield
        finally:
            record, freed = self._held, self._garbage
            self.catalogue, self._garbage, self._held = before, garbage, None
        if record != Record():
            self._append(record, freed)

    @property
    def _is_small(self) -> bool:
        return self.catalogue.total("files") <= _LISTED_ALWAYS

    def _claimed(self) -> Claim:
        if self._claim is None:
            self.folder.storage.check_exclusive(f"{self.folder.uri}/{_PROBE}")
            is_new = not self.state.length
            if not is_new:
                self.when_claimed()  # first, as a kill may come right after the claim
            claim = self._claim = lease.new_claim(self.state.length, self._command)
            self._append(Record(claim=claim, serial=0 if is_new else None))
            self._has_claimed = True
            self._heart.enter_context(lease.beating(self.folder, claim))
            if is_new:
                self.when_claimed()  # only now, as a folder with files and no log is taken for somebody else's
        return self._claim

    def _append(self, record: Record, freed: Iterable[str] = (), *, fold: bool = False) -> None:
        after = self.state.after(record)
        waiting = sum(len(table.changes) for table in after.tables.values())
        stored = sum(table.totals.get("rows", 0) for table in after.tables.values())
        if not record.claim and waiting >= (1 if fold else max(_LEAST_FOLDED, stored // _FOLDED_SHARE)):
            record = self._folded(record, after)
            after = self.state.after(record)
        is_committed = log.append(self.folder, self.state, record)
        if record.claim and (log.recorded_length(self.folder) or 0) > record.claim.number:
            is_committed, self._claim = False, None  # that number was free only because the log has been pruned
        if not is_committed:
            raise StoreBusyError(f"another writer has taken over {self.folder.uri}; what was committed is safe")
        self._move_to(after, freed)
        if record.release or after.length % _SNAPSHOT_EVERY == 0:
            log.snapshot(self.folder, after)
            self._delete_garbage()

    def _folded(self, record: Record, after: State) -> Record:
        """Return the record with all changes to rows, its own too, written into pages."""
        catalogue = Catalogue(self.folder, after)
        kinds = (Source, Name, Trouble, Content, Shard)
        changed = (kind for kind in kinds if kind.place in after.tables and after.tables[kind.place].changes)
        pages = {kind.place: catalogue.table(kind).folded(self.outbox) for kind in changed}
        return record.model_copy(update={"rows": {}, "pages": pages})

    def _move_to(self, state: State, freed: Iterable[str]) -> None:
        # A shard's files are `freed` by the catalogue alone. In an upgrade they leave the log's own list, and stay.
        unlisted = self.state.listed().keys() - state.listed().keys()
        self._garbage |= {*freed, *(path for path in unlisted if not path.startswith(("frames/", "features/")))}
        self.catalogue = Catalogue(self.folder, state)

    def _delete_garbage(self) -> None:
        for path in self._garbage - self.state.listed().keys():
            self.folder.delete(path)
        self._garbage = set()

    def _finish(self, claim: Claim, *, has_failed: bool) -> None:
        if has_failed:  # a commit that seemed to fail may have arrived
            self.catalogue = Catalogue(self.folder, log.load(self.folder))
        if not (self._has_claimed or self._owns(claim)):
            return
        is_ours, is_thorough = (
            self.state.claim == claim,
            self._is_small or (self.needs_garbage_collection and not has_failed),
        )
        with suppress(*[StorageError] * has_failed):  # on a full disk, deleting must come first
            if is_ours and any(table.changes for table in self.state.tables.values()):
                self._append(Record(), fold=True)
            if is_ours:
                log.record_length(self.folder, self.state)
        self._heart.close()
        self._garbage.add(lease.beat_path(claim))
        if is_thorough:
            self.catalogue = Catalogue(self.folder, log.load(self.folder))
            written = {path for path, number in self.folder.written() if number <= claim.number}
            self._garbage = written - {file.path for file in self.catalogue.files()}
        self._delete_garbage()
        if self.state.claim == claim:
            self._append(Record(release=True, run=self.run, untidy=has_failed and not is_thorough))

    def _owns(self, claim: Claim) -> bool:
        """Tell whether it won the race for the claim's number. If not, the files that carry it are another's."""
        with suppress(MissingError):
            return Record.model_validate_json(self.folder.read(log.record_path(claim.number))).claim == claim
        return False

    def _refuse_foreign_folder(self) -> None:
        if self.folder.storage.find([self.folder.uri]):
            raise UsageError(f"{self.folder.uri} is a file; --store takes a folder")
        if next(self.folder.paths(), None) is not None:
            self.catalogue = Catalogue(self.folder, log.load(self.folder))
            if not self.state.length:
                raise UsageError(f"{self.folder.uri} holds other files and is not a store; name a new or empty folder")
