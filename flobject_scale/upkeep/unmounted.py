"""Telling files that were deleted from those of a disk that is not mounted."""

import math
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name, serials_of


def perhaps_unmounted(catalogue: Catalogue, gone: Iterable[Name], missing: Set[str]) -> set[str]:
    """Return the names among `gone` for which nothing shows that their disk is there.

    `missing` has every name of the store that has no file. A link to nowhere may lead to such a disk too.
    """
    by_folder = defaultdict(list)
    for row in gone:
        by_folder[posixpath.dirname(row.name)].append(row)
    unmounted = set()
    for folder, rows in by_folder.items():
        is_mounted = _is_mounted(catalogue, folder, rows, missing)
        unmounted |= {row.name for row in rows if not is_mounted or os.path.islink(row.name)}
    return unmounted


def _is_mounted(catalogue: Catalogue, folder: str, gone: Sequence[Name], missing: Set[str]) -> bool:
    """Tell whether the files that the store knows below a folder show that its disk is there.

    Other files show nothing: a mount point often has a marker, or what was written to it while the disk was away.
    A run may even have taken those in. So the files that are there must be as many as those that are gone, or one of
    them must have been in the store as early as one that is gone.
    """
    present = []
    for name in catalogue.names_below(f"{folder.rstrip('/')}/"):
        if name not in missing:
            present.append(name)
        if len(present) >= len(gone):
            return True
    present_serials = serials_of(catalogue.sources.get_many(catalogue.source_ids(present)).values())
    gone_serials = serials_of(catalogue.sources.get_many(row.source_id for row in gone).values())
    return min(present_serials, default=math.inf) <= max(gone_serials, default=-1)
