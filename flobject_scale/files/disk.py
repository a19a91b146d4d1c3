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
        with _reading(uri):
            status = os.stat(uri)
        if not stat.S_ISREG(status.st_mode):
            raise MissingError(f"{uri} is not a file")
        return Info(uri, status.st_size, f"{status.st_size}-{status.st_mtime_ns}", status.st_ctime_ns)

    def is_folder(self, uri: str) -> bool:
        return os.path.isdir(uri)

    def glob(self, folder: str, pattern: str, *, hidden: bool = False) -> Iterator[Info]:
        """A folder that cannot be listed, and a broken link, come with no version: reading them names the cause."""
        for _, real, is_folder in _entries(folder, Glob(pattern), hidden):
            if not is_folder:
                yield self.find([real]).get(real) or Info(real, 0, "")

    def read(self, uri: str, start: int = 0, stop: int | None = None) -> bytes:
        with _reading(uri), open(uri, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, uri: str, data: bytes) -> None:
        with _staged(uri, data) as (staged, _):
            os.replace(staged, uri)

    @contextmanager
    def writing(self, uri: str) -> Iterator[str]:
        with _staged(uri, b"") as (staged, _):
            yield str(staged)
            with open(staged, "rb") as file:
                os.fsync(file.fileno())
            os.replace(staged, uri)

    def create(self, uri: str, data: bytes) -> bool:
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
    """Return the paths of the links below a folder, by their targets. A disk that is not mounted counts too.

    Only the links that a match of the pattern could lead through are looked for.
    """
    links = defaultdict(list)
    for path, real, is_folder in _entries(folder, Glob(pattern), hidden=False, only_links=True):
        if target := real if is_folder else _target_of(real):
            links[target].append(path)
    return links


def _target_of(link: str) -> str | None:
    """Return where a link leads, or None if it has vanished or may not be read, as happens all the time in /proc."""
    try:
        return os.path.realpath(link)
    except OSError:
        return None


def _entries(root: str, glob: Glob, hidden: bool, only_links: bool = False) -> Iterator[tuple[str, str, bool]]:
    """Yield each matching file and linked folder: its path from the root, its real path, and whether it is a folder."""
    waiting, seen = [(root, root, glob.start)], {(root, glob.start)}
    while waiting:
        path, real, positions = waiting.pop()
        try:
            entries = [entry for entry in os.scandir(real or "/") if hidden or not is_hidden(entry.name)]
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                yield path, real, False
            continue
        for entry in entries:
            below, after, is_link = f"{path}/{entry.name}", glob.step(positions, entry.name), entry.is_symlink()
            if not (entry.is_dir() if not is_link else os.path.isdir(entry)):
                is_wanted = (is_link and bool(after)) if only_links else glob.accepts(after)
                if is_wanted:
                    yield below, entry.path, False
                continue
            target = _target_of(entry.path) if is_link else entry.path
            if not (after and target):
                continue
            if is_link:
                if any(Path(folder or "/").is_relative_to(target) for folder in (root, real)):
                    continue  # a link up the tree would pull in everything beside the folder
                yield below, target, True
            if (target, after) not in seen:
                seen.add((target, after))
                waiting.append((below, target, after))


@contextmanager
def _staged(uri: str, data: bytes) -> Iterator[tuple[Path, int]]:
    """The data in a hidden file beside its place, and its folder's descriptor. Both survive a power cut."""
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
    """Keep this machine's other writers out of a folder, by the lock of the root folder if it has none itself."""
    with ExitStack() as stack:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # held until the folder is closed
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            stack.callback(os.close, root := os.open("/", os.O_RDONLY))
            fcntl.flock(root, fcntl.LOCK_EX)
        yield


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingError(f"{uri} does not exist") from None
    except OSError as error:
        raise UnavailableError(f"cannot read {uri}: {error.strerror}") from None


@contextmanager
def writing_to(uri: str) -> Iterator[None]:
    """Explain a failure to write that file in the block."""
    try:
        yield
    except OSError as error:
        cure = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the folder"
        raise StorageError(f"cannot write {uri}: {error.strerror}; {cure} and run the same command again") from None
