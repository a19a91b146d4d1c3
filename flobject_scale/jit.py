"""How kernels are compiled: serial, without the GIL, and cached on disk wherever that is possible.

The cache is in the user's cache folder, under a hash of the source. So a job, whose copy of the package has a new path
each time, compiles nothing that an earlier job on its node has.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_HELPERS = ("jit.py", "simd.py", "flda/lanes.py", "vision/__init__.py")  # what kernels take from other files


class _ByContent(caching.UserWideCacheLocator):
    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        package = Path(__file__).parent
        sources = (Path(py_file), *(package / name for name in _HELPERS))
        place = os.fsencode(os.path.relpath(py_file, package))  # a cached kernel imports its module by name
        return f"flobject-{hashlib.sha256(place + b''.join(path.read_bytes() for path in sources)).hexdigest()[:16]}"


def kernel(function: Function) -> Function:
    """Compile an entry point."""
    usual = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"UserProvidedCacheLocator,{__name__}._ByContent,InTreeCacheLocator"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no folder is writable
        return cast(Function, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = usual


def inlined(function: Function) -> Function:
    """Compile a helper into its callers. It counts no references, so it must not allocate."""
    return cast(Function, numba.njit(forceinline=True, _nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        if not self.has_spoken and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.has_spoken = True
            print(
                "compiling kernels for this processor; later runs load them from a cache", file=sys.stderr, flush=True
            )

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())
