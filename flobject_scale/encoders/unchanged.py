"""Frames that show what an earlier frame of their shot did, and so need no pass through a model."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

import cv2
import numpy as np

from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder
from flobject_scale.vision import CELL

_NOISE = 8  # levels by which sensors and compression move the mean of a cell


class Changes:
    """Finds the frames that differ from their shot's last changed frame, so that slow drift counts in the end."""

    def __init__(self) -> None:
        self._shot: Hashable = None
        self._cells = np.empty(0, np.uint8)

    def has_changed(self, shot: Hashable, cells: np.ndarray) -> bool:
        """Take the next frame's `cell_means`, and tell whether it starts a shot or any has moved by more than noise."""
        is_comparable = shot == self._shot and cells.shape == self._cells.shape
        if is_comparable and cv2.norm(cells, self._cells, cv2.NORM_INF) <= _NOISE:
            return False
        self._shot = shot
        self._cells = cells
        return True


def cell_means(picture: np.ndarray) -> np.ndarray:
    """Return a picture with one pixel for each 8 px cell."""
    return cv2.resize(picture, (picture.shape[1] // CELL, len(picture) // CELL), interpolation=cv2.INTER_AREA)


def whole_shots(folder: Folder, shard: Shard, rows: range) -> Sequence[int]:
    """Return all rows of the shots that start within `rows`, so that no shot is split between two tasks."""
    if len(rows) == shard.frames:
        return rows
    shots = tables.shot_keys(tables.read_columns(folder, shard.file, ["frame_id", "shot_start"]))
    starts = [row for row, shot in enumerate(shots) if row == 0 or shot != shots[row - 1]]
    starts.append(len(shots))
    return range(starts[bisect_left(starts, rows.start)], starts[bisect_left(starts, rows.stop)])
