"""The cache folder in which a machine's processes share the parts of stores' files that they have fetched.

A copy is a sparse file: the file's own bytes, and then a checksum for each page that has been written. A page counts
only if it matches its checksum, so nothing needs a lock or a sync. Writers of one page write the same bytes, and a
copy is only ever deleted whole, which leaves other processes' maps of it valid.
"""

import errno
import hashlib
import os
import re
import shutil
import time
import zlib
from array import array
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from flobject_scale.files.room import cache_folder
from flobject_scale.store.folder import Blob, Folder

PAGE = 2**14  # bytes
_CHECKSUM = np.dtype(np.uint32)
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.\w+\.sparse")  # other files in the folder are left alone
_LEAST_FREE_BYTES = 2**29  # on a disk with less, no copy is begun
_CODES_STAY_SECONDS = 3600  # longer than other files, since every query needs them


class SparseCopy:
    """This machine's copy of a store's file, mapped as `data`. Making or writing one can raise `OSError`."""

    def __init__(self, folder: Folder, file: Blob) -> None:
        self._path = str(copies_folder() / _name_of(folder, file))
        pages = -(-file.size // PAGE)
        self._checksums_start = pages * PAGE
        length = self._checksums_start + pages * _CHECKSUM.itemsize

        copies_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _opened(self._path, os.O_CREAT) as descriptor:
            self._status = os.fstat(descriptor)
            if self._status.st_size < length:
                if shutil.disk_usage(copies_folder()).free < _LEAST_FREE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                _write(descriptor, bytes(length - self._checksums_start), self._checksums_start)
            # A shared map that holds no descriptor, unlike Python's own. The path may name a later copy by now.
            with pa.memory_map(f"/dev/fd/{descriptor}", "r+") as source:
                content = np.frombuffer(source.read_buffer(), np.uint8)
        self.data = content[: file.size]
        self._checksums = content[self._checksums_start : length].view(_CHECKSUM)

    def has(self, page: int) -> bool:
        """Tell whether a page has been written, and is whole."""
        checksum = int(self._checksums[page])
        return checksum != 0 and checksum == _checksum(self.data.data, page)

    def write(self, start: int, content: bytes) -> None:
        """Write whole pages. They do not go through the map, where a full disk would kill the process."""
        checksums = array("I", (_checksum(memoryview(content), page) for page in range(-(-len(content) // PAGE))))
        with _opened(self._path) as descriptor:
            if not os.path.samestat(os.fstat(descriptor), self._status):  # a later copy has its name
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            _write(descriptor, content, start)
            _write(descriptor, checksums.tobytes(), self._checksums_start + start // PAGE * _CHECKSUM.itemsize)

    def mark_used(self) -> None:
        """Note that the copy is in use now, which puts off its deletion."""
        now = time.time()  # finer than the file system's clock
        with suppress(OSError):
            os.utime(self._path, (now, now))

    @property
    def is_deleted(self) -> bool:
        """Whether it has left the folder. It takes up room until its last map is closed."""
        try:
            return not os.path.samestat(os.stat(self._path), self._status)
        except OSError:
            return True


def copies_folder() -> Path:
    """Return the folder that has the copies of all stores' files."""
    return Path(os.environ.get("FLOBJECT_INDEX_CACHE") or cache_folder() / "index")


def trim_copies(capacity: int) -> None:
    """Delete the least recently used copies until the rest take `capacity` bytes at most, and half of the disk's room.

    That room is what would be free without them.
    """
    copies = []
    for path in _copies():
        with suppress(OSError):  # another process has deleted it
            status = os.stat(path)
            grace = _CODES_STAY_SECONDS if path.endswith(".faiss.sparse") else 0
            copies.append((status.st_mtime + grace, status.st_blocks * 512, path))
    used = sum(size for _, size, _ in copies)
    with suppress(OSError):
        capacity = min(capacity, (used + shutil.disk_usage(copies_folder()).free) // 2)
    for _, size, path in sorted(copies):
        if used <= capacity:
            break
        with suppress(OSError):
            os.unlink(path)
        used -= size


def delete_copies(folder: Folder, but_for: Collection[Blob] = ()) -> None:
    """Delete this machine's copies of a store's files, apart from some."""
    kept = {_name_of(folder, file) for file in but_for}
    prefix = _prefix_of(folder)
    for path in _copies():
        name = os.path.basename(path)
        if name.startswith(prefix) and name not in kept:
            with suppress(OSError):
                os.unlink(path)


def _copies() -> list[str]:
    """Return the paths of all copies."""
    try:
        return [entry.path for entry in os.scandir(copies_folder()) if _NAME.fullmatch(entry.name)]
    except OSError:
        return []


def _prefix_of(folder: Folder) -> str:
    return hashlib.sha256(folder.uri.encode()).hexdigest()[:16]


def _name_of(folder: Folder, file: Blob) -> str:
    """Return a copy's name. The path is part of it, so a file that was rebuilt alike does not inherit damage."""
    digest = hashlib.sha256(f"{file.path} {file.sha256} {PAGE}".encode()).hexdigest()[:32]
    return f"{_prefix_of(folder)}-{digest}.{file.path.rpartition('.')[2]}.sparse"


def _checksum(content: memoryview, page: int) -> int:
    """Return the checksum of one page of some bytes. It is never 0, which marks a page that is not there."""
    return zlib.crc32(content[page * PAGE : (page + 1) * PAGE]) or 1


@contextmanager
def _opened(path: str, flags: int = 0) -> Iterator[int]:
    """Open a file for writing, and yield its descriptor. A new one can be read by this user alone."""
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write(descriptor: int, content: bytes, start: int) -> None:
    """Write all of some bytes at a place in a file, or raise."""
    if os.pwrite(descriptor, content, start) < len(content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
