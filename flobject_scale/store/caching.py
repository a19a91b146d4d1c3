"""Keeping what was read from a store's files."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cachetools import LRUCache, cached

Function = TypeVar("Function", bound=Callable[..., Any])

_FEWEST_KEPT = 4


def file_cache(capacity: int, size_of: Callable[[Any], int]) -> LRUCache[Any, Any]:
    """Return a cache of about that capacity, which keeps a few values even if they are larger than all of it."""
    return LRUCache(capacity, getsizeof=lambda value: min(size_of(value), capacity // _FEWEST_KEPT))


def once_for_all_threads(count: int) -> Callable[[Function], Function]:
    """Return a decorator that keeps so many results. A thread waits for one that another thread is already reading."""
    return cast(Callable[[Function], Function], cached(LRUCache(count), condition=threading.Condition()))
