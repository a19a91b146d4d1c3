"""Objects and scenes as a few tokens, from which to tell how alike two are, and whether they face the same way."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.motion.frames import MovingFrame
from flobject_scale.search.frame_tokens import cached_tokens
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import Box, resized
from flobject_scale.vision.tokens import Tokens, in_whole_patches, unit

_PATCHES = 100  # of a close-up, whatever its size and shape
_LEAST_SIDE = 3  # patches
_MARGIN = 0.12  # around an object's box, as a share of its longer side
_LEAST_WEIGHT = 0.4  # of a patch that counts, as a share of the greatest
_CLASS_WEIGHT = 8  # brings a difference of the class tokens' cosines to the scale of a correlation


class View(NamedTuple):
    """The patches of a close-up that show its subject."""

    mask: np.ndarray  # (rows, columns) bool: which they are
    patches: np.ndarray  # (n, d) unit vectors
    across: np.ndarray  # (n,) their columns, with a mean of 0 and a deviation of 1
    whole: np.ndarray  # (d,) the class token, of unit length

    @classmethod
    def of(cls, tokens: Tokens, weights: np.ndarray | None = None) -> Self:
        """Keep the patches that have high (rows, columns) weights, or without those, all."""
        mask = np.ones(tokens.grid.shape[:2], bool)
        if weights is not None and weights.max() > 0:
            mask = weights >= _LEAST_WEIGHT * weights.max()
        columns = np.nonzero(mask)[1]
        return cls(
            mask, unit(tokens.grid[mask]), (columns - columns.mean()) / (columns.std() + 1e-6), unit(tokens.whole)
        )

    @property
    def embedding(self) -> np.ndarray:
        """The (d,) mean patch, of unit length, to search among objects and tracks."""
        return unit(self.patches.mean(axis=0))

    def as_scene(self) -> np.ndarray:
        """Return the scene vector of a picture that the subject fills."""
        return Tokens(self.whole, self.embedding[None, None]).scene()


class Comparison(NamedTuple):
    likeness: float  # the mean cosine of a patch with its nearest in the other view; 1 for equal views
    agreement: float  # about 1 if both face the same way, -1 if they face each other, and 0 if that is unclear


class BothWays(NamedTuple):
    """A view of the query, and one of its mirror image."""

    plain: View
    mirrored: View

    @classmethod
    def of(cls, picture: np.ndarray, settings: Settings, mask: np.ndarray | None = None) -> Self:
        """View a picture or, with a (height, width) mask, the object in it."""
        plain = _close_up(picture)
        tokens, mirrored_tokens = tokens_of_each([plain, plain[:, ::-1].copy()], settings)
        if mask is None:
            return cls(View.of(tokens), View.of(mirrored_tokens))
        weights = resized(mask.astype(np.float32), *tokens.grid.shape[1::-1])
        return cls(View.of(tokens, weights), View.of(mirrored_tokens, weights[:, ::-1]))

    def compare(self, other: View) -> Comparison:
        """Compare the query with another view.

        Heads match heads and tails match tails, so if two things face the same way, matching patches lie on the same
        side. A token also knows where in its picture it is, which adds the same to the mirror image's correlation.
        """
        likeness, correlation = _matched(self.plain, other)
        mirrored_likeness, mirrored_correlation = _matched(self.mirrored, other)
        class_difference = float((self.plain.whole - self.mirrored.whole) @ other.whole)
        agreement = (correlation - mirrored_correlation) / 2 + _CLASS_WEIGHT * class_difference
        return Comparison(max(likeness, mirrored_likeness), agreement)


def window_around(box: Box, shape: tuple[int, ...]) -> Box:
    """Return an object's box with a margin, inside a picture of that shape."""
    size = np.array(shape[1::-1])
    start, stop = np.reshape(box, (2, 2)) * size
    margin = max(_MARGIN * (stop - start).max(), 1)
    corners = np.array([np.floor(start - margin), np.ceil(stop + margin)]) / size
    return Box(*corners.clip(0, 1).ravel().tolist())


def stored_tokens(parts: Sequence[tuple[MovingFrame, Box]], settings: Settings) -> list[Tokens]:
    """Return the tokens of a close-up of each window of a stored frame. Recent ones are cached in memory."""

    def close_up_of(frame: MovingFrame, window: Box) -> np.ndarray:
        return _close_up(window.of(frame.picture))

    close_ups = {(frame.content_hash, window): partial(close_up_of, frame, window) for frame, window in parts}
    tokens = cached_tokens(close_ups, settings)
    return [tokens[frame.content_hash, window] for frame, window in parts]


def _close_up(picture: np.ndarray) -> np.ndarray:
    return in_whole_patches(picture, _PATCHES, _LEAST_SIDE)


def _matched(first: View, second: View) -> tuple[float, float]:
    """Match each view's patches in the other, and return their mean cosine and the correlation of their columns."""
    cosines = first.patches @ second.patches.T
    likeness = cosines.max(axis=1).mean() + cosines.max(axis=0).mean()
    forward = np.mean(first.across * second.across[cosines.argmax(axis=1)])
    backward = np.mean(second.across * first.across[cosines.argmax(axis=0)])
    return float(likeness / 2), float(forward + backward) / 2
