"""A store's files by their relative paths. These objects are small, and travel to workers with each task."""

import hashlib
import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from flobject_scale.errors import DamagedStoreError, MissingError
from flobject_scale.files.overlap import REQUESTS_AT_ONCE, overlapped
from flobject_scale.files.storage import RangeFile, Storage, is_in_bucket, storage_for
from flobject_scale.settings import Access
from flobject_scale.store.layout import FOLDER_DEPTHS

REPORT = "report.html"  # it follows from the rest, and so is not in the log
LENGTH = "commits.txt"  # how many records the log had when files were last deleted

_WRITTEN = re.compile(r"\.?c(\d{10})-[0-9a-f]{16}\.(?:parquet|arrow|npz|faiss|txt|bin)(?:\.[0-9a-f]+\.tmp)?")

Item = TypeVar("Item")
Result = TypeVar("Result")

Notes = dict[str, str | int | float | None]


class Blob(BaseModel, frozen=True):
    """An immutable data file."""

    path: str = Field(pattern=r"^([\w-]+/)+[\w-][\w.-]*$")
    size: int
    sha256: str

    @classmethod
    def of(cls, file: "Blob") -> "Blob":
        return Blob(path=file.path, size=file.size, sha256=file.sha256)


class File(Blob, frozen=True):
    """A data file that the log lists itself, with what it was made from."""

    recipe: str = ""  # names the settings, models and code that made it
    inputs: tuple[str, ...] = ()  # the paths of the files that it was derived from
    span: tuple[int, int] | None = None  # the range of serials of the shards that it is about; None for any
    counts: dict[str, int] = {}
    notes: Notes = {}

    def overlaps(self, start: int, stop: int) -> bool:
        return self.span is None or (self.span[0] < stop and start < self.span[1])

    def covers_any(self, serials: Sequence[int]) -> bool:
        """Tell whether its span has one of these, which are sorted."""
        return self.span is None or bisect_left(serials, self.span[0]) < bisect_left(serials, self.span[1])

    def __hash__(self) -> int:
        return hash(self.path)


@dataclass(frozen=True)
class Folder:
    uri: str
    access: Access

    @property
    def storage(self) -> Storage:
        return storage_for(self.uri, self.access)

    def map_reads(
        self, read: Callable[[Item], Result], items: Iterable[Item], at_once: int = REQUESTS_AT_ONCE
    ) -> list[Result]:
        """Map a function that reads the store over items: many at once in a bucket, and in turn on a disk."""
        return overlapped(read, items, at_once) if is_in_bucket(self.uri) else list(map(read, items))

    def paths(self, below: str = "", *, hidden: bool = False) -> Iterator[str]:
        for info in self.storage.walk(f"{self.uri}/{below}".removesuffix("/"), hidden=hidden):
            if info.uri.startswith(f"{self.uri}/"):  # a link may lead out of the store
                yield info.uri[len(self.uri) + 1 :]

    def written(self, tops: Iterable[str] = FOLDER_DEPTHS) -> Iterator[tuple[str, int]]:
        """Yield the path of each data file in some top folders, with the number of the claim that wrote it.

        It lists the storage, so it finds uncommitted and half-written files too. Other people's files are left out.
        """
        for top in tops:
            for path in list(self.paths(top, hidden=True)):
                is_at_usual_depth = path.count("/") == FOLDER_DEPTHS[top] + 1
                parsed_name = _WRITTEN.fullmatch(path.rpartition("/")[2])
                if is_at_usual_depth and parsed_name:
                    yield path, int(parsed_name[1])

    def read(self, path: str) -> bytes:
        return self.storage.read(f"{self.uri}/{path}")

    def write(self, path: str, data: bytes) -> None:
        self.storage.write(f"{self.uri}/{path}", data)

    def create(self, path: str, data: bytes) -> bool:
        return self.storage.create(f"{self.uri}/{path}", data)

    def delete(self, path: str) -> None:
        self.storage.delete(f"{self.uri}/{path}")

    def delete_many(self, paths: Iterable[str]) -> None:
        """Delete files, in any order. After an error, any of them may be left."""
        self.storage.delete_many(f"{self.uri}/{path}" for path in paths)

    def fetch(self, file: Blob) -> bytes:
        """Read a whole file, and raise `DamagedStoreError` unless it has the size and digest that the log gives."""
        try:
            data = self.read(file.path)
        except MissingError:
            raise self.damage(file, "missing") from None
        if len(data) != file.size:
            raise self.damage(file, "cut short" if len(data) < file.size else "altered")
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self.damage(file, "altered")
        return data

    def open(self, file: Blob) -> RangeFile:
        """For reading parts of a file."""
        return RangeFile(partial(self.storage.read, f"{self.uri}/{file.path}"), file.size)

    def damage(self, file: Blob, problem: str) -> DamagedStoreError:
        message = f"{self.uri}/{file.path} is {problem}; `flobject verify` and then `flobject run` rebuild it"
        return DamagedStoreError(message, problem)


@dataclass(frozen=True)
class Outbox:
    """Writes data files under one writer's claim. They count for nothing until the driver commits them."""

    folder: Folder
    claim: int

    def put(
        self,
        place: str,
        suffix: str,
        data: bytes,
        *,
        recipe: str = "",
        inputs: Iterable[File] = (),
        span: tuple[int, int] | None = None,
        counts: Mapping[str, int] = {},
        notes: Mapping[str, Any] = {},
    ) -> File:
        """Write a data file with a new random name in the store's folder `place`, and return its entry for the log.

        The name has this writer's claim number. The keywords become the fields of `File`.
        """
        path = f"{place}/c{self.claim:010d}-{secrets.token_hex(8)}.{suffix}"
        self.folder.write(path, data)
        return File(
            path=path,
            size=len(data),
            sha256=hashlib.sha256(data).hexdigest(),
            recipe=recipe,
            inputs=tuple(file.path for file in inputs),
            span=span,
            counts=dict(counts),
            notes=dict(notes),
        )


def versioned(recipe: str, version: int) -> str:
    """Return a recipe that also names the version of the code that follows it."""
    return recipe if version == 1 else f"v{version}.{recipe}"
