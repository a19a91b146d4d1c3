"""Which code may run the models on a GPU: a batch stage's tasks, and never a query."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_allowed = ContextVar("is_allowed", default=False)


@contextmanager
def allowing_gpu() -> Iterator[None]:
    """Let the calling thread use this machine's GPU in the block. Queries on other threads stay on the CPU."""
    before = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(before)


def may_use_gpu() -> bool:
    """Tell whether the caller is within `allowing_gpu`, or is a worker that holds a share of a GPU."""
    return _is_allowed.get() or holds_gpu()


def holds_gpu() -> bool:
    """Tell whether the caller is a worker with a share of what Ray calls a GPU, which may be of any make."""
    if "ray" not in sys.modules:
        return False
    import ray

    return ray.is_initialized() and bool(ray.get_gpu_ids())  # elsewhere, the second call would start Ray
