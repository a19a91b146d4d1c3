"""Joining the tracklets of one shot into tracks, across occlusions, stops and the borders of windows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from flobject_scale.objects.embedding import rounded_embedding
from flobject_scale.tracks.association import ALL_ROUNDS, chains
from flobject_scale.tracks.tracklet import Path
from flobject_scale.vision.boxes import areas, centres

VERSION = 1  # raise it when the tracks of some tracklets change

_LEAST_FRAMES = 3
# A thing has moved if it does so in this share of its frames, or else in so many while travelling so many of its sizes.
_LEAST_MOTION = 0.25
_MOVING_FRAMES = 10
_LEAST_TRAVEL = 0.5
_OBJECTNESS = (0.3, 0.9)  # between which a track's score rises from 0 to 1
_TRAVEL = (1.0, 4.0)  # sizes, between which it rises to `_TRAVELLER_SCORE`, whatever the thing looks like
_TRAVELLER_SCORE = 0.6
_DOUBTFUL_FRAMES = 2  # a track of so many frames would get half of its score
_SMOOTHING_SECONDS = 0.2


class Chain(NamedTuple):
    """One track."""

    members: list[int]  # the positions of its tracklets, in order of time
    path: Path  # theirs together
    clearest: int  # the position of the tracklet whose portrait stands for it


def joined(paths: Sequence[Path]) -> list[Chain]:
    """Return the tracks that one shot's tracklets form, in order of their starts. Things that never move have none."""
    tracks = []
    for members in chains(paths, ALL_ROUNDS):
        whole = Path.of_all([paths[member] for member in members])
        if len(whole.times) >= _LEAST_FRAMES and _has_moved(whole):
            embedding = rounded_embedding(whole.embedding)
            path = replace(whole, boxes=_smoothed_boxes(whole), score=_score(whole), embedding=embedding)
            clearest = max(members, key=lambda member: paths[member].score * areas(paths[member].boxes).sum())
            tracks.append(Chain(members, path, clearest))
    return tracks


def _has_moved(path: Path) -> bool:
    """Tell whether a thing has moved on its own: for much of its time, or for long enough to get somewhere."""
    moving_frames = path.motion * len(path.times)
    return path.motion >= _LEAST_MOTION or (moving_frames >= _MOVING_FRAMES and _travel(path) > _LEAST_TRAVEL)


def _score(path: Path) -> float:
    """Return how surely a whole path is of a thing: it looks like one or has travelled far, and was seen for long."""
    by_look = np.interp(path.score, _OBJECTNESS, (0, 1))
    by_travel = np.interp(_travel(path), _TRAVEL, (0, _TRAVELLER_SCORE))
    return round(float(max(by_look, by_travel)) * len(path.times) / (len(path.times) + _DOUBTFUL_FRAMES), 3)


def _travel(path: Path) -> float:
    """Return the extent of a path in the picture, in units of the root of its mean box's area."""
    return float(np.linalg.norm(np.ptp(centres(path.boxes), axis=0)) / np.sqrt(areas(path.boxes).mean()))


def _smoothed_boxes(path: Path) -> np.ndarray:
    """Return a path's boxes with their sizes averaged over time. Their middles stay, and so fast turns do."""
    sigma = _SMOOTHING_SECONDS / np.median(np.diff(path.times))
    sizes = gaussian_filter1d(path.boxes[:, 2:], sigma, axis=0, mode="nearest")
    return np.hstack([centres(path.boxes) - sizes / 2, sizes])
