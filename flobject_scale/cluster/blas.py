"""Matrix products that give the same bits on any number of cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy  # noqa: F401  # only a BLAS that is loaded can be limited
from threadpoolctl import ThreadpoolController

_limiting = threading.Lock()
_libraries = cache(ThreadpoolController)  # finding them takes longer than a small search


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread, as batch work does, and leave the other libraries all of their threads.

    How BLAS divides a product between threads changes the last bits of its sums, and so the order of close hits.
    The limit applies to the whole process. The first thread sets it and lifts it, and others share it meanwhile.
    """
    with ExitStack() as restore:
        if _limiting.acquire(blocking=False):
            restore.callback(_limiting.release)
            restore.enter_context(_libraries().limit(limits=1, user_api="blas"))
        yield
