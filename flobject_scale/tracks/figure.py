"""Figure and ground through a window: which pixels of each frame belong to things that move.

A first look at the whole frames finds where such things are. A second look, at close-ups of those places, finds their
outlines. Each time, the model's objectness and the motion give noisy targets, which `appearance.refitted` cleans.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import cover
from flobject_scale.tracks.appearance import refitted
from flobject_scale.tracks.background import foregrounds
from flobject_scale.tracks.close_ups import MOST_ZOOM, PATCH, CloseUp, close_ups
from flobject_scale.tracks.motion import Motion, motion_of
from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

_WHOLE_PATCHES = 360
_FIXED_CAMERA_STEP = 3  # frames
# An object that is not seen to move may do so all the same, as on rough water. It gets this benefit of the doubt:
_LEAST_DOUBT = 0.01
_WHOLE_DOUBT = 0.1  # and so much more for each unit of the flow's noise, in the first look
_CLOSE_DOUBT = 0.3  # and in the second
_MOST_NOISE = 2.0
_OWN_SHARE = 0.2  # of a patch's first score, that is its own target; only that tells a bystander from its like
_MOTION_SHARE = 0.7  # of a close-up's target, that needs motion
_WHOLE_GAIN = 8.0
_CLOSE_GAIN = 2.0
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
_UNKNOWN_OBJECTNESS = 0.65  # of whatever moves, where the model has no head


class Look(NamedTuple):
    """A close-up, and what it shows."""

    close_up: CloseUp
    tokens: Tokens | None  # with learned features
    objectness: np.ndarray  # (rows, columns) of its patches
    figure: np.ndarray  # bool, of the size of its window in the frame


class Scene(NamedTuple):
    """What is known of one frame."""

    motion: Motion
    foreground: np.ndarray | None  # uint8, of the frame's size, if the camera is fixed
    looks: list[Look]


def scenes_in(footage: Footage, analyzer: Analyzer) -> Iterator[Scene]:
    """Yield what moves in each frame of a window."""
    masks: Sequence[np.ndarray | None] = foregrounds(footage.pictures) or [None] * len(footage.pictures)
    if analyzer.head:
        return _by_motion_and_objectness(footage, masks, analyzer)
    return _by_motion_alone(footage, masks)


def _by_motion_alone(footage: Footage, masks: Sequence[np.ndarray | None]) -> Iterator[Scene]:
    """Take a fixed camera's foreground as the figure, and otherwise what the scene's flow does not explain."""
    for picture, partner, gap, foreground in zip(*footage[1:], masks, strict=True):
        motion = motion_of(picture, partner, gap)
        evidence = _on_pixels(motion.chance(), picture) if foreground is None else foreground
        looks = []
        for close_up in close_ups(picture, evidence > 0.5):
            scores = close_up.on_patches(evidence)
            figure = _figure(close_up, scores, None) if foreground is None else foreground[close_up.window] > 0
            looks.append(Look(close_up, None, np.full_like(scores, _UNKNOWN_OBJECTNESS), figure))
        yield Scene(motion, foreground, looks)


def _by_motion_and_objectness(
    footage: Footage, masks: Sequence[np.ndarray | None], analyzer: Analyzer
) -> Iterator[Scene]:
    """Look at the whole frames, and then at close-ups of what both moves and looks like an object."""
    assert analyzer.head
    motions, whole_scores = _first_look(footage, masks, analyzer)
    by_frame = []
    tokens = []
    objectness = []
    targets = []
    for picture, scores, motion, foreground in zip(footage.pictures, whole_scores, motions, masks, strict=True):
        is_wanted = _on_pixels(scores, picture) > _WORTH_A_LOOK
        by_frame.append(close_ups(picture, is_wanted if foreground is None else is_wanted | foreground.view(bool)))
        for close_up in by_frame[-1]:
            tokens += tokens_of_each([close_up.picture], analyzer.settings)
            objectness.append(analyzer.head.scores(tokens[-1]))
            targets.append(_close_targets(close_up, objectness[-1], scores, Scene(motion, foreground, []), picture.shape))

    results = zip(tokens, objectness, refitted(tokens, targets, _CLOSE_GAIN) if tokens else [], strict=True)
    for motion, foreground, frame_close_ups in zip(motions, masks, by_frame, strict=True):
        looks = [
            Look(close_up, own_tokens, own_objectness, _figure(close_up, scores, foreground))
            for close_up, (own_tokens, own_objectness, scores) in zip(frame_close_ups, results, strict=False)
        ]
        yield Scene(motion, foreground, looks)


def _first_look(
    footage: Footage, masks: Sequence[np.ndarray | None], analyzer: Analyzer
) -> tuple[list[Motion], list[np.ndarray]]:
    """Return each frame's motion, and a score for each of its patches that is about 1 on the objects that move.

    With a fixed camera the foreground shows what is fast, so neighbouring frames share one look for what is slow.
    """
    assert analyzer.head
    frames = range(len(footage.pictures))
    step = 1 if masks[0] is None else _FIXED_CAMERA_STEP
    looked_at = frames[::step]
    nearest = [min(round(frame / step), len(looked_at) - 1) for frame in frames]

    height, width = footage.pictures[0].shape[:2]
    zoom = min(PATCH * (_WHOLE_PATCHES / (width * height)) ** 0.5, MOST_ZOOM)
    whole = np.array([0, 0, width, height])
    pictures = [CloseUp.of(footage.pictures[frame], whole, zoom).picture for frame in looked_at]
    tokens = tokens_of_each(pictures, analyzer.settings)
    objectness = [analyzer.head.scores(each).clip(0, 1) for each in tokens]
    motions = [
        motion_of(footage.pictures[frame], footage.partners[frame], footage.gaps[frame], objectness[nearest[frame]])
        for frame in frames
    ]

    targets = []
    for frame, own_objectness in zip(looked_at, objectness, strict=True):
        moves = cover(motions[frame].chance(), own_objectness.shape)
        if (foreground := masks[frame]) is not None:
            moves = np.maximum(moves, cover(foreground, own_objectness.shape))
        targets.append((moves + _LEAST_DOUBT + _WHOLE_DOUBT * min(motions[frame].noise, _MOST_NOISE)) * own_objectness**2)
    scores = refitted(tokens, targets, _WHOLE_GAIN, _OWN_SHARE)
    return motions, [scores[position] for position in nearest]


def _close_targets(
    close_up: CloseUp, objectness: np.ndarray, first_scores: np.ndarray, scene: Scene, shape: tuple[int, ...]
) -> np.ndarray:
    """Return how much each patch seems to be figure: it looks like an object, where the first look saw one, and moves.

    `first_scores` is a grid over the whole frame, which has that shape.
    """
    was_seen = expit(_GATE_SHARPNESS * (close_up.sampled(first_scores, shape) - _GATE_LEVEL))
    moves = close_up.sampled(scene.motion.chance(), shape)
    if scene.foreground is not None:
        differs = (2 * close_up.on_patches(scene.foreground)).clip(max=1)
        was_seen = np.maximum(was_seen, differs)
        moves = np.maximum(moves, differs)
    may_move = (moves + _LEAST_DOUBT + _CLOSE_DOUBT * scene.motion.noise).clip(max=1)
    is_object = expit(_OBJECT_SHARPNESS * (objectness - _OBJECT_LEVEL))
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
