"""Figure and ground through a window: which pixels of each frame belong to things that move.

`first_look` finds where in the whole frames such things are. A second look, at close-ups of those places, finds their
outlines. Each time, the model's objectness and the motion give noisy targets, which `appearance.refitted` cleans.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.tracks.appearance import refitted
from flobject_scale.tracks.background import foregrounds, shakes_of
from flobject_scale.tracks.close_ups import CloseUp, close_ups
from flobject_scale.tracks.first_look import Glance, first_look
from flobject_scale.tracks.motion import Motion, motion_of
from flobject_scale.vision.boxes import areas
from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

_MOTION_SHARE = 0.7  # of a target, that needs motion
_DOUBT = 0.3  # counts as motion, for each unit of the flow's noise
_MOST_GAIN = 2.0
_WORTH_A_LOOK = 0.4  # a score in the whole frame
_GATE_LEVEL = 0.33
_GATE_SHARPNESS = 10
_OBJECT_LEVEL = 0.42  # of objectness in a close-up
_OBJECT_SHARPNESS = 8
_FIGURE_LEVEL = 0.6  # above one half, as a token also knows of its neighbours
_SCORE_LOG_ODDS = 3.5
_INTERIOR_LOG_ODDS = 2.5
_INTERIOR_SLACK = 0.15
_HOPELESS_MARGIN = 0.3
_FOREGROUND_LOG_ODDS = 1.0
_LEAST_BOX_SCORE = 0.25
_BOX_SCORES = (0.1, 0.4)  # between which a box's mask comes to count as objectness
_SMALL_SIDE = 0.25  # of the frame's short side
_NO_BOXES = np.zeros((0, 4), np.float32)
_UNKNOWN_OBJECTNESS = 0.65  # without a head, of what a moving camera sees move. A fixed one's things must travel


class Look(NamedTuple):
    """A close-up, and what it shows."""

    close_up: CloseUp
    tokens: Tokens | None  # with learned features
    objectness: np.ndarray  # (rows, columns) of its patches
    boxes: np.ndarray  # (n, 4) of the likely objects, best first, in the pixels of its window in the frame
    figure: np.ndarray  # bool, of that window's size


class Scene(NamedTuple):
    """What is known of one frame."""

    motion: Motion
    foreground: np.ndarray | None  # uint8, of the frame's size, if the camera is fixed
    looks: list[Look]


def scenes_in(footage: Footage, analyzer: Analyzer) -> Iterator[Scene]:
    """Yield what moves in each frame of a window."""
    if analyzer.head:
        return _second_look(footage, first_look(footage, analyzer), analyzer)
    return _by_motion_alone(footage)


def _by_motion_alone(footage: Footage) -> Iterator[Scene]:
    """Take a fixed camera's foreground as the figure, and otherwise what the scene's flow does not explain."""
    shakes = shakes_of(footage.pictures)
    masks = foregrounds(footage.pictures, shakes) if shakes else None
    for frame, picture in enumerate(footage.pictures):
        motion = motion_of(picture, footage.partners[frame], footage.gaps[frame])
        foreground = masks[frame] if masks else None
        evidence = _on_pixels(motion.chance(), picture) if foreground is None else foreground
        looks = []
        for close_up in close_ups(picture, evidence > 0.5):
            scores = close_up.on_patches(evidence)
            figure = _figure(close_up, scores, None) if foreground is None else foreground[close_up.window] > 0
            objectness = np.full_like(scores, _UNKNOWN_OBJECTNESS if foreground is None else 0)
            looks.append(Look(close_up, None, objectness, _NO_BOXES, figure))
        yield Scene(motion, foreground, looks)


def _second_look(footage: Footage, glances: list[Glance], analyzer: Analyzer) -> Iterator[Scene]:
    """Look at close-ups of what the first look found, and of any foreground."""
    by_frame = []
    targets = []
    for picture, glance in zip(footage.pictures, glances, strict=True):
        is_wanted = _on_pixels(glance.scores, picture) > _WORTH_A_LOOK
        if glance.foreground is not None:
            is_wanted |= glance.foreground.view(bool)
        by_frame.append([_look_at(close_up, picture.shape, analyzer) for close_up in close_ups(picture, is_wanted)])
        targets += [_targets(look, glance, picture.shape) for look in by_frame[-1]]

    tokens = [look.tokens for looks in by_frame for look in looks if look.tokens]
    scores = iter(refitted(tokens, targets, _MOST_GAIN) if tokens else ())
    for glance, looks in zip(glances, by_frame, strict=True):
        figured = [look._replace(figure=_figure(look.close_up, next(scores), glance.foreground)) for look in looks]
        yield Scene(glance.motion, glance.foreground, figured)


def _look_at(close_up: CloseUp, frame_shape: tuple[int, ...], analyzer: Analyzer) -> Look:
    """Return what the model's two heads see in a close-up. Its figure is yet to be found."""
    assert analyzer.head
    [tokens] = tokens_of_each([close_up.picture], analyzer.settings)
    objectness = analyzer.head.scores(tokens)
    boxes = _NO_BOXES
    if analyzer.box_head:
        found = analyzer.box_head.instances(tokens)
        pixels_a_patch = np.tile(close_up.box[2:] / objectness.shape[::-1], 2).astype(np.float32)
        boxes = found.boxes * pixels_a_patch
        if found.masks is not None:  # the box head also sees small things that a more prominent one outshines
            is_small = areas(boxes) < (_SMALL_SIDE * min(frame_shape[:2])) ** 2
            trust = np.interp(found.scores * is_small, _BOX_SCORES, (0, 1)).astype(np.float32)
            objectness = np.maximum(objectness, (trust[:, None, None] * found.masks).max(axis=0, initial=0))
        boxes = boxes[found.scores >= _LEAST_BOX_SCORE]
    return Look(close_up, tokens, objectness, boxes, figure=np.zeros((0, 0), bool))


def _targets(look: Look, glance: Glance, frame_shape: tuple[int, ...]) -> np.ndarray:
    """Return how much each patch seems to be figure: it is like an object, the first look saw one, and it moves."""
    close_up = look.close_up
    was_seen = expit(_GATE_SHARPNESS * (close_up.sampled(glance.scores, frame_shape) - _GATE_LEVEL))
    moves = close_up.sampled(glance.motion.chance(), frame_shape)
    if glance.foreground is not None:
        differs = (2 * close_up.on_patches(glance.foreground)).clip(max=1)
        differs *= close_up.sampled(glance.motion.prominence(), frame_shape)
        was_seen = np.maximum(was_seen, differs)
        moves = np.maximum(moves, differs)
    may_move = (moves + _DOUBT * glance.motion.noise).clip(max=1)
    is_object = expit(_OBJECT_SHARPNESS * (look.objectness - _OBJECT_LEVEL))
    return is_object * was_seen * (1 - _MOTION_SHARE + _MOTION_SHARE * may_move)


def _figure(close_up: CloseUp, scores: np.ndarray, foreground: np.ndarray | None) -> np.ndarray:
    """Turn the scores of a close-up's patches into a mask of its window, whose outline follows the picture's edges."""
    width, height = close_up.box[2:]
    margins = scores - _FIGURE_LEVEL
    if margins.max() < -_HOPELESS_MARGIN:
        return np.zeros((height, width), bool)
    depth = cv2.GaussianBlur(np.sign(margins + _INTERIOR_SLACK), (0, 0), sigmaX=1.0)
    log_odds = _SCORE_LOG_ODDS * margins + _INTERIOR_LOG_ODDS * depth**5
    picture = close_up.picture
    if foreground is not None:
        log_odds = _on_pixels(log_odds, picture)
        log_odds += _FOREGROUND_LOG_ODDS * _on_pixels(foreground[close_up.window].astype(np.float32), picture)
    return resized(along_colours(log_odds, picture), width, height, cv2.INTER_LINEAR) > 0


def _on_pixels(grid: np.ndarray, picture: np.ndarray) -> np.ndarray:
    return resized(grid, picture.shape[1], len(picture), cv2.INTER_LINEAR)
