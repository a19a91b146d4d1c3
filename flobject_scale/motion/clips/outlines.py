"""Outlines that are fine enough to cut along. An analysis has them only at the working size."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse.linalg import lsqr

from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import cover
from flobject_scale.objects.figure import completed
from flobject_scale.objects.segmentation import without_holes
from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.picture import scaled
from flobject_scale.vision.tokens import PATCH, Tokens, unit

_MARGIN = 0.2  # around the objects, as a share of their box's long side
_PATCHES = 1100  # of the close-up
_HEAD_SHARPNESS = 4.0  # turns the head's margins into targets that are nearly -1 or 1
_HEAD_THRESHOLD = 0.1
_RIDGE = 8.0
_RIDGE_STEPS = 12
_LOG_ODDS = 8.0  # for each unit of a patch's score
_LEAST_PEAK = 0.55  # on a scale from 0 to 1; a fainter peak of the scores is not raised all the way
_RIM = 0.03  # of the long side
_SURE_SCORE = 0.4
_MOST_DOUBT = 0.75  # the area with a score nearer to 0 than that, over the figure's
_CLASSIC_BLUR = 0.01  # of the close-up's long side
_LARGEST_HOLE = 0.003  # of the figure's area, that is filled

Window = tuple[slice, slice]  # rows and columns


class Figure(NamedTuple):
    """The objects of a picture."""

    mask: np.ndarray  # (height, width) bool
    is_clear: bool  # False if much could as well be background, as in a crowd, so that a cut would go through things


def slices_around(mask: np.ndarray, margin: float) -> Window:
    """Return the box of a bool mask that is not empty, with that many more pixels on each side, within the picture."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    extra = round(margin)
    rows = slice(max(y - extra, 0), min(y + height + extra, mask.shape[0]))
    columns = slice(max(x - extra, 0), min(x + width + extra, mask.shape[1]))
    return rows, columns


def refined_figure(picture: np.ndarray, figure: np.ndarray, focus: np.ndarray, analyzer: Analyzer) -> Figure:
    """Outline a picture's objects again, in a close-up around `focus`.

    `figure` is the rough mask of all objects, and `focus` of those that matter.
    """
    _, _, width, height = cv2.boundingRect(focus.view(np.uint8))
    window = slices_around(focus, _MARGIN * max(width, height))
    close_up = picture[window]
    rough = figure[window]
    if analyzer.head:
        tokens = tokens_of(scaled(close_up, PATCH * (_PATCHES / rough.size) ** 0.5), analyzer.settings)
        by_head = np.tanh(_HEAD_SHARPNESS * (completed(analyzer.head.scores(tokens), tokens) - _HEAD_THRESHOLD))
        by_mask = 2 * cover(rough, by_head.shape) - 1
        scores = _fitted(tokens, (by_head + by_mask) / 2)
    else:
        scores = 2 * cv2.GaussianBlur(rough.astype(np.float32), (0, 0), _CLASSIC_BLUR * max(rough.shape)) - 1
    refined = figure.copy()
    refined[window] = without_holes(along_colours(_LOG_ODDS * _with_even_peaks(scores), close_up) > 0, _LARGEST_HOLE)
    doubtful = np.count_nonzero(np.abs(scores) < _SURE_SCORE)
    return Figure(refined, bool(doubtful <= _MOST_DOUBT * np.count_nonzero(scores > 0)))


def with_rim(mask: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Extend a mask a little way wherever its own colours go on, as at the edge of dark hair."""
    reach = _RIM * max(mask.shape)
    window = slices_around(mask, 2 * reach)
    distances = cv2.distanceTransform((~mask[window]).view(np.uint8), cv2.DIST_L2, 3)
    log_odds = np.select([mask[window], distances < reach], [_LOG_ODDS, 0], -_LOG_ODDS)
    extended = mask.copy()
    extended[window] |= along_colours(log_odds, picture[window]) > 0
    return extended


def _with_even_peaks(scores: np.ndarray) -> np.ndarray:
    """Rescale scores from -1 to 1 so that each local peak is at 1, with an outline at half of its height.

    A leg or a dark head scores less than a body. Without this, the colours around it would outvote it.
    """
    heights = (scores + 1) / 2
    peaks = cv2.dilate(heights, np.ones((3, 3), np.uint8))
    return 2 * heights / np.maximum(peaks, _LEAST_PEAK) - 1


def _fitted(tokens: Tokens, targets: np.ndarray) -> np.ndarray:
    """Fit (rows, columns) targets by a ridge regression on the tokens, which gives like patches like scores."""
    assert tokens.keys is not None
    features = np.dstack([tokens.patches(), unit(tokens.keys)]).reshape(targets.size, -1)
    features -= features.mean(axis=0)
    mean = targets.mean()
    weights = lsqr(features, targets.ravel() - mean, damp=_RIDGE**0.5, iter_lim=_RIDGE_STEPS)[0]
    return (features @ weights.astype(np.float32) + mean).reshape(targets.shape)
