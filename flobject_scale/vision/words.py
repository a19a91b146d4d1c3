"""Visual words: k-means centres of patch descriptors, in the descriptors' main directions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_DIRECTIONS = 48  # or a third of the descriptor's size, if that is much more
_ITERATIONS = 8
_ROWS = 1024


@dataclass(frozen=True)
class Vocabulary:
    """A codebook of visual words. `projection` is (descriptor size, directions), and `centres` (words, directions)."""

    projection: np.ndarray
    centres: np.ndarray

    @classmethod
    def learn(cls, descriptors: np.ndarray, size: int, *, seed: int = 0) -> Self:
        """Learn a vocabulary by Lloyd's algorithm, from (n, d) float32 descriptors."""
        from flobject_scale.vision.nearest import cluster_means

        random = np.random.default_rng(seed)
        _, axes = np.linalg.eigh(_scatter(descriptors))
        projection = np.ascontiguousarray(axes[:, ::-1][:, : max(len(axes) // 48 * 16, _DIRECTIONS)], np.float32)
        points = descriptors @ projection
        centres = points[random.choice(len(points), size, replace=len(points) < size)]
        for _ in range(_ITERATIONS):
            centres, members = cluster_means(points, _nearest(points, centres), size)
            centres[members == 0] = points[random.integers(len(points), size=(members == 0).sum())]
        return cls(projection, centres)

    def __len__(self) -> int:
        return len(self.centres)

    def words(self, descriptors: np.ndarray) -> np.ndarray:
        """Quantise (..., d) descriptors to the uint16 id of the nearest word."""
        points = descriptors.reshape(-1, descriptors.shape[-1]) @ self.projection
        return _nearest(points, self.centres).reshape(descriptors.shape[:-1])


def _scatter(descriptors: np.ndarray) -> np.ndarray:
    """Return a multiple of the covariance, without the copy in doubles that `np.cov` makes."""
    mean = descriptors.mean(axis=0, dtype=np.float64).astype(np.float32)
    parts = (descriptors[start : start + _ROWS] - mean for start in range(0, len(descriptors), _ROWS))
    return sum((part.T @ part for part in parts), np.zeros((len(mean), len(mean))))


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    if points.shape[1] > _DIRECTIONS:  # BLAS is then as fast, and a cold query need not load numba
        scores = (
            part @ centres.T - np.square(centres).sum(axis=1) / 2
            for part in np.array_split(points, len(points) // 256 + 1)
        )
        return np.concatenate([part.argmax(axis=1) for part in scores]).astype(np.uint16)
    from flobject_scale.vision.nearest import nearest_centres  # numba takes too long to load for a search by gist

    return nearest_centres(points, centres)
