"""Optical flow between two frames, and its split into the camera's motion and the rest."""

from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.picture import grey

NOMINAL_GAP = 1 / 25
_NOMINAL_LINES = 240
_MOVING_SPEED = 0.75  # in nominal units: above the flow's noise
_MOVING_CELLS = 6


def dense_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(height, width, 2) float32 flow by dense inverse search (Kroeger et al., 2016). Both have one size."""
    return _solver(first.shape[:2]).calc(grey(first), grey(second), None)


@lru_cache(maxsize=4)
def _solver(shape: tuple[int, ...]) -> cv2.DISOpticalFlow:
    """One for each shape: a solver changes its own scales when it meets a small picture, and keeps them."""
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    # On the 8 px grid, sparse patches at full resolution are both closer to the truth and faster than the preset.
    solver.setFinestScale(0)
    solver.setPatchStride(6)
    solver.setGradientDescentIterations(8)
    solver.setVariationalRefinementIterations(0)
    return solver


def on_grid(flow: np.ndarray) -> np.ndarray:
    """The mean of each 8 px cell."""
    rows, columns = flow.shape[0] // CELL, flow.shape[1] // CELL
    return cv2.resize(flow[: rows * CELL, : columns * CELL], (columns, rows), interpolation=cv2.INTER_AREA)


def camera_motion(flow: np.ndarray) -> np.ndarray:
    """The 3 x 3 homography, in pixels, that explains most of a flow grid. The identity where none does."""
    points = _grid_points(flow.shape)[::2, ::2].reshape(-1, 2)
    moved = points + flow[::2, ::2].reshape(-1, 2)
    if len(points) < 4:
        return np.eye(3)
    tolerance = 0.3 + 0.1 * float(np.median(np.abs(moved - points)))
    homography, _ = cv2.findHomography(points, moved, cv2.RANSAC, tolerance, maxIters=200)
    return np.eye(3) if homography is None else homography


def independent_motion(flow: np.ndarray, camera: np.ndarray, gap: float | None) -> np.ndarray:
    """A flow grid without the camera's part, in pixels per 1/25 s at 240 lines. An unknown gap counts as 1/25 s."""
    points = _grid_points(flow.shape)
    residual = points + flow - cv2.perspectiveTransform(points, camera.astype(float))
    lines = min(flow.shape[:2]) * CELL
    scale = np.float32(_NOMINAL_LINES / lines * NOMINAL_GAP / (gap or NOMINAL_GAP))
    return np.clip(residual * scale, -_NOMINAL_LINES, _NOMINAL_LINES)


def is_moving(motion: np.ndarray) -> bool:
    """Whether anything in a field of independent motion moves by more than noise."""
    return bool((np.square(motion).sum(axis=-1) > _MOVING_SPEED**2).sum() >= _MOVING_CELLS)


def _grid_points(shape: tuple[int, ...]) -> np.ndarray:
    cells = np.stack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])), axis=-1)
    return (cells * CELL + (CELL - 1) / 2).astype(np.float32)
