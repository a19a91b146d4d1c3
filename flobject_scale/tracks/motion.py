"""The flow of a frame, and how much of it the scene's own motion leaves unexplained."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.media.pieces import Footage
from flobject_scale.vision import CELL
from flobject_scale.vision.fitting import upper_median
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES
from flobject_scale.vision.picture import grey, resized
from flobject_scale.vision.tracking import grid_flow

_LINES = 400  # of the pictures that flow is found on
_REWEIGHTINGS = 6
_OBJECT_WEIGHT = 0.05  # in the fit of the scene's flow
_LEAST_NOISE = 0.03  # pixels per 1/25 s at 240 lines, as all speeds here
_MOVING_SPEED = (0.15, 0.6)  # the least and the most that a thing must have, however calm or noisy the scene is
_MOVING_QUANTILE = 0.6
_PROBED_FRAMES = 7
_TOP_QUANTILE = 0.97
_OUTRUNNING_SPEED = 10
_NOISE_MARGIN = 3  # a speed of so many times the noise is as likely an object's as not


class Motion(NamedTuple):
    """One frame's motion, on a grid of (rows, columns) cells that covers the picture."""

    velocity: np.ndarray  # (rows, columns, 2), in the picture's pixels a second
    own_speed: np.ndarray  # (rows, columns): relative to the scene, in pixels per 1/25 s at 240 lines
    noise: float  # the scene's own median speed relative to its model: water and parallax raise it

    def chance(self) -> np.ndarray:
        """Return for each cell about how likely it is to move on its own, from 0 to 1."""
        cubes = self.own_speed**3
        return cubes / (cubes + np.float32(_NOISE_MARGIN * self.noise) ** 3)

    def is_own(self, cells: tuple[np.ndarray, np.ndarray]) -> bool:
        """Tell whether the thing on some cells, given as their rows and columns, moves relative to the scene."""
        return bool(np.quantile(self.own_speed[cells], _MOVING_QUANTILE) > np.clip(2 * self.noise, *_MOVING_SPEED))


def motion_of(picture: np.ndarray, partner: np.ndarray, gap: float, objectness: np.ndarray | None = None) -> Motion:
    """Measure a picture's motion toward its partner, which is `gap` seconds later.

    The scene's flow is modelled as a quadratic function of position. `objectness` is a grid from 0 to 1 that covers the
    picture, and keeps a large object from being taken for the scene.
    """
    height, width = picture.shape[:2]
    columns, rows = (max(round(side * _LINES / min(height, width) / CELL), 2) for side in (width, height))
    size = columns * CELL, rows * CELL
    flow = grid_flow(*(resized(grey(each), *size, cv2.INTER_LINEAR) for each in (picture, partner)))
    velocity = flow * np.float32(height / size[1] / gap) if gap else np.zeros_like(flow)
    speeds = velocity.reshape(-1, 2) * np.float32(NOMINAL_GAP * NOMINAL_LINES / min(height, width))

    terms = _quadratic_terms(rows, columns)
    prior_weights = np.ones(rows * columns, np.float32)
    if objectness is not None:
        prior_weights = (1 - 2 * cv2.resize(objectness, (columns, rows))).clip(_OBJECT_WEIGHT, 1).ravel()
    weights = prior_weights
    for _ in range(_REWEIGHTINGS):
        weighted = terms * weights
        coefficients = np.linalg.solve(weighted @ terms.T + 1e-3 * np.eye(len(terms)), weighted @ speeds)
        own_speed = np.hypot(*(speeds - terms.T @ coefficients).T).astype(np.float32)
        noise = upper_median(own_speed) + _LEAST_NOISE
        weights = prior_weights / (1 + (own_speed / noise) ** 2)  # Cauchy's
    return Motion(velocity, own_speed.reshape(rows, columns), noise + _LEAST_NOISE)


def outruns_sampling(footage: Footage) -> bool:
    """Tell whether things cross the picture too fast to be followed at this rate, and the source has more frames."""
    if len(footage.times) < 2 or np.median(np.diff(footage.times)) < 1.5 * np.median(np.abs(footage.gaps)):
        return False  # the source has hardly more frames
    top_speeds = []
    for number in np.unique(np.linspace(0, len(footage.times) - 1, _PROBED_FRAMES).astype(int)):
        picture = footage.pictures[number]
        motion = motion_of(picture, footage.partners[number], footage.gaps[number])
        in_picture = np.linalg.norm(motion.velocity, axis=2) * NOMINAL_GAP * NOMINAL_LINES / min(picture.shape[:2])
        # A thing that the camera follows is not fast in the picture, and the scene that it pans over is not a thing.
        top_speeds.append(np.quantile(np.minimum(in_picture, motion.own_speed), _TOP_QUANTILE))
    return bool(np.median(top_speeds) > _OUTRUNNING_SPEED)


@lru_cache(maxsize=2)
def _quadratic_terms(rows: int, columns: int) -> np.ndarray:
    """Return 1, x, y, xx, xy and yy of each cell, as (6, cells), with x and y from -1 to 1."""
    x, y = (axis.ravel() for axis in np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows)))
    return np.array([np.ones_like(x), x, y, x * x, x * y, y * y], np.float32)
