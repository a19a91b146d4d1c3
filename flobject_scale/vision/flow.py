"""Optical flow between two frames at each pixel, and the grid that it is stored on."""

from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.picture import grey

NOMINAL_GAP, NOMINAL_LINES = 1 / 25, 240  # speeds are in pixels per that gap, in a picture of that many lines


def dense_flow(first: np.ndarray, second: np.ndarray, *, accurate: bool = False) -> np.ndarray:
    """Compute (height, width, 2) float32 flow by dense inverse search (Kroeger et al., 2016). Both have one size."""
    return _solver(first.shape[:2], accurate).calc(grey(first), grey(second), None)


@lru_cache(maxsize=4)
def _solver(shape: tuple[int, ...], accurate: bool) -> cv2.DISOpticalFlow:
    """Return OpenCV's solver of dense inverse search, for pictures of one shape.

    `shape` is only the cache's key: a solver that meets a small picture changes its scales for good.
    """
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    solver.setFinestScale(0)
    if not accurate:
        # On the 8 px grid, sparse patches at full resolution are both closer to the truth and faster than the preset.
        solver.setPatchStride(7)
        solver.setGradientDescentIterations(6)
        solver.setVariationalRefinementIterations(0)
    return solver


def on_grid(flow: np.ndarray) -> np.ndarray:
    """Average a (height, width, ...) flow over each 8 px cell, to (height // 8, width // 8, ...)."""
    rows = flow.shape[0] // CELL
    columns = flow.shape[1] // CELL
    return cv2.resize(flow[: rows * CELL, : columns * CELL], (columns, rows), interpolation=cv2.INTER_AREA)


def interpolated(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a (height, width, ...) array's values at (n, 2) float points, as (n, ...), by bilinear interpolation.

    They go on in a straight line for half a pixel past the edge.
    """
    last = np.array(values.shape[1::-1]) - 1
    near = np.floor(points).clip(0, np.maximum(last - 1, 0)).astype(int)
    left, top = near.T
    right, bottom = np.minimum(near + 1, last).T
    fractions = (points - near).clip(-0.5, 1.5).astype(points.dtype)
    across, down = fractions.T.reshape(2, len(points), *[1] * (values.ndim - 2))
    upper = values[top, left] * (1 - across) + values[top, right] * across
    lower = values[bottom, left] * (1 - across) + values[bottom, right] * across
    return upper * (1 - down) + lower * down


@lru_cache(maxsize=4)
def pixel_grid(height: int, width: int) -> np.ndarray:
    """Return each pixel's (x, y), as (height, width, 2) float32. The array is shared, and so read-only."""
    grid = cv2.merge(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
    grid.flags.writeable = False
    return grid


@lru_cache(maxsize=4)
def grid_points(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (x, y) in pixels of each cell's middle, (rows, columns, 2). The array is shared, and so read-only."""
    points = pixel_grid(*shape[:2]) * CELL + (CELL - 1) / 2
    points.flags.writeable = False
    return points
