"""Frames that show what an earlier frame of their shot did, and so need no pass through a model."""

from collections.abc import Hashable, Sequence

import cv2
import numpy as np

from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision import CELL

_NOISE = 8  # levels by which sensors and compression move the mean of a cell


class Changes:
    """Follows frames in the store's order. Each is compared with the last that had changed, so nothing drifts by."""

    def __init__(self) -> None:
        self._shot: Hashable = None
        self._cells = np.empty(0, np.uint8)

    def has_changed(self, shot: Hashable, picture: np.ndarray) -> bool:
        cells = cv2.resize(picture, (picture.shape[1] // CELL, len(picture) // CELL), interpolation=cv2.INTER_AREA)
        if (
            shot == self._shot
            and cells.shape == self._cells.shape
            and cv2.norm(cells, self._cells, cv2.NORM_INF) <= _NOISE
        ):
            return False
        self._shot, self._cells = shot, cells
        return True


def whole_shots(folder: Folder, shard: Shard, rows: range) -> Sequence[int]:
    """Return the rows of the shots that start among these. No result then depends on how a shard is shared out."""
    if len(rows) == shard.frames:
        return rows
    shots = tables.shot_keys(tables.read_columns(folder, shard.file, ["frame_id", "shot_start"]))
    starts = [row for row, shot in enumerate(shots) if not row or shot != shots[row - 1]] + [len(shots)]
    return range(*(starts[place] for place in np.searchsorted(starts, (rows.start, rows.stop))))
