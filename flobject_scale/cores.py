"""Spreading the work of queries over this machine's cores."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2

Item = TypeVar("Item")
Result = TypeVar("Result")

_this_thread = threading.local()


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over items with a thread for each CPU, and return the results in order."""
    import joblib  # it takes 50 ms, and every command that runs a model imports this module

    return on_cores(joblib.cpu_count(), function, items)


def on_cores(count: int, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over items with so many threads, and return the results in order."""
    with ThreadPoolExecutor(count, initializer=_keep_to_one_core) as threads:
        return list(threads.map(function, items))


def threads_allowed() -> int:
    """Return how many threads a model may use: one in batch work and under `on_cores`, and else all."""
    return 1 if hasattr(_this_thread, "has_one_core") else cv2.getNumThreads()


def _keep_to_one_core() -> None:
    _this_thread.has_one_core = True
