"""Making many requests to a storage at once, since each one mostly waits."""

import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 64
# For a query, which waits for all of them. Each has a connection, and so counts toward the limit on open files.
SMALL_READS_AT_ONCE = 256 if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024 else REQUESTS_AT_ONCE


def overlapped(
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int = REQUESTS_AT_ONCE
) -> list[Result]:
    """Map a function that waits for storage over items, on many threads, and return the results in order.

    Of the items that fail, the first one's error is raised. Calls that have not started by then are dropped.
    """
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(len(items), at_once)) as threads:
        return list(threads.map(function, items))
