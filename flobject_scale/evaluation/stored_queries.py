"""Stored frames as queries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source


def stored_frames(
    catalogue: Catalogue, source: Source, count: int, columns: Sequence[str] = ("image",), *, moving: bool = False
) -> list[dict[str, Any]]:
    """Return up to `count` of a source's frames, evenly spread in time, with those columns.

    They are chosen among the frames that are not blank or, with `moving`, among those that show motion.
    """
    ids = []
    for _, table in catalogue.rows_of([source], ["blank", "moving"]):
        ids += [row["frame_id"] for row in table.to_pylist() if (row["moving"] if moving else not row["blank"])]
    parts = np.array_split(sorted(ids), min(count, len(ids))) if ids else []
    middles = [part[len(part) // 2] for part in parts]
    return catalogue.frames(middles, columns)
