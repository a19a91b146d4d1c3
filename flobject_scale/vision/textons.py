"""The SIFT Flow paper's shortlist: words of dense SIFT, compared by spatial pyramid intersection."""

import numpy as np

from flobject_scale.vision.dense_sift import dense_sift
from flobject_scale.vision.picture import resized

WORDS = 500
_SIDE = 256  # of the square that a picture is squeezed into
_STEP = 8  # pixels between descriptors
_LEVELS = ((1, 0.25), (2, 0.25), (4, 0.5))  # cells a side, and weight (Lazebnik, Schmid and Ponce, 2006)


def texton_descriptors(picture: np.ndarray) -> np.ndarray:
    """Return a (32, 32, 128) float32 grid of dense SIFT, for a picture of any shape."""
    return dense_sift(resized(picture, _SIDE, _SIDE), step=_STEP).astype(np.float32)


def pyramid_histogram(words: np.ndarray) -> np.ndarray:
    """Turn a (32, 32) grid of words into a spatial pyramid: a histogram for each of 21 cells, end to end.

    It sums to 1, so the intersection of two pyramids runs from 0 to 1.
    """
    side = _SIDE // _STEP
    levels = []
    for cells, weight in _LEVELS:
        along_axis = np.arange(side) * cells // side
        cell_of_word = along_axis[:, None] * cells + along_axis
        bins = cell_of_word.ravel() * WORDS + words.ravel()
        levels.append(np.bincount(bins, minlength=cells * cells * WORDS) * (weight / side**2))
    return np.concatenate(levels, dtype=np.float32)
