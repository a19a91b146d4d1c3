"""What is known of a source without comparing it: whether its file is there, its size, and the user's preference."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from flobject_scale.files.overlap import overlapped
from flobject_scale.files.storage import Info
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import LOOKUPS
from flobject_scale.store.entries import Source
from flobject_scale.store.originals import FileState, find_original


class Merit(NamedTuple):
    """The facts about one source that rank it among its copies."""

    is_gone: bool = False  # deleted or changed; a file that is only out of reach is not gone
    is_readable: bool = True
    is_damaged: bool = False
    is_preferred: bool = False
    pixels: float = 1  # inside any borders
    size: int = 1  # bytes
    file: Info | None = None  # if it is readable

    def rank(self, length: float) -> tuple[bool, bool, int, float]:
        """Return a key that sorts the best source of a shared span first.

        That is one that exists, is undamaged, has clearly more pixels, or else is longer.
        """
        return self.is_gone, self.is_damaged, -round(math.log2(1 + self.pixels)), -length


def merits_of(
    catalogue: Catalogue,
    sources: Collection[Source],
    filled: Mapping[str, float],
    preferred: Collection[str],
    access: Access,
) -> dict[str, Merit]:
    """Look at the sources' files, several at a time, and return each source's merit by its id.

    `filled` has the share of each source's frame that lies inside any borders, and `preferred` has file names.
    """
    rows = catalogue.names.get_many(name for source in sources for name in source.names)

    def merit_of(source: Source) -> Merit:
        originals = (find_original(rows[name], source, access) for name in source.names if name in rows)
        existing = [original for original in originals if not original.is_gone]
        file = next((original.file for original in existing if original.state is FileState.SAME), None)
        return Merit(
            is_gone=not existing,
            is_readable=file is not None,
            is_damaged=source.outcome != "done",
            is_preferred=any(original.name in preferred for original in existing),
            pixels=(source.width or 0) * (source.height or 0) * filled.get(source.source_id, 1),
            size=source.size,
            file=file,
        )

    merits = overlapped(merit_of, sources, LOOKUPS)
    return {source.source_id: merit for source, merit in zip(sources, merits, strict=True)}
