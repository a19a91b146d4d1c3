"""What all object stores share. A cloud's own class only makes single requests, and reads its library's errors."""

import io
import math
import os
import tempfile
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache, partial, reduce
from http import HTTPStatus
from typing import IO, ClassVar, Generic, TypeVar

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.clouds import Cloud, bucket_and_key
from flobject_scale.files.globs import Glob, Positions
from flobject_scale.files.key_ranges import Page, in_ranges, in_series
from flobject_scale.files.overlap import overlapped
from flobject_scale.files.retries import AlreadyThereError, Cause, RequestError, Retrier, explained, failure_of
from flobject_scale.files.storage import Info, Storage, is_hidden
from flobject_scale.settings import Access

Client = TypeVar("Client")

JOINING_SECONDS = 900  # that a server may take over joining the parts of an upload, with nothing to show for it
_PART_BYTES = 64 * 2**20  # anything larger goes in parts, as one request takes 5 GiB at most
_MAX_PARTS = 10_000
_PROBES = 4  # two would do, but a writer that probes at the same moment may delete the file in between
_MOST_SINGLE_REQUESTS = 8  # up to this many files of a folder are asked for one by one


class Bucket(Storage, Generic[Client]):
    """The buckets of one cloud. Requests name bucket and key themselves, so that no key is ever read as a pattern."""

    cloud: ClassVar[Cloud]
    condition: ClassVar[str]  # the cloud's name for "only if there is no such object"

    def __init__(self, access: Access) -> None:
        self._access = access
        self._retrier = Retrier(self.cloud, access, self._diagnose)
        # A client does not survive a fork. A child keeps its parent's unused, as closing it would harm the parent.
        self._clients: dict[int, Future[Client]] = {}  # by process id

    @abstractmethod
    def _new_client(self) -> Client:
        """Make a client with no caching or retries of its own."""

    @abstractmethod
    def _diagnose(self, error: Exception) -> RequestError:
        """Say what an exception of the client means."""

    @abstractmethod
    def _stat(self, uri: str) -> Info:
        """Return an object's size and version."""

    @abstractmethod
    def _page(self, folder: str, after: str, token: str | None, *, is_flat: bool, size: int | None) -> Page:
        """Return one page of the objects below a folder, or with `is_flat` of those directly in it.

        It starts near the URI `after`, or goes on from a page's `token`. `size` asks for fewer than usual.
        """

    @abstractmethod
    def _put(self, uri: str, data: bytes, is_exclusive: bool) -> None:
        """Upload a small object. With `is_exclusive`, raise `AlreadyThereError` if there is one."""

    @abstractmethod
    def _put_large(self, uri: str, file: IO[bytes], size: int, is_exclusive: bool) -> None:
        """Like `_put`, in parts that are retried singly. No reader sees the object before the last has arrived."""

    @abstractmethod
    def _delete(self, uri: str) -> None: ...

    @property
    def _client(self) -> Client:
        """This process's client, which is made on first use. Looking for keys can be slow, so threads share a try."""
        process = os.getpid()
        ours = Future[Client]()
        client = self._clients.setdefault(process, ours)
        if client is ours:
            try:
                ours.set_result(self._new_client())
            except BaseException as error:
                del self._clients[process]
                ours.set_exception(error)
        return client.result()

    def stat(self, uri: str) -> Info:
        if not bucket_and_key(uri)[1]:
            raise MissingError(f"{uri} is a bucket, not a file")
        return self._stat(uri)

    def find(self, uris: Iterable[str]) -> dict[str, Info]:
        """Return the `stat` of many objects, by URI. A folder that has many of them is listed instead."""
        crowded, sparse = _by_folder(uris)
        listed = self._look_in(crowded)
        # The credentials may allow reading but not listing.
        singles = [[uri] for folder, wanted in (sparse | crowded).items() if folder not in listed for uri in wanted]
        files: dict[str, Info] = {}
        for found in [*listed.values(), *overlapped(super().find, singles)]:
            files |= found
        return files

    def absent(self, uris: Iterable[str]) -> set[str]:
        """Return the objects that are known not to exist.

        Without permission to list a folder, a server may answer alike for a missing object and a forbidden one. So
        none of the objects in such a folder is returned.
        """
        crowded, sparse = _by_folder(uris)
        absent: set[str] = set()
        for folder, listed in self._look_in(crowded).items():
            absent |= crowded[folder] - listed.keys()
        singles = []
        for folder, may_list in zip(sparse, overlapped(self._may_list, sparse), strict=True):
            if may_list:
                singles += [[uri] for uri in sparse[folder]]
        return absent.union(*overlapped(super().absent, singles))

    def is_folder(self, uri: str) -> bool:
        """Tell whether a URI is a bucket, or a prefix that has any object below it."""
        return not bucket_and_key(uri)[1] or next(self._list(uri, size=2), None) is not None

    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        """List all objects below a folder, and yield those that match the pattern."""
        glob = Glob(pattern)

        @lru_cache
        def positions_in(subfolder: str) -> Positions:
            """Match a subfolder's names, once for all of its files."""
            names = subfolder[len(folder) :].split("/")[1:]
            if not hidden and any(map(is_hidden, names)):
                return frozenset()
            return reduce(glob.step, names, glob.start)

        for info in self._list(folder):
            subfolder, _, name = info.uri.rpartition("/")
            positions = positions_in(subfolder)
            is_match = glob.accepts(positions) or glob.accepts(glob.step(positions, name))
            if is_match and (hidden or not is_hidden(name)):
                yield info

    def write(self, uri: str, data: bytes) -> None:
        self._upload(uri, io.BytesIO(data), len(data))

    @contextmanager
    def writing(self, uri: str) -> Iterator[str]:
        """Yield the path of a temporary file to fill, and upload it once the block has succeeded."""
        with tempfile.NamedTemporaryFile() as file:
            yield file.name
            self._upload(uri, file, os.path.getsize(file.name))

    def create(self, uri: str, data: bytes) -> bool:
        """Write an object only if it does not exist. Returns whether it now has this data."""
        # Our own first attempt may have arrived, and its answer been lost.
        return self._put_if_absent(uri, data) or self.read(uri) == data

    def check_exclusive(self, scratch: str) -> None:
        """Raise if the server ignores conditional writes: then one object can be created again and again."""
        try:
            # A server that honours the condition refuses one of these writes, as the first has made the object.
            exclusive = not all(self._put_if_absent(scratch, b"probe") for _ in range(_PROBES))
        except StorageError as error:
            if failure_of(error).status != HTTPStatus.NOT_IMPLEMENTED:
                raise
            exclusive = False
        self.delete(scratch)
        if not exclusive:
            raise StorageError(
                f"the server of bucket {bucket_and_key(scratch)[0]} does not honour {self.condition}, so two writers "
                "could overwrite each other; keep only sources here, and the store on a disk, "
                "AWS, MinIO, gs:// or az://"
            )

    def delete(self, uri: str) -> None:
        with self._changing(uri), suppress(MissingError):
            self._delete(uri)

    def delete_many(self, uris: Iterable[str]) -> None:
        overlapped(self.delete, uris)

    def _list(self, folder: str, *, is_flat: bool = False, size: int | None = None) -> Iterator[Info]:
        """Yield the objects below a folder, in the server's order. With a `size` of page, nothing is read ahead."""
        fetch = partial(self._page, folder, is_flat=is_flat, size=size)
        files = in_series(fetch) if size else in_ranges(fetch, f"{folder}/")
        try:
            for file in files:
                if not file.uri.endswith("/"):  # consoles make such objects to stand for folders
                    yield file
        except MissingError as error:  # a folder that is not there has an empty listing
            raise explained(RequestError(Cause.NO_BUCKET, ""), self.cloud, folder) from error

    def _look_in(self, by_folder: dict[str, set[str]]) -> dict[str, dict[str, Info]]:
        """List folders at once, and return the wanted files of each. A folder that may not be listed is left out."""

        def look_in(folder: str) -> dict[str, Info] | None:
            try:
                return {file.uri: file for file in self._list(folder, is_flat=True) if file.uri in by_folder[folder]}
            except UnavailableError:
                return None

        listings = zip(by_folder, overlapped(look_in, by_folder), strict=True)
        return {folder: files for folder, files in listings if files is not None}

    def _may_list(self, folder: str) -> bool:
        """Tell whether a folder may be listed. Raises if its bucket is missing."""
        try:
            next(self._list(folder, size=2), None)
        except UnavailableError:
            return False
        return True

    def _upload(self, uri: str, file: IO[bytes], size: int, is_exclusive: bool = False) -> None:
        """Upload a file at once, or in parts if it is large."""
        with self._changing(uri):
            if size <= _PART_BYTES:
                self._put(uri, file.read(), is_exclusive)
            else:
                self._put_large(uri, file, size, is_exclusive)

    def _put_if_absent(self, uri: str, data: bytes) -> bool:
        """Write an object unless it exists. Returns whether it was written."""
        try:
            self._upload(uri, io.BytesIO(data), len(data), is_exclusive=True)
        except AlreadyThereError:
            return False
        return True

    @contextmanager
    def _changing(self, uri: str) -> Iterator[None]:
        """Turn an error about one object into a `StorageError`, since a failed write is the storage's fault."""
        try:
            yield
        except MissingError as error:
            advice = "run the command again"
            raise StorageError(f"{self.cloud.name} failed to write {uri} ({failure_of(error)}); {advice}") from error
        except UnavailableError as error:
            advice = "a store needs read and write access"
            raise StorageError(f"these keys may not write {uri} ({failure_of(error)}); {advice}") from error


def object_info(uri: str, size: int, tag: str) -> Info:
    """Return an object's `Info`, whose version is its size and its ETag or generation."""
    return Info(uri, size, f"{size}-" + tag.strip('"'))


def bucket_and_prefix(folder: str) -> tuple[str, str]:
    """Return the name of a folder's bucket, and what the keys below the folder start with."""
    bucket, key = bucket_and_key(folder)
    return bucket, f"{key}/" if key else ""


def part_size(size: int) -> int:
    """Return the size of the parts in which a large file is uploaded."""
    return max(_PART_BYTES, math.ceil(size / _MAX_PARTS))


def parts_of(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the parts in which a large file is uploaded."""
    return iter(partial(file.read, part_size(size)), b"")


def _by_folder(uris: Iterable[str]) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """Group URIs by the folder that they are directly in. Returns the folders that are worth listing, and the rest."""
    by_folder = defaultdict(set)
    for uri in uris:
        by_folder[uri.rpartition("/")[0]].add(uri)
    crowded = {folder: wanted for folder, wanted in by_folder.items() if len(wanted) > _MOST_SINGLE_REQUESTS}
    sparse = {folder: wanted for folder, wanted in by_folder.items() if folder not in crowded}
    return crowded, sparse
