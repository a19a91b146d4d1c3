"""The few frames of a shot that differ, which stand for the rest where an encoder is slow."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import cv2
import numpy as np

from flobject_scale.encoders.batches import stored_batches
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Folder

ONE_IN = 3  # frames at most, to the nearest whole one
_SIDE = 16  # of the thumbnails that are compared; scene vectors chose no better
_ALIKE = 0.05  # their root mean square difference in Lab, as a share of its range


def chosen_rows(folder: Folder, shard: Shard, rows: Sequence[int]) -> list[int]:
    """Return the rows that stand for these, which are of whole shots. Blank frames need none."""
    is_blank = tables.read_columns(folder, shard.file, ["blank"])[0].to_numpy()
    usable = [row for row in rows if not is_blank[row]]

    def thumbnails() -> Iterator[tuple[object, np.ndarray]]:
        for batch in stored_batches(folder, shard, usable) if usable else ():
            yield from zip(batch.shots, map(_thumbnail, batch.pictures), strict=True)

    chosen, start = list[int](), 0
    for _, frames in groupby(thumbnails(), lambda pair: pair[0]):
        own = np.array([thumbnail for _, thumbnail in frames])
        chosen += sorted(usable[start + number] for number in medoids(own))
        start += len(own)
    return chosen


def medoids(points: np.ndarray) -> list[int]:
    """Return the most central point, and greedily those that bring the others nearest to a chosen one."""
    gram = points @ points.T
    squares = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clip(0)
    chosen = [int(np.sqrt(squares).sum(axis=1).argmin())]
    while len(chosen) < round(len(points) / ONE_IN) and (nearest := squares[chosen].min(axis=0)).max() > _ALIKE**2:
        chosen.append(int(np.minimum(squares, nearest).sum(axis=1).argmin()))
    return chosen


def _thumbnail(picture: np.ndarray) -> np.ndarray:
    small = cv2.resize(picture, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2Lab).ravel() / (255 * _SIDE)
