"""The donors' vote on one of a picture's objects: which way it faces, and how fast it goes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, softmax

from flobject_scale.motion.camera import MIRRORED
from flobject_scale.motion.donors import Donor
from flobject_scale.motion.prediction import ObjectMotion
from flobject_scale.motion.scenes import Scenes
from flobject_scale.motion.views import BothWays

_STORE_SIZES = (200, 600)  # moving frames, between which an object's likest donor must reach
_LEAST_LIKENESSES = (0.26, 0.32)  # these. Below them are most flowers, signs and buildings, and few animals or cars
_SCORES = (0.25, 0.5)  # of an object, between which that bound is raised by
_SCRAP_MARGINS = (0.14, 0)
_OBJECTNESS_POWER = 0.3  # in that test, since a patch of moving leaves is no reason for a flower to travel
_SHARPNESS = 8  # a donor's log weight, for each unit of likeness
_SIZE_SHARPNESS = 0.3  # and for the square of the log of the sizes' ratio, since a camera treats near things otherwise
_SLOW = 0.03  # sizes per 1/25 s, below which a donor's direction is noise
_VOTE_GAIN = 20  # from the vote to log odds
_LEAST_CHANCE = 0.1  # of either direction
_DOUBTFUL_CHANCES = (0.5, 0.75)  # of the likelier direction, between which an object keeps
_DOUBTFUL_SPEEDS = (0.35, 1.0)  # these shares of its speed. One that faces the camera has no side to go to
_SIZE_POWER = 0.75  # speed grows with size, though a thing that fills the frame seldom crosses it as fast
_VERTICAL_SHARES = (0.4, 1.0)  # that are kept of a donor's vertical motion, between
_VERTICAL_LIKENESSES = (0.6, 0.85)  # these likenesses. It depends on the camera's height, which a close-up hardly shows


@dataclass(frozen=True)
class Vote:
    """How an object would move if it did as each donor did, and went to the right. Speeds are at 240 lines."""

    donors: Sequence[Donor]
    likenesses: np.ndarray  # (n,)
    weights: np.ndarray  # (n,) which sum to 1
    motions: np.ndarray  # (n, 3): the x and y velocity, and the growth
    cameras: np.ndarray  # (n, 4)
    rightward: float  # the chance that it goes to the right

    def usual_motion(self) -> np.ndarray:
        """Return the (3,) weighted median of the motions, in the likelier direction, and slower if that is in doubt."""
        motion = np.quantile(self.motions, 0.5, axis=0, weights=self.weights, method="inverted_cdf")
        motion[:2] *= np.interp(max(self.rightward, 1 - self.rightward), _DOUBTFUL_CHANCES, _DOUBTFUL_SPEEDS)
        return motion if self.rightward >= 0.5 else motion * (-1, 1, 1)

    def credited(self, motion: np.ndarray, scale: float) -> ObjectMotion:
        """Return a (3,) motion with the like donor that moved most nearly so. `scale` converts it to pixels."""
        x, y, growth = motion.tolist()
        differences = np.linalg.norm(self.motions[:, :2] - (abs(x), y), axis=1)
        number = int(np.argmax(self.weights / (differences + np.hypot(x, y) + 1e-6)))
        donor = self.donors[number]
        hit = replace(donor.hit, score=round(float(self.likenesses[number]), 6))
        return ObjectMotion((x * scale, y * scale), growth, hit, mirrored=bool(x * donor.motion[0] < 0))


def least_likeness(score: float, moving_frames: int) -> float:
    """Return the likeness that an object with that score needs to its likest donor, in a store of that size.

    A larger store has more that is alike by chance, and a scrap, which scores low, is a little like anything.
    """
    return float(np.interp(moving_frames, _STORE_SIZES, _LEAST_LIKENESSES) + np.interp(score, _SCORES, _SCRAP_MARGINS))


def vote_on(views: BothWays, size: float, donors: Sequence[Donor], scenes: Scenes, least: float) -> Vote | None:
    """Let the donors vote on an object of that size at 240 lines. Return None if none has the `least` likeness."""
    if not donors:
        return None
    likenesses, agreements = np.transpose([views.compare(donor.view) for donor in donors])
    objectness = np.array([donor.objectness for donor in donors])
    if np.max(likenesses * objectness**_OBJECTNESS_POWER) < least:
        return None
    sizes = np.array([donor.size for donor in donors])
    motions = np.array([donor.motion for donor in donors])
    cameras = np.array([donor.camera for donor in donors])
    log_weights = _SHARPNESS * likenesses + np.log(objectness)

    # A donor that faces as the object does votes for its own direction, and one that faces the other way against it.
    directions = motions[:, 0] / (np.hypot(motions[:, 0], motions[:, 1]) + _SLOW * sizes)
    tally = softmax(log_weights) @ (directions * agreements)
    rightward = _LEAST_CHANCE + (1 - 2 * _LEAST_CHANCE) * expit(_VOTE_GAIN * tally)

    cameras[motions[:, 0] < 0] *= MIRRORED
    motions[:, 0] = np.abs(motions[:, 0])
    motions[:, 1] *= np.interp(likenesses, _VERTICAL_LIKENESSES, _VERTICAL_SHARES)
    scales = (size / sizes[:, None]) ** _SIZE_POWER
    motions[:, :2] *= scales
    log_weights -= _SIZE_SHARPNESS * np.log(size / sizes) ** 2
    log_weights += np.log([scenes.weight_of(donor.hit) for donor in donors])
    return Vote(donors, likenesses, softmax(log_weights), motions, cameras * scales, float(rightward))
