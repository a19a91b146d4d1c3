"""Telling files that were deleted from those of a disk that is not mounted."""

import math
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name, serials_of


def perhaps_unmounted(catalogue: Catalogue, gone: Iterable[Name], missing: Set[str]) -> set[str]:
    """Return the names among `gone` whose files may only seem deleted, because their disk is not mounted.

    `missing` has every name of the store that has no file. A broken symbolic link always counts, since it may point to
    such a disk.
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
    """Tell whether a folder's disk seems to be mounted, so that the files in `gone` really were deleted.

    It is not enough that the folder has some file: one may have been written to the bare mount point, and even
    extracted by a run. So either as many of the store's files are present there as are gone, or one that is present was
    stored no later than one that is gone, going by their shards' serials. `missing` has every name that has no file.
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
