"""Listing a large folder of a bucket as several ranges of keys at once.

A page names only the page after it, so a plain listing waits a round trip for every thousand objects. But a listing
can start at any key. After each full page, the rest of its range is therefore split in two at a guessed key, until
enough ranges are open. A guess decides only who lists an object, and a bad one costs one request.

That needs a server which lists keys in sorted order, as S3 and GCS promise to. Some that imitate S3 walk their folders
instead, and so give `a/1` before `a-b/1`. So every page must be sorted, and each range must start with the key that
came after the range before it. If not, the listing goes on in series.
"""

import os
import string
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from flobject_scale.files.storage import Info

_RANGES_AT_ONCE = 32
_PAGES_IN_SERIES = 4  # a folder with no more than these is listed with no request to spare
_EARLY_SPLITS = 12
_PAGES_A_SPLIT = 5  # after those, which bounds the share of wasted requests
_CHARACTER_CLASSES = (string.digits, string.ascii_uppercase, string.ascii_lowercase)


class Page(NamedTuple):
    """One answer to a listing."""

    files: list[Info]
    token: str | None  # that asks for the next page, if there is one
    can_split: bool = True  # whether the server can start a listing at any key, and cheaply


FetchPage = Callable[[str, str | None], Page]  # given the URI to start after, or "", and the last page's token


class _Range(NamedTuple):
    """The URIs above `after`, up to and including `last`."""

    after: str = ""
    last: str | None = None  # None for no bound
    token: str | None = None
    reached: str = ""  # the last URI of its pages so far
    lead: int = 0  # how far ahead to split it; each step is about ten times as far


class _Listed(NamedTuple):
    """The files that one page gave its range, and the pages that take up the rest of that range, in order."""

    files: list[Info]
    rest: "list[Future[_Listed]]"
    beyond: str  # the page's first URI after the range, if it has one


class _OutOfOrderError(Exception):
    """A listing has been split, but its ranges do not fit together in sorted order, and so may miss files."""


def in_series(fetch: FetchPage) -> Iterator[Info]:
    """Yield the files of a listing, and ask for each page only when it is needed."""
    page = fetch("", None)
    yield from page.files
    while page.token:
        page = fetch("", page.token)
        yield from page.files


def in_ranges(fetch: FetchPage, prefix: str) -> Iterator[Info]:
    """Yield what `in_series` would, in the same order, from several ranges at once. All URIs start with `prefix`."""
    reached = ""
    try:
        for file in _range_by_range(fetch, prefix):
            reached = file.uri
            yield file
    except _OutOfOrderError:
        yield from _resumed(in_series(fetch), reached)


def _resumed(files: Iterator[Info], reached: str) -> Iterator[Info]:
    """Yield a listing without its first files, which rise in sorted order up to the URI `reached`."""
    previous = ""
    for file in files:
        if not previous < file.uri <= reached:
            yield file
            break
        previous = file.uri
    yield from files


def _range_by_range(fetch: FetchPage, prefix: str) -> Iterator[Info]:
    """Yield the files of a listing's ranges in order, while the later ones are being fetched."""
    threads = ThreadPoolExecutor(_RANGES_AT_ONCE)
    try:
        listed = _Listing(fetch, prefix, threads).take_page(_Range())
        yield from listed.files
        waiting = listed.rest[::-1]
        expected = ""  # the next URI, if the last range has seen it
        while waiting:
            listed = waiting.pop().result()
            waiting += reversed(listed.rest)
            if listed.files:
                if expected not in ("", listed.files[0].uri):
                    raise _OutOfOrderError
                expected = ""
            expected = expected or listed.beyond
            yield from listed.files
        if expected:
            raise _OutOfOrderError
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class _Listing:
    """The open ranges of one listing. Each page starts the requests that follow it."""

    def __init__(self, fetch: FetchPage, prefix: str, threads: ThreadPoolExecutor) -> None:
        self._fetch = fetch
        self._prefix = prefix
        self._threads = threads
        self._lock = threading.Lock()
        self._open_ranges = 1
        self._full_pages = 0
        self._splits = 0
        self._can_split = True

    def take_page(self, span: _Range) -> _Listed:
        """Fetch a range's next page, and start on what is left of the range."""
        page = self._fetch(span.after, span.token)
        uris = [file.uri for file in page.files]
        files = [file for file in page.files if span.after < file.uri and (span.last is None or file.uri <= span.last)]
        sequence = [max(span.after, span.reached), *uris]
        is_in_order = sequence == sorted(sequence)
        if not is_in_order and (span.after or span.last):
            raise _OutOfOrderError
        with self._lock:
            self._can_split &= page.can_split and is_in_order
            rest = self._rest_of(span, uris, page.token)
            self._open_ranges += len(rest) - 1
        beyond = next((uri for uri in uris if span.last is not None and uri > span.last), "")
        return _Listed(files, [self._threads.submit(self.take_page, part) for part in rest], beyond)

    def _rest_of(self, span: _Range, uris: list[str], token: str | None) -> list[_Range]:
        """Return what is left of a range after a page: nothing, one range, or two if there is room for another."""
        if not token or (uris and span.last is not None and uris[-1] > span.last):
            return []
        span = span._replace(token=token, reached=uris[-1] if uris else span.reached)
        self._full_pages += 1
        bounds = _bounds_ahead(uris, span.last, len(self._prefix)) if uris and self._may_split() else []
        if not bounds:
            return [span]
        self._splits += 1
        bound = bounds[min(span.lead, len(bounds) - 1)]
        return [span._replace(last=bound), _Range(bound, span.last, lead=span.lead + 1)]

    def _may_split(self) -> bool:
        """Tell whether another range is worth the request that it may waste."""
        return (
            self._can_split
            and self._open_ranges < _RANGES_AT_ONCE
            and self._full_pages >= _PAGES_IN_SERIES
            and self._splits < _EARLY_SPLITS + self._full_pages // _PAGES_A_SPLIT
        )


def _bounds_ahead(uris: Sequence[str], last: str | None, prefix_length: int) -> list[str]:
    """Return places to split the URIs between a page's end and `last`, the nearest first.

    Each is the page's last URI with one character raised, half way to its limit, and the rest cut off. Only the first
    character of a name and those that the whole page shares are raised, since any other is less than a page ahead.
    """
    reached = uris[-1]
    shared = len(os.path.commonprefix([uris[0], reached]))  # noqa: RUF071, as these are not paths
    varying = "".join(sorted({character for uri in uris for character in uri[shared : shared + 2]}))
    bounds = []
    for position in range(min(shared, len(reached) - 1), prefix_length - 1, -1):
        stem = reached[:position]
        higher = [stem + character for character in _characters_above(reached[position], varying)]
        higher = [bound for bound in higher if last is None or bound < last]
        if higher and (position < shared or position == prefix_length):
            bounds.append(higher[(len(higher) - 1) // 2])
    return bounds


def _characters_above(character: str, varying: str) -> list[str]:
    """Return the higher characters that keys are likely to have in place of this one, in order.

    `varying` has those in which a page's keys differ, and so tells decimal from hexadecimal or Base64 names.
    """
    alphabet = next((each for each in (varying, *_CHARACTER_CLASSES) if character in each), "")
    return [other for other in alphabet if other > character]
