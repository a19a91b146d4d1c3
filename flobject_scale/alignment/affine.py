"""Affine maps between pictures, as 3 x 3 matrices on (x, y, 1). Whole numbers are at the centres of pixels."""

import cv2
import numpy as np

_HYPOTHESES = 200
_SCALES = (0.25, 4)  # the least and the most
_REFITS = 5
_STIFFNESS = 0.35  # in squared tolerances: the weight that holds the refitted map to a plain scaling


def stretch(from_shape: tuple[int, ...], to_shape: tuple[int, ...]) -> np.ndarray:
    """Return the map that stretches a picture of one (height, width) over a picture of another."""
    x_scale = to_shape[1] / from_shape[1]
    y_scale = to_shape[0] / from_shape[0]
    return np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])


def shift(x: float, y: float) -> np.ndarray:
    """Return the map that adds (x, y)."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def mirroring(width: int) -> np.ndarray:
    """Return the map between a picture of that width and its mirror image."""
    return np.array([[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]], float)


def mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a map to (..., 2) points, and return them as float32."""
    rows = np.ascontiguousarray(points, np.float32).reshape(1, -1, 2)
    return cv2.transform(rows, matrix[:2]).reshape(points.shape)


def corners_of(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (4, 2) outer corners of a picture of that shape."""
    height, width = shape[:2]
    return np.array([[0, 0], [width, 0], [0, height], [width, height]]) - 0.5


def fit_affine(sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, tolerance: float) -> np.ndarray:
    """Fit a map to weighted pairs of (n, 2) points, of which most may be wrong.

    RANSAC finds a scale and a shift. Iteratively reweighted least squares then adds some rotation and shear.
    `tolerance` is the standard deviation of a right pair's error.
    """
    random = np.random.default_rng(0)
    one, other = random.choice(len(weights), (2, _HYPOTHESES), p=weights / weights.sum())
    source_lengths = np.linalg.norm(sources[one] - sources[other], axis=1)
    target_lengths = np.linalg.norm(targets[one] - targets[other], axis=1)
    scales = np.clip((target_lengths + 1e-9) / (source_lengths + 1e-9), *_SCALES)[:, None]
    shifts = (targets[one] + targets[other] - scales * (sources[one] + sources[other])) / 2
    x_errors = scales * sources[:, 0] + shifts[:, :1] - targets[:, 0]
    y_errors = scales * sources[:, 1] + shifts[:, 1:] - targets[:, 1]
    # Dividing by the scale measures an error halfway between the two pictures, so that shrinking gains nothing.
    support = _inlier_weights((x_errors**2 + y_errors**2) / scales, tolerance) @ weights
    best = support.argmax()
    scale = scales[best, 0]

    scaling = np.array([[scale, 0], [0, scale], shifts[best]], float)
    design = np.column_stack([sources, np.ones(len(sources))])
    ridge = np.diag([_STIFFNESS, _STIFFNESS, 0]) * tolerance**2
    solution = scaling
    for _ in range(_REFITS):
        squared_errors = np.square(design @ solution - targets).sum(axis=1) / scale
        inliers = weights * _inlier_weights(squared_errors, tolerance)
        weighted = design.T * (inliers / inliers.sum())
        solution = np.linalg.solve(weighted @ design + ridge, weighted @ targets + ridge @ scaling)
    return np.vstack([solution.T, (0, 0, 1)])


def _inlier_weights(squared_errors: np.ndarray, tolerance: float) -> np.ndarray:
    """Return Gaussian weights that peak at 1. They never reach 0, nor the slow subnormal numbers."""
    return np.exp(-np.minimum(squared_errors / (2 * tolerance**2), 30))
