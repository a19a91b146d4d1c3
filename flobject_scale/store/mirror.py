"""Files that must be on this machine to be memory-mapped. Those of a store in S3 are copied to a cache."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.files.room import cache_folder, writing_in
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.store.folder import File, Folder

_BLOCK = 32 * 2**20
_ATTEMPTS = 3

Mapped = TypeVar("Mapped")


def drop_unlisted(folder: Folder, listed: Collection[File]) -> None:
    """Delete this machine's copies of files that the store no longer has, and what interrupted copying has left."""
    cache = _cache_path(folder)
    names = {file.sha256 for file in listed}
    for path in cache.glob("*"):
        if path.suffix:  # a download's scratch folder; a finished copy is named by its digest alone
            # Whoever is copying holds the lock, so a scratch folder is abandoned if the lock can be had.
            with suppress(BlockingIOError, FileNotFoundError), _locked(cache, wait=False):
                shutil.rmtree(path)
        elif path.name not in names:
            path.unlink(missing_ok=True)


def check_room(folder: Folder, wanted: Collection[File]) -> int:
    """Return the bytes that copying these files to the cache still needs. Raises if they do not fit."""
    if not (wanted and is_in_bucket(folder.uri)):
        return 0
    cache = _made_cache(folder)
    needed_bytes = sum(file.size for file in wanted if not (cache / file.sha256).exists())
    free_bytes = shutil.disk_usage(cache).free
    if needed_bytes > free_bytes:
        raise StorageError(
            f"a local copy of the index needs {needed_bytes / 1e9:.3g} GB more in {cache}, "
            f"which has {free_bytes / 1e9:.3g} GB free; point XDG_CACHE_HOME at a larger disk"
        )
    return needed_bytes


def mapped(folder: Folder, file: File, map_path: Callable[[str], Mapped]) -> Mapped:
    """Memory-map a store's file, by calling `map_path` on a local path of it, and return the result.

    Another process may delete the cached copy just before it is mapped, so a failure is tried again a few times.
    """
    for _ in range(_ATTEMPTS - 1):
        with suppress(OSError, RuntimeError):  # what Arrow and FAISS raise
            return map_path(local_path(folder, file))
    return map_path(local_path(folder, file))


def local_path(folder: Folder, file: File) -> str:
    """Return a path on this machine for a store's file, which is first copied to the cache if it is in S3.

    A copy is checked against the log as it is made. A file that is local anyway has only its size checked.
    """
    try:
        if not is_in_bucket(folder.uri):
            info = folder.storage.stat(f"{folder.uri}/{file.path}")
            if info.size != file.size:
                raise folder.damage(file, "cut short" if info.size < file.size else "altered")
            return info.uri
        target = _made_cache(folder) / file.sha256
        if not _is_cached(target, file):
            with _locked(target.parent):  # a node's processes fetch it once between them
                if not _is_cached(target, file):
                    _copy(folder, file, target)
        return str(target)
    except MissingError:
        raise folder.damage(file, "missing") from None


def _is_cached(copy: Path, file: File) -> bool:
    """Tell whether the cache has a copy of the right size."""
    with suppress(FileNotFoundError):
        return copy.stat().st_size == file.size
    return False


@contextmanager
def _locked(cache: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock on a cache folder for the block. Without `wait`, raise `BlockingIOError` if it is taken."""
    descriptor = os.open(cache, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has the descriptor too
        os.close(descriptor)


def _copy(folder: Folder, file: File, target: Path) -> None:
    """Download a file to a scratch folder, check its digest, and only then move it to `target`."""
    with (
        writing_in(target.parent, "XDG_CACHE_HOME"),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}.") as scratch,
    ):
        source = folder.open(file)
        digest = hashlib.sha256()
        with open(f"{scratch}/copy", "wb") as copy:
            while block := source.read(_BLOCK):
                digest.update(block)
                copy.write(block)
            copy.flush()
            os.fsync(copy.fileno())
        if digest.hexdigest() != file.sha256:
            raise folder.damage(file, "altered")
        os.replace(copy.name, target)


def _made_cache(folder: Folder) -> Path:
    """Return a store's cache folder, after making it if need be. Only this user can read it."""
    cache = _cache_path(folder)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache


def _cache_path(folder: Folder) -> Path:
    """Return the path of a store's cache folder on this machine, which is named by a hash of its URI."""
    return cache_folder() / hashlib.sha256(folder.uri.encode()).hexdigest()[:16]
