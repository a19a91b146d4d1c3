"""The ground that a thing stands on, and where another picture has the same."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.media.framing import Framing
from flobject_scale.motion.clips.layers import grown
from flobject_scale.objects.analyzer import Analyzer, Region
from flobject_scale.objects.embedding import cover, descriptors_for_embedding, masked_mean
from flobject_scale.vision.picture import Box, resized
from flobject_scale.vision.tokens import Tokens, unit

# The ground of a thing, in its heights or widths:
_ABOVE_FOOT = 0.1
_BELOW_FOOT = 0.2
_BESIDE = 0.3
_LEAST_REACH = 0.06  # of the picture's short side, below the foot and beside it
_GAP = 0.02  # of the short side, between a thing and its ground
_COLOUR_SIGMA = 16.0  # in Lab, with lightness at half weight; classic descriptors say little without colour
_LAYOUT = (6, 4)  # columns and rows
_MOST_LAYOUT_DISTANCE = 10.0  # frames of one video are mostly within this, and few other pictures are
_LAB_WEIGHTS = np.array([0.2, 1, 1], np.float32)


class Scene(NamedTuple):
    """A working picture with its objects and descriptors."""

    picture: np.ndarray
    objects: list[Region]
    instances: np.ndarray  # (height, width): n on the nth object
    descriptors: np.ndarray  # (rows, columns, d) unit vectors
    has_tokens: bool

    @classmethod
    def of(cls, picture: np.ndarray, analyzer: Analyzer, tokens: Tokens | None = None) -> Self:
        """Analyse a working picture. Its `tokens` save a forward pass."""
        described = analyzer.describe(picture, tokens)
        analysis = analyzer.interpret(described, Framing(picture.shape, Box()))
        descriptors = unit(descriptors_for_embedding(picture, described.tokens, analyzer.settings))
        return cls(picture, analysis.objects, analysis.instances, descriptors, described.tokens is not None)

    def embedding(self, mask: np.ndarray) -> np.ndarray:
        """Return the mean descriptor under a mask, as a unit vector."""
        return unit(masked_mean(mask, self.descriptors))

    def likeness(self, other: "Scene", ground: np.ndarray) -> np.ndarray:
        """Return (rows, columns): how much each patch is like a mask's part of another scene, up to 1.

        The patches of this scene's objects get 0. Classic descriptors cannot tell a road from a wall, so with those all
        patches do, unless the two scenes have the same layout of colours.
        """
        if self.has_tokens:
            likeness = self.descriptors @ other.embedding(ground)
        else:
            distances = np.linalg.norm(self._colours() - masked_mean(ground, other._colours()), axis=2)
            cosines = cv2.blur(self.descriptors @ other.embedding(ground), (3, 3))
            likeness = np.exp(-0.5 * (distances / _COLOUR_SIGMA) ** 2) * (0.6 + 0.4 * cosines)
            own_layout, other_layout = (resized(scene._colours(), *_LAYOUT) for scene in (self, other))
            likeness *= np.linalg.norm(own_layout - other_layout, axis=2).mean() <= _MOST_LAYOUT_DISTANCE
        return (likeness * (cover(self.instances > 0, likeness.shape) < 0.5)).astype(np.float32)

    def _colours(self) -> np.ndarray:
        """Return each patch's weighted Lab colour."""
        lab = cv2.cvtColor(self.picture, cv2.COLOR_RGB2Lab).astype(np.float32)
        return resized(lab, *self.descriptors.shape[1::-1]) * _LAB_WEIGHTS


def ground_of(mask: np.ndarray) -> np.ndarray:
    """Return the bool mask of the ground under and beside the foot of a mask's thing."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    least = _LEAST_REACH * min(mask.shape)
    beside = round(max(_BESIDE * width, least))
    rows = slice(round(y + (1 - _ABOVE_FOOT) * height), round(y + height + max(_BELOW_FOOT * height, least)))
    ground = np.zeros_like(mask)
    ground[rows, max(x - beside, 0) : x + width + beside] = True
    return ground & ~grown(mask, _GAP * min(mask.shape))
