"""Storage on a local or mounted file system."""

import errno
import fcntl
import os
import secrets
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from flobject_scale.errors import MissingError, StorageError, UnavailableError
from flobject_scale.files.globs import Glob
from flobject_scale.files.storage import Info, Storage, is_hidden

# The ways in which file systems say that they have no hard links, or no locks.
_UNSUPPORTED = {
    *(errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.EINVAL, errno.EXDEV, errno.EMLINK, errno.ENOLCK, errno.EBADF),
}


class Disk(Storage):
    def stat(self, uri: str) -> Info:
        """Return a regular file's `Info`, whose version is its size and modification time."""
        with _reading(uri):
            status = os.stat(uri)
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{uri} is not a file")
        return Info(uri, status.st_size, f"{status.st_size}-{status.st_mtime_ns}", status.st_ctime_ns)

    def is_folder(self, uri: str) -> bool:
        return os.path.isdir(uri)

    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        """Yield the files below a folder that match a pattern, by their real paths.

        A folder that cannot be listed, and a broken link, come with no version: reading them names the cause.
        """
        for entry in _walk(folder, Glob(pattern), hidden):
            if not entry.is_folder:
                yield self.find([entry.real_path]).get(entry.real_path) or Info(entry.real_path, 0, "")

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        with _reading(uri), open(uri, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, uri: str, data: bytes) -> None:
        with _staged(uri, data) as (staged, _):
            os.replace(staged, uri)

    @contextmanager
    def writing(self, uri: str) -> Iterator[str]:
        """Yield the path of a hidden file to fill, and rename it to `uri` once the block has succeeded."""
        with _staged(uri, b"") as (staged, _):
            yield str(staged)
            with open(staged, "rb") as file:
                os.fsync(file.fileno())
            os.replace(staged, uri)

    def create(self, uri: str, data: bytes) -> bool:
        """Write a file only if it does not exist, by a hard link, which is atomic. Returns whether it was written."""
        with _staged(uri, data) as (staged, folder):
            try:
                os.link(staged, uri)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                with _locked(folder):  # exFAT and most FUSE mounts have no links
                    if os.path.exists(uri):
                        return False
                    os.rename(staged, uri)
        return True

    def delete(self, uri: str) -> None:
        with writing_to(uri):
            Path(uri).unlink(missing_ok=True)


def linked_folders(folder: str, pattern: str = "**") -> dict[str, list[str]]:
    """Return the paths of the symbolic links to folders that lie below a folder, by their targets.

    A broken link counts too, since it may lead to a disk that is not mounted. Only the links that a match of the glob
    `pattern` could lead through are looked for.
    """
    links = defaultdict(list)
    for entry in _walk(folder, Glob(pattern), hidden=False, only_links=True):
        target = entry.real_path if entry.is_folder else _target_of(entry.real_path)
        if target:
            links[target].append(entry.path)
    return links


def _target_of(link: str) -> str | None:
    """Return where a link leads, or None if it has vanished or may not be read, as happens all the time in /proc."""
    try:
        return os.path.realpath(link)
    except OSError:
        return None


class _Entry(NamedTuple):
    """A file or a linked folder that a walk has found."""

    path: str  # as it was reached from the root, through any links
    real_path: str  # with links to folders resolved
    is_folder: bool


def _walk(root: str, glob: Glob, hidden: bool, only_links: bool = False) -> Iterator[_Entry]:
    """Yield the files below a folder that match a pattern, and the links to folders that were followed on the way.

    A folder that cannot be listed is yielded as a file. With `only_links`, files are left out, except for links that
    a match could lead through if their targets were there.
    """
    waiting = [(root, root, glob.start)]  # each folder's path, its real path, and how far the pattern has got
    seen = {(root, glob.start)}
    while waiting:
        folder, real_folder, folder_glob_state = waiting.pop()
        try:
            entries = [entry for entry in os.scandir(real_folder or "/") if hidden or not is_hidden(entry.name)]
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                yield _Entry(folder, real_folder, is_folder=False)
            continue
        for entry in entries:
            path = f"{folder}/{entry.name}"
            glob_state = glob.step(folder_glob_state, entry.name)  # empty if nothing from here down can match
            is_link = entry.is_symlink()
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()  # `is_dir` can raise on a bad link
            if not is_folder:
                is_wanted = (is_link and bool(glob_state)) if only_links else glob.accepts(glob_state)
                if is_wanted:
                    yield _Entry(path, entry.path, is_folder=False)
                continue
            target = _target_of(entry.path) if is_link else entry.path
            if not (glob_state and target):
                continue
            if is_link:
                leads_up = any(Path(start or "/").is_relative_to(target) for start in (root, real_folder))
                if leads_up:
                    continue  # following it would pull in everything beside the folder
                yield _Entry(path, target, is_folder=True)
            if (target, glob_state) not in seen:
                seen.add((target, glob_state))
                waiting.append((path, target, glob_state))


@contextmanager
def _staged(uri: str, data: bytes) -> Iterator[tuple[Path, int]]:
    """Write data to a hidden file beside `uri`, and yield its path and its folder's descriptor.

    The block is to rename or link the file. The file and the folder are both synced, so that they survive a power cut.
    """
    target = Path(uri)
    staged = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    with writing_to(uri):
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
def _locked(folder: int) -> Iterator[None]:
    """Lock an open folder, given by its descriptor, against this machine's other writers.

    If its file system has no locks, the folder `/` is locked instead.
    """
    with ExitStack() as stack:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # held until the folder is closed
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            root = os.open("/", os.O_RDONLY)
            stack.callback(os.close, root)
            fcntl.flock(root, fcntl.LOCK_EX)
        yield


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    """Turn an `OSError` in the block into `MissingError` or `UnavailableError` for that file."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingError(f"{uri} does not exist") from None
    except OSError as error:
        raise UnavailableError(f"cannot read {uri}: {error.strerror}") from None


@contextmanager
def writing_to(uri: str) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` that names the file, and says what to do."""
    try:
        yield
    except OSError as error:
        advice = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the folder"
        raise StorageError(f"cannot write {uri}: {error.strerror}; {advice} and run the same command again") from None
