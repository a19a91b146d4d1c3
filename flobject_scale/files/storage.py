"""One interface to files on disk and in buckets. A URI is an absolute path, or such as `s3://bucket/key`."""

import hashlib
import io
import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import IO, Any, NamedTuple, cast

from cachetools import LRUCache

from flobject_scale.errors import MissingError, MissingInputError, StorageError, UnavailableError, UsageError
from flobject_scale.files.clouds import SCHEMES, Cloud, bucket_and_key, cloud_of
from flobject_scale.settings import Access

BLOCK = 2 * 2**20  # sources' digests depend on it
CACHED_BLOCKS = 12
# Where file servers and operating systems keep their thumbnails, snapshots and rubbish.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@sharesnap", "@tmp"),  # Synology
    *("@recycle", "@recently-snapshot", "@transcode", "@__thumb"),  # QNAP
    *("~snapshot", "lost+found", "__macosx", "network trash folder", "temporary items"),
    *("$recycle.bin", "recycler", "system volume information"),
}


class Info(NamedTuple):
    """What a listing or `stat` says of a file."""

    uri: str
    size: int
    version: str  # changes whenever the contents do
    ctime: int = 0  # on a disk; it also changes where a program has put the modification time back


class Storage(ABC):
    """A disk or a cloud. Methods raise `UnavailableError` if one file is at fault, and else `StorageError`."""

    @abstractmethod
    def stat(self, uri: str) -> Info:
        """Return a file's size and version. Raises `MissingError` if there is none, or it is a folder."""

    def find(self, uris: Iterable[str]) -> dict[str, Info]:
        """Return the `stat` of many files, by URI. Those that are missing or forbidden are left out."""
        files = {}
        for uri in uris:
            with suppress(UnavailableError):
                files[uri] = self.stat(uri)
        return files

    def absent(self, uris: Iterable[str]) -> set[str]:
        """Return those that are known not to exist. A file that is forbidden or unreadable is not among them."""
        absent = set()
        for uri in uris:
            try:
                self.stat(uri)
            except MissingError:
                absent.add(uri)
            except UnavailableError:
                pass
        return absent

    @abstractmethod
    def is_folder(self, uri: str) -> bool: ...

    def walk(self, folder: str, *, hidden: bool = False) -> Iterator[Info]:
        """Yield the files below a folder, and none if it does not exist. Hidden ones come only with `hidden`."""
        return self.glob(folder, "**", hidden=hidden)

    @abstractmethod
    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        """Yield the files below a folder that match a pattern, and all files in the folders that match it."""

    @abstractmethod
    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes: ...

    @abstractmethod
    def write(self, uri: str, data: bytes) -> None:
        """Write a file atomically: readers see all of it or none."""

    @abstractmethod
    def writing(self, uri: str) -> AbstractContextManager[str]:
        """Like `write`, for what may not fit in memory: the block fills the local file whose path it is given."""

    @abstractmethod
    def create(self, uri: str, data: bytes) -> bool:
        """Like `write`, but only if there is no such file. Of several callers, one is told True."""

    def check_exclusive(self, scratch: str) -> None:  # noqa: B027
        """Raise if `create` would overwrite files here. The file `scratch` may be made and deleted to find out."""

    @abstractmethod
    def delete(self, uri: str) -> None:
        """Delete a file. One that is already gone is no error."""

    def delete_many(self, uris: Iterable[str]) -> None:
        """Delete files, in any order. After an error, any of them may be left."""
        for uri in uris:
            self.delete(uri)


def is_in_bucket(uri: str) -> bool:
    """Tell whether a URI is in an object store, where each request takes a round trip, and not on a disk."""
    return cloud_of(uri) is not None


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the URI of a user's path or bucket address. Links among its folders are resolved, but not a file's own."""
    text = os.fspath(path)
    if re.match(r"(az|https?)://.*[?&]sig=", text, re.IGNORECASE):
        raise UsageError("an address holds no signature; write az://container/prefix, and set AZURE_STORAGE_SAS_TOKEN")
    if cloud := cloud_of(text.lower()):
        bucket, _ = bucket_and_key(text)
        if not bucket:
            raise UsageError(f"{text} names no bucket; write {cloud.scheme}bucket/prefix")
        if "@" in bucket or ":" in bucket:
            raise UsageError(
                f"{cloud.scheme} is followed by a bucket's name alone, with no keys and no port; use {cloud.keys}"
            )
        return cloud.scheme + text[len(cloud.scheme) :].rstrip("/")
    if not text or "\0" in text or "://" in text:
        raise MissingInputError(f"{text!r} is neither a path nor an {SCHEMES} address")
    text = os.path.expanduser(text)
    if os.path.isdir(text):
        return os.path.realpath(text)
    folder, name = os.path.split(text.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def decoded_text(data: bytes, declared: str | None = None) -> str:
    """Decode a text file that a person saved: by its byte order mark, else as `declared`, UTF-8 or Windows-1252."""
    from bs4 import UnicodeDammit

    if not data:
        return ""
    encodings = ["utf-8", "windows-1252"]
    if declared:
        encodings.insert(0, declared)
    return UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""


def as_unicode(path: str) -> str:
    """Return a path that Parquet and JSON can hold, with any bytes that are not UTF-8 escaped."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(name: str) -> bool:
    """Tell whether a file's or folder's name starts with a dot, or is one that a system keeps for itself."""
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def storage_for(uri: str, access: Access) -> Storage:
    """Return the disk or the cloud's client that a URI is on. Each is made once."""
    cloud = cloud_of(uri)
    return _cloud_storage(cloud, access) if cloud else _disk()


@cache
def _disk() -> Storage:
    from flobject_scale.files.disk import Disk

    return Disk()


@cache
def _cloud_storage(cloud: Cloud, access: Access) -> Storage:
    """Return a cloud's client for these settings. Raises if the cloud's extra is not installed."""
    try:
        storage_class = pkgutil.resolve_name(cloud.storage_class)
    except ImportError as error:
        if not cloud.extra:
            raise
        raise StorageError(
            f"{cloud.scheme} needs this package's `{cloud.extra}` extra ({error}); "
            f'run `pip install ".[{cloud.extra}]"` in a clone of the project'
        ) from None
    return storage_class(access)


class Blocks:
    """Reads whole blocks and keeps the last few, so that a demuxer's small steps and seeks are not each a request."""

    def __init__(self, file: Info, access: Access) -> None:
        self.file = file
        self.digests: dict[int, bytes] = {}  # of the blocks that were read, by number
        self._storage = storage_for(file.uri, access)
        self._cache = LRUCache[int, memoryview](CACHED_BLOCKS)

    def block(self, number: int) -> memoryview:
        """Return one block. Unless it is cached, it is fetched and its digest noted."""
        if number not in self._cache:
            data = self.fetch(number * BLOCK, (number + 1) * BLOCK)
            self._cache[number] = memoryview(data)
            self.digests[number] = hashlib.sha256(data).digest()
        return self._cache[number]

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes, cut from the blocks that it lies in."""
        parts = []
        for number in _block_numbers(start, stop):
            offset = number * BLOCK
            parts.append(self.block(number)[max(start - offset, 0) : stop - offset])
        return b"".join(parts)

    def holds(self, start: int, stop: int) -> bool:
        """Tell whether all blocks of a range of bytes are cached."""
        return all(number in self._cache for number in _block_numbers(start, stop))

    def fetch(self, start: int, stop: int) -> bytes:
        """Return a range straight from the storage. It may run past the end."""
        return self._storage.read(self.file.uri, start, min(stop, self.file.size))

    def open(self) -> IO[bytes]:
        """Return a seekable file object that reads through these blocks."""
        return cast(IO[bytes], RangeFile(self.read, self.file.size))


class RangeFile(io.RawIOBase):
    """A seekable file over any function that reads a range of bytes."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        data = self._read_range(self._position, stop) if stop > self._position else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _block_numbers(start: int, stop: int) -> range:
    """Return the numbers of the blocks that a range of bytes lies in."""
    return range(start // BLOCK, (stop - 1) // BLOCK + 1)
