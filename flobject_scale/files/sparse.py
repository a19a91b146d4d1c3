"""Reading a few scattered parts of a file."""

from cachetools import LRUCache

from flobject_scale.files.storage import BLOCK, CACHED_BLOCKS, Blocks

PAGE = 32 * 2**10
_PAGES_A_BLOCK = BLOCK // PAGE
_AHEAD_SHARE = 4  # a run of reads is extended by its length over this, so that a scan soon takes a block at a time


class Sparse:
    """Fetches little more than is asked for, unless its `Blocks` has that at hand. It learns no digests."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._pages = blocks, LRUCache[int, bytes](CACHED_BLOCKS * _PAGES_A_BLOCK)
        self._run = range(0)  # the pages of the last fetches that followed on from each other

    def read(self, start: int, stop: int) -> bytes:
        if self._blocks.holds(start, stop):
            return self._blocks.read(start, stop)
        numbers = range(start // PAGE, (stop - 1) // PAGE + 1)
        return b"".join(self._page(n, numbers.stop)[max(start - n * PAGE, 0) : stop - n * PAGE] for n in numbers)

    def _page(self, number: int, stop: int) -> bytes:
        if number not in self._pages:
            run = self._run if number == self._run.stop else range(number, number)
            stop = min(stop + len(run) // _AHEAD_SHARE, number + _PAGES_A_BLOCK)
            data, self._run = self._blocks.fetch(number * PAGE, stop * PAGE), range(run.start, stop)
            self._pages.update({n: data[(n - number) * PAGE : (n - number + 1) * PAGE] for n in range(number, stop)})
        return self._pages[number]
