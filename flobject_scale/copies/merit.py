"""Which of the sources that have the same footage is best."""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source

_AS_LARGE = 0.9  # of the pixels; borders are not found more exactly
_LOOKUPS = 32  # of files, at once


class Merit(NamedTuple):
    is_gone: bool
    pixels: float  # inside any borders
    size: int

    def rank(self, length: float) -> tuple[bool, int, float]:
        """Return a key that sorts the source to take a stretch from first. Only a far larger picture beats length."""
        return self.is_gone, -round(math.log2(1 + self.pixels)), -length


def merits_of(
    catalogue: Catalogue, sources: Collection[Source], filled: Mapping[str, float], access: Access
) -> dict[str, Merit]:
    """Return each source's, given the share of its frame that its picture fills. A file may have gone at any time."""
    with ThreadPoolExecutor(_LOOKUPS) as threads:
        files = list(threads.map(partial(catalogue.unchanged_file, access=access), sources))
    return {
        each.source_id: Merit(
            not file, (each.width or 0) * (each.height or 0) * filled.get(each.source_id, 1), each.size
        )
        for each, file in zip(sources, files, strict=True)
    }


def best_of(group: Collection[str], merits: Mapping[str, Merit]) -> str:
    """Return the whole copy to keep: one that still exists, with the largest picture, and then the largest file."""
    there = [key for key in group if not merits[key].is_gone] or group
    least = _AS_LARGE * max(merits[key].pixels for key in there)
    return min((key for key in there if merits[key].pixels >= least), key=lambda key: (-merits[key].size, key))
