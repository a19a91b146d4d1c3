"""Linking the detections of neighbouring frames, only where that is safe. `joining` bridges what is left open."""

from collections.abc import Sequence

import numpy as np

from flobject_scale.tracks.detections import Detection
from flobject_scale.vision.boxes import areas, overlaps

_BUFFER = 0.15  # of a box's size, added on each side so that small and fast things overlap
_LEAST_OVERLAP = 0.3
_MOST_RIVAL = 0.6  # of a link's affinity, that any other link of either detection may have
_MOST_GROWTH = 2.0  # of an area; more means that things have merged or parted

Link = tuple[int, Detection]  # with the number of its frame


def linked(detections: Sequence[Sequence[Detection]], times: np.ndarray) -> list[list[Link]]:
    """Return runs of detections in consecutive frames that are surely of one thing. Every detection is in one."""
    runs: list[list[Link]] = []
    open_runs: list[list[Link]] = []  # one for each detection of the frame before
    for number, found in enumerate(detections):
        predecessors = {}
        if open_runs and found:
            predecessors = _safe_links(detections[number - 1], found, times[number] - times[number - 1])
        open_runs = [open_runs[predecessors[at]] if at in predecessors else [] for at in range(len(found))]
        runs += (run for run in open_runs if not run)
        for run, detection in zip(open_runs, found, strict=True):
            run.append((number, detection))
    return runs


def _safe_links(earlier: Sequence[Detection], later: Sequence[Detection], gap: float) -> dict[int, int]:
    """Return, by the position of a later detection, that of the earlier one which is clearly its best match."""
    # Each goes half of the way along its own flow, which includes the camera's motion.
    overlap = np.maximum(
        overlaps(_moved(earlier, gap / 2), _moved(later, -gap / 2)),
        0.8 * overlaps(_moved(earlier, 0), _moved(later, 0)),
    )
    colours = [np.sqrt([detection.colours for detection in side]) for side in (earlier, later)]
    affinity = overlap * (colours[0] @ colours[1].T) ** 2
    growth = np.divide.outer(areas(_moved(earlier, 0)), areas(_moved(later, 0)))
    links = {}
    for column, row in enumerate(affinity.argmax(axis=0)):
        rival = max(np.delete(affinity[row], column).max(initial=0), np.delete(affinity[:, column], row).max(initial=0))
        is_clear = overlap[row, column] > _LEAST_OVERLAP and rival < _MOST_RIVAL * affinity[row, column]
        if is_clear and 1 / _MOST_GROWTH < growth[row, column] < _MOST_GROWTH:
            links[column] = int(row)
    return links


def _moved(detections: Sequence[Detection], seconds: float) -> np.ndarray:
    """Return the (n, 4) buffered boxes where these detections will be after so long."""
    boxes = np.array([detection.box for detection in detections])
    shifts = seconds * np.array([detection.velocity for detection in detections])
    return np.hstack([boxes[:, :2] + shifts - _BUFFER * boxes[:, 2:], (1 + 2 * _BUFFER) * boxes[:, 2:]])
