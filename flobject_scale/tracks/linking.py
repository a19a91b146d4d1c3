"""Linking the detections of neighbouring frames, only where that is safe. `association` bridges what is left open."""

from collections.abc import Sequence

import numpy as np

from flobject_scale.tracks.detections import Detection
from flobject_scale.vision.boxes import areas, grown, overlaps

_BUFFER = 0.15  # of a box's size, added on each side so that small and fast things overlap
_UNMOVED_WEIGHT = 0.8  # of the overlap of boxes as they lie, which serves where the flow is wrong
_LEAST_OVERLAP = 0.3
_MOST_RIVAL = 0.6  # of a link's affinity, that any other link of either detection may have
_MOST_GROWTH = 2.0  # of an area; more means that things have merged or parted

Link = tuple[int, int]  # the number of a frame, and a detection's position in it


def linked(detections: Sequence[Sequence[Detection]], times: np.ndarray) -> list[list[Link]]:
    """Return runs of detections in consecutive frames that are surely of one thing. Every detection is in one."""
    runs: list[list[Link]] = []
    open_runs: list[list[Link]] = []  # one for each detection of the frame before
    for frame, found in enumerate(detections):
        predecessors = {}
        if open_runs and found:
            predecessors = _safe_links(detections[frame - 1], found, times[frame] - times[frame - 1])
        open_runs = [open_runs[predecessors[at]] if at in predecessors else [] for at in range(len(found))]
        runs += [run for run in open_runs if not run]
        for position, run in enumerate(open_runs):
            run.append((frame, position))
    return runs


def _safe_links(earlier: Sequence[Detection], later: Sequence[Detection], gap: float) -> dict[int, int]:
    """Return, by the position of a later detection, that of the earlier one which is clearly its best match."""
    earlier_boxes = _buffered_boxes(earlier, 0)
    later_boxes = _buffered_boxes(later, 0)
    # Each goes half of the way along its own flow, which includes the camera's motion.
    halfway_overlap = overlaps(_buffered_boxes(earlier, gap / 2), _buffered_boxes(later, -gap / 2))
    overlap = np.maximum(halfway_overlap, _UNMOVED_WEIGHT * overlaps(earlier_boxes, later_boxes))
    earlier_colours, later_colours = (np.sqrt([found.colours for found in side]) for side in (earlier, later))
    affinity = overlap * (earlier_colours @ later_colours.T) ** 2
    growth = np.divide.outer(areas(earlier_boxes), areas(later_boxes))
    links = {}
    for column, row in enumerate(affinity.argmax(axis=0)):
        rival = max(np.delete(affinity[row], column).max(initial=0), np.delete(affinity[:, column], row).max(initial=0))
        is_clear = overlap[row, column] > _LEAST_OVERLAP and rival < _MOST_RIVAL * affinity[row, column]
        if is_clear and 1 / _MOST_GROWTH < growth[row, column] < _MOST_GROWTH:
            links[column] = int(row)
    return links


def _buffered_boxes(detections: Sequence[Detection], seconds: float) -> np.ndarray:
    return grown(moved_boxes(detections, seconds), _BUFFER)


def moved_boxes(detections: Sequence[Detection], seconds: float) -> np.ndarray:
    """Return the (n, 4) boxes where some detections will be after so long, going by their flow."""
    boxes = np.array([detection.box for detection in detections])
    boxes[:, :2] += seconds * np.array([detection.velocity for detection in detections])
    return boxes
