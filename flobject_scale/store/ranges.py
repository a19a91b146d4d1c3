"""Large files of a store, as arrays of bytes of which only some ranges need be read.

A file on disk is memory-mapped. One in a bucket gets an empty map of its size, whose pages take memory only once they
are fetched. FAISS and numpy then work on both in place. A digest covers a whole file, so these bytes are not checked.
"""

import mmap
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from flobject_scale.errors import MissingError, UnavailableError
from flobject_scale.files.overlap import SMALL_READS_AT_ONCE, overlapped
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.store.folder import File, Folder

Range = tuple[int, int]  # the first byte, and one more than the last

REQUEST_BYTES = 2**18  # receiving so many takes about as much CPU time as making a request
_PAGE = 2**14
_LARGEST_REQUEST = 2**22  # bytes; a longer range is divided, since one connection is slow


class MappedFile:
    """A file's bytes. Only those ranges of `data` are valid that its cache has been asked for."""

    def __init__(self, folder: Folder, file: File) -> None:
        self.file = file
        self.parsed: Any = None  # for a reader to keep its view of `data` in
        self._folder = folder
        self._uri = f"{folder.uri}/{file.path}"
        self._is_fetched = bytearray()  # by page
        if is_in_bucket(folder.uri):
            self._is_fetched = bytearray(-(-file.size // _PAGE))
            self.data = np.frombuffer(mmap.mmap(-1, file.size), np.uint8)
        else:
            self._check_size()
            try:
                with pa.memory_map(self._uri) as source:  # the map outlasts the descriptor
                    self.data = np.frombuffer(source.read_buffer(), np.uint8)
            except FileNotFoundError:
                raise folder.damage(file, "missing") from None

    @property
    def fetched_bytes(self) -> int:
        return _PAGE * self._is_fetched.count(1)

    def requests_for(self, ranges: Iterable[Range]) -> list[Range]:
        """Return the ranges to fetch, in whole pages, so as to have all of these. Close ones are joined."""
        lacking = []
        for start, stop in ranges:
            pages = start // _PAGE, -(-stop // _PAGE)
            first = self._is_fetched.find(0, *pages)
            if first >= 0:
                last = self._is_fetched.rfind(0, *pages)
                lacking.append((first * _PAGE, min((last + 1) * _PAGE, self.file.size)))
        joined: list[Range] = []
        for start, stop in sorted(lacking):
            if joined and start - joined[-1][1] <= REQUEST_BYTES:
                start, earlier_stop = joined.pop()
                stop = max(stop, earlier_stop)
            joined.append((start, stop))
        return [
            (part, min(part + _LARGEST_REQUEST, stop))
            for start, stop in joined
            for part in range(start, stop, _LARGEST_REQUEST)
        ]

    def fetch(self, start: int, stop: int) -> None:
        """Download a range of whole pages into `data`. Threads that do so at once write the same bytes."""
        try:
            content = self._folder.storage.read(self._uri, start, stop)
        except UnavailableError:
            self._check_size()
            raise
        if len(content) != stop - start:
            raise self._folder.damage(self.file, "cut short")
        self.data[start:stop] = np.frombuffer(content, np.uint8)
        pages = range(start // _PAGE, -(-stop // _PAGE))
        self._is_fetched[pages.start : pages.stop] = b"\1" * len(pages)

    def _check_size(self) -> None:
        """Raise `DamagedStoreError` unless the file is there, with the size that the log gives."""
        try:
            size = self._folder.storage.stat(self._uri).size
        except MissingError:
            raise self._folder.damage(self.file, "missing") from None
        if size != self.file.size:
            raise self._folder.damage(self.file, "cut short" if size < self.file.size else "altered")


class RangeCache:
    """Maps a store's files, and keeps up to `capacity` bytes of what it fetches for them. Threads may share it.

    It makes room by forgetting whole files, the least recently used first. A reader that has one can go on using it.
    """

    def __init__(self, folder: Folder, capacity: int) -> None:
        self.folder = folder
        self.is_remote = is_in_bucket(folder.uri)
        self._files = LRUCache[str, MappedFile](capacity, getsizeof=lambda mapped: mapped.fetched_bytes)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """The fetched bytes that it holds."""
        return int(self._files.currsize)

    def read(self, wanted: Iterable[tuple[File, Iterable[Range]]]) -> Iterator[MappedFile]:
        """Yield each file, in order, with those ranges valid.

        All that is lacking is fetched at once, or in steps of about half the capacity if it is more than that.
        """
        waiting: list[MappedFile] = []
        requests: list[tuple[MappedFile, Range]] = []
        lacking_bytes = 0
        for file, ranges in wanted:
            mapped = self._mapped(file)
            lacking = mapped.requests_for(ranges) if self.is_remote else ()
            if not (lacking or waiting):
                yield mapped
                continue
            waiting.append(mapped)
            requests += [(mapped, byte_range) for byte_range in lacking]
            lacking_bytes += sum(stop - start for start, stop in lacking)
            if lacking_bytes >= self._files.maxsize / 2:
                self._fetch(requests)
                yield from waiting
                waiting = []
                requests = []
                lacking_bytes = 0
        if waiting:
            self._fetch(requests)
            yield from waiting

    def keep_only(self, files: Collection[File]) -> None:
        """Forget all other files, as when the store has dropped them."""
        paths = {file.path for file in files}
        with self._lock:
            for path in self._files.keys() - paths:
                del self._files[path]

    def _mapped(self, file: File) -> MappedFile:
        """Return a file's map, which is made if the cache has none."""
        with self._lock:
            try:
                return self._files[file.path]
            except KeyError:
                return self._files.setdefault(file.path, MappedFile(self.folder, file))

    def _fetch(self, requests: list[tuple[MappedFile, Range]]) -> None:
        """Fetch ranges at once, and then make room for what their files have gained."""
        try:
            overlapped(lambda request: request[0].fetch(*request[1]), requests, SMALL_READS_AT_ONCE)
        finally:
            with self._lock:
                for mapped in dict.fromkeys(mapped for mapped, _ in requests):
                    self._files.pop(mapped.file.path, None)
                    with suppress(ValueError):  # it alone is over the capacity
                        self._files[mapped.file.path] = mapped
