"""Robust fits of the camera's motion to a grid of flow.

`matches` is (4, n): the rows are x, y, and the x and y that those points move to.
`system` is (8, 9): normal equations for a homography's first eight entries, with the right side as the last column.
"""

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision.flow import grid_points

_TRIALS = 50
_REWEIGHTINGS = 8
# Flow errs by a fixed number of pixels, plus a share of its speed.
_INLIER_PIXELS, _INLIER_SHARE = 0.3, 0.1  # the most, for a match that a homography explains
_USUAL_ERROR_PIXELS, _USUAL_ERROR_SHARE = 0.03, 0.02  # the usual, in the fit of a focus
_DRAWS = np.random.PCG64(0).random_raw((_TRIALS, 4)).astype(np.uint32)  # the one stream that numpy keeps stable


def camera_motion(flow: np.ndarray, stride: int = 2) -> np.ndarray:
    """Fit the 3 x 3 homography, in pixels, that explains most of a (rows, columns, 2) flow; or else the identity.

    It looks at the cells that are `stride` apart.
    """
    points = grid_points(flow.shape)[::stride, ::stride].reshape(-1, 2)
    vectors = flow[::stride, ::stride].reshape(-1, 2)
    if len(points) < 4:
        return np.eye(3)
    tolerance = _INLIER_PIXELS + _INLIER_SHARE * upper_median(np.abs(vectors))  # pixels
    # The equations are well conditioned only for coordinates of about 1.
    size = float(points[-1].max())
    matches = np.vstack([points.T, (points + vectors).T]) / np.float64(size)
    homography = _ransac_homography(matches, tolerance / size, _DRAWS)
    return homography * [[1, 1, size], [1, 1, size], [1 / size, 1 / size, 1]]  # back to pixels


def upper_median(values: np.ndarray) -> float:
    """Return the median, or the upper of the two middle values. It costs a fraction of `np.median`."""
    return float(np.partition(values, values.size // 2, axis=None)[values.size // 2])


def focus_and_shift(points: np.ndarray, flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the focus of expansion, which most flow streams away from, and a constant shift that is added to that flow.

    `points` and `flow` are (n, 2), and each result is an (x, y). The fit is by iteratively reweighted least squares:
    the cross product (flow - shift) x (point - focus) = 0 is linear in the focus, the shift and their cross product.
    """
    x, y = points.T.astype(np.float64)
    dx, dy = flow.T.astype(np.float64)
    terms = np.array([-dy, dx, y, -x, np.ones(len(x))])
    targets = dx * y - dy * x
    usual_squared_errors = (_USUAL_ERROR_PIXELS + _USUAL_ERROR_SHARE * np.sqrt(dx * dx + dy * dy)) ** 2
    weights = np.ones(len(x))
    for _ in range(_REWEIGHTINGS):
        weighted = terms * weights
        ridge = 1e-3 * weights.sum() * np.eye(len(terms))
        solution = np.linalg.solve(weighted @ terms.T + ridge, weighted @ targets)
        weights = usual_squared_errors / (usual_squared_errors + (solution @ terms - targets) ** 2)  # Cauchy's
    return solution[0:2], solution[2:4]


@inlined
def _add_equation(system: np.ndarray, equation: tuple[float, ...]) -> None:
    """Add a linear equation, whose last term is its right side, to the upper triangle of the normal equations."""
    for row in range(len(equation) - 1):
        for column in range(row, len(equation)):
            system[row, column] += equation[row] * equation[column]


@inlined
def _add_match(system: np.ndarray, matches: np.ndarray, index: int) -> None:
    """Add one match's two equations of the direct linear transform, which takes (x, y) to (u, v)."""
    x, y, u, v = matches[0, index], matches[1, index], matches[2, index], matches[3, index]
    _add_equation(system, (x, y, 1.0, 0.0, 0.0, 0.0, -u * x, -u * y, u))
    _add_equation(system, (0.0, 0.0, 0.0, x, y, 1.0, -v * x, -v * y, v))


@inlined
def _solve_and_clear(system: np.ndarray, solution: np.ndarray) -> bool:
    """Solve normal equations into `solution` by Gaussian elimination, and zero them. Returns False if singular."""
    size = len(system)
    is_regular = True
    for pivot in range(size):  # the matrix is symmetric, so only its upper triangle is used
        is_regular &= system[pivot, pivot] > 1e-12
        for row in range(pivot + 1, size):
            factor = system[pivot, row] / system[pivot, pivot]
            for column in range(row, size + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(size - 1, -1, -1):  # back substitution
        rest = system[row, size]
        for column in range(row + 1, size):
            rest -= system[row, column] * solution[column]
        solution[row] = rest / system[row, row]
        for column in range(size + 1):
            system[row, column] = 0
    return is_regular


@inlined
def _is_inlier(h: np.ndarray, matches: np.ndarray, index: int, tolerance: float) -> bool:
    """Tell whether the flat (9,) homography `h` takes a match's point to within a distance of its target."""
    x, y = matches[0, index], matches[1, index]
    depth = h[6] * x + h[7] * y + 1  # both sides are multiplied by it, which saves a division
    dx = h[0] * x + h[1] * y + h[2] - matches[2, index] * depth
    dy = h[3] * x + h[4] * y + h[5] - matches[3, index] * depth
    return dx * dx + dy * dy <= (tolerance * depth) ** 2


@kernel
def _ransac_homography(matches: np.ndarray, tolerance: float, draws: np.ndarray) -> np.ndarray:
    """Find a 3 x 3 homography by RANSAC, and fit it again to its inliers by least squares.

    `draws` is (trials, 4) random integers, which choose each trial's matches.
    """
    count = matches.shape[1]
    system = np.zeros((8, 9))
    trial = np.ones(9)  # the last entry stays 1
    best = np.eye(3).ravel()
    most_inliers = 0
    for draw in draws:
        for number in draw:
            _add_match(system, matches, number % count)
        if _solve_and_clear(system, trial):
            inliers = 0
            for index in range(count):
                inliers += _is_inlier(trial, matches, index, tolerance)
            if inliers > most_inliers:
                most_inliers = inliers
                best = trial.copy()
    for index in range(count):
        if _is_inlier(best, matches, index, tolerance):
            _add_match(system, matches, index)
    return (trial if _solve_and_clear(system, trial) else best).reshape(3, 3)
