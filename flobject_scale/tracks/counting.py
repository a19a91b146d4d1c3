"""Counting the tracks that cross a line."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from flobject_scale.arguments import Filters
from flobject_scale.errors import UsageError
from flobject_scale.settings import Access
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.object_tables import group_names
from flobject_scale.tracks.listing import chosen_tracks, paths_in, time_bounds
from flobject_scale.vision.boxes import centres

Direction = Literal["left to right", "right to left", "top to bottom", "bottom to top"]

_CLEARANCE = 0.25  # of a box's extent across the line: from that distance on, its centre is clearly on one side


class Crossing(NamedTuple):
    time: float
    direction: Direction


@dataclass(frozen=True)
class Count:
    """The crossings of a line in one source and one direction, by the tracks of one group."""

    source: str
    direction: Direction
    group: int | None
    name: str  # of that group
    count: int
    times: tuple[float, ...]  # of each crossing, in order
    track_ids: tuple[str, ...]


def count_crossings(
    catalogue: Catalogue, filters: Filters, access: Access, line: Sequence[float], min_score: float
) -> list[Count]:
    """Count the crossings of a line by source, direction and group, from the filters' `start` until before `end`."""
    if len(line) != 4 or not all(map(math.isfinite, line)) or tuple(line[:2]) == tuple(line[2:]):
        raise UsageError("a line is X1,Y1,X2,Y2: two different points in the source's pixels, as in 0,240,640,240")
    tracks = chosen_tracks(catalogue, filters, access, ["times", "boxes"], min_score)
    start, end = time_bounds(filters)
    rows = tracks.select(["source", "group", "track_id"]).to_pylist()
    found = defaultdict[tuple[str, Direction, int | None], list[tuple[float, str]]](list)
    for row, (times, boxes) in zip(rows, paths_in(tracks), strict=True):
        for time, direction in crossings(times, boxes, line):
            if start <= time < end:
                found[row["source"], direction, row["group"]].append((round(time, 3), row["track_id"]))

    names = group_names(catalogue)
    counts = []
    for (source, direction, group), of_group in found.items():
        crossing_times, track_ids = zip(*sorted(of_group), strict=True)
        name = "" if group is None else names.get(group, "")
        counts.append(Count(source, direction, group, name, len(of_group), crossing_times, track_ids))
    return sorted(counts, key=lambda count: (count.source, count.direction, count.group or math.inf))


def crossings(times: np.ndarray, boxes: np.ndarray, line: Sequence[float]) -> Iterator[Crossing]:
    """Yield each time that the centre of a track's (n, 4) boxes goes from one side of a line segment to the other.

    Between two places that are clearly on opposite sides, there is one crossing at most, however much the centre
    jitters about the line on its way. A track's first and last places count as clear, if it has any place that is.
    """
    origin = np.array(line[:2], float)
    along = np.array(line[2:], float) - origin
    normal, forward, backward = _normal(along)
    offsets = centres(boxes) - origin
    distances = offsets @ normal
    shares = offsets @ along / (along @ along)  # from 0 to 1 beside the segment
    is_beyond = distances > 0
    is_clear = np.abs(distances) > _CLEARANCE * (boxes[:, 2:] @ np.abs(normal))
    if not is_clear.any():
        return
    is_clear[[0, -1]] = True
    clear = np.flatnonzero(is_clear)
    for first, last in pairwise(clear):
        if is_beyond[first] == is_beyond[last]:
            continue
        # The steps that pass through the line go to and fro in turn. Only those between its ends count.
        steps = first + np.flatnonzero(np.diff(is_beyond[first : last + 1]))
        fractions = distances[steps] / (distances[steps] - distances[steps + 1])
        places = shares[steps] + fractions * (shares[steps + 1] - shares[steps])
        is_inside = (places >= 0) & (places <= 1)
        if is_inside[::2].sum() > is_inside[1::2].sum():
            step_times = times[steps] + fractions * (times[steps + 1] - times[steps])
            yield Crossing(float(step_times[is_inside][-1]), forward if is_beyond[last] else backward)


def _normal(along: np.ndarray) -> tuple[np.ndarray, Direction, Direction]:
    """Return the unit normal of a line that points right or down, and the names of crossing with it and against it."""
    normal = np.array([along[1], -along[0]]) / np.linalg.norm(along)
    if abs(normal[0]) >= abs(normal[1]):
        return normal * np.sign(normal[0]), "left to right", "right to left"
    return normal * np.sign(normal[1]), "top to bottom", "bottom to top"
