"""Stored frames as queries."""

from typing import Any

import numpy as np

from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source


def stored_frames(catalogue: Catalogue, source: Source, count: int, *, moving: bool = False) -> list[dict[str, Any]]:
    """Return up to that many of a source's frames, spread over its length."""
    rows = (row for _, table in catalogue.rows_of([source], ["blank", "moving"]) for row in table.to_pylist())
    ids = sorted(row["frame_id"] for row in rows if (row["moving"] if moving else not row["blank"]))
    parts = np.array_split(ids, min(count, len(ids))) if ids else []
    return catalogue.frames([part[len(part) // 2] for part in parts], ["gap", "flow", "image"])
