"""What one stored frame says about its shot: how much moves, and whether it is black or like a title."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points

_BLACK = 24  # the brightest cell's level
_CHANGED = 8  # levels by which a cell differs beyond noise
_FLAT = 6  # the most that a plain background varies between neighbouring pixels
_STROKE = 64  # and the least that the edge of a letter does
_LEAST_FLAT = 0.7


class Look(NamedTuple):
    speeds: tuple[float, float] | None  # the camera's and the objects', as the picture's mean; None without flow
    changed: float  # the share of the picture, since the stored frame before
    is_black: bool
    is_title: bool


def look_of(row: dict[str, Any], earlier: np.ndarray | None) -> tuple[Look, np.ndarray]:
    """Return a row's look, and the means of its cells, which are `earlier` for the next row of its shot."""
    data = np.frombuffer(row["image"], np.uint8)
    cells = cv2.imdecode(data, cv2.IMREAD_REDUCED_GRAYSCALE_8)
    is_comparable = earlier is not None and earlier.shape == cells.shape
    changed = np.count_nonzero(cv2.absdiff(cells, earlier) > _CHANGED) / cells.size if is_comparable else 0.0
    may_have_writing = np.ptp(cells) > _FLAT and _flat_share(_edges(cells)) > 0.25
    is_title = may_have_writing and _is_title(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))
    is_black = int(cells.max()) <= _BLACK and not is_title
    return Look(_speeds(row), changed, is_black, bool(is_title)), cells


def _speeds(row: dict[str, Any]) -> tuple[float, float] | None:
    if row["motion"] is None:
        return None
    points = grid_points((row["height"] // CELL, row["width"] // CELL))
    shifts = cv2.perspectiveTransform(points, row["camera"].reshape(3, 3)) - points
    scale = NOMINAL_LINES / min(row["height"], row["width"]) * NOMINAL_GAP / (row["gap"] or NOMINAL_GAP)
    camera, objects = (
        np.abs(np.ascontiguousarray(each).reshape(-1).view(np.complex64)) for each in (shifts, row["motion"])
    )
    return scale * float(np.nan_to_num(camera).clip(max=NOMINAL_LINES).mean()), float(objects.mean())


def _edges(luma: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _flat_share(edges: np.ndarray) -> float:
    return np.count_nonzero(edges <= _FLAT) / edges.size


def _is_title(luma: np.ndarray) -> bool:
    """Whether it is plain but for sharp marks, many of which lie in rows as letters do."""
    edges = _edges(luma)
    strokes, flat = (edges >= _STROKE).view(np.uint8), _flat_share(edges)
    if flat < _LEAST_FLAT or strokes.mean() < 0.3 * (1 - flat):
        return False
    lines = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, min(luma.shape) // 20), np.uint8))
    _, _, widths, heights, areas = cv2.connectedComponentsWithStats(lines)[2][1:].T
    is_text = (
        (heights >= 6) & (heights < 0.4 * len(luma)) & (widths > 1.8 * heights) & (areas > 0.45 * widths * heights)
    )
    return bool(areas[is_text].sum() > max(0.4 * areas.sum(), 0.003 * luma.size))
