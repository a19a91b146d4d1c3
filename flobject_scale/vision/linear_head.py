"""What a segmentation head reads of a picture's tokens, and how its weights score them."""

import numpy as np

from flobject_scale.vision.tokens import Tokens, unit

_KEY_WEIGHT = 0.7
_Z_SCORE_DIVISOR = 5  # brings a z-score down to about the range of the other features, which are cosines


def head_scores(weights: np.ndarray, tokens: Tokens) -> np.ndarray:
    """Return the (rows, columns) products of the patches' `head_features` with (f,) weights."""
    blocks = head_features(tokens)  # joining them would take longer than the products
    block_weights = np.split(weights, np.cumsum([block.shape[1] for block in blocks[:-1]]))
    return np.sum(list(map(np.matmul, blocks, block_weights)), axis=0).reshape(tokens.grid.shape[:2])


def head_features(tokens: Tokens) -> list[np.ndarray]:
    """Return the head's inputs, as (patches, f) blocks of columns: how each patch differs from its picture.

    They are its token less the mean token, its attention key, four measures of its likeness to the whole picture, and a
    constant 1.
    """
    assert tokens.keys is not None
    patches = unit(tokens.grid.reshape(-1, tokens.grid.shape[2]))
    keys = unit(tokens.keys.reshape(-1, tokens.keys.shape[2]))
    class_token = unit(tokens.whole)
    mean_patch = patches.mean(axis=0)
    class_cosines = patches @ class_token
    mean_cosines = patches @ unit(mean_patch)
    centred = np.subtract(patches, mean_patch, out=patches)
    keys *= _KEY_WEIGHT
    likenesses = [
        class_cosines,
        (class_cosines - class_cosines.mean()) / (_Z_SCORE_DIVISOR * class_cosines.std() + 1e-6),
        centred @ class_token / np.sqrt(np.einsum("pd,pd->p", centred, centred) + np.float32(1e-12)),
        mean_cosines,
    ]
    return [centred, keys, np.column_stack([*likenesses, np.ones_like(class_cosines)])]
