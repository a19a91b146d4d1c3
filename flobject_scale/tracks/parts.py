"""Putting a thing together again where a frame or two have taken it apart.

The box head now and then sees two objects in one. Two that really touch are told apart for long, or part at some time.
"""

from collections.abc import Sequence

import numpy as np

from flobject_scale.tracks.detections import Detection
from flobject_scale.tracks.linking import Link
from flobject_scale.vision.boxes import areas, grown, hull, intersections

_LONG_FRAMES = 10
_MOST_SLIP = 0.3
_BRIEF_FRAMES = 2  # a run with no more than these, and never on its own, is a part
_FRAGMENT_SHARE = 0.15  # as is a run of any length whose area stays below this share of its neighbour's
_REACH = 0.1  # of a box's size, within which another is its neighbour


def without_parts(detections: Sequence[Sequence[Detection]], runs: Sequence[list[Link]]) -> list[list[Detection]]:
    """Return each frame's detections, with those of the runs that are only parts merged into their neighbours."""
    # By frame, the position of the detection that each has been merged into.
    hosts = [np.arange(len(found)) for found in detections]
    for run in sorted(runs, key=len):
        positions = [_position(detection, detections[number]) for number, detection in run]
        neighbours = [_neighbour(detections[number], at) for (number, _), at in zip(run, positions, strict=True)]
        if None in neighbours:
            continue
        shares = [own.mask.sum() / detections[number][at].mask.sum() for (number, own), at in zip(run, neighbours)]
        slips = [_slip(own, detections[number][at]) for (number, own), at in zip(run, neighbours)]
        moves_along = len(run) <= _LONG_FRAMES and np.median(slips) < _MOST_SLIP
        if len(run) <= _BRIEF_FRAMES or moves_along or np.median(shares) < _FRAGMENT_SHARE:
            for (number, _), own, neighbour in zip(run, positions, neighbours, strict=True):
                host_of = hosts[number]
                host_of[host_of == host_of[own]] = host_of[neighbour]
    return [
        [_union([found[at] for at in np.flatnonzero(host_of == host)]) for host in np.unique(host_of)]
        for found, host_of in zip(detections, hosts, strict=True)
    ]


def _slip(one: Detection, other: Detection) -> float:
    """Return how much two velocities differ, from 0 to 1."""
    speeds = np.linalg.norm([one.velocity - other.velocity, one.velocity, other.velocity], axis=1)
    return float(speeds[0] / (speeds[1] + speeds[2] + 1))


def _position(detection: Detection, found: Sequence[Detection]) -> int:
    return next(at for at, other in enumerate(found) if other is detection)


def _neighbour(found: Sequence[Detection], position: int) -> int | None:
    """Return the position of the detection whose box covers most of another's surroundings, if any does."""
    boxes = np.array([detection.box for detection in found])
    shared = intersections(grown(boxes[[position]], _REACH), boxes)[0]
    shared[position] = 0
    return int(shared.argmax()) if shared.max() > 0 else None


def _union(parts: list[Detection]) -> Detection:
    """Return one detection for several of a frame. What is not a shape is the mean of theirs, weighted by area."""
    if len(parts) == 1:
        return parts[0]
    top, left = (min(part.window[axis].start for part in parts) for axis in (0, 1))
    bottom, right = (max(part.window[axis].stop for part in parts) for axis in (0, 1))
    mask = np.zeros((bottom - top, right - left), bool)
    for part in parts:
        rows, columns = part.window
        mask[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] |= part.mask
    largest = max(parts, key=lambda part: np.count_nonzero(part.mask))
    box = hull(np.array([part.box for part in parts]))
    return largest._replace(box=box, window=np.s_[top:bottom, left:right], mask=mask)
