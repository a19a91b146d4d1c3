"""An object's embedding: the mean of the descriptors under its mask. Discovered objects and tracks share it."""

import cv2
import numpy as np

from flobject_scale.encoders.descriptors import patches_of
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens, unit

_STEP = 2**-11  # far below an embedding's noise, and it halves the stored size


def descriptors_for_embedding(picture: np.ndarray, tokens: Tokens | None, settings: Settings) -> np.ndarray:
    """Return the (rows, columns, d) descriptors of a picture, which has tokens if the features are learned."""
    if tokens:
        return tokens.patches()
    descriptors = patches_of(picture, settings)
    return descriptors - descriptors.mean(axis=(0, 1))  # leaves out what the whole picture has in common


def masked_mean(mask: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the mean of a (rows, columns, ...) grid under a mask of any size, which is not empty."""
    weights = cover(mask, grid.shape) ** 3  # cells on the outline are partly background, and so count for much less
    return np.tensordot(weights / weights.sum(), grid)


def rounded_embedding(mean: np.ndarray) -> np.ndarray:
    """Scale a mean of descriptors to length 1, and round it for storage."""
    return np.rint(unit(mean) / _STEP) * _STEP


def cover(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the share of each cell of a (rows, columns, ...) grid that a mask covers."""
    return resized(mask.astype(np.float32), shape[1], shape[0], cv2.INTER_AREA)
