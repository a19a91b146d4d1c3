"""How alike two pictures are, by their tokens: in what they show, and patch by patch once they are aligned."""

from typing import NamedTuple, Self

import numpy as np

from flobject_scale.alignment.salience import salience
from flobject_scale.alignment.tokens import token_flow, unaligned_similarity
from flobject_scale.vision.tokens import Tokens, unit

_ALIGNED_SHARE = 0.375  # of the mutual score; the rest is the cosine of the mean patches


class WeightedTokens(NamedTuple):
    """A picture's tokens, with the weight of each patch."""

    tokens: Tokens
    weights: np.ndarray  # (rows, columns), with a sum of 1
    mean: np.ndarray  # (d,): the weighted mean patch, of unit length

    @classmethod
    def of(cls, tokens: Tokens, model_digest: str) -> Self:
        """Weight the patches by their salience. The tokens need their keys."""
        weights = salience(tokens, model_digest)
        return cls(tokens, weights, unit(np.tensordot(weights, tokens.patches(), axes=2)))


class Likeness(NamedTuple):
    """Two scores for a pair of pictures, each from 0, if they are unrelated, to 1, if they are the same."""

    mutual: float  # of the two as wholes, in either order
    one_way: float  # of the first with its matches in the second, which may show much else


def likeness(first: WeightedTokens, second: WeightedTokens, *, aligned: bool = True) -> Likeness:
    """Score two pictures by their matched patches, and by their mean patches.

    Without `aligned`, one picture is only stretched over the other: the control in evaluations.
    """
    forward = _mean_similarity(first, second, aligned)
    backward = _mean_similarity(second, first, aligned)
    mutual = (1 - _ALIGNED_SHARE) * float(first.mean @ second.mean) + _ALIGNED_SHARE * (forward + backward) / 2
    return Likeness(*np.clip([mutual, forward], 0, 1).tolist())


def _mean_similarity(source: WeightedTokens, target: WeightedTokens, aligned: bool) -> float:
    """Return the weighted mean cosine of the source's patches with their matches in the target."""
    if aligned:
        similarity = token_flow(source.tokens, target.tokens).similarity
    else:
        similarity = unaligned_similarity(source.tokens, target.tokens)
    return float(np.sum(source.weights * similarity))
