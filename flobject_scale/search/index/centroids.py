"""The centroids of an index's inverted lists, and their order."""

import faiss
import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage

_KMEANS_ITERATIONS = 2  # from a tree's leaves, these do as well as eight from random points
_POWER_ITERATIONS = 4
_LINKED_AT_ONCE = 4096  # centroids, as Ward's linkage keeps the distances of all pairs


def fit_centroids(points: np.ndarray, count: int) -> np.ndarray:
    """Return (count, d) k-means centroids of (n, d) float32 points, with those that are alike next to each other.

    A segment keeps its lists in this order, so the lists that one query probes lie in few ranges of the file.
    """
    means = np.stack([leaf.mean(axis=0) for leaf in _leaves(points, count)])
    kmeans = faiss.Kmeans(points.shape[1], count, niter=_KMEANS_ITERATIONS, min_points_per_centroid=1)
    kmeans.train(points, init_centroids=means)
    groups = _leaves(kmeans.centroids, -(-count // _LINKED_AT_ONCE))
    return np.concatenate([_in_dendrogram_order(group) for group in groups])


def _leaves(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Divide (n, d) points into `count` groups of about equal size, as the leaves of a principal axis tree."""
    leaves = []
    nodes = [(points, count)]
    while nodes:
        points, count = nodes.pop()
        if count == 1:
            leaves.append(points)
            continue
        order = np.argsort(points @ _principal_axis(points), kind="stable")
        half = count // 2
        middle = len(points) * half // count
        nodes += [(points[order[middle:]], count - half), (points[order[:middle]], half)]
    return leaves


def _principal_axis(points: np.ndarray) -> np.ndarray:
    """Estimate the (d,) direction in which (n, d) points vary most, by power iteration. It is 0 if all are equal."""
    centred = points - points.mean(axis=0)
    axis = centred[np.einsum("nd,nd->n", centred, centred).argmax()]
    for _ in range(_POWER_ITERATIONS):
        axis = (centred @ axis) @ centred
        axis /= np.linalg.norm(axis) or 1
    return axis


def _in_dendrogram_order(points: np.ndarray) -> np.ndarray:
    """Order (n, d) points as the leaves of their hierarchical clustering."""
    return points[leaves_list(linkage(points, "ward"))] if len(points) > 1 else points
