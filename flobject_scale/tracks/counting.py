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
from flobject_scale.shots.zones import require_line_in_picture
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.object_tables import group_names
from flobject_scale.tracks.listing import candidate_tracks, paths_in, report_unnamed, time_bounds
from flobject_scale.vision.boxes import boxes_at, centres

Direction = Literal["left to right", "right to left", "top to bottom", "bottom to top"]

_CLEARANCE = 0.25  # of a box's extent across the line: from that distance on, its centre is clearly on one side
_EDGE = 0.01  # of the frame's size: a box that is so near its edge may be cut off
_STEP = 0.2  # seconds by which a track is continued over the frame's edge: about the time between its boxes
_SIZE = ("source_width", "source_height")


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
    tracks, shots = candidate_tracks(catalogue, filters, access, ["times", "boxes", *_SIZE], min_score)
    require_line_in_picture(catalogue, shots, line)
    start, end = time_bounds(filters)
    rows = tracks.select(["source", "group", "track_id", "is_wanted", *_SIZE]).to_pylist()
    found = defaultdict[tuple[str, Direction, int | None], list[tuple[float, str]]](list)
    unnamed_count = 0
    for row, (times, boxes) in zip(rows, paths_in(tracks), strict=True):
        path = whole_path(times, boxes, np.array([row[side] for side in _SIZE]))
        for time, direction in crossings(*path, line):
            if not start <= time < end:
                continue
            if row["is_wanted"]:
                found[row["source"], direction, row["group"]].append((round(time, 3), row["track_id"]))
            else:
                unnamed_count += 1
    report_unnamed(unnamed_count, "crossings")

    names = group_names(catalogue)
    counts = []
    for (source, direction, group), of_group in found.items():
        crossing_times, track_ids = zip(*sorted(of_group), strict=True)
        name = "" if group is None else names.get(group, "")
        counts.append(Count(source, direction, group, name, len(of_group), crossing_times, track_ids))
    return sorted(counts, key=lambda count: (count.source, count.direction, count.group or math.inf))


def whole_path(times: np.ndarray, boxes: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a track's times and (n, 4) boxes as if a frame of that `size`, width and height, hid nothing of it.

    A box that an edge cuts off gets the size of the nearest one that is whole, or else of the largest. An end of the
    track from which one more step leads over an edge gets that step, at its own time.
    """
    whole = boxes.astype(float)
    for axis, length in enumerate(size):
        starts, extents = boxes[:, [axis, axis + 2]].T
        is_cut_before = starts <= _EDGE * length
        is_cut_after = starts + extents >= (1 - _EDGE) * length
        is_whole = ~(is_cut_before | is_cut_after)
        nearby = np.interp(times, times[is_whole], extents[is_whole]) if is_whole.any() else extents.max()
        hidden = np.maximum(nearby - extents, 0) * (is_cut_before != is_cut_after)
        whole[:, axis] -= hidden * is_cut_before
        whole[:, axis + 2] += hidden
    after_first, before_last = boxes_at(times, whole, np.array([times[0] + _STEP, times[-1] - _STEP]))
    first = _step_out(after_first, whole[0], size)
    last = _step_out(before_last, whole[-1], size)
    return np.r_[times[0], times, times[-1]], np.vstack([first, whole, last])


def _step_out(inner: np.ndarray, outer: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Repeat the step from one box to another, and return the box there if it is over the frame's edge, or `outer`."""
    [step] = np.diff(centres(np.array([inner, outer])), axis=0)
    following = outer + np.r_[step, 0, 0]
    axis = np.abs(step).argmax()
    is_over = following[axis] < 0 if step[axis] < 0 else following[axis] + following[axis + 2] > size[axis]
    return following if is_over else outer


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
