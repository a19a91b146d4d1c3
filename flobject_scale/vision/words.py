"""Visual words: k-means centres of patch descriptors, in the descriptors' main directions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_DIRECTIONS = 48  # or a third of the descriptor's size, if that is much more
_ITERATIONS = 8


@dataclass(frozen=True)
class Vocabulary:
    """A codebook of visual words. `projection` is (descriptor size, directions), and `centres` (words, directions)."""

    projection: np.ndarray
    centres: np.ndarray

    @classmethod
    def learn(cls, descriptors: np.ndarray, size: int, *, seed: int = 0) -> Self:
        """Learn a vocabulary by Lloyd's algorithm, from (n, d) float32 descriptors."""
        random = np.random.default_rng(seed)
        _, axes = np.linalg.eigh(np.cov(descriptors, rowvar=False))
        projection = np.ascontiguousarray(axes[:, ::-1][:, : max(len(axes) // 48 * 16, _DIRECTIONS)], np.float32)
        points = descriptors @ projection
        centres = points[random.choice(len(points), size, replace=len(points) < size)]
        for _ in range(_ITERATIONS):
            nearest = _nearest(points, centres)
            members = np.bincount(nearest, minlength=size)
            sums = np.column_stack([np.bincount(nearest, column, size) for column in points.T])
            centres = (sums / np.maximum(members, 1)[:, None]).astype(np.float32)
            centres[members == 0] = points[random.integers(len(points), size=(members == 0).sum())]
        return cls(projection, centres)

    def __len__(self) -> int:
        return len(self.centres)

    def words(self, descriptors: np.ndarray) -> np.ndarray:
        """Quantise (..., d) descriptors to the uint16 id of the nearest word."""
        points = descriptors.reshape(-1, descriptors.shape[-1]) @ self.projection
        return _nearest(points, self.centres).reshape(descriptors.shape[:-1])


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    if points.shape[1] > _DIRECTIONS:  # BLAS is then as fast, and a cold query need not load numba
        scores = (
            part @ centres.T - np.square(centres).sum(axis=1) / 2
            for part in np.array_split(points, len(points) // 256 + 1)
        )
        return np.concatenate([part.argmax(axis=1) for part in scores]).astype(np.uint16)
    from flobject_scale.vision.nearest import nearest_centres  # numba takes too long to load for a search by gist

    return nearest_centres(points, centres)
