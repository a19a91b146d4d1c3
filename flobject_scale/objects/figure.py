"""Figure and ground: from a score for each patch to a decision for each pixel."""

import cv2
import numpy as np
from scipy.sparse.linalg import lsqr

from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.tokens import Tokens

_SMOOTHING = 0.6  # how far a patch's score moves toward that of similar patches
_REFIT_RIDGE = 3.0
_REFIT_STEPS = 8
_REFIT_SHARE = 0.65  # of a completed score that comes from the regression
_THRESHOLD_RAISE = 0.28  # in margins; a token also knows of its neighbours, so scores reach past an object's edge
_SCORE_LOG_ODDS = 2.2  # for each unit of a patch's margin
_INTERIOR_LOG_ODDS = 3.0  # for lying well inside or outside the figure
_INTERIOR_SLACK = 0.15  # the interior is judged on a wider figure, which includes margins down to minus this
_INTERIOR_POWER = 5  # odd, to keep the sign, and high, so that the bonus fades quickly toward an edge
_TARGET_SHARPNESS = 5  # turns margins into regression targets that are nearly -1 or 1


def figure_log_odds(scores: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Return each pixel's log odds of being figure, as (height, width), from (rows, columns) scores.

    A patch's margin is its score's distance above Otsu's threshold, where 1 is the gap between the two sides' means.
    That threshold adapts to the scores, so something in the picture always stands out.
    """
    margins = _otsu_margins(scores) - _THRESHOLD_RAISE  # as an object's scores spill over its edge
    # A patch that is surrounded by its own side gets a bonus: `depth` is 1 well inside the figure, and -1 well outside.
    sides = np.sign(margins + _INTERIOR_SLACK)
    depth = cv2.GaussianBlur(sides, (0, 0), sigmaX=1.0)
    patch_log_odds = _SCORE_LOG_ODDS * margins + _INTERIOR_LOG_ODDS * depth**_INTERIOR_POWER
    return along_colours(patch_log_odds, picture)  # enlarges them, and moves the outline onto the picture's edges


def completed(scores: np.ndarray, tokens: Tokens) -> np.ndarray:
    """Spread (rows, columns) scores from an object's best parts to all of it.

    They are smoothed over similar patches, and then refitted by a ridge regression on this picture's own tokens. The
    result is in margins: each score's distance above Otsu's threshold, and so positive on the object.
    """
    margins = _otsu_margins(scores)
    smoothed = _otsu_margins(tokens.shared(margins))
    margins = _otsu_margins(margins + _SMOOTHING * (smoothed - margins))

    targets = np.tanh(_TARGET_SHARPNESS * margins.ravel())
    patches = tokens.patches().reshape(scores.size, -1)
    patches -= patches.mean(axis=0)
    weights = lsqr(patches, targets, damp=_REFIT_RIDGE**0.5, iter_lim=_REFIT_STEPS)[0]  # far quicker than solving
    fitted = patches @ weights.astype(np.float32)
    return _REFIT_SHARE * _otsu_margins(fitted.reshape(scores.shape)) + (1 - _REFIT_SHARE) * margins


def on_patches(grid: np.ndarray, tokens: Tokens) -> np.ndarray:
    """Resize a grid of numbers to the tokens' (rows, columns)."""
    return cv2.resize(grid.astype(np.float32), tokens.grid.shape[1::-1], interpolation=cv2.INTER_AREA)


def _otsu_margins(scores: np.ndarray) -> np.ndarray:
    """Return the scores less Otsu's threshold, in units of the distance between the means on its two sides."""
    ordered = np.sort(scores, axis=None).astype(float)
    if ordered[-1] - ordered[0] < 1e-9:
        return np.full(scores.shape, -0.5, np.float32)  # where all scores are equal, all is ground
    # These have an entry for each split between two neighbouring scores.
    count_below = np.arange(1, len(ordered))
    count_above = count_below[::-1]
    sums = np.cumsum(ordered)
    mean_gaps = (sums[-1] - sums[:-1]) / count_above - sums[:-1] / count_below
    best = np.argmax(count_below * count_above * mean_gaps**2)
    threshold = ordered[best : best + 2].mean()
    return ((scores - threshold) / mean_gaps[best]).astype(np.float32)
