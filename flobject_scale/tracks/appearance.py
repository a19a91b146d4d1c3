"""What the moving things of one window look like: a ridge regression from its tokens to what moved."""

import math
from collections.abc import Sequence

import numpy as np

from flobject_scale.vision.tokens import Tokens, unit

_KEY_WEIGHT = 0.7
_RIDGE = 3e-4  # for each patch
_MOST_PATCHES = 12_000  # that it is fitted to


def refitted(
    tokens: Sequence[Tokens], targets: Sequence[np.ndarray], most_gain: float, own_share: float = 0
) -> list[np.ndarray]:
    """Return each picture's (rows, columns) targets as one linear function of all the pictures' tokens predicts them.

    A part that is missed in one frame is thus filled in from the others, and what is noise is left out. The results
    are amplified, by `most_gain` at most, until they are 1 on average where the targets are high. `own_share` of each
    result is the target itself.
    """
    step = math.ceil(sum(target.size for target in targets) / _MOST_PATCHES)
    chosen = [np.random.default_rng(number).permutation(target.size)[::step] for number, target in enumerate(targets)]
    inputs = np.concatenate([_features(each, rows) for each, rows in zip(tokens, chosen, strict=True)])
    wanted = np.concatenate([target.ravel()[rows] for target, rows in zip(targets, chosen, strict=True)], dtype="f4")
    mean = inputs.mean(axis=0)
    inputs -= mean
    gram = inputs.T @ inputs + np.float32(_RIDGE * len(inputs)) * np.eye(len(mean), dtype=np.float32)
    weights = np.linalg.solve(gram, wanted @ inputs)
    bias = wanted.mean() - mean @ weights
    level = (inputs @ weights + wanted.mean()) @ wanted / max(wanted.sum(), 1e-6)
    gain = np.float32(1 / max(level, 1 / most_gain))
    return [
        gain * ((1 - own_share) * (_features(each) @ weights + bias).reshape(target.shape) + own_share * target)
        for each, target in zip(tokens, targets, strict=True)
    ]


def _features(tokens: Tokens, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return the tokens and attention keys of some patches, or of all, as (patches, 2d)."""
    assert tokens.keys is not None
    grid, keys = (part.reshape(-1, part.shape[2])[rows] for part in (tokens.grid, tokens.keys))
    return np.hstack([unit(grid), _KEY_WEIGHT * unit(keys)])
