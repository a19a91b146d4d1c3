"""A coarse look at the whole frames of a window, which finds where objects move."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import cover
from flobject_scale.tracks.appearance import refitted
from flobject_scale.tracks.background import foregrounds, shakes_of
from flobject_scale.tracks.close_ups import MOST_ZOOM, CloseUp
from flobject_scale.tracks.motion import Motion, motions_in
from flobject_scale.vision.tokens import PATCH

_PATCHES = 360
_FIXED_CAMERA_STEP = 3  # frames that share one look, as the foreground shows whatever is fast
# An object that is not seen to move may do so all the same, as on rough water. It gets this benefit of the doubt,
_LEAST_DOUBT = 0.01
_DOUBT = 0.1  # and so much more for each unit of the flow's noise,
_MOST_NOISE = 2.0  # up to this
_OWN_SHARE = 0.2  # of a patch's score, that is its own target; only that tells a bystander from its like
_MOST_GAIN = 8.0
_PLAIN_SCORE = 0.75
_FAINT_BONUS = 0.5  # enough for a close-up
_FAINT_MOTION = 0.35
_FAINT_OBJECTNESS = 0.25


class Glance(NamedTuple):
    """What the first look finds in one frame."""

    motion: Motion
    foreground: np.ndarray | None  # uint8, of the frame's size, if the camera is fixed
    scores: np.ndarray  # (rows, columns) over the frame: about 1 on the objects that move, and 0 elsewhere


def first_look(footage: Footage, analyzer: Analyzer) -> list[Glance]:
    """Return each frame's motion and foreground, and where both they and the model's objectness are high."""
    assert analyzer.head
    frames = range(len(footage.pictures))
    shakes = shakes_of(footage.pictures)
    looked_at = frames[:: _FIXED_CAMERA_STEP if shakes else 1]
    nearest_look = [min(round(frame / looked_at.step), len(looked_at) - 1) for frame in frames]

    tokens = tokens_of_each([_whole(footage.pictures[frame]) for frame in looked_at], analyzer.settings)
    by_look = [analyzer.head.scores(own_tokens).clip(0, 1) for own_tokens in tokens]
    objectness = [by_look[look] for look in nearest_look]
    motions = motions_in(footage, objectness)
    masks = foregrounds(footage.pictures, shakes, objectness) if shakes else [None] * len(frames)

    targets = [_targets(objectness[frame], motions[frame], masks[frame]) for frame in looked_at]
    scores = refitted(tokens, targets, _MOST_GAIN, _OWN_SHARE)
    for frame, own_scores in zip(looked_at, scores, strict=True):
        own_scores += _FAINT_BONUS * _faint_movers(own_scores, objectness[frame], motions[frame])
    return [Glance(motions[frame], masks[frame], scores[nearest_look[frame]]) for frame in frames]


def _faint_movers(scores: np.ndarray, objectness: np.ndarray, motion: Motion) -> np.ndarray:
    """Tell which patches move and are somewhat like an object, away from the plain ones that outshine them."""
    is_near_plain = cv2.dilate((scores > _PLAIN_SCORE).view(np.uint8), None) > 0
    return (cover(motion.chance(), scores.shape) > _FAINT_MOTION) & (objectness > _FAINT_OBJECTNESS) & ~is_near_plain


def _whole(picture: np.ndarray) -> np.ndarray:
    """Return a frame at the size of the first look."""
    height, width = picture.shape[:2]
    zoom = min(PATCH * (_PATCHES / (width * height)) ** 0.5, MOST_ZOOM)
    return CloseUp.of(picture, np.array([0, 0, width, height]), zoom).picture


def _targets(objectness: np.ndarray, motion: Motion, foreground: np.ndarray | None) -> np.ndarray:
    """Return how much each of a frame's patches both looks like an object and moves."""
    moves = cover(motion.chance(), objectness.shape)
    if foreground is not None:
        moves = np.maximum(moves, cover(foreground, objectness.shape) * cover(motion.prominence(), objectness.shape))
    return (moves + _LEAST_DOUBT + _DOUBT * min(motion.noise, _MOST_NOISE)) * objectness**2
