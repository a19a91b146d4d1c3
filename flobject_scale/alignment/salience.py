"""How much each patch counts when two pictures are compared: objects count most, and then the middle."""

from functools import cache
from pathlib import Path

import numpy as np

from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.linear_head import head_scores
from flobject_scale.vision.tokens import Tokens

HEADS_FILE = Path(__file__).with_name("salience.npz")  # written by benchmarks/fit_salience.py

# A landscape's patches seldom reach the first of these scores, so it is still compared as a whole.
_OBJECT_SCORES = (0.75, 1.15)  # of the head, between which a patch's weight rises by 1
_MIDDLE_WEIGHT = 0.3
_MIDDLE_SIGMA = 0.35  # of a side


def salience(tokens: Tokens, model_digest: str) -> np.ndarray:
    """Return (rows, columns) float32 weights that sum to 1.

    Objects are found by a segmentation head that comes with the package, since a store of stills cannot train one. It
    fits only the default model's weights. With any others, only a patch's place counts.
    """
    rows, columns, _ = tokens.grid.shape
    from_middle = (pixel_grid(rows, columns) + 0.5) / (columns, rows) - 0.5
    weights = _MIDDLE_WEIGHT * np.exp(-np.square(from_middle).sum(axis=2) / (2 * _MIDDLE_SIGMA**2))
    if model_digest in _heads():
        weights += np.interp(head_scores(_heads()[model_digest], tokens), _OBJECT_SCORES, (0, 1))
    return (weights / weights.sum()).astype(np.float32)


@cache
def _heads() -> dict[str, np.ndarray]:
    """Return the segmentation heads' weights, by the digest of the model whose tokens they read."""
    with np.load(HEADS_FILE) as arrays:
        return dict(arrays)
