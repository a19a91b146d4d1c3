"""Putting a thing together again where a few frames have taken it apart.

The box head now and then sees two objects in one, and a pole cuts a mask in two. Two things that really touch are told
apart for long, or go different ways.
"""

from collections.abc import Sequence

import numpy as np

from flobject_scale.tracks.detections import Detection
from flobject_scale.tracks.linking import linked, moved_boxes
from flobject_scale.vision.boxes import grown, hull, intersections, overlaps

_REACH = 0.1  # of a box's size, within which another is its neighbour
# A run that always has a neighbour is a part of that if it is this brief,
_BRIEF_FRAMES = 2
# or is this short and moves along with it,
_SHORT_FRAMES = 10
_MOST_SLIP = 0.3
# or has under this share of its area.
_FRAGMENT_SHARE = 0.05
_LEAST_GAIN = -0.03  # of IoU; with less, it is a thing of its own that was seen for a moment


def without_parts(detections: Sequence[Sequence[Detection]], times: np.ndarray) -> list[list[Detection]]:
    """Return each frame's detections, with the runs that are only parts merged into their neighbours."""
    neighbours = [_neighbours(found) for found in detections]
    hosts = [np.arange(len(found)) for found in detections]  # equal for the detections of a frame that are merged
    for run in linked(detections, times):
        beside = [neighbours[frame][position] for frame, position in run]
        if min(beside) < 0:
            continue
        pairs = [(detections[frame][own], detections[frame][at]) for (frame, own), at in zip(run, beside, strict=True)]
        gains = []
        for end, step in ((0, -1), (-1, 1)):  # the frames just before and just after the run
            frame = run[end][0]
            if 0 <= frame + step < len(times) and detections[frame + step]:
                seconds = times[frame] - times[frame + step]
                gains.append(_gain_in_fit(*pairs[end], moved_boxes(detections[frame + step], seconds)))
        if _is_part(pairs) and sum(gains) >= _LEAST_GAIN * len(gains):
            for (frame, own), neighbour in zip(run, beside, strict=True):
                host_of = hosts[frame]
                host_of[host_of == host_of[own]] = host_of[neighbour]
    return [
        [_union([found[at] for at in np.flatnonzero(host_of == host).tolist()]) for host in np.unique(host_of)]
        for found, host_of in zip(detections, hosts, strict=True)
    ]


def _neighbours(found: Sequence[Detection]) -> list[int]:
    """Return for each of a frame's detections the position of the one that is most in its reach, or -1 if none is."""
    boxes = np.array([detection.box for detection in found]).reshape(-1, 4)
    shared = intersections(grown(boxes, _REACH), boxes)
    np.fill_diagonal(shared, 0)
    return [int(row.argmax()) if row.any() else -1 for row in shared]


def _is_part(pairs: list[tuple[Detection, Detection]]) -> bool:
    """Tell whether a run is a part of something else, from each of its detections with that one's neighbour."""
    share = np.median([own.area / neighbour.area for own, neighbour in pairs])
    slip = np.median([_slip(own.velocity, neighbour.velocity) for own, neighbour in pairs])
    moves_along = len(pairs) <= _SHORT_FRAMES and slip < _MOST_SLIP
    return bool(len(pairs) <= _BRIEF_FRAMES or moves_along or share < _FRAGMENT_SHARE)


def _gain_in_fit(own: Detection, neighbour: Detection, expected_boxes: np.ndarray) -> float:
    """Return how much better two detections together match one of (n, 4) boxes than the larger does alone."""
    larger = max(own, neighbour, key=lambda detection: detection.area)
    candidates = np.array([hull(np.array([own.box, neighbour.box])), larger.box])
    together, alone = overlaps(candidates, expected_boxes).max(axis=1)
    return float(together - alone)


def _slip(velocity: np.ndarray, other: np.ndarray) -> float:
    """Return how much two velocities differ, from 0 to 1."""
    return float(np.linalg.norm(velocity - other) / (np.linalg.norm(velocity) + np.linalg.norm(other) + 1))


def _union(parts: list[Detection]) -> Detection:
    """Return one detection for several of a frame. All but its box and mask is the largest one's."""
    top, left = (min(part.window[axis].start for part in parts) for axis in (0, 1))
    bottom, right = (max(part.window[axis].stop for part in parts) for axis in (0, 1))
    mask = np.zeros((bottom - top, right - left), bool)
    for part in parts:
        rows, columns = part.window
        mask[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left] |= part.mask
    box = hull(np.array([part.box for part in parts]))
    return max(parts, key=lambda part: part.area)._replace(box=box, window=np.s_[top:bottom, left:right], mask=mask)
