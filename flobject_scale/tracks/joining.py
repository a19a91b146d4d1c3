"""Joining the tracklets of one shot into tracks, across occlusions, stops and the borders of windows.

It is hierarchical association (Huang, Wu and Nevatia, 2008): short gaps are closed first, and the longer paths that
result give better velocities and colours for the longer gaps.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flobject_scale.tracks.tracklet import Path
from flobject_scale.vision.boxes import areas, centres
from flobject_scale.vision.tokens import unit

VERSION = 1  # raise it when the tracks of some tracklets change

_ROUNDS = ((0.35, 4.0), (1.0, 5.0), (2.5, 6.0), (10.0, 8.0), (0.35, 11.0))  # the longest gap in seconds, and the highest cost
_END_SECONDS = 1.0  # of a path, from which its velocity and size at an end are taken
# The expected error of a predicted place, in sizes of the thing: at once, for each second, and for each size travelled.
_PLACE_ERROR = 0.25
_DRIFT = 0.15
_TRAVEL_ERROR = 0.3
_HEIGHT_ERROR = 0.25  # of its logarithm
_COLOUR_COST = 25.0  # for each unit of squared Hellinger distance
_GAP_COST = 0.1  # for each second
_RETURN_COST = 6.0  # for having left the frame meanwhile
_EDGE_REACH = 0.15  # sizes
_LEAVING_SPEED = 0.3  # sizes a second
_OBJECTNESS = (0.3, 0.9)  # between which a path's score rises from 0 to 1
_LEAST_TRAVEL = 0.5
_LEAST_FRAMES = 3
_LEAST_MOTION = 0.25  # the share of its frames in which a thing moves,
_MOVING_FRAMES = 10  # unless it does so in this many
_TRAVEL = (1.0, 4.0)  # sizes, between which travel comes to count as much as objectness
_TRAVELLER_SCORE = 0.6
_SURE_FRAMES = 2.0
_SMOOTHING_SECONDS = 0.2


class Chain(NamedTuple):
    """One track."""

    members: list[int]  # the positions of its tracklets, in order of time
    path: Path  # theirs together
    clearest: int  # the position of the tracklet whose portrait stands for it


class _End(NamedTuple):
    """One end of each of n paths."""

    time: np.ndarray  # (n,)
    place: np.ndarray  # (n, 2) of the box's middle
    velocity: np.ndarray  # (n, 2)
    weight: np.ndarray  # (n,) from 0 to 1: how well that is known
    size: np.ndarray  # (n,) the root of the box's area
    height: np.ndarray  # (n,)
    is_outward: np.ndarray  # (n,) bool: beyond this end, the thing would be past an edge of the frame


def joined(paths: Sequence[Path]) -> list[Chain]:
    """Return the tracks that one shot's tracklets form, in order of their starts. Things that never move have none."""
    tracks = []
    for members in chains(paths):
        path = concatenated([paths[member] for member in members])
        has_moved = path.motion >= _LEAST_MOTION or (path.motion * len(path.times) >= _MOVING_FRAMES and _travel(path) > _LEAST_TRAVEL)
        if has_moved and len(path.times) >= _LEAST_FRAMES:
            clearest = max(members, key=lambda member: paths[member].score * areas(paths[member].boxes).sum())
            tracks.append(Chain(members, replace(path, boxes=_smoothed(path), score=_track_score(path)), clearest))
    return tracks


def chains(paths: Sequence[Path], rounds: int = len(_ROUNDS)) -> list[list[int]]:
    """Group the positions of paths that are of one thing. The groups, and the paths in each, are in order of time."""
    groups = [[number] for number in sorted(range(len(paths)), key=lambda number: paths[number].times[0])]
    for longest_gap, most_cost in _ROUNDS[:rounds] if groups else ():
        successors = _successors([concatenated([paths[member] for member in group]) for group in groups], longest_gap, most_cost)
        for earlier in sorted(successors, reverse=True):  # a successor starts later, and so is whole by now
            groups[earlier] += groups[successors[earlier]]
            groups[successors[earlier]] = []
        groups = [group for group in groups if group]
    return groups


def concatenated(paths: Sequence[Path]) -> Path:
    """Return paths that follow each other as one."""
    frames = [len(path.times) for path in paths]
    return Path(
        times=np.concatenate([path.times for path in paths]),
        boxes=np.concatenate([path.boxes for path in paths]),
        width=paths[0].width,
        height=paths[0].height,
        score=float(np.average([path.score for path in paths], weights=frames)),
        motion=float(np.average([path.motion for path in paths], weights=frames)),
        embedding=unit(np.average([path.embedding for path in paths], axis=0, weights=frames)),
        colours=np.average([path.colours for path in paths], axis=0, weights=frames).astype(np.float32),
    )


def _successors(paths: Sequence[Path], longest_gap: float, most_cost: float) -> dict[int, int]:
    """Return the position of the path that continues each, where one does. The paths are in order of their starts."""
    starts = _End(*map(np.array, zip(*(_end(path, 0) for path in paths), strict=True)))
    ends = _End(*map(np.array, zip(*(_end(path, -1) for path in paths), strict=True)))
    colours = np.sqrt([path.colours for path in paths])
    candidates = []
    for earlier, time in enumerate(ends.time):
        later = np.arange(*np.searchsorted(starts.time, (time, time + longest_gap), "right"))
        costs = _motion_costs(_End(*(part[earlier] for part in ends)), _End(*(part[later] for part in starts)))
        costs += _COLOUR_COST * (1 - colours[later] @ colours[earlier])
        candidates += ((cost, earlier, int(at)) for cost, at in zip(costs, later, strict=True) if cost < most_cost)
    successors = {}
    taken = set()
    for _, earlier, successor in sorted(candidates):
        if earlier not in successors and successor not in taken:
            successors[earlier] = successor
            taken.add(successor)
    return successors


def _motion_costs(end: _End, starts: _End) -> np.ndarray:
    """Return the negative log likelihood that a path which ends there goes on at each of some starts."""
    gaps = starts.time - end.time
    sizes = (end.size + starts.size) / 2
    weights = end.weight + starts.weight
    velocities = (end.weight * end.velocity + starts.weight[:, None] * starts.velocity) / (weights[:, None] + 1e-3)
    errors = np.hypot(*(starts.place - end.place - velocities * gaps[:, None]).T) / sizes
    speeds = (np.hypot(*end.velocity) + np.hypot(*starts.velocity.T)) / 2 / sizes
    expected_errors = _PLACE_ERROR + gaps * (_DRIFT + _TRAVEL_ERROR * speeds)
    growth = np.log(starts.height / end.height) / _HEIGHT_ERROR
    place_costs = (errors / expected_errors) ** 2 / 2 + 2 * np.log(expected_errors / _PLACE_ERROR)
    has_left = (end.is_outward | starts.is_outward) & (gaps > _ROUNDS[0][0])
    return place_costs + np.log1p(growth**2) + _GAP_COST * gaps + _RETURN_COST * has_left


def _end(path: Path, index: int) -> tuple[float, np.ndarray, np.ndarray, float, float, float]:
    """Return the fields of `_End` for a path's first or last frame, from a line through the frames near it."""
    offsets = path.times - path.times[index]
    is_near = np.abs(offsets) <= _END_SECONDS
    offsets = offsets[is_near]
    boxes = path.boxes[is_near]
    places = centres(boxes)
    centred = offsets - offsets.mean()
    velocity = centred @ places / (centred @ centred + 1e-4)
    place = (places.mean(axis=0) - velocity * offsets.mean() + places[index]) / 2
    size = np.sqrt(areas(boxes).mean())
    onward = velocity if index else -velocity
    near, far = path.boxes[index, :2], path.boxes[index, :2] + path.boxes[index, 2:]
    room = np.where(onward > 0, np.array([path.width, path.height]) - far, near)
    is_outward = np.any((room < _EDGE_REACH * size) & (np.abs(onward) > _LEAVING_SPEED * size))
    return path.times[index], place, velocity, np.ptp(offsets) / _END_SECONDS, size, np.median(boxes[:, 3]), is_outward


def _track_score(path: Path) -> float:
    """Return how surely a whole path is a thing: it looks like one or has travelled far, and was seen for long."""
    score = max(np.interp(path.score, _OBJECTNESS, (0, 1)), np.interp(_travel(path), _TRAVEL, (0, _TRAVELLER_SCORE)))
    return round(float(score * len(path.times) / (len(path.times) + _SURE_FRAMES)), 3)


def _travel(path: Path) -> float:
    """Return the extent of a path in the picture, in sizes of the thing."""
    return float(np.hypot(*np.ptp(centres(path.boxes), axis=0)) / np.sqrt(areas(path.boxes).mean()))


def _smoothed(path: Path) -> np.ndarray:
    """Return a path's boxes, each averaged with its neighbours' size. Their middles stay, so fast turns do too."""
    from scipy.ndimage import gaussian_filter1d

    sigma = _SMOOTHING_SECONDS / np.median(np.diff(path.times))
    sizes = gaussian_filter1d(path.boxes[:, 2:], sigma, axis=0, mode="nearest")
    return np.hstack([centres(path.boxes) - sizes / 2, sizes]).astype(np.float32)
