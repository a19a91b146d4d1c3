"""The few frames of a shot that differ, which stand for the rest where an encoder is slow."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import cv2
import numpy as np

from flobject_scale.encoders.batches import stored_batches
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.event_frames import EVENT_COLUMNS, with_event_frames
from flobject_scale.store.folder import Folder

ONE_IN = 3  # frames at most, to the nearest whole one
_SIDE = 16  # of the thumbnails that are compared; scene vectors chose no better
_ALIKE = 0.05  # their root mean square difference in Lab, as a share of its range


def chosen_rows(folder: Folder, shard: Shard, rows: Sequence[int]) -> list[int]:
    """Choose each shot's representatives among a shard's `rows`, which must be whole shots. None is blank."""
    columns = tables.read_columns(folder, shard.file, ["blank", *EVENT_COLUMNS])
    is_blank = columns["blank"].to_numpy()
    usable = [row for row in rows if not is_blank[row]]
    if not usable:
        return []

    def thumbnails() -> Iterator[tuple[object, np.ndarray]]:
        """Yield each usable frame's shot and thumbnail."""
        for batch in stored_batches(folder, shard, usable, thumbnail_of=thumbnail_of):
            yield from zip(batch.shots, batch.thumbnails, strict=True)

    chosen = []
    start = 0  # of the shot, in `usable`
    for _, frames in groupby(thumbnails(), lambda pair: pair[0]):
        of_shot = [thumbnail for _, thumbnail in frames]
        shot_rows = usable[start : start + len(of_shot)]
        numbers = representatives(columns.take(shot_rows).to_pylist(), of_shot)
        chosen += [shot_rows[number] for number in numbers]
        start += len(of_shot)
    return chosen


def representatives(frames: Sequence[dict[str, Any]], thumbnails: Sequence[np.ndarray]) -> list[int]:
    """Return the positions of the frames that stand for one shot's. They need the `EVENT_COLUMNS`.

    Each event gets one, since a small thing hardly changes a thumbnail.
    """
    return with_event_frames(frames, medoids(np.array(thumbnails)))


def medoids(points: np.ndarray) -> list[int]:
    """Return the indices of a few of (n, d) points that stand for all, by greedy k-medoids from the most central.

    It stops when every point is close to a chosen one, or when one in `ONE_IN` has been chosen.
    """
    gram = points @ points.T
    squared_distances = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clip(0)
    chosen = [int(np.sqrt(squared_distances).sum(axis=1).argmin())]
    while len(chosen) < round(len(points) / ONE_IN):
        to_nearest_chosen = squared_distances[chosen].min(axis=0)
        if to_nearest_chosen.max() <= _ALIKE**2:
            break
        cost_if_added = np.minimum(squared_distances, to_nearest_chosen).sum(axis=1)
        chosen.append(int(cost_if_added.argmin()))
    return chosen


def thumbnail_of(picture: np.ndarray) -> np.ndarray:
    """Return a flat 16 x 16 Lab thumbnail, scaled so that distances are root mean square shares of Lab's range."""
    small = cv2.resize(picture, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2Lab).ravel() / (255 * _SIDE)
