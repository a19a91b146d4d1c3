"""The commit log: numbered records that change the state, and snapshots after which older records are pruned."""

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic_core import to_json

from flobject_scale.errors import DamagedStoreError, FlobjectError, MissingError
from flobject_scale.names import MOVABLE
from flobject_scale.store.folder import LENGTH, Blob, File, Folder
from flobject_scale.store.legacy.records import OLD_CATALOGUE_FOLDER, current_file, current_settings
from flobject_scale.store.pages import Changes, Page, Paged

FORMAT = 2
_RUNS_KEPT = 20
_RECORDS_AT_ONCE = 16
_SNAPSHOTS = "log/snapshots"
_CATALOGUE_FOLDERS = ("catalogue/", OLD_CATALOGUE_FOLDER)
# The fields of a record that, unless they are None, replace those of the state.
_REPLACED = ("settings", "recipes", "indexes", "serial", "damaged", "untidy", "classes", "removed")

_LoggedFile = Annotated[File, AfterValidator(current_file)]
_LoggedSettings = Annotated[dict[str, Any], AfterValidator(current_settings)]


class Claim(BaseModel, frozen=True):
    """The record by which a writer takes the store. It says which process that is."""

    number: int  # of the record that made the claim; the writer's files carry it in their names
    host: str
    machine: str  # the same only where process ids mean the same processes
    pid: int
    born: float  # the process's start, in seconds after the machine's
    time: float
    command: str = "run"  # the batch command that it is for; empty for a short edit, which is not listed among the runs


Stop = Literal["failed", "interrupted", "killed"]


class Run(BaseModel, frozen=True):
    """What one batch command spent its time on, and how it ended."""

    command: str = "run"
    started: float  # seconds since 1970
    seconds: dict[str, float]  # on the clock, by stage
    workers: int  # the most at any one time
    finished: bool
    stop: Stop | None = None  # how it ended if it did not finish, where that is known
    error: str = ""  # the message of one that failed

    def is_resumed_by(self, command: str) -> bool:
        """Tell whether that command carries on this run's work. `run` includes `extract`."""
        return command == self.command or (command == "run" and self.command == "extract")


def unfinished_runs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that did not finish and still matter, oldest first.

    A `run` or `extract` leaves inputs out of the store, so it matters until it is resumed. Another command matters
    only while it is the last.
    """
    unfinished: list[Run] = []
    for run in runs:
        unfinished = [
            earlier
            for earlier in unfinished
            if earlier.command in ("run", "extract") and not earlier.is_resumed_by(run.command)
        ]
        if not run.finished:
            unfinished.append(run)
    return unfinished


class RecipeKey(NamedTuple):
    """The name of a recipe in the log and in folders' names. It is stored as `ENCODER-DIGEST`."""

    encoder: str
    digest: str

    @classmethod
    def parse(cls, key: str) -> "RecipeKey":
        encoder, _, digest = key.rpartition("-")
        return cls(encoder, digest)

    def __str__(self) -> str:
        return f"{self.encoder}-{self.digest}"


class Recipe(BaseModel, frozen=True):
    """All that an encoder's output depends on, and all that is needed to encode a query the same way."""

    encoder: str
    version: int = 1  # of its code
    settings: dict[str, Any] = {}
    files: tuple[File, ...] = ()  # such as a vocabulary; they last as long as the recipe does

    @cached_property
    def key(self) -> str:
        """Its name, from a digest of its version, settings and files. Where a model lies on disk does not count."""
        fixed = {name: value for name, value in self.settings.items() if name not in MOVABLE}
        text = json.dumps([self.version, fixed, [file.sha256 for file in self.files]], sort_keys=True)
        return str(RecipeKey(self.encoder, hashlib.sha256(text.encode()).hexdigest()[:12]))


class Record(BaseModel):
    """One commit. A field that is None leaves its part of the state alone."""

    model_config = ConfigDict(extra="forbid")

    format: int = FORMAT
    add: list[_LoggedFile] = []
    drop: list[str] = []
    rows: dict[str, Changes] = {}  # by table, like the next two
    totals: dict[str, dict[str, int]] = {}
    pages: dict[str, tuple[Page, ...]] = {}  # they hold all changes so far
    claim: Claim | None = None
    release: bool = False
    run: Run | None = None
    settings: _LoggedSettings | None = None
    recipes: dict[str, Recipe] | None = None
    indexes: dict[str, str] | None = None
    serial: int | None = None
    damaged: list[str] | None = None
    untidy: bool | None = None
    classes: dict[str, int] | None = None
    removed: list[str] | None = None

    def then(self, later: "Record") -> "Record":
        """Return one record that does what this one and then the later one do."""
        dropped = set(later.drop)
        still_added = [file for file in self.add if file.path not in dropped] if dropped else self.add
        fields = {name: getattr(later, name) for name in _REPLACED if getattr(later, name) is not None}
        fields["add"] = still_added + later.add
        fields["drop"] = self.drop + later.drop
        fields["rows"] = self.rows | {table: self.rows.get(table, {}) | rows for table, rows in later.rows.items()}
        fields["totals"] = self.totals | later.totals
        return self.model_copy(update=fields)


class State(BaseModel):
    """The store after its first `length` records. What grows with the corpus is in `tables`, and read on demand."""

    format: int = FORMAT
    length: int = 0
    created: float | None = None  # the time of its first claim, by which an export's folder knows the store
    claim: Claim | None = None
    takeovers: list[int] = []  # claims that ousted a writer; it may yet wake, and must find their numbers taken
    settings: _LoggedSettings = {}
    files: dict[str, _LoggedFile] = Field(default_factory=dict)  # by path, oldest first; shards list their own
    tables: dict[str, Paged] = {}
    recipes: dict[str, Recipe] = {}  # by key
    indexes: dict[str, str] = {}  # by encoder: the key of the recipe whose index answers searches
    serial: int | None = None  # for the next shard
    damaged: list[str] = []
    untidy: bool = False  # it needs garbage collection: there may be files that nothing lists
    classes: dict[str, int] = {}  # ids by name
    runs: list[Run] = []  # the last few, and any older ones that are still to be resumed
    # Only `legacy.format1` uses these two.
    removed: list[str] = []
    is_upgraded_in_memory: bool = Field(False, exclude=True)
    _files_by_kind: dict[str, list[File]] = PrivateAttr(default_factory=dict)  # what `of_kind` has found

    def after(self, record: Record) -> "State":
        """Return the state that follows from one more record. This one is left as it is."""
        state = self.model_copy(update={"files": dict(self.files)})
        state._apply(record)
        return state

    def _apply(self, record: Record) -> None:
        """Change this state by a record. Only `files` is changed in place, so a copy may share the other fields."""
        for path in record.drop:
            self.files.pop(path, None)
        self.files |= {file.path: file for file in record.add}
        changed_tops = {path.partition("/")[0] for path in (*record.drop, *(file.path for file in record.add))}
        found = self._files_by_kind.copy().items()  # another thread may be adding to it
        self._files_by_kind = {kind: files for kind, files in found if kind.partition("/")[0] not in changed_tops}
        self._apply_to_tables(record)
        if record.claim:
            self._apply_claim(record.claim)
        if record.release:
            self.claim = None
        for name in _REPLACED:
            if getattr(record, name) is not None:
                setattr(self, name, getattr(record, name))
        if record.run:
            self.runs = _runs_to_keep([*self.runs, record.run])
        self.format = record.format
        self.length += 1

    def _apply_to_tables(self, record: Record) -> None:
        """Add a record's rows to each table's pending changes. New pages hold all changes so far, and clear them."""
        for name in record.rows.keys() | record.pages.keys():
            old = self.tables.get(name, Paged())
            new = Paged.model_construct(
                pages=record.pages.get(name, old.pages),
                changes={} if name in record.pages else old.changes | record.rows[name],
                totals=record.totals.get(name, old.totals),
            )
            self.tables = self.tables | {name: new}

    def _apply_claim(self, claim: Claim) -> None:
        """Give the store to a new writer. If the last one never released it, its run is recorded as killed."""
        if self.created is None:
            self.created = claim.time
        if self.claim:
            self.takeovers = [*self.takeovers, claim.number]  # these records are never pruned
            self.runs = _runs_to_keep(self.runs_if_abandoned())
        self.claim = claim

    def runs_if_abandoned(self) -> list[Run]:
        """Return the runs, on the assumption that the writer who holds the claim is dead."""
        if not (self.claim and self.claim.command):
            return self.runs
        killed = Run(
            command=self.claim.command, started=self.claim.time, seconds={}, workers=0, finished=False, stop="killed"
        )
        return [*self.runs, killed]

    def of_kind(self, kind: str) -> list[File]:
        """Return the files below one of the store's folders, such as "labels" or "models/default"."""
        if kind not in self._files_by_kind:
            prefix = f"{kind}/"
            self._files_by_kind[kind] = [file for path, file in self.files.items() if path.startswith(prefix)]
        return list(self._files_by_kind[kind])

    def newest(self, kind: str) -> File | None:
        """Return the file below one of the store's folders that was added last, if there is any."""
        return next(reversed(self.of_kind(kind)), None)

    def pages(self) -> list[Page]:
        """Return the pages of all tables of the catalogue."""
        return [page for table in self.tables.values() for page in table.pages]

    def listed(self) -> dict[str, Blob]:
        """Return all of the store's files but the shards', by path."""
        pages = self.pages()
        spares = [page.spare for page in pages]
        recipe_files = [file for recipe in self.recipes.values() for file in recipe.files]
        return {file.path: file for file in (*pages, *spares, *recipe_files)} | self.files


class _Versioned(BaseModel):
    format: int


def load(folder: Folder) -> State:
    """Return a store's newest state, from its last snapshot and the records after it. With no store, its length is 0.

    Raises `DamagedStoreError` if the log has lost records: that is, if the length noted in `commits.txt`, the log's own
    listing or the data files show commits beyond those that can be read.
    """
    last_listing = None
    while True:
        # Both are read before the records, so that a writer at work cannot seem to be ahead of them.
        noted_length = recorded_length(folder)
        listing = sorted(folder.paths("log"), reverse=True)
        listed_length = max(_record_numbers(listing), default=-1) + 1
        state = caught_up(folder, _newest_snapshot(folder, listing), listed_length)
        if state.length >= max(noted_length or 0, listed_length):
            break
        if listing == last_listing:  # or else a writer may just have pruned the log, so try again
            raise _missing_record_error(folder, state)
        last_listing = listing
    if noted_length is None:
        check_end(folder, state, dict(folder.written()), has_length=False)
    return state


def caught_up(folder: Folder, state: State, expected_length: int = 0) -> State:
    """Read the records that follow a state, and return the state after them. The given one is not changed.

    Those up to `expected_length` are fetched several at a time.
    """
    given = state
    while True:
        count = min(max(expected_length + 1 - state.length, 1), _RECORDS_AT_ONCE)
        for text in folder.map_reads(partial(_record_text, folder), range(state.length, state.length + count)):
            if text is None:
                return state
            try:
                record = Record.model_validate_json(_of_known_format(text, folder))
            except ValidationError:
                uri = f"{folder.uri}/{record_path(state.length)}"
                raise DamagedStoreError(f"{uri} is damaged; restore it from a copy of the store") from None
            if state is given:
                state = state.after(record)  # one copy, which further records change in place
            else:
                state._apply(record)


def _record_text(folder: Folder, number: int) -> bytes | None:
    with suppress(MissingError):
        return folder.read(record_path(number))
    return None


def append(folder: Folder, state: State, record: Record) -> bool:
    """Write the record that follows a state. Returns False if another writer has taken its number."""
    fields = {"format": FORMAT} | record.model_dump(mode="json", exclude_defaults=True, exclude={"rows"})
    if record.rows:  # they are plain values already
        fields["rows"] = record.rows
    return folder.create(record_path(state.length), to_json(fields))


def snapshot(folder: Folder, state: State) -> None:
    """Write the whole state to one file, and prune the log."""
    path = f"{_SNAPSHOTS}/{state.length:010d}.json.gz"
    text = state.model_copy(update={"format": FORMAT}).model_dump_json()
    folder.write(path, gzip.compress(text.encode(), compresslevel=1))
    record_length(folder, state)
    _prune(folder, state, path)


def _prune(folder: Folder, state: State, newest_snapshot: str) -> None:
    """Delete the records and snapshots before the second newest snapshot, which stays in case the newest is damaged.

    The present claim stays too, as does each claim that took the store from another writer. If that writer wakes up and
    tries to commit, it must find its next record's number taken.
    """
    listing = sorted(folder.paths("log"))
    older_snapshots = [path for path in listing if path.startswith(_SNAPSHOTS) and path < newest_snapshot]
    if not older_snapshots:
        return
    fallback_length = int(re.findall(r"\d+", older_snapshots[-1])[0])  # a snapshot is named by its number of records
    kept_claims = set(state.takeovers)
    if state.claim:
        kept_claims.add(state.claim.number)
    old_numbers = [number for number in _record_numbers(listing) if number < fallback_length]
    folder.delete_many(older_snapshots[:-1])
    folder.delete_many(record_path(number) for number in old_numbers if number not in kept_claims)


def check_end(folder: Folder, state: State, written: Mapping[str, int], *, has_length: bool = True) -> None:
    """Raise if the data files show that the log has lost its last records, as after an incomplete copy.

    Args:
        folder: the store.
        state: what the log says.
        written: the claim number of each data file that is there, by path. It must be listed after `state` was read.
        has_length: whether the store has its own note of the log's length.
    """
    # A claim's number is that of its record, so a file with a number beyond the log was written under a lost claim.
    is_behind = any(claim >= state.length for path, claim in written.items() if not path.startswith("lease/"))
    if state.claim and not has_length:
        # A writer deletes the catalogue's old files only after it has committed new ones. So if listed files are gone
        # and unlisted ones are there, that commit has been lost.
        listed = {path for path in state.listed() if path.startswith(_CATALOGUE_FOLDERS)}
        present = {path for path in written if path.startswith(_CATALOGUE_FOLDERS)}
        is_behind |= bool(listed - present and present - listed)
    # If there are further records by now, a writer is simply at work.
    if is_behind and not any(number >= state.length for number in _record_numbers(folder.paths("log"))):
        raise _missing_record_error(folder, state)


def record_length(folder: Folder, state: State) -> None:
    """Note the log's length outside it. A writer does so before it deletes anything."""
    folder.write(LENGTH, b"%d\n" % state.length)


def recorded_length(folder: Folder) -> int | None:
    """Return the length that `record_length` noted, or None if there is no such note."""
    with suppress(MissingError, ValueError):
        return int(folder.read(LENGTH))
    return None


def record_path(number: int) -> str:
    return f"log/{number:010d}.json"


def _runs_to_keep(runs: list[Run]) -> list[Run]:
    """Return the last few runs, and any older ones that are still to be resumed."""
    unfinished = unfinished_runs(runs)
    return [run for run in runs[:-_RUNS_KEPT] if run in unfinished] + runs[-_RUNS_KEPT:]


def _record_numbers(paths: Iterable[str]) -> list[int]:
    """Return the numbers of the records among some paths of the log."""
    return [int(name[1]) for path in paths if (name := re.fullmatch(r"log/(\d{10})\.json", path))]


def _newest_snapshot(folder: Folder, listing: Iterable[str]) -> State:
    """Return the first snapshot that can be read in a listing that has the newest first, or else an empty state."""
    for path in listing:
        if path.startswith(_SNAPSHOTS):
            with suppress(MissingError, ValidationError, EOFError, gzip.BadGzipFile, zlib.error):
                return State.model_validate_json(_of_known_format(gzip.decompress(folder.read(path)), folder))
    return State()


def _missing_record_error(folder: Folder, state: State) -> DamagedStoreError:
    return DamagedStoreError(
        f"{folder.uri}/{record_path(state.length)} is missing, though the store has later work; "
        "nothing was deleted, so restore the log folder from a copy of the store"
    )


def _of_known_format(text: bytes, folder: Folder) -> bytes:
    """Return the JSON of a record or snapshot as it is, or raise if a later release wrote it."""
    version = _Versioned.model_validate_json(text).format
    if version > FORMAT:
        raise FlobjectError(f"{folder.uri} has format {version}, and this release reads up to {FORMAT}; upgrade it")
    return text
