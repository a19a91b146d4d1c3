"""Visual words: k-means centres of patch descriptors, in the descriptors' main directions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_DIRECTIONS = 48  # or a third of the descriptor's size, if that is much more
_ITERATIONS = 8
_SCATTER_ROWS = 1024
_SCORED_ROWS = 256  # points whose scores stay in the cache


@dataclass(frozen=True)
class Vocabulary:
    """A codebook of visual words. `projection` is (descriptor size, directions), and `centres` (words, directions)."""

    projection: np.ndarray
    centres: np.ndarray

    @classmethod
    def learn(cls, descriptors: np.ndarray, size: int, *, seed: int = 0) -> Self:
        """Learn `size` words from (n, d) float32 descriptors: PCA, and then k-means by Lloyd's algorithm."""
        from flobject_scale.vision.nearest import nearest_centres

        _, axes = np.linalg.eigh(_scatter(descriptors))  # by rising variance
        directions = max(len(axes) // 48 * 16, _DIRECTIONS)  # a third, rounded down to a multiple of 16
        projection = np.ascontiguousarray(axes[:, ::-1][:, :directions], np.float32)
        points = descriptors @ projection

        random = np.random.default_rng(seed)
        centres = points[random.choice(len(points), size, replace=len(points) < size)]
        for _ in range(_ITERATIONS):
            centres, members = _cluster_means(points, nearest_centres(points, centres), size)
            is_empty = members == 0  # such a cluster starts again from a random point
            centres[is_empty] = points[random.integers(len(points), size=is_empty.sum())]
        return cls(projection, centres)

    def __len__(self) -> int:
        return len(self.centres)

    def words(self, descriptors: np.ndarray) -> np.ndarray:
        """Quantise (..., d) descriptors to the uint16 id of the nearest word."""
        points = descriptors.reshape(-1, descriptors.shape[-1]) @ self.projection
        return _nearest(points, self.centres).reshape(descriptors.shape[:-1])


def _scatter(descriptors: np.ndarray) -> np.ndarray:
    """Return the (d, d) scatter matrix of (n, d) descriptors, without the copy in doubles that `np.cov` makes."""
    mean = descriptors.mean(axis=0, dtype=np.float64).astype(np.float32)
    scatter = np.zeros((len(mean), len(mean)))
    for start in range(0, len(descriptors), _SCATTER_ROWS):
        centred = descriptors[start : start + _SCATTER_ROWS] - mean
        scatter += centred.T @ centred
    return scatter


def _cluster_means(points: np.ndarray, clusters: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Average (n, d) points by their (n,) clusters. Returns (count, d) means, zero where empty, and (count,) sizes."""
    from scipy import sparse  # a query needs only `words`, and should not wait for scipy

    # `membership` is (clusters, points), and each point's column has a single 1, in the row of its cluster.
    column_starts = np.arange(len(points) + 1)
    membership = sparse.csc_array((np.ones(len(points)), clusters, column_starts), shape=(count, len(points)))
    sizes = np.bincount(clusters, minlength=count)
    return (membership @ points / np.maximum(sizes, 1)[:, None]).astype(np.float32), sizes


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of (k, d) centres to each of (n, d) points, as (n,) uint16."""
    if points.shape[1] <= _DIRECTIONS:
        from flobject_scale.vision.nearest import nearest_centres  # numba takes too long to load for a search by gist

        return nearest_centres(points, centres)
    # These are learned words. BLAS is slower than the kernel, but a cold query then need not load numba.
    # The centre c that is nearest to a point p has the highest p.c - |c|^2 / 2.
    half_squares = np.square(centres).sum(axis=1) / 2
    batches = np.array_split(points, len(points) // _SCORED_ROWS + 1)
    return np.concatenate([(batch @ centres.T - half_squares).argmax(axis=1) for batch in batches]).astype(np.uint16)
