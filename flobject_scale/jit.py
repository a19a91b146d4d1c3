"""How kernels are compiled: serial, without the GIL, and cached on disk wherever that is possible.

numba keeps its cache beside the source or, if that folder is read-only, in the user's cache folder.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile an entry point."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # neither folder is writable
        return cast(Function, numba.njit(**_OPTIONS)(function))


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
