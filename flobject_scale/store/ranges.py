"""Large files of a store, as arrays of bytes of which only some ranges need be read.

A file on disk is memory-mapped. For one in a bucket, this machine's sparse copy is mapped, and pages are fetched into
that. FAISS and numpy then work on both in place. A digest covers a whole file, so it cannot check a range.
"""

import hashlib
import mmap
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.errors import MissingError, UnavailableError
from flobject_scale.files.overlap import SMALL_READS_AT_ONCE, overlapped
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.sparse_copies import PAGE, SparseCopy, copies_folder, delete_copies, trim_copies

Range = tuple[int, int]  # the first byte, and one more than the last

REQUEST_BYTES = 2**18  # receiving so many takes about as much CPU time as making a request
_LARGEST_REQUEST = 2**22  # bytes; a longer range is divided, since one connection is slow
_STEP_BYTES = 2**28  # about the most that is fetched before any of it is used


class MappedFile:
    """A file's bytes. Only those ranges of `data` are valid that its cache has been asked for.

    A file in a bucket that has no `copy` is fetched into an empty map in memory.
    """

    def __init__(self, folder: Folder, file: File, copy: SparseCopy | None = None) -> None:
        self.file = file
        self.copy = copy
        self.parsed: Any = None  # for a reader to keep its view of `data` in
        self._folder = folder
        self._uri = f"{folder.uri}/{file.path}"
        self._is_valid = bytearray()  # by page
        if is_in_bucket(folder.uri):
            self._is_valid = bytearray(-(-file.size // PAGE))
            self.data = copy.data if copy else np.frombuffer(mmap.mmap(-1, file.size), np.uint8)
        else:
            self._check_size()
            try:
                with pa.memory_map(self._uri) as source:  # the map outlasts the descriptor
                    self.data = np.frombuffer(source.read_buffer(), np.uint8)
            except FileNotFoundError:
                raise folder.damage(file, "missing") from None

    def requests_for(self, ranges: Iterable[Range], unit: int = 1) -> list[Range]:
        """Return the ranges to fetch so as to have all of these, in units of so many pages. Close ones are joined."""
        lacking = []
        for start, stop in ranges:
            if pages := self._lacking_pages(start // PAGE, -(-stop // PAGE)):
                first = pages[0] // unit * unit
                end = (pages[-1] // unit + 1) * unit
                lacking.append((first * PAGE, min(end * PAGE, self.file.size)))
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

    def fetch(self, start: int, stop: int) -> bool:
        """Download a range of whole pages into `data`. Returns False if the copy is deleted, or its disk is full."""
        try:
            content = self._folder.storage.read(self._uri, start, stop)
        except UnavailableError:
            self._check_size()
            raise
        if len(content) != stop - start:
            raise self._folder.damage(self.file, "cut short")
        if self.copy:
            try:
                self.copy.write(start, content)
            except OSError:
                return False
        else:
            self.data[start:stop] = np.frombuffer(content, np.uint8)
        pages = range(start // PAGE, -(-stop // PAGE))
        self._is_valid[pages.start : pages.stop] = b"\1" * len(pages)
        return True

    def _lacking_pages(self, start: int, stop: int) -> list[int]:
        """Return the pages in a range that are not valid. Those that another process has fetched are checked once."""
        lacking = []
        page = self._is_valid.find(0, start, stop)
        while page >= 0:
            if self.copy and self.copy.has(page):
                self._is_valid[page] = 1
            else:
                lacking.append(page)
            page = self._is_valid.find(0, page + 1, stop)
        return lacking

    def _check_size(self) -> None:
        """Raise `DamagedStoreError` unless the file is there, with the size that the log gives."""
        try:
            size = self._folder.storage.stat(self._uri).size
        except MissingError:
            raise self._folder.damage(self.file, "missing") from None
        if size != self.file.size:
            raise self._folder.damage(self.file, "cut short" if size < self.file.size else "altered")


class _Reading(NamedTuple):
    """Some ranges of a file that a reader wants, and the requests that those need."""

    mapped: MappedFile
    ranges: list[Range]
    requests: list[Range]


class RangeCache:
    """Maps a store's files, and keeps what it fetches for them in this machine's copies. Threads may share it.

    The copies of all stores are trimmed to `capacity` bytes. If they cannot be written, `warn` is called once, and each
    read fetches into memory all that it needs.
    """

    def __init__(self, folder: Folder, capacity: int, warn: Callable[[str], None] = lambda _: None) -> None:
        self.folder = folder
        self.is_remote = is_in_bucket(folder.uri)
        self._capacity = capacity
        self._warn = warn
        self._has_warned = False
        self._unit = 1  # pages, of which a request has a whole number
        self._files: dict[str, MappedFile] = {}  # by path
        self._lock = threading.Lock()

    def expect_reads_all_over(self, files: Collection[File]) -> None:
        """Make larger requests from now on, if all of these files fit. Later reads will use the rest of each."""
        if sum(file.size for file in files) <= self._capacity:
            self._unit = max(REQUEST_BYTES // PAGE, 1)

    def read(self, wanted: Iterable[tuple[File, Iterable[Range]]]) -> Iterator[MappedFile]:
        """Yield each file, in order, with those ranges valid. All that is lacking is fetched at once, or in steps."""
        waiting: list[_Reading] = []
        lacking_bytes = 0
        for file, ranges in wanted:
            mapped = self._mapped(file)
            if not self.is_remote:
                yield mapped
                continue
            ranges = list(ranges)
            requests = mapped.requests_for(ranges, self._unit if mapped.copy else 1)
            if not (requests or waiting):
                yield mapped
                continue
            waiting.append(_Reading(mapped, ranges, requests))
            lacking_bytes += sum(stop - start for start, stop in requests)
            if lacking_bytes >= _STEP_BYTES:
                yield from self._fetched(waiting)
                waiting = []
                lacking_bytes = 0
        if waiting:
            yield from self._fetched(waiting)

    def whole(self, file: File) -> bytes:
        """Return all of a small file, checked against the log."""
        if self.is_remote:
            [mapped] = self.read([(file, [(0, file.size)])])
            if hashlib.sha256(mapped.data.data).hexdigest() == file.sha256:
                return mapped.data.tobytes()
        return self.folder.fetch(file)  # which says what is wrong with it

    def keep_only(self, files: Collection[File]) -> None:
        """Forget the store's other files, as when it has dropped them."""
        paths = {file.path for file in files}
        if self.is_remote:
            delete_copies(self.folder, but_for=files)
        with self._lock:
            self._files = {path: mapped for path, mapped in self._files.items() if path in paths}

    def _mapped(self, file: File) -> MappedFile:
        """Return a file's map. A new one is made if there is none, or if its copy has been deleted."""
        with self._lock:
            mapped = self._files.pop(file.path, None)
            if mapped is None or (mapped.copy and mapped.copy.is_deleted):
                mapped = MappedFile(self.folder, file, self._copy_of(file))
            if mapped.copy:
                mapped.copy.mark_used()
            if mapped.copy or not self.is_remote:
                self._files[file.path] = mapped
            return mapped

    def _copy_of(self, file: File) -> SparseCopy | None:
        """Return this machine's copy of a file, or None if it needs none or can have none."""
        if not (self.is_remote and self._capacity):
            return None
        try:
            return SparseCopy(self.folder, file)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"searches are slow, as the index cannot be cached in {copies_folder()}: "
                    f"{error.strerror or error}; FLOBJECT_INDEX_CACHE can name another folder"
                )
            return None

    def _fetched(self, readings: list[_Reading]) -> list[MappedFile]:
        """Make the requests, and return the files. One whose copy has refused some pages is read again, into memory."""
        try:
            refusing = _fetch(readings)
        finally:
            self._trim()
        in_memory = {}
        for number, (mapped, ranges, _) in enumerate(readings):
            if mapped in refusing:
                empty = MappedFile(self.folder, mapped.file)
                in_memory[number] = _Reading(empty, ranges, empty.requests_for(ranges))
        _fetch(in_memory.values())
        return [in_memory.get(number, reading).mapped for number, reading in enumerate(readings)]

    def _trim(self) -> None:
        """Bring the copies within the capacity, and close those that any process has deleted."""
        if self._capacity:
            trim_copies(self._capacity)
        with self._lock:
            self._files = {
                path: mapped for path, mapped in self._files.items() if mapped.copy and not mapped.copy.is_deleted
            }


def _fetch(readings: Iterable[_Reading]) -> set[MappedFile]:
    """Make all of the requests at once. Returns the files whose copies have refused some pages."""
    requests = [(reading.mapped, byte_range) for reading in readings for byte_range in reading.requests]
    are_kept = overlapped(lambda request: request[0].fetch(*request[1]), requests, SMALL_READS_AT_ONCE)
    return {mapped for (mapped, _), is_kept in zip(requests, are_kept, strict=True) if not is_kept}
