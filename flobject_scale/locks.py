"""Letting one of a machine's processes do what all of them need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def making(path: Path) -> Iterator[None]:
    """Keep other processes and threads out of their blocks for the same path. A killed process lets go at once.

    The lock is a file beside `path`. If that folder cannot be written, nothing can be made there, and there is no lock.
    """
    from filelock import FileLock  # slow to import, and needed only while a cache is empty

    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(f"{path}.lock"))
        yield
