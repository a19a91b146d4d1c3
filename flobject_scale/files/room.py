"""The cache and temporary folders, and errors that say which of them is full."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flobject_scale.errors import StorageError


def cache_folder() -> Path:
    """Return this program's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flobject"


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def writing_in(
    folder: str | os.PathLike[str] | None = None, variable: str = "TMPDIR", least_free_bytes: int = 0
) -> Iterator[None]:
    """Turn a full disk in the block into a `StorageError` that names the folder, by default the temporary one.

    `variable` is the environment variable that moves the folder. `least_free_bytes` must be free beforehand, for a
    program whose failed writes cannot be seen from here.
    """
    try:
        if least_free_bytes and shutil.disk_usage(folder or tempfile.gettempdir()).free < least_free_bytes:
            raise OSError(errno.ENOSPC, "too little room")
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        advice = f"free some space, or point {variable} at a larger disk"
        raise StorageError(f"the folder {folder or tempfile.gettempdir()} is full; {advice}") from None
