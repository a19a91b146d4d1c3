"""How alike two pictures are, by their tokens: in what they show, and patch by patch once they are aligned."""

from typing import NamedTuple, Self

import numpy as np

from flobject_scale.alignment.salience import salience
from flobject_scale.alignment.tokens import token_flow, unaligned_similarity
from flobject_scale.vision.tokens import Tokens, unit

_ALIGNED_SHARE = 0.375  # of the score; the rest is the cosine of the mean patches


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


def likeness(first: WeightedTokens, second: WeightedTokens, *, aligned: bool = True) -> float:
    """Score two pictures from 0, if they are unrelated, to 1, if they are the same. Their order does not matter.

    Without `aligned`, one picture is only stretched over the other: the control in evaluations.
    """
    matched = (_mean_similarity(first, second, aligned) + _mean_similarity(second, first, aligned)) / 2
    score = (1 - _ALIGNED_SHARE) * float(first.mean @ second.mean) + _ALIGNED_SHARE * matched
    return min(max(score, 0.0), 1.0)


def _mean_similarity(source: WeightedTokens, target: WeightedTokens, aligned: bool) -> float:
    """Return the weighted mean cosine of the source's patches with their matches in the target."""
    if aligned:
        similarity = token_flow(source.tokens, target.tokens).similarity
    else:
        similarity = unaligned_similarity(source.tokens, target.tokens)
    return float(np.sum(source.weights * similarity))
