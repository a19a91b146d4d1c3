"""A picture's tokens from a vision transformer. Only their directions count, and a byte holds each coordinate."""

from types import ModuleType
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.vision.picture import resized

PATCH = 14  # pixels along the side of a patch, in every DINOv2 model
SPREAD = 2  # levels to a standard deviation: a cosine of 0.99 with the original, in three bits once compressed
_SHARPNESS = 9  # how fast two patches' affinity falls with their cosine
_WHOLE_WEIGHT = 0.3  # the class token says what the main thing is, and the patches what kind of scene


class Tokens(NamedTuple):
    """A transformer's output for one picture.

    The methods that take `xp` also work on a batch, whose fields have one more axis, and with torch on its tensors.
    """

    whole: np.ndarray  # (d,) int8: the class token
    grid: np.ndarray  # (rows, columns, d) int8: the patches, which cover the picture
    keys: np.ndarray | None = None  # like `grid`: their last keys less the mean, which keep to an object's outline

    @classmethod
    def of(cls, whole: np.ndarray, grid: np.ndarray, keys: np.ndarray, xp: ModuleType = np) -> Self:
        """Quantise a model's float outputs to int8. Their shapes are those of the fields.

        `whole` is the class token, scaled so that its peak is 127. Each patch of `grid`, and each attention key less
        the picture's mean key, keeps only its direction, in a few levels to a standard deviation.
        """
        peak = xp.amax(xp.abs(whole), axis=-1, keepdims=True) + 1e-12
        to_unit_variance = whole.shape[-1] ** 0.5  # for the coordinates of a unit vector
        scaled = (
            whole * (127 / peak),
            unit(grid, xp) * (SPREAD * to_unit_variance),
            unit(keys - keys.mean(axis=(-3, -2), keepdims=True), xp) * to_unit_variance,
        )
        return cls(*(xp.asarray(xp.round(part), dtype=xp.int8) for part in scaled))

    def patches(self) -> np.ndarray:
        """Return the patch tokens as (rows, columns, d) float32 unit vectors."""
        return unit(self.grid)

    def distinct(self, centring: float) -> np.ndarray:
        """Subtract that share of the picture's mean patch from `patches`, and return them as unit vectors again."""
        patches = self.patches()
        return unit(patches - np.float32(centring) * patches.mean(axis=(0, 1)))

    def shared(self, values: np.ndarray) -> np.ndarray:
        """Smooth (rows, columns) values over the patches that look alike, by two steps of diffusion."""
        patches = self.distinct(1).reshape(values.size, -1)
        patches *= _SHARPNESS**0.5
        affinity = patches @ patches.T
        np.exp(affinity, out=affinity)
        totals = affinity.sum(axis=1)
        once = affinity @ values.ravel() / totals
        return (affinity @ once / totals).reshape(values.shape)

    def scene(self, xp: ModuleType = np) -> np.ndarray:
        """Return the scene descriptor, (2d,) float32 of unit length: the class token, and the mean patch."""
        mean_patch = unit(self.grid, xp).mean(axis=(-3, -2))
        return unit(xp.concatenate([_WHOLE_WEIGHT * unit(self.whole, xp), unit(mean_patch, xp)], axis=-1), xp)


def unit(vectors: np.ndarray, xp: ModuleType = np) -> np.ndarray:
    """Scale (..., d) vectors to length 1, as float32. A zero vector stays zero. For torch's tensors, `xp` is torch."""
    vectors = xp.asarray(vectors, dtype=xp.float32, copy=True)
    vectors /= xp.sqrt(xp.einsum("...d,...d->...", vectors, vectors) + 1e-12)[..., None]
    return vectors


def in_whole_patches(picture: np.ndarray, count: int, least_side: int = 1) -> np.ndarray:
    """Enlarge or shrink a picture to about `count` patches. It keeps its shape, but has `least_side` patches a side."""
    height, width = picture.shape[:2]
    rows = round(np.clip(np.sqrt(count * height / width), least_side, count / least_side))
    return resized(np.ascontiguousarray(picture), round(count / rows) * PATCH, rows * PATCH)


def stretched(grid: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Resize a (height, width, d) grid to (rows, columns, d) by linear interpolation, for any d."""
    down = _interpolation_matrix(grid.shape[0], rows)
    across = _interpolation_matrix(grid.shape[1], columns)
    return across @ np.tensordot(down, grid, axes=1)


def _interpolation_matrix(old: int, new: int) -> np.ndarray:
    """Return the (new, old) matrix that resamples an axis linearly."""
    return cv2.resize(np.eye(old, dtype=np.float32), (old, new))
