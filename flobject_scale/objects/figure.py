"""Figure and ground: from a score for each patch to a decision for each pixel."""

import cv2
import numpy as np

from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.tokens import Tokens

_SHARING = 0.6  # how far a patch's score moves toward that of the patches like it
_REFIT_RIDGE, _REFIT_SHARE = 3.0, 0.65
_MARGIN = 0.28  # a token also knows of its neighbours, so an object's scores reach past its edge
_CONFIDENCE, _CERTAINTY = 2.2, 3.0  # log odds for a score, and for lying well inside or outside


def figure_of(scores: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Return each pixel's log odds of being in what stands out by the scores of a grid. Something always does."""
    margins = _margins(scores) - _MARGIN
    depth = cv2.GaussianBlur(np.sign(margins + 0.15), (0, 0), 1.0)
    return along_colours(_CONFIDENCE * margins + _CERTAINTY * depth**5, picture)


def completed(scores: np.ndarray, tokens: Tokens) -> np.ndarray:
    """Return scores that take in the whole of what scores well, by a ridge regression on this picture's own tokens."""
    margins = _margins(scores)
    margins = _margins(margins + _SHARING * (_margins(tokens.shared(margins)) - margins))
    patches, targets = tokens.patches().reshape(scores.size, -1), np.tanh(5 * margins.ravel())
    patches -= patches.mean(axis=0)
    gram = patches.T @ patches + _REFIT_RIDGE * np.eye(patches.shape[1], dtype=np.float32)
    fitted = patches @ np.linalg.solve(gram, targets @ patches)
    return _REFIT_SHARE * _margins(fitted.reshape(scores.shape)) + (1 - _REFIT_SHARE) * margins


def on_patches(grid: np.ndarray, tokens: Tokens) -> np.ndarray:
    return cv2.resize(grid.astype(np.float32), tokens.grid.shape[1::-1], interpolation=cv2.INTER_AREA)


def _margins(scores: np.ndarray) -> np.ndarray:
    """Return scores from Otsu's threshold, in units of the distance between the means on its two sides."""
    ordered = np.sort(scores, axis=None).astype(float)
    if ordered[-1] - ordered[0] < 1e-9:
        return np.full(scores.shape, -0.5, np.float32)
    below, sums = np.arange(1, len(ordered)), np.cumsum(ordered)
    gaps = (sums[-1] - sums[:-1]) / below[::-1] - sums[:-1] / below
    best = np.argmax(below * below[::-1] * gaps**2)
    return ((scores - ordered[best : best + 2].mean()) / gaps[best]).astype(np.float32)
