"""Robust fits of the camera's motion to a grid of flow."""

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision.flow import grid_points

_TRIALS = 50
_REWEIGHTINGS = 8
_DRAWS = np.random.PCG64(0).random_raw((_TRIALS, 4)).astype(np.uint32)  # the one stream that numpy keeps stable


def camera_motion(flow: np.ndarray) -> np.ndarray:
    """Fit the 3 x 3 homography, in pixels, that explains most of a flow grid. It is the identity where none does."""
    points, steps = grid_points(flow.shape)[::2, ::2].reshape(-1, 2), flow[::2, ::2].reshape(-1, 2)
    if len(points) < 4:
        return np.eye(3)
    tolerance, unit = 0.3 + 0.1 * middle(np.abs(steps)), float(points[-1].max())
    homography = _consensus(np.vstack([points.T, (points + steps).T]) / np.float64(unit), tolerance / unit, _DRAWS)
    return homography * [[1, 1, unit], [1, 1, unit], [1 / unit, 1 / unit, 1]]


def middle(values: np.ndarray) -> float:
    """Return the upper median, at a fraction of `np.median`'s cost."""
    return float(np.partition(values, values.size // 2, axis=None)[values.size // 2])


@inlined
def _add(system: np.ndarray, equation: tuple[float, ...], weight: float) -> None:
    """Add an equation, whose last term is its right side, to the upper triangle of the normal equations."""
    for row in range(len(equation) - 1):
        weighted = weight * equation[row]
        for column in range(row, len(equation)):
            system[row, column] += weighted * equation[column]


@inlined
def _solve(system: np.ndarray, solution: np.ndarray) -> bool:
    """Solve normal equations by elimination, and clear them. Returns whether they had one solution."""
    size, is_regular = len(system), True
    for pivot in range(size):
        is_regular &= system[pivot, pivot] > 1e-12
        for row in range(pivot + 1, size):
            factor = system[pivot, row] / system[pivot, pivot]
            for column in range(row, size + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(size - 1, -1, -1):
        rest = system[row, size]
        for column in range(row + 1, size):
            rest -= system[row, column] * solution[column]
        solution[row] = rest / system[row, row]
        for column in range(size + 1):
            system[row, column] = 0
    return is_regular


@inlined
def _add_match(system: np.ndarray, matches: np.ndarray, at: int) -> None:
    x, y, u, v = matches[0, at], matches[1, at], matches[2, at], matches[3, at]
    _add(system, (x, y, 1.0, 0.0, 0.0, 0.0, -u * x, -u * y, u), 1.0)
    _add(system, (0.0, 0.0, 0.0, x, y, 1.0, -v * x, -v * y, v), 1.0)


@inlined
def _explains(h: np.ndarray, matches: np.ndarray, at: int, tolerance: float) -> bool:
    x, y = matches[0, at], matches[1, at]
    depth = h[6] * x + h[7] * y + 1
    dx, dy = h[0] * x + h[1] * y + h[2] - matches[2, at] * depth, h[3] * x + h[4] * y + h[5] - matches[3, at] * depth
    return dx * dx + dy * dy <= (tolerance * depth) ** 2


@kernel
def _consensus(matches: np.ndarray, tolerance: float, draws: np.ndarray) -> np.ndarray:
    """Return the homography that RANSAC finds for rows of x, y and where they go, fitted again to what it explains."""
    count, most, system, trial, best = matches.shape[1], 0, np.zeros((8, 9)), np.ones(9), np.eye(3).ravel()
    for draw in draws:
        for drawn in draw:
            _add_match(system, matches, drawn % count)
        if _solve(system, trial):
            explained = 0
            for at in range(count):
                explained += _explains(trial, matches, at, tolerance)
            if explained > most:
                most, best = explained, trial.copy()
    for at in range(count):
        if _explains(best, matches, at, tolerance):
            _add_match(system, matches, at)
    return (trial if _solve(system, trial) else best).reshape(3, 3)


@kernel
def focus_and_shift(points: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return the x and y of the point that most of an (n, 2) flow streams from, and of a shift that is added to it.

    (flow - shift) x (point - focus) = 0 is linear in focus, shift and their cross product.
    """
    system, s = np.zeros((5, 6)), np.zeros(5)
    for turn in range(_REWEIGHTINGS):
        total = 0.0
        for at in range(len(points)):
            x, y = np.float64(points[at, 0]), np.float64(points[at, 1])
            dx, dy = np.float64(flow[at, 0]), np.float64(flow[at, 1])
            miss = s[1] * dx - s[0] * dy + s[2] * y - s[3] * x + s[4] - (dx * y - dy * x)
            allowed = (0.03 + 0.02 * np.sqrt(dx * dx + dy * dy)) ** 2
            weight = allowed / (allowed + miss * miss) if turn else 1.0
            _add(system, (-dy, dx, y, -x, 1.0, dx * y - dy * x), weight)
            total += weight
        for row in range(5):
            system[row, row] += 1e-3 * total
        _solve(system, s)
    return s[:4]
