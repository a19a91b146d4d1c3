"""Calling a function every few seconds, beside other work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(function: Callable[[], None], seconds: float, *, starts_at_once: bool = False) -> Iterator[None]:
    """Call a function on a thread, with a pause of `seconds` before each call, for as long as the block lasts."""
    has_ended = threading.Event()

    def repeat() -> None:
        if starts_at_once:
            function()
        while not has_ended.wait(seconds):
            function()

    thread = threading.Thread(target=repeat, name="flobject-repeating", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
