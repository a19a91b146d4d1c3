"""The commit log: numbered records that add and drop files, and snapshots of their sum."""

import gzip
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flobject_scale.errors import DamagedStoreError, FlobjectError, MissingError
from flobject_scale.store.folder import LENGTH, File, Folder

FORMAT = 1
_RUNS_KEPT = 20
_SNAPSHOTS = "log/snapshots"


class Claim(BaseModel, frozen=True):
    """Who is writing."""

    number: int  # of the record that made the claim; the writer's files carry it in their names
    host: str
    machine: str  # the same only where process ids mean the same processes
    pid: int
    born: float  # the process's start, in seconds after the machine's
    time: float


class Run(BaseModel, frozen=True):
    """What one writer spent its time on."""

    started: float  # seconds since 1970
    seconds: dict[str, float]  # on the clock, by stage
    workers: int  # the most at any one time
    finished: bool


class Record(BaseModel):
    """One commit. A field that is None leaves its part of the state alone."""

    model_config = ConfigDict(extra="forbid")

    format: int
    add: list[File] = []
    drop: list[str] = []
    claim: Claim | None = None
    release: bool = False
    settings: dict[str, Any] | None = None
    removed: list[str] | None = None
    damaged: list[str] | None = None
    classes: dict[str, int] | None = None
    run: Run | None = None


class State(BaseModel):
    """The store after its first `length` records."""

    format: int = FORMAT
    length: int = 0
    claim: Claim | None = None
    settings: dict[str, Any] = {}
    files: dict[str, File] = Field(default_factory=dict)  # by path, oldest first
    removed: list[str] = []
    damaged: list[str] = []
    classes: dict[str, int] = {}  # ids by name
    runs: list[Run] = []  # the last few

    def copied(self) -> "State":
        """One that records can be applied to, while this one stays as it is."""
        return self.model_copy(update={"files": dict(self.files)})

    def apply(self, record: Record) -> None:
        for path in record.drop:
            self.files.pop(path, None)
        self.files |= {file.path: file for file in record.add}
        self.claim = None if record.release else record.claim or self.claim
        for part in ("settings", "removed", "damaged", "classes"):
            if getattr(record, part) is not None:
                setattr(self, part, getattr(record, part))
        if record.run:
            self.runs = [*self.runs[1 - _RUNS_KEPT :], record.run]
        self.length += 1

    def of_kind(self, kind: str) -> list[File]:
        """The files below one of the store's folders, such as "frames" or "index/gist"."""
        return [file for path, file in self.files.items() if path.startswith(f"{kind}/")]

    def newest(self, kind: str) -> File | None:
        return next(reversed(self.of_kind(kind)), None)

    def unindexed(self, by: str) -> list[File]:
        """The frames shards with searchable frames that an index lacks."""
        covered = {path for file in self.of_kind(f"index/{by}") for path in file.inputs}
        return [file for file in self.of_kind("frames") if file.counts["usable"] and file.path not in covered]

    def total(self, kind: str, count: str) -> int:
        return sum(file.counts[count] for file in self.of_kind(kind))


class _Versioned(BaseModel):
    format: int


def load(folder: Folder) -> State:
    """Return the newest state, whose length is 0 where there is no store. A log that has lost records is refused."""
    # Both are read before the records, so that a writer at work cannot seem to be ahead of them.
    reached, paths = _recorded_length(folder), sorted(folder.paths("log"), reverse=True)
    state = caught_up(folder, _newest_snapshot(folder, (path for path in paths if path.startswith(_SNAPSHOTS))))
    numbers = (int(name[1]) for path in paths if (name := re.fullmatch(r"log/(\d{10})\.json", path)))
    if state.length < max(reached or 0, next(numbers, -1) + 1):
        raise _cut_short(folder, state)
    if reached is None:
        check_end(folder, state, dict(folder.written()))
    return state


def check_end(folder: Folder, state: State, written: Mapping[str, int]) -> None:
    """Refuse a log that ends before the data files do. `written` has each file's claim, and is newer than the state."""
    claims = [claim for path, claim in written.items() if not path.startswith("lease/")]
    # Only a later commit lets a writer delete a part of the ledger.
    has_tidied = state.claim and any(file.path not in written for file in state.of_kind("ledger"))
    has_tidied = has_tidied and any(path.startswith("ledger/") and path not in state.files for path in written)
    if (has_tidied or max(claims, default=-1) >= state.length) and caught_up(
        folder, state.copied()
    ).length == state.length:
        raise _cut_short(folder, state)


def record_length(folder: Folder, state: State) -> None:
    """Note the log's length outside it. A writer does so before it deletes anything."""
    folder.write(LENGTH, b"%d\n" % state.length)


def _recorded_length(folder: Folder) -> int | None:
    with suppress(MissingError, ValueError):
        return int(folder.read(LENGTH))
    return None


def _cut_short(folder: Folder, state: State) -> DamagedStoreError:
    return DamagedStoreError(
        f"{folder.uri}/{record_path(state.length)} is missing, though the store has later work; "
        "nothing was deleted, so restore the log folder from a copy of the store"
    )


def _newest_snapshot(folder: Folder, paths: Iterable[str]) -> State:
    for path in paths:
        # A snapshot only saves time, so one that is gone or damaged is passed over.
        with suppress(MissingError, ValidationError, EOFError, gzip.BadGzipFile, zlib.error):
            text = gzip.decompress(folder.read(path))
            _check_format(text, folder)
            return State.model_validate_json(text)
    return State()


def caught_up(folder: Folder, state: State) -> State:
    """Apply the records that came after a state, in place."""
    while True:
        path = record_path(state.length)
        try:
            text = folder.read(path)
            _check_format(text, folder)
            state.apply(Record.model_validate_json(text))
        except MissingError:
            return state
        except ValidationError:
            raise DamagedStoreError(f"{folder.uri}/{path} is damaged; restore it from a copy of the store") from None


def append(folder: Folder, state: State, record: Record) -> bool:
    """Commit a record and apply it, unless another writer took its number."""
    committed = folder.create(record_path(state.length), record.model_dump_json(exclude_defaults=True).encode())
    if committed:
        state.apply(record)
    return committed


def snapshot(folder: Folder, state: State) -> None:
    path = f"{_SNAPSHOTS}/{state.length:010d}.json.gz"
    folder.write(path, gzip.compress(state.model_dump_json().encode(), compresslevel=1))
    for older in sorted(other for other in folder.paths(_SNAPSHOTS) if other < path)[:-1]:
        folder.delete(older)


def record_path(number: int) -> str:
    return f"log/{number:010d}.json"


def _check_format(text: bytes, folder: Folder) -> None:
    version = _Versioned.model_validate_json(text).format
    if version > FORMAT:
        raise FlobjectError(f"{folder.uri} has format {version}, and this release reads up to {FORMAT}; upgrade it")
