"""A picture's tokens from a vision transformer. Only their directions count, and a byte holds each coordinate."""

from typing import NamedTuple, Self

import cv2
import numpy as np

SPREAD = 2  # levels to a standard deviation: a cosine of 0.99 with the original, in three bits once compressed
_KINSHIP = 9  # how sharply it falls with the cosine
_WHOLE_WEIGHT = 0.3  # the class token says what the main thing is, and the patches what kind of scene


class Tokens(NamedTuple):
    whole: np.ndarray  # (d,) int8: the class token
    grid: np.ndarray  # (rows, columns, d) int8: the patches, which cover the picture
    keys: np.ndarray | None = None  # like `grid`: their last keys less the mean, which keep to an object's outline

    @classmethod
    def of(cls, whole: np.ndarray, grid: np.ndarray, keys: np.ndarray) -> Self:
        peak, spread = np.abs(whole).max() + 1e-12, len(whole) ** 0.5
        scaled = whole * (127 / peak), unit(grid) * (SPREAD * spread), unit(keys - keys.mean(axis=(0, 1))) * spread
        return cls(*(np.rint(part).astype(np.int8) for part in scaled))

    def patches(self) -> np.ndarray:
        """Return the patch tokens as (rows, columns, d) float32 unit vectors."""
        return unit(self.grid)

    def distinct(self, centring: float) -> np.ndarray:
        """Return `patches`, less that share of their mean."""
        patches = self.patches()
        return unit(patches - np.float32(centring) * patches.mean(axis=(0, 1)))

    def shared(self, values: np.ndarray) -> np.ndarray:
        """Average a value of each patch over the patches that look alike, which are mostly of one thing."""
        patches = self.distinct(1).reshape(values.size, -1)
        kinship = np.exp(_KINSHIP * (patches @ patches.T - 1))
        kinship /= kinship.sum(axis=1, keepdims=True)
        return (kinship @ (kinship @ values.ravel())).reshape(values.shape)

    def scene(self) -> np.ndarray:
        """Return the scene descriptor, (2d,) float32 of unit length: the class token, and the mean patch."""
        return unit(np.concatenate([_WHOLE_WEIGHT * unit(self.whole), unit(self.patches().mean(axis=(0, 1)))]))


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.sqrt(np.einsum("...d,...d->...", vectors, vectors) + np.float32(1e-12))[..., None]


def stretched(grid: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Resize a grid of any depth by linear interpolation."""
    down, across = (
        cv2.resize(np.eye(old, dtype=np.float32), (old, new))
        for old, new in zip(grid.shape, (rows, columns), strict=False)
    )
    return across @ np.tensordot(down, grid, axes=1)
