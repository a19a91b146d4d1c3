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
from numba.core.compiler_lock import global_compiler_lock

from flobject_scale.locks import making

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_HELPERS = ("jit.py", "simd.py", "flda/lanes.py", "vision/__init__.py")  # what kernels take from other files


class _ByContent(caching.UserWideCacheLocator):
    """Tells numba where to cache a file's kernels: in a folder of the user's cache that is named after the source."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        """Name the folder by a hash of the file's path in the package, its text, and the text of `_HELPERS`."""
        package = Path(__file__).parent
        relative_path = os.fsencode(os.path.relpath(py_file, package))  # a cached kernel imports its module by name
        sources = (Path(py_file), *(package / name for name in _HELPERS))
        text = b"".join(path.read_bytes() for path in sources)
        return f"flobject-{hashlib.sha256(relative_path + text).hexdigest()[:16]}"


def kernel(function: Function) -> Function:
    """Decorate a function that Python calls: numba compiles it on first use, and caches it on disk if it can."""
    # numba takes its cache locators from a global setting, so that is changed only while decorating.
    usual = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"UserProvidedCacheLocator,{__name__}._ByContent,InTreeCacheLocator"
    try:
        return cast(Function, _compiling_once(numba.njit(cache=True, **_OPTIONS)(function)))
    except RuntimeError:  # no folder is writable
        return cast(Function, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = usual


def _compiling_once(dispatcher: Any) -> Any:
    """Have one process of a machine compile a cached kernel, while the others wait and then load it.

    numba has no lock between processes. Two that save different signatures at once can even pick the same file.
    """
    if numba.config.DISABLE_JIT:
        return dispatcher
    compile_or_load = dispatcher.compile
    cache = dispatcher._cache

    def compile_under_lock(signature: Any) -> Any:
        with global_compiler_lock:  # first, as it is held when one kernel compiles another
            if cache._index_key(signature, dispatcher.targetctx.codegen()) in cache._cache_file._load_index():
                return compile_or_load(signature)
            with making(Path(cache.cache_path) / dispatcher.__name__):
                return compile_or_load(signature)

    dispatcher.compile = compile_under_lock
    return dispatcher


def inlined(function: Function) -> Function:
    """Decorate a helper that is compiled into the kernels that call it. It must not allocate arrays."""
    return cast(Function, numba.njit(forceinline=True, _nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


class _Announcer(event.Listener):
    """Explains the wait when numba starts to compile."""

    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        """Print one line to stderr, the first time that a kernel of this package is compiled in this process."""
        module = started.data["dispatcher"].py_func.__module__
        if not self.has_spoken and module.startswith(__package__):
            self.has_spoken = True
            message = "compiling kernels for this processor; later runs load them from a cache"
            print(message, file=sys.stderr, flush=True)

    def on_end(self, ended: event.Event) -> None:
        """Do nothing. numba requires the method."""


event.register("numba:compile", _Announcer())
