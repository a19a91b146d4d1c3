"""Files that must be on this machine to be memory-mapped. Those of a store in S3 are copied to a cache."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flobject_scale.errors import MissingError, StorageError
from flobject_scale.files.room import cache_folder, writing_in
from flobject_scale.files.storage import S3_SCHEME
from flobject_scale.store.folder import File, Folder

_BLOCK = 32 * 2**20
_ABANDONED_SECONDS = 24 * 3600  # a copy that began this long ago was interrupted


def drop_unlisted(folder: Folder, listed: Collection[File]) -> None:
    """Delete this machine's copies of files that the store no longer has."""
    names = {file.sha256 for file in listed}
    for path in _cache_path(folder).glob("*"):
        with suppress(FileNotFoundError):
            if path.name.partition(".")[0] in names:
                if path.is_dir() and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(path)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def check_room(folder: Folder, wanted: Collection[File]) -> int:
    """Return the bytes that are still to be fetched, if they will fit."""
    if not (wanted and folder.uri.startswith(S3_SCHEME)):
        return 0
    cache = _cache(folder)
    needed = sum(file.size for file in wanted if not (cache / file.sha256).exists())
    if needed > (free := shutil.disk_usage(cache).free):
        raise StorageError(
            f"a local copy of the index needs {needed / 1e9:.3g} GB more in {cache}, which has {free / 1e9:.3g} GB "
            "free; point XDG_CACHE_HOME at a larger disk"
        )
    return needed


def local_path(folder: Folder, file: File) -> str:
    """A copy is checked against the log as it is made. A file that is local anyway has only its size checked."""
    try:
        if not folder.uri.startswith(S3_SCHEME):
            info = folder.storage.stat(f"{folder.uri}/{file.path}")
            if info.size != file.size:
                raise folder.damage(file, "cut short" if info.size < file.size else "altered")
            return info.uri
        target = _cache(folder) / file.sha256
        if not target.exists() or target.stat().st_size != file.size:
            with _locked(target.parent):  # a node's processes fetch it once between them
                if not target.exists() or target.stat().st_size != file.size:
                    _copy(folder, file, target)
        return str(target)
    except MissingError:
        raise folder.damage(file, "missing") from None


@contextmanager
def _locked(cache: Path) -> Iterator[None]:
    descriptor = os.open(cache, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _copy(folder: Folder, file: File, target: Path) -> None:
    with (
        writing_in(target.parent, "XDG_CACHE_HOME"),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}.") as scratch,
    ):
        source, digest = folder.open(file), hashlib.sha256()
        with open(f"{scratch}/copy", "wb") as copy:
            while block := source.read(_BLOCK):
                digest.update(block)
                copy.write(block)
            copy.flush()
            os.fsync(copy.fileno())
        if digest.hexdigest() != file.sha256:
            raise folder.damage(file, "altered")
        os.replace(copy.name, target)


def _cache(folder: Folder) -> Path:
    cache = _cache_path(folder)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache


def _cache_path(folder: Folder) -> Path:
    return cache_folder() / hashlib.sha256(folder.uri.encode()).hexdigest()[:16]
