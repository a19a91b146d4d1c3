"""Working under a limit on each process's memory, as `ulimit -v` and `ulimit -d` set.

Those limits count what is reserved and not what is used. Arrow's allocator reserves 1 GB, glibc's 64 MB for each
thread, and each copy of OpenBLAS a buffer for each core. An OpenBLAS that is refused its buffer asks again for ever.
"""

import ctypes
import os
import platform
import resource
from typing import NamedTuple

from flobject_scale.errors import FlobjectError

# Each kind of limit, with the bytes under which the libraries may hang or crash as they load.
_KINDS = {"ulimit -v": (resource.RLIMIT_AS, 1.0e9), "ulimit -d": (resource.RLIMIT_DATA, 0.3e9)}
_CORES = os.cpu_count() or 1
_ENOUGH_FOR_DEFAULTS = 4e9 + 0.25e9 * _CORES
_ENOUGH_FOR_RAY = 2.5e9 + 0.05e9 * _CORES  # it aborts if it cannot start its threads
_M_ARENA_MAX = -8  # from glibc's malloc.h
_FRUGAL_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}


class MemoryLimit(NamedTuple):
    """One of this process's limits on memory, in bytes."""

    command: str  # that sets it
    size: int

    def __str__(self) -> str:
        return f"`{self.command}` limits each process to {self.size / 1e9:.3g} GB"


def tight_limits(enough: float = _ENOUGH_FOR_DEFAULTS) -> list[MemoryLimit]:
    """Return this process's limits that are under so many bytes."""
    limits = (MemoryLimit(command, resource.getrlimit(kind)[0]) for command, (kind, _) in _KINDS.items())
    return [limit for limit in limits if limit.size != resource.RLIM_INFINITY and limit.size < enough]


def limit_against_ray() -> MemoryLimit | None:
    """Return a limit on memory that is too low to start Ray under, if there is one."""
    return next(iter(tight_limits(_ENOUGH_FOR_RAY)), None)


def fit_libraries_to_limits() -> None:
    """Under a tight limit, make the libraries that are yet to be imported reserve little."""
    if tight_limits():
        os.environ.update(_FRUGAL_ENVIRONMENT)
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # the variable reaches only child processes


def refuse_hopeless_limits() -> None:
    """Raise if a limit on memory is so low that the libraries may hang or crash as they load."""
    for limit in tight_limits():
        _, least = _KINDS[limit.command]
        if limit.size < least:
            raise FlobjectError(f"out of memory; {limit}, and this program needs at least {least / 1e9:g} GB; raise it")
