"""Reading a few scattered parts of a file."""

from cachetools import LRUCache

from flobject_scale.files.storage import BLOCK, CACHED_BLOCKS, Blocks

PAGE = 32 * 2**10
_PAGES_A_BLOCK = BLOCK // PAGE
_AHEAD_SHARE = 4  # a run of reads is extended by its length over this, so that a scan soon takes a block at a time


class Sparse:
    """Reads a file in small pages, to fetch little more than is asked for. Unlike `Blocks`, it hashes nothing."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._pages = LRUCache[int, bytes](CACHED_BLOCKS * _PAGES_A_BLOCK)
        self._sequential = range(0)  # the pages of the last fetches that followed on from each other

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes, from the cached blocks if they have it, and otherwise by pages."""
        if self._blocks.holds(start, stop):
            return self._blocks.read(start, stop)
        numbers = range(start // PAGE, (stop - 1) // PAGE + 1)
        parts = []
        for number in numbers:
            if number not in self._pages:
                self._fetch_pages(number, numbers.stop)
            offset = number * PAGE
            parts.append(self._pages[number][max(start - offset, 0) : stop - offset])
        return b"".join(parts)

    def _fetch_pages(self, first: int, stop: int) -> None:
        """Fetch and cache the pages from number `first` up to `stop`, but at most a block's worth.

        If they follow on from the last fetch, further pages are read ahead, in proportion to the length of that run.
        """
        if first != self._sequential.stop:
            self._sequential = range(first, first)
        stop = min(stop + len(self._sequential) // _AHEAD_SHARE, first + _PAGES_A_BLOCK)
        data = self._blocks.fetch(first * PAGE, stop * PAGE)
        self._sequential = range(self._sequential.start, stop)
        for number in range(first, stop):
            offset = (number - first) * PAGE
            self._pages[number] = data[offset : offset + PAGE]
