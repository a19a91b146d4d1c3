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
_FULL_OBJECTNESS = (0.5, 0.9)  # the range of that which gives a score of 1
_NO_OBJECTNESS = 1 / 3  # as a share of that; it gives a score of 0
_TRAVEL = (0.75, 2.5)  # sizes, between which a score rises to `_TRAVELLER_SCORE`, whatever the thing looks like
_TRAVELLER_SCORE = 0.6
_DOUBTFUL_FRAMES = 2  # a track of so many frames would get half of its score
_WEIGHT_IN_PLACE = 0.25  # of a frame, for a thing that stays where it is, as a flicker does
_SMOOTHING_SECONDS = 0.2


class Chain(NamedTuple):
    """One track."""

    members: list[int]  # the positions of its tracklets, in order of time
    path: Path  # theirs together
    clearest: int  # the position of the tracklet whose portrait stands for it


def joined(paths: Sequence[Path]) -> list[Chain]:
    """Return the tracks that one shot's tracklets form, in order of their starts. Things that never move have none."""
    wholes = [(members, Path.of_all([paths[member] for member in members])) for members in chains(paths, ALL_ROUNDS)]
    wholes = [(members, whole) for members, whole in wholes if len(whole.times) >= _LEAST_FRAMES and _has_moved(whole)]
    # A model of few videos gives unfamiliar things a low objectness. The shot's own travellers show how low.
    of_travellers = [whole.score for _, whole in wholes if _travel(whole) > _TRAVEL[1]] or [1.0]
    full_objectness = float(np.clip(np.median(of_travellers), *_FULL_OBJECTNESS))
    tracks = []
    for members, whole in wholes:
        score = _score(whole, full_objectness)
        path = replace(whole, boxes=_smoothed_boxes(whole), score=score, embedding=rounded_embedding(whole.embedding))
        clearest = max(members, key=lambda member: paths[member].score * areas(paths[member].boxes).sum())
        tracks.append(Chain(members, path, clearest))
    return tracks


def _has_moved(path: Path) -> bool:
    """Tell whether a thing has moved on its own: for much of its time, or for long enough to get somewhere."""
    moving_frames = path.motion * len(path.times)
    return path.motion >= _LEAST_MOTION or (moving_frames >= _MOVING_FRAMES and _travel(path) > _LEAST_TRAVEL)


def _score(path: Path, full_objectness: float) -> float:
    """Return how surely a whole path is of a thing: it looks like one or has travelled far, and was seen for long."""
    travel = _travel(path)
    by_look = np.interp(path.score / full_objectness, (_NO_OBJECTNESS, 1), (0, 1))
    by_travel = np.interp(travel, _TRAVEL, (0, _TRAVELLER_SCORE))
    frames = len(path.times) * min(_WEIGHT_IN_PLACE + travel, 1)
    return round(float(max(by_look, by_travel)) * frames / (frames + _DOUBTFUL_FRAMES), 3)


def _travel(path: Path) -> float:
    """Return the extent of a path in the picture, in units of the root of its mean box's area."""
    return float(np.linalg.norm(np.ptp(centres(path.boxes), axis=0)) / np.sqrt(areas(path.boxes).mean()))


def _smoothed_boxes(path: Path) -> np.ndarray:
    """Return a path's boxes with their sizes averaged over time. Their middles stay, and so fast turns do."""
    sigma = _SMOOTHING_SECONDS / np.median(np.diff(path.times))
    sizes = gaussian_filter1d(path.boxes[:, 2:], sigma, axis=0, mode="nearest")
    return np.hstack([centres(path.boxes) - sizes / 2, sizes])
