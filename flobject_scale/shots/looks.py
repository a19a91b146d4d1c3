"""What one stored frame says about its shot: how much moves, and whether it is dark or like a title."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points

_DARK = 24  # the brightest cell's level
_FLAT = 6  # the most that a plain background varies between neighbouring pixels
_STROKE = 64  # and the least that the edge of a letter does

# What a title looks like. Shares are of the picture unless they say otherwise.
_LEAST_FLAT_CELLS = 0.25  # a picture with fewer flat cells is not decoded in full
_LEAST_FLAT = 0.7
_LEAST_STROKES = 0.3  # of the pixels that are not flat
_LETTER_GAPS_A_SIDE = 20  # strokes closer than this part of the short side are joined into a line
_LEAST_LINE_PIXELS = 6  # of a line's height
_TALLEST_LINE = 0.4
_LEAST_LINE_ASPECT = 1.8
_LEAST_LINE_FILL = 0.45  # of its bounding box
_LEAST_TEXT_AMONG_MARKS = 0.4
_LEAST_TEXT = 0.003


class Look(NamedTuple):
    """What one stored frame shows."""

    speeds: tuple[float, float] | None  # the camera's and the objects', as the picture's mean; None without flow
    is_dark: bool
    is_title: bool


def look_of(row: dict[str, Any]) -> Look:
    """Return the look of a row of the frames table."""
    jpeg = np.frombuffer(row["image"], np.uint8)
    cells = cv2.imdecode(jpeg, cv2.IMREAD_REDUCED_GRAYSCALE_8)
    # The test for a title needs the full picture, so decode that only if the cells are largely plain, but not all.
    may_be_title = np.ptp(cells) > _FLAT and _flat_share(_edges(cells)) > _LEAST_FLAT_CELLS
    is_title = may_be_title and _is_title(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    is_dark = int(cells.max()) <= _DARK and not is_title
    return Look(_speeds(row), is_dark, bool(is_title))


def _speeds(row: dict[str, Any]) -> tuple[float, float] | None:
    """Return a frame's mean camera and object speeds, in pixels per 1/25 s at 240 lines, or None without flow."""
    if row["motion"] is None or row["blank"]:  # on one flat colour, flow follows the noise
        return None
    points = grid_points((row["height"] // CELL, row["width"] // CELL))
    camera_flow = cv2.perspectiveTransform(points, row["camera"].reshape(3, 3)) - points
    camera_pixels = np.nan_to_num(_lengths(camera_flow)).clip(max=NOMINAL_LINES)  # a bad homography can give anything
    to_nominal = NOMINAL_LINES / min(row["height"], row["width"]) * NOMINAL_GAP / (row["gap"] or NOMINAL_GAP)
    object_speed = row.get("object_speed")
    if object_speed is None:  # an older release stored only the field
        object_speed = float(_lengths(row["motion"]).mean())
    elif row.get("movements") == []:  # what the flow shows is rain, a clock or noise
        object_speed = 0.0
    return to_nominal * float(camera_pixels.mean()), object_speed


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the (n,) lengths of float32 (x, y) vectors, in an array of any shape. As complex numbers that is fast."""
    return np.abs(np.ascontiguousarray(vectors).reshape(-1).view(np.complex64))


def _edges(luma: np.ndarray) -> np.ndarray:
    """Return the morphological gradient of a grey picture: the range of levels in each pixel's 3 x 3 neighbourhood."""
    return cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _flat_share(edges: np.ndarray) -> float:
    """Return the share of the pixels whose gradient is as low as a plain background's."""
    return np.count_nonzero(edges <= _FLAT) / edges.size


def _is_title(luma: np.ndarray) -> bool:
    """Tell whether a grey picture is plain but for sharp marks, many of which lie in rows as letters do."""
    edges = _edges(luma)
    strokes = (edges >= _STROKE).view(np.uint8)
    flat_share = _flat_share(edges)
    if flat_share < _LEAST_FLAT or strokes.mean() < _LEAST_STROKES * (1 - flat_share):
        return False
    # Join neighbouring strokes sideways, so that a line of text becomes one wide, well filled mark.
    letter_gap = min(luma.shape) // _LETTER_GAPS_A_SIDE
    marks = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, letter_gap), np.uint8))
    _, _, statistics, _ = cv2.connectedComponentsWithStats(marks)
    _, _, widths, heights, areas = statistics[1:].T  # the first component is the background
    is_line = (heights >= _LEAST_LINE_PIXELS) & (heights < _TALLEST_LINE * len(luma))
    is_line &= (widths > _LEAST_LINE_ASPECT * heights) & (areas > _LEAST_LINE_FILL * widths * heights)
    return bool(areas[is_line].sum() > max(_LEAST_TEXT_AMONG_MARKS * areas.sum(), _LEAST_TEXT * luma.size))
