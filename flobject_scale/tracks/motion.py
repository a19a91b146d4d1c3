"""The flow of a frame, and how much of it the scene's own motion leaves unexplained."""

from collections.abc import Sequence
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

# Speeds are in pixels per 1/25 s at 240 lines.
_LINES = 400  # of the pictures that flow is found on
_REWEIGHTINGS = 6
_OBJECT_WEIGHT = 0.05  # in the fit of the scene's flow
_LEAST_NOISE = 0.03
_NOISE_MARGIN = 3  # a speed of so many times the noise is as likely an object's as not
_MOVING_SPEED = (0.15, 0.6)  # the least and the most that a thing must have, however calm or noisy the scene is
_MOVING_QUANTILE = 0.6  # of a thing's cells, whose speed counts as its own
_REACH = 0.25  # of the short side, within which a faster thing outshines a slower one
_RIVAL_SHARE = 0.12  # of its speed, below which it does so
_TRAVEL_EXPANSION = 0.04  # a second
_TRAVEL_NOISE = 0.15
_TRAVEL_CHANCE = 0.6
_PROBED_FRAMES = 7
_TOP_QUANTILE = 0.97
_OUTRUNNING_SPEED = 10


class Motion(NamedTuple):
    """One frame's motion, on a grid of (rows, columns) cells that covers the picture."""

    velocity: np.ndarray  # (rows, columns, 2), in the picture's pixels a second
    own_speed: np.ndarray  # (rows, columns): relative to the scene
    noise: float  # the scene's own median speed relative to its model: water and parallax raise it
    drift: np.ndarray  # (2,): the scene's velocity in the middle, in halves of the picture's sides a second
    expansion: float  # the share by which the scene grows in a second
    is_travelling: bool = False  # whether the camera goes forward through the scene, which only a whole window tells

    def chance(self) -> np.ndarray:
        """Return for each cell about how likely it is to move on its own, from 0 to 1."""
        cubes = self.own_speed**3
        chance = self.prominence() * cubes / (cubes + np.float32(_NOISE_MARGIN * self.noise) ** 3)
        # What goes the same way as a travelling camera has the flow of a distant scene, so flow rules nothing out.
        return np.maximum(chance, _TRAVEL_CHANCE) if self.is_travelling else chance

    def prominence(self) -> np.ndarray:
        """Return for each cell a weight that is near 0 where something beside it is far faster, and else near 1.

        Onlookers sway, and would otherwise be taken together with whatever passes before them.
        """
        side = 2 * round(_REACH * min(self.own_speed.shape)) + 1
        fastest = cv2.dilate(cv2.medianBlur(self.own_speed, 5), np.ones((side, side), np.uint8))
        cubes = (self.own_speed + np.float32(self.noise)) ** 3
        return cubes / (cubes + (_RIVAL_SHARE * fastest) ** 3)

    def speed_of(self, cells: tuple[np.ndarray, np.ndarray]) -> float:
        """Return the own speed of the thing on some cells, given as rows and columns; 0 if within the noise."""
        speed = float(np.quantile(self.own_speed[cells], _MOVING_QUANTILE))
        return speed if speed > np.clip(0 if self.is_travelling else 2 * self.noise, *_MOVING_SPEED) else 0.0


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
    # The constant and linear terms, in halves of the picture's sides a second.
    scene = coefficients[:3] / (np.array([width, height]) / 2 * NOMINAL_LINES / min(height, width) * NOMINAL_GAP)
    expansion = float(scene[1, 0] + scene[2, 1]) / 2
    return Motion(velocity, own_speed.reshape(rows, columns), noise + _LEAST_NOISE, scene[0], expansion)


def motions_in(footage: Footage, objectness: Sequence[np.ndarray]) -> list[Motion]:
    """Measure the motion of each frame of a window, which has a grid of `objectness` for each.

    The camera travels forward if the scene keeps growing about a point in the picture, with the noise of parallax.
    """
    motions = list(map(motion_of, footage.pictures, footage.partners, footage.gaps, objectness))
    expansion = np.median([motion.expansion for motion in motions])
    drift = np.abs(np.median([motion.drift for motion in motions], axis=0)).max()
    has_parallax = np.median([motion.noise for motion in motions]) > _TRAVEL_NOISE
    is_travelling = bool(has_parallax and expansion > max(_TRAVEL_EXPANSION, drift))
    return [motion._replace(is_travelling=is_travelling) for motion in motions]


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
