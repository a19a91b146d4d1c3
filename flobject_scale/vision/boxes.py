"""Arithmetic on arrays of boxes. A box is (x, y, width, height) in pixels."""

import numpy as np


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the area that each of (n, 4) boxes shares with each of (m, 4) others, as (n, m)."""
    shared = np.ones((len(boxes), len(others)), np.float32)
    for axis in (0, 1):
        far = np.minimum.outer(boxes[:, axis] + boxes[:, axis + 2], others[:, axis] + others[:, axis + 2])
        shared *= (far - np.maximum.outer(boxes[:, axis], others[:, axis])).clip(0)
    return shared


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair, (n, m)."""
    shared = intersections(boxes, others)
    return shared / (np.add.outer(areas(boxes), areas(others)) - shared)


def areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each of (..., 4) boxes."""
    return boxes[..., 2] * boxes[..., 3]


def centres(boxes: np.ndarray) -> np.ndarray:
    """Return the middle of each of (..., 4) boxes, as (..., 2)."""
    return boxes[..., :2] + boxes[..., 2:4] / 2


def feet(boxes: np.ndarray) -> np.ndarray:
    """Return the middle of the lower side of each of (..., 4) boxes, as (..., 2)."""
    return boxes[..., :2] + boxes[..., 2:4] * (0.5, 1)


def hull(boxes: np.ndarray) -> np.ndarray:
    """Return the smallest box that contains all of (n, 4) boxes."""
    near = boxes[:, :2].min(axis=0)
    return np.concatenate([near, (boxes[:, :2] + boxes[:, 2:4]).max(axis=0) - near])


def grown(boxes: np.ndarray, margin: float) -> np.ndarray:
    """Return (..., 4) boxes with a margin of that share of their width and height on each side."""
    return np.concatenate([boxes[..., :2] - margin * boxes[..., 2:], (1 + 2 * margin) * boxes[..., 2:]], axis=-1)


def boxes_at(times: np.ndarray, boxes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return a track's (m, 4) boxes at m wanted times, from its (n, 4) boxes at n times."""
    return np.column_stack([np.interp(wanted, times, side) for side in boxes.T])
