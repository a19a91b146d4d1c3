"""Finding which paths continue which, by hierarchical association (Huang, Wu and Nevatia, 2008).

Short and sure gaps are closed first. The longer paths that result give better velocities and colours for the rest.
A size is the root of a box's area, and is the unit in which errors of place are judged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.tracks.tracklet import Path
from flobject_scale.vision.boxes import areas, centres


class Round(NamedTuple):
    longest_gap: float  # seconds
    most_cost: float  # about a negative log likelihood


_BLINK = 0.35  # seconds: a missed frame, or the border of a window
SAFE_ROUNDS = (Round(_BLINK, 4),)
ALL_ROUNDS = (*SAFE_ROUNDS, Round(1, 5), Round(2.5, 6), Round(10, 8), Round(120, 7), Round(_BLINK, 11))

_END_SECONDS = 1.0  # of a path, from which its velocity and size at an end are taken
# The expected error of a predicted place, in sizes: at once, for each second, and for each size that it has travelled.
_PLACE_ERROR = 0.25
_DRIFT = 0.15
_TRAVEL_ERROR = 0.3
_HEIGHT_ERROR = 0.25  # of its logarithm
_COLOUR_COST = 25.0  # for each unit of squared Hellinger distance
_GAP_COST = 0.1  # for each second
_UNLIKELY_COST = 6.0  # for having left the frame meanwhile, turned back at a stop, or changed its size far too much
_MOST_SIZE_RATIO = 3
_STOP_COST = 3.5
_EDGE_REACH = 0.15  # sizes
_LEAVING_SPEED = 0.3  # sizes a second

# The first or last frame of a path.
_END = np.dtype(
    [
        ("time", float),
        ("place", float, 2),  # of the box's middle
        ("velocity", float, 2),
        ("weight", float),  # from 0 to 1: how well the velocity is known
        ("size", float),
        ("height", float),
        ("is_outward", bool),  # beyond this end, the thing would be past an edge of the frame
    ]
)


def chains(paths: Sequence[Path], rounds: Sequence[Round]) -> list[list[int]]:
    """Group the positions of paths that are of one thing. The groups, and the paths in each, are in order of time."""
    if not paths:
        return []
    groups = [[position] for position in sorted(range(len(paths)), key=lambda position: paths[position].times[0])]
    for this_round in rounds:
        successors = _successors([Path.of_all([paths[member] for member in group]) for group in groups], this_round)
        for earlier in sorted(successors, reverse=True):  # a successor starts later, and so is whole by now
            groups[earlier] += groups[successors[earlier]]
            groups[successors[earlier]] = []
        groups = [group for group in groups if group]
    return groups


def _successors(paths: Sequence[Path], this_round: Round) -> dict[int, int]:
    """Return the position of the path that continues each, where one does. The paths are in order of their starts."""
    starts = np.array([_end(path, 0) for path in paths], _END)
    ends = np.array([_end(path, -1) for path in paths], _END)
    start_times = starts["time"].copy()  # contiguous, or each search would copy them
    colours = np.sqrt([path.colours for path in paths])
    candidates = []
    for earlier, end in enumerate(ends):
        later = np.arange(*np.searchsorted(start_times, end["time"] + np.array([0, this_round.longest_gap]), "right"))
        costs = _motion_costs(end, starts[later]) + _COLOUR_COST * (1 - colours[later] @ colours[earlier])
        is_cheap = costs < this_round.most_cost
        candidates += [(cost, earlier, int(at)) for cost, at in zip(costs[is_cheap], later[is_cheap], strict=True)]

    successors: dict[int, int] = {}
    taken = set()
    for _, earlier, successor in sorted(candidates):
        if earlier not in successors and successor not in taken:
            successors[earlier] = successor
            taken.add(successor)
    return successors


def _motion_costs(end: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the cost of each of (n,) starts as the continuation of one end. Both are of the type `_END`."""
    growth = np.log(starts["height"] / end["height"]) / _HEIGHT_ERROR
    is_fragment = np.abs(np.log(starts["size"] / end["size"])) > np.log(_MOST_SIZE_RATIO)
    size_costs = np.log1p(growth**2) + _UNLIKELY_COST * is_fragment
    return size_costs + np.minimum(_costs_of_going_on(end, starts), _costs_of_waiting(end, starts))


def _costs_of_going_on(end: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the cost of each start's place, if the thing has kept its velocity meanwhile."""
    gaps = starts["time"] - end["time"]
    sizes = (end["size"] + starts["size"]) / 2
    summed_velocities = end["weight"] * end["velocity"] + starts["weight"][:, None] * starts["velocity"]
    velocities = summed_velocities / (end["weight"] + starts["weight"] + 1e-3)[:, None]
    errors = np.linalg.norm(starts["place"] - end["place"] - velocities * gaps[:, None], axis=1) / sizes

    speeds = (np.linalg.norm(end["velocity"]) + np.linalg.norm(starts["velocity"], axis=1)) / 2 / sizes
    expected_errors = _PLACE_ERROR + gaps * (_DRIFT + _TRAVEL_ERROR * speeds)
    place_costs = (errors / expected_errors) ** 2 / 2 + 2 * np.log(expected_errors / _PLACE_ERROR)  # a 2-D Gaussian's
    has_left = (end["is_outward"] | starts["is_outward"]) & (gaps > _BLINK)
    return place_costs + _GAP_COST * gaps + _UNLIKELY_COST * has_left


def _costs_of_waiting(end: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the cost of each start's place, if the thing has stood still meanwhile, and was not seen for that."""
    errors = np.linalg.norm(starts["place"] - end["place"], axis=1) / ((end["size"] + starts["size"]) / 2)
    is_another = (starts["velocity"] @ end["velocity"] < 0) | (end["is_outward"] & starts["is_outward"])
    return (errors / _PLACE_ERROR) ** 2 / 2 + _STOP_COST + _UNLIKELY_COST * is_another


def _end(path: Path, index: int) -> tuple[object, ...]:
    """Return the fields of `_END` for a path's frame 0 or -1, from a line through the frames near it."""
    offsets = path.times - path.times[index]
    is_near = np.abs(offsets) <= _END_SECONDS
    offsets = offsets[is_near]
    boxes = path.boxes[is_near]
    places = centres(boxes)
    centred_offsets = offsets - offsets.mean()
    velocity = centred_offsets @ places / (centred_offsets @ centred_offsets + 1e-4)
    fitted_place = places.mean(axis=0) - velocity * offsets.mean()
    size = np.sqrt(areas(boxes).mean())

    onward = velocity if index else -velocity
    box = boxes[index]
    room = np.where(onward > 0, np.array([path.width, path.height]) - box[:2] - box[2:], box[:2])
    is_outward = np.any((room < _EDGE_REACH * size) & (np.abs(onward) > _LEAVING_SPEED * size))
    place = (fitted_place + places[index]) / 2
    return path.times[index], place, velocity, np.ptp(offsets) / _END_SECONDS, size, np.median(boxes[:, 3]), is_outward
