"""Storage on a local or mounted file system."""

import errno
import fcntl
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.store.storage import Info, Storage, absolute, is_hidden


class Disk(Storage):
    def stat(self, uri: str) -> Info:
        with _reading(uri):
            status = os.stat(uri)
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{uri} is not a file")
        return Info(uri, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")

    def is_folder(self, uri: str) -> bool:
        return os.path.isdir(uri)

    def walk(self, folder: str, *, hidden: bool = False) -> Iterator[Info]:
        """A folder that cannot be listed, and a broken link, come with no version: reading them names the cause."""
        waiting, seen = [folder], {folder}
        while waiting:
            current = waiting.pop()
            try:
                entries = list(os.scandir(current))
            except OSError as error:
                if not isinstance(error, FileNotFoundError | NotADirectoryError):
                    yield Info(current, 0, "")
                continue
            for entry in entries:
                if is_hidden(entry.name) and not hidden:
                    continue
                if os.path.isdir(entry):
                    # A link up the tree would pull in everything beside the folder.
                    real = os.path.realpath(entry) if entry.is_symlink() else entry.path
                    if real not in seen and not Path(folder).is_relative_to(real):
                        seen.add(real)
                        waiting.append(real)
                else:
                    yield self.find([entry.path]).get(entry.path) or Info(entry.path, 0, "")

    def glob(self, folder: str, pattern: str) -> Iterator[Info]:
        for match in glob.iglob(pattern, root_dir=folder, recursive=True):
            if not any(map(is_hidden, Path(match).parts)):
                uri = absolute(os.path.join(folder, match))
                yield from self.walk(uri) if os.path.isdir(uri) else self.find([uri]).values()

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        with _reading(uri), open(uri, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, uri: str, data: bytes) -> None:
        with _staged(uri, data) as (staged, _):
            os.replace(staged, uri)

    def create(self, uri: str, data: bytes) -> bool:
        with _staged(uri, data) as (staged, folder):
            try:
                os.link(staged, uri)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP):
                    raise
                fcntl.flock(folder, fcntl.LOCK_EX)  # exFAT, common on external drives, has no links
                if os.path.exists(uri):
                    return False
                os.rename(staged, uri)
        return True

    def delete(self, uri: str) -> None:
        with _writing(uri):
            Path(uri).unlink(missing_ok=True)


@contextmanager
def _staged(uri: str, data: bytes) -> Iterator[tuple[Path, int]]:
    """The data in a hidden file beside its place, and its folder's descriptor. Both survive a power cut."""
    target = Path(uri)
    staged = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    with _writing(uri):
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            with open(staged, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staged, folder
            with suppress(OSError):  # some network file systems cannot sync a folder
                os.fsync(folder)
        finally:
            os.close(folder)
            staged.unlink(missing_ok=True)


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingError(f"{uri} does not exist") from None
    except OSError as error:
        raise UnavailableError(f"cannot read {uri}: {error.strerror}") from None


@contextmanager
def _writing(uri: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the folder"
        raise StorageError(f"cannot write {uri}: {error.strerror}; {cure} and run the same command again") from None
