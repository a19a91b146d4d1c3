"""The camera's motion as four numbers: its pan, its tilt, its travel forward and its travel sideways.

Each number scales one pattern of flow. Positions are from the picture's centre, in halves of its mean side.
"""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.motion.prediction import CameraMove
from flobject_scale.vision.picture import grey

MIRRORED = np.array([-1, 1, 1, -1])  # what a mirror does to the four numbers
_FAR_NEARNESS = 0.2  # the inverse depth at the vanishing point, where that of the picture's sides is about 1
_GROUND_SLOPE = 1.5  # the ground comes nearer downward so much faster than walls do sideways
_SKY_HEIGHT = 1.5  # above the vanishing point, at which walls have wholly given way to sky
_REWEIGHTINGS = 8
_MOVING_WEIGHT = 0.1  # in the fit, of a cell that moves on its own
_FLOW_NOISE = 0.1
_AT_REST = 0.3  # pixels per 1/25 s at 240 lines
_FOLLOWED_SHARE = 0.4  # of an object's velocity, that a camera which follows it must cancel

_LEAST_LENGTH = 0.08  # of a line
_LEAST_SLANT = (0.2, 0.12)  # of its direction's x and y. Upright and level lines point at no road's end
_CANDIDATES = np.dstack(np.meshgrid(np.linspace(-0.6, 0.6, 41), np.linspace(-0.4, 0.4, 27))).reshape(-1, 2)
_MISS = 0.02  # by which a line may miss a point,
_MISS_A_DISTANCE = 0.04  # and more for a far one
_CHANCE_LENGTH = 0.9  # of the lines on each side that meet by chance in most pictures,
_SURE_LENGTH = 2.4  # and of those along a street


class VanishingPoint(NamedTuple):
    position: tuple[float, float]
    confidence: float  # from 0 to 1


def camera_patterns(shape: tuple[int, ...], focus: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Return the (4, rows, columns, 2) flows of a unit of each number, on a grid of that shape.

    Travel is along a street that ends at the `focus`, so the ground and the sides stream by faster than the middle.
    """
    rows, columns = shape[:2]
    x, y = np.meshgrid(np.arange(columns) + 0.5 - columns / 2, np.arange(rows) + 0.5 - rows / 2)
    x = x / _half_side(shape) - focus[0]
    y = y / _half_side(shape) - focus[1]
    walls = np.abs(x) * np.clip(1 + y / _SKY_HEIGHT, 0, 1)
    nearness = _FAR_NEARNESS + (1 - _FAR_NEARNESS) * np.maximum(_GROUND_SLOPE * y, walls)
    zero = np.zeros_like(x)
    patterns = [(zero + 1, zero), (zero, zero + 1), (x * nearness, y * nearness), (y, zero)]
    return np.array([np.dstack(pattern) for pattern in patterns], np.float32)


def fit_camera(flow: np.ndarray, is_moving: np.ndarray) -> np.ndarray:
    """Return the four numbers with the least end-point error on a (rows, columns, 2) flow.

    The cells that move on their own, `is_moving`, count for little.
    """
    patterns = camera_patterns(flow.shape)[:, ::2, ::2].reshape(4, -1)
    vectors = flow[::2, ::2].ravel()
    prior_weights = np.where(is_moving[::2, ::2].ravel(), _MOVING_WEIGHT, 1)
    weights = prior_weights
    for _ in range(_REWEIGHTINGS):
        weighted = patterns * weights.repeat(2)
        camera = np.linalg.solve(weighted @ patterns.T + 1e-3 * np.eye(4), weighted @ vectors)
        errors = np.hypot(*(vectors - camera @ patterns).reshape(-1, 2).T)
        weights = prior_weights / (errors + _FLOW_NOISE)
    return camera


def is_at_rest(cameras: np.ndarray) -> np.ndarray:
    """Tell for each of (..., 4) cameras whether it moves too little to see."""
    return np.linalg.norm(cameras, axis=-1) < _AT_REST


def camera_move(camera: np.ndarray, velocities: np.ndarray) -> CameraMove:
    """Name a camera's motion, given the (n, 2) velocities of the objects that it may follow, all at 240 lines."""
    if is_at_rest(camera):
        return "still"
    shift = np.hypot(*camera[:2])
    if abs(camera[2]) > shift:
        return "forward" if camera[2] > 0 else "backward"
    is_followed = -velocities @ camera[:2] > _FOLLOWED_SHARE * np.maximum(np.sum(velocities**2, axis=1), shift**2)
    return "follows" if is_followed.any() else "pans"


def vanishing_point(picture: np.ndarray) -> VanishingPoint:
    """Return the point near a picture's middle at which most lines meet from both sides, as those of a street do.

    If no more meet there than by chance, it is the picture's centre, with no confidence.
    """
    ends = cv2.createLineSegmentDetector().detect(cv2.equalizeHist(grey(picture)))[0]
    if ends is None:
        return VanishingPoint((0, 0), 0)
    ends = (ends.reshape(-1, 2, 2) - np.divide(picture.shape[1::-1], 2)) / _half_side(picture.shape)
    lengths = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1)
    directions = (ends[:, 1] - ends[:, 0]) / lengths[:, None]
    is_used = (lengths > _LEAST_LENGTH) & (np.abs(directions) > _LEAST_SLANT).all(axis=1)
    lengths = lengths[is_used]
    directions = directions[is_used]

    offsets = ends[is_used].mean(axis=1) - _CANDIDATES[:, None]  # (candidates, lines, 2)
    distances = np.linalg.norm(offsets, axis=2)
    misses = offsets[..., 0] * directions[:, 1] - offsets[..., 1] * directions[:, 0]
    votes = lengths * np.exp(-((misses / (_MISS + _MISS_A_DISTANCE * distances)) ** 2))
    votes *= distances > lengths / 2  # a line ends before its vanishing point
    is_left = offsets[..., 0] < 0
    support = np.sqrt((votes * is_left).sum(axis=1) * (votes * ~is_left).sum(axis=1))
    confidence = float(np.interp(support.max(), (_CHANCE_LENGTH, _SURE_LENGTH), (0, 1)))
    x, y = _CANDIDATES[support.argmax()].tolist() if confidence else (0, 0)
    return VanishingPoint((x, y), confidence)


def _half_side(shape: tuple[int, ...]) -> float:
    return (shape[0] * shape[1]) ** 0.5 / 2
