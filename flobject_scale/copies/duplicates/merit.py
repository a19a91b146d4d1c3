"""What is known of a source without comparing it: whether its file is there, its size, and the user's preference."""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import LOOKUPS
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState


class Merit(NamedTuple):
    is_gone: bool = False  # a file that is only out of reach is not
    is_readable: bool = True
    is_damaged: bool = False
    is_preferred: bool = False
    pixels: float = 1  # inside any borders
    size: int = 1

    def rank(self, length: float) -> tuple[bool, bool, int, float]:
        """Return a key that sorts the source to take a stretch from first. Only a far larger picture beats length."""
        return self.is_gone, self.is_damaged, -round(math.log2(1 + self.pixels)), -length


def merits_of(
    catalogue: Catalogue,
    sources: Collection[Source],
    filled: Mapping[str, float],
    preferred: Collection[str],
    access: Access,
) -> dict[str, Merit]:
    """Return each source's, given the share of its frame that its picture fills and the names that are preferred."""

    def merit_of(source: Source) -> Merit:
        there = [original for original in catalogue.originals(source, access) if not original.is_gone]
        return Merit(
            is_gone=not there,
            is_readable=any(original.state is FileState.SAME for original in there),
            is_damaged=source.outcome != "done",
            is_preferred=any(original.name in preferred for original in there),
            pixels=(source.width or 0) * (source.height or 0) * filled.get(source.source_id, 1),
            size=source.size,
        )

    with ThreadPoolExecutor(LOOKUPS) as threads:
        return dict(zip((source.source_id for source in sources), threads.map(merit_of, sources), strict=True))
