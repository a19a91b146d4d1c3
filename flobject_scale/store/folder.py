"""A store's files by their relative paths. These objects are small, and travel to workers with each task."""

import hashlib
import io
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel, Field

from flobject_scale.errors import DamagedStoreError, MissingError
from flobject_scale.settings import Access
from flobject_scale.store.storage import RangeFile, Storage, storage_for

_WRITTEN = re.compile(r"(?:[\w-]+/)+\.?c(\d{10})-[0-9a-f]{16}\.[\w.]+")


class File(BaseModel, frozen=True):
    """An immutable data file, as the log lists it."""

    path: str = Field(pattern=r"^([\w-]+/)+[\w-][\w.-]*$")
    size: int
    sha256: str
    recipe: str = ""  # names the settings and models that made it
    inputs: tuple[str, ...] = ()  # the paths of the files that it was derived from
    counts: dict[str, int] = {}

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def kind(self) -> str:
        return self.path.partition("/")[0]


@dataclass(frozen=True)
class Folder:
    uri: str
    access: Access

    @property
    def storage(self) -> Storage:
        return storage_for(self.uri, self.access)

    def paths(self, below: str = "", *, hidden: bool = False) -> Iterator[str]:
        for info in self.storage.walk(f"{self.uri}/{below}".removesuffix("/"), hidden=hidden):
            if info.uri.startswith(f"{self.uri}/"):  # a link may lead out of the store
                yield info.uri[len(self.uri) + 1 :]

    def read(self, path: str) -> bytes:
        return self.storage.read(f"{self.uri}/{path}")

    def write(self, path: str, data: bytes) -> None:
        self.storage.write(f"{self.uri}/{path}", data)

    def create(self, path: str, data: bytes) -> bool:
        return self.storage.create(f"{self.uri}/{path}", data)

    def delete(self, path: str) -> None:
        self.storage.delete(f"{self.uri}/{path}")

    def fetch(self, file: File) -> bytes:
        """The whole file, checked against the log."""
        try:
            data = self.read(file.path)
        except MissingError:
            raise self.damage(file, "missing") from None
        if len(data) != file.size:
            raise self.damage(file, "cut short" if len(data) < file.size else "altered")
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self.damage(file, "altered")
        return data

    def open(self, file: File) -> io.RawIOBase:
        """For reading parts of a file."""
        return RangeFile(partial(self.storage.read, f"{self.uri}/{file.path}"), file.size)

    def damage(self, file: File, problem: str) -> DamagedStoreError:
        message = f"{self.uri}/{file.path} is {problem}; `flobject verify` and then `flobject run` rebuild it"
        return DamagedStoreError(message, problem)


@dataclass(frozen=True)
class Outbox:
    """Writes data files under one writer's claim. They count for nothing until the driver commits them."""

    folder: Folder
    claim: int

    def put(
        self, place: str, suffix: str, data: bytes, *, recipe: str = "", inputs: Iterable[File] = (), **counts: int
    ) -> File:
        path = f"{place}/c{self.claim:010d}-{secrets.token_hex(8)}.{suffix}"
        self.folder.write(path, data)
        digest, sources = hashlib.sha256(data).hexdigest(), tuple(file.path for file in inputs)
        return File(path=path, size=len(data), sha256=digest, recipe=recipe, inputs=sources, counts=counts)


def claim_of(path: str) -> int | None:
    """The claim under which a file, finished or not, was written. None for a file that is not ours."""
    match = _WRITTEN.fullmatch(path)
    return int(match[1]) if match else None
