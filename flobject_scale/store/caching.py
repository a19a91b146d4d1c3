"""Keeping what was read from a store's files."""

from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

_FEWEST_KEPT = 4


def file_cache(capacity: int, size_of: Callable[[Any], int]) -> LRUCache[Any, Any]:
    """Return a cache of about that capacity, which keeps a few values even if they are larger than all of it."""
    return LRUCache(capacity, getsizeof=lambda value: min(size_of(value), capacity // _FEWEST_KEPT))
