"""The one writer of a store: it claims, commits, and deletes what no commit lists."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Self

from flobject_scale import metrics
from flobject_scale.errors import FlobjectError, MissingError, StorageError, StoreBusyError, UsageError
from flobject_scale.store import lease, log
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Content, Name, Shard, Source, TroubledName
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.legacy import format1
from flobject_scale.store.log import Claim, Record, Run, State
from flobject_scale.store.pages import CatalogueRow

_SNAPSHOT_EVERY = 100  # records
_FEW_RECORDS = 16
# Changed rows wait in the log until they are this many, and also one in so many of all rows. Then they go into pages.
_LEAST_PENDING_ROWS = 10_000
_ROWS_A_PENDING_ROW = 8
_LISTED_ALWAYS = 10_000  # files; a larger store is searched for leftovers only where there is a reason
_PROBE = "lease/.probe"  # hidden and always the same: one left by a kill is no foreign file, and goes at the next claim


class Writer:
    """A context manager. Nothing is written, not even the claim, until there is something to write."""

    def __init__(self, folder: Folder, command: str = "") -> None:
        """Load the store. Raises if the folder is somebody else's, or another writer is at work."""
        self.folder = folder
        self.catalogue = Catalogue(folder, log.load(folder))
        self.run: Run | None = None  # recorded with the release
        self.when_claimed: Callable[[], None] = lambda: None  # called once, before any of its changes can be seen
        self._command = command
        self._claim: Claim | None = None
        self._is_claim_committed = False
        self._transaction: Record | None = None  # the commits so far of the open transaction
        self._garbage: set[str] = set()  # paths that its commits have dropped
        self._spared: set[str] = set()  # paths that are not deleted before the release
        self._heartbeat = ExitStack()
        state = self.state
        self._snapshot_length = state.length
        if not state.length:
            self._refuse_foreign_folder()
        if state.claim and lease.is_alive(folder, state.claim):
            raise StoreBusyError(
                f"process {state.claim.pid} on {state.claim.host} is writing to {folder.uri}; wait for it to finish, "
                f"or {lease.LAPSE_SECONDS} s after it has stopped"
            )
        # Set this to have all folders searched for unlisted files at the end. A dead writer may have left some.
        self.needs_garbage_collection = bool(state.claim) or state.untidy
        self._has_leftovers = self._check_files(state)

    def _check_files(self, state: State) -> bool:
        """List the store's files, and return whether there may be leftovers: files that no commit lists.

        Raises if the files show that the log has lost records. Unless the store is small, in an old format or known to
        need garbage collection, only the catalogue's folders are listed.
        """
        lists_all = self.needs_garbage_collection or self._is_small or format1.needs_upgrade(state)
        written = dict(self.folder.written() if lists_all else self.folder.written(["sources", "catalogue"]))
        log.check_end(self.folder, state, written)
        has_unlisted = lists_all and bool(written.keys() - self._listed_paths())
        return state.length > 0 and (self.needs_garbage_collection or has_unlisted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        """Release the claim, if there is one. After an error, a failure to do so must not hide that error."""
        if error is None and (self._has_leftovers or self.run):
            self._ensure_claim()  # there may be nothing to do but record a run, or clean up after a dead writer
        with self._heartbeat:
            if self._claim:
                try:
                    self._release(self._claim, has_failed=error is not None)
                except FlobjectError:
                    if error is None:
                        raise

    @property
    def state(self) -> State:
        return self.catalogue.state

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the store remembers, as they will be after `upgrade`."""
        return format1.settings_of(self.state)

    @property
    def outbox(self) -> Outbox:
        """Where this writer's new files go. Asking for it claims the store."""
        return Outbox(self.folder, self._ensure_claim().number)

    def upgrade(self) -> None:
        """Bring an older store to the present format, in one commit."""
        if format1.needs_upgrade(self.state):
            self._ensure_claim()
            self.needs_garbage_collection = True  # for the features that no shard takes over
            self._append(format1.upgrade(self.folder, self.state), write_pages=True)

    def commit(
        self,
        add: Iterable[File] = (),
        drop: Iterable[File] = (),
        put: Iterable[CatalogueRow] = (),
        delete: Iterable[CatalogueRow] = (),
        **parts: Any,
    ) -> None:
        """Add and drop files, and put and delete rows of the catalogue, all in one commit.

        `parts` are further fields of `Record`. Inside a transaction, only this writer sees the change until it ends.
        """
        self._ensure_claim()
        row_record, freed_paths = self.catalogue.record_of(put, delete)
        record = Record(add=list(add), drop=[file.path for file in drop], **parts).then(row_record)
        if self._transaction is None:
            self._append(record, freed_paths)
        else:
            self._transaction = self._transaction.then(record)
            self._move_to(self.state.after(record), record, freed_paths)

    def condense(self) -> None:
        """Make the log quick to load, before many workers each do: put many pending rows into pages, and snapshot.

        The pages that this replaces stay until the release, since a stage may hand its workers an earlier catalogue.
        """
        if self._transaction is not None or not self._claim:
            return
        if _pending_rows(self.state) >= _LEAST_PENDING_ROWS:
            self._spared.update(copy.path for page in self.state.pages() for copy in (page, page.spare))
            self._append(Record(), write_pages=True)
        elif self.state.length < self._snapshot_length + _FEW_RECORDS:
            return
        if self.state.length > self._snapshot_length:
            self._snapshot()

    def mark(self, *, damaged: list[str], untidy: bool) -> None:
        """Record the damaged paths, and whether garbage is to be collected, for the next writer. Then release."""
        self._ensure_claim()
        self._spared = set()
        self._append(Record(damaged=damaged, untidy=untidy, release=True))
        self._claim = None
        self._has_leftovers = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Join the commits in the block into one. Meanwhile only this writer sees them, and an error discards them."""
        self._ensure_claim()
        if self._transaction is not None:  # it is part of an outer one
            yield
            return
        catalogue_before = self.catalogue
        garbage_before = self._garbage
        self._transaction = Record()
        self._garbage = set()
        try:
            yield
        finally:
            record = self._transaction
            freed = self._garbage
            self.catalogue = catalogue_before
            self._garbage = garbage_before
            self._transaction = None
        if record != Record():
            self._append(record, freed)

    @property
    def _is_small(self) -> bool:
        """Whether the store has so few files that listing them all costs little."""
        return self.catalogue.total("files") <= _LISTED_ALWAYS

    def _listed_paths(self) -> set[str]:
        return {file.path for file in self.catalogue.files()}

    def _reload(self) -> None:
        self.catalogue = Catalogue(self.folder, log.load(self.folder))

    def _ensure_claim(self) -> Claim:
        """Return this writer's claim. The first call commits it, and starts the heartbeat."""
        if self._claim is None:
            # The log keeps writers apart only if the storage refuses to create a file that exists.
            self.folder.storage.check_exclusive(f"{self.folder.uri}/{_PROBE}")
            is_new = not self.state.length
            if not is_new:
                self.when_claimed()  # the caller's hook runs first, as the process may be killed right after the claim
            self._claim = lease.new_claim(self.state.length, self._command)
            self._append(Record(claim=self._claim, serial=0 if is_new else None))
            self._is_claim_committed = True
            self._heartbeat.enter_context(lease.beating(self.folder, self._claim))
            if is_new:
                # The hook may write a file, and a folder with files and no log would be taken for somebody else's.
                self.when_claimed()
        return self._claim

    def _append(self, record: Record, freed: Iterable[str] = (), *, write_pages: bool = False) -> None:
        """Write a record to the log, and now and then a snapshot. Raises if another writer has taken over.

        `freed` are the paths of the shards' files that the record drops. Changed rows of the catalogue wait in the log
        until there are many, and then go into pages. With `write_pages`, they do so at once.
        """
        after = self.state.after(record)
        if not record.claim and _are_pages_due(after, write_pages):
            record = self._with_pages(record, after)
            after = self.state.after(record)
        is_committed = log.append(self.folder, self.state, record)
        if record.claim and (log.recorded_length(self.folder) or 0) > record.claim.number:
            # The log is already longer than that. The claim's number was free only because its record was pruned.
            is_committed = False
            self._claim = None
        if not is_committed:
            raise StoreBusyError(f"another writer has taken over {self.folder.uri}; what was committed is safe")
        metrics.COMMITS.add()
        self._move_to(after, record, freed)
        if record.release or after.length % _SNAPSHOT_EVERY == 0:
            self._snapshot()

    def _snapshot(self) -> None:
        log.snapshot(self.folder, self.state)
        self._snapshot_length = self.state.length
        self._delete_garbage()

    def _with_pages(self, record: Record, after: State) -> Record:
        """Write all pending rows into pages, and return the record with those pages in place of its own rows."""
        catalogue = Catalogue(self.folder, after)
        pages = {}
        for kind in (Source, Name, TroubledName, Content, Shard):
            if kind.place in after.tables and after.tables[kind.place].changes:
                pages[kind.place] = catalogue.table(kind).write_pages(self.outbox)
        return record.model_copy(update={"rows": {}, "pages": pages})

    def _move_to(self, state: State, record: Record, freed: Iterable[str]) -> None:
        """Make the state after a record the current one, and note the files that it may have let go of as garbage.

        `freed` are the paths of the shards' files that are no longer used.
        """
        replaces_lists = record.pages or record.recipes is not None
        unlisted = self.state.listed().keys() - state.listed().keys() if replaces_lists else record.drop
        self._garbage.update(freed)
        # The upgrade from format 1 moves shards' files from the log's list to the catalogue, where they are still used.
        self._garbage.update(path for path in unlisted if not path.startswith(("frames/", "features/")))
        self.catalogue = Catalogue(self.folder, state)

    def _delete_garbage(self) -> None:
        """Delete the files that were noted as garbage, except any that are listed after all or spared for now."""
        self.folder.delete_many(self._garbage - self._spared - self.state.listed().keys())
        self._garbage &= self._spared

    def _release(self, claim: Claim, *, has_failed: bool) -> None:
        """End the writer's work: write pending rows into pages, delete garbage, and commit the release.

        If another writer has taken the store over, this one commits nothing, but still deletes its own garbage. A small
        store, or one that is marked for it, is searched for all files that no commit lists. After a failure, a large
        store is only marked, for the next writer to search.
        """
        self._spared = set()
        if has_failed:  # a commit that seemed to fail may have arrived
            self._reload()
        had_the_store = self._is_claim_committed or self._is_in_log(claim)
        if not had_the_store:
            return
        searches_all = self._is_small or (self.needs_garbage_collection and not has_failed)
        if self.state.claim == claim:
            try:
                if _pending_rows(self.state):
                    self._append(Record(), write_pages=True)
                log.record_length(self.folder, self.state)
            except StorageError:
                if not has_failed:  # a failure may be due to a full disk, so go on to delete the garbage
                    raise
        self._heartbeat.close()
        self._garbage.add(lease.beat_path(claim))
        if searches_all:
            self._reload()
            # A file with a higher claim number belongs to a later writer, who may yet commit it.
            written = {path for path, number in self.folder.written() if number <= claim.number}
            self._garbage = written - self._listed_paths()
        self._delete_garbage()
        if self.state.claim == claim:
            self._append(Record(release=True, run=self.run, untidy=has_failed and not searches_all))

    def _is_in_log(self, claim: Claim) -> bool:
        """Tell whether a claim won the race for its number. If not, files with that number are another writer's."""
        with suppress(MissingError):
            return Record.model_validate_json(self.folder.read(log.record_path(claim.number))).claim == claim
        return False

    def _refuse_foreign_folder(self) -> None:
        """Raise unless a place that has no log is missing or empty, or has just become a store."""
        if self.folder.storage.find([self.folder.uri]):
            raise UsageError(f"{self.folder.uri} is a file; --store takes a folder")
        if next(self.folder.paths(), None) is not None:
            self._reload()  # another writer may have started the store meanwhile
            if not self.state.length:
                raise UsageError(f"{self.folder.uri} holds other files and is not a store; name a new or empty folder")


def _pending_rows(state: State) -> int:
    return sum(len(table.changes) for table in state.tables.values())


def _are_pages_due(state: State, is_forced: bool) -> bool:
    """Tell whether enough changed rows wait in the log to be written into pages. If forced, one is enough."""
    pending = _pending_rows(state)
    if is_forced:
        return pending > 0
    stored = sum(table.totals.get("rows", 0) for table in state.tables.values())
    return pending >= max(_LEAST_PENDING_ROWS, stored // _ROWS_A_PENDING_ROW)
