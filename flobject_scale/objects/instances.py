"""Taking touching objects apart, by normalised cuts (Shi and Malik, 2000) among the patches of a connected region."""

from collections.abc import Iterator

import cv2
import numpy as np

_SHARPNESS = 6.0  # with which two patches' affinity falls with their cosine
_REACH = 0.1  # the distance over which it falls, as a share of the region's side
_MOST_COST = 0.05  # of a cut that is made
_LEAST_SHARE = 0.1  # of the patches, on either side of a cut
_LEAST_PATCHES = 4
_ITERATIONS = 6
_LEAST_COVER = 0.3  # of a patch, for it to belong to a region
_LEAST_LOG_AFFINITY = -12  # keeps the graph of patches connected


def split_region(region: np.ndarray, descriptors: np.ndarray) -> list[np.ndarray]:
    """Split a (height, width) mask into a mask for each object in it.

    `descriptors` are (rows, columns, d) unit vectors over the same picture.
    """
    cover = cv2.resize(region.astype(np.float32), descriptors.shape[1::-1], interpolation=cv2.INTER_AREA)
    positions = np.argwhere(cover > _LEAST_COVER)
    groups = list(_cut_recursively(positions, descriptors[tuple(positions.T)]))
    if len(groups) < 2:
        return [region]

    # Each pixel goes to the group whose blurred patches are strongest there.
    strongest = np.zeros(region.shape, np.float32)
    owners = np.zeros(region.shape, np.uint8)
    for number, group in enumerate(groups):
        members = np.zeros(cover.shape, np.float32)
        members[tuple(group.T)] = 1
        strength = cv2.resize(cv2.GaussianBlur(members, (9, 9), 0.8), region.shape[::-1])
        owners[strength > strongest] = number
        strongest = np.maximum(strongest, strength)
    masks = (region & (owners == number) & (strongest > 0) for number in range(len(groups)))
    return [mask for mask in masks if mask.any()]


def _cut_recursively(positions: np.ndarray, descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Divide patches by cheap cuts for as long as there are any, and yield each group's positions.

    `positions` are (n, 2) rows and columns, and `descriptors` are (n, d).
    """
    sides = _cheap_cut(positions, descriptors)
    if not sides:
        yield positions
    for side in sides:
        yield from _cut_recursively(positions[side], descriptors[side])


def _cheap_cut(positions: np.ndarray, descriptors: np.ndarray) -> list[np.ndarray]:
    """Return the patches' indices on the two sides of the best normalised cut, or nothing if it costs too much.

    `positions` are (n, 2) rows and columns, and `descriptors` are (n, d) unit vectors. Two patches have a high affinity
    if they look alike and lie close together.
    """
    count = len(positions)
    least_a_side = max(_LEAST_PATCHES, int(_LEAST_SHARE * count))
    if count < 2 * least_a_side:
        return []
    squared_distances = sum(np.square(np.subtract.outer(axis, axis)) for axis in positions.T.astype(np.float32))
    log_affinities = _SHARPNESS * (descriptors @ descriptors.T - 1) - squared_distances / (2 * _REACH**2 * count)
    affinities = np.exp(np.maximum(log_affinities, _LEAST_LOG_AFFINITY))
    np.fill_diagonal(affinities, 0)

    # Try each cut along the Fiedler vector. Entry i is for the cut after the first i + 1 patches.
    order = np.argsort(_fiedler_vector(affinities, positions))
    affinities = affinities[np.ix_(order, order)]
    volumes = np.cumsum(affinities.sum(axis=1))  # all affinities of the patches before the cut
    cut_weights = volumes - 2 * np.cumsum(np.tril(affinities).sum(axis=1))  # less those among themselves
    allowed = slice(least_a_side - 1, count - least_a_side)
    costs = cut_weights[allowed] * (1 / volumes[allowed] + 1 / (volumes[-1] - volumes[allowed]))
    return np.split(order, [least_a_side + costs.argmin()]) if costs.min() < _MOST_COST else []


def _fiedler_vector(affinities: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the (n,) Fiedler vector of a graph with (n, n) affinities, by inverse iteration.

    That is the second eigenvector of its normalised Laplacian. The patches' (n, 2) `positions` give the first guess.
    """
    degrees = affinities.sum(axis=1, dtype=float)
    inverse = np.linalg.inv(np.diag(1.001 * degrees) - affinities)  # the Laplacian alone is singular
    mode = positions @ (1.0, 0.618)  # a ramp along both axes
    for _ in range(_ITERATIONS):  # subtracting the mean removes the first eigenvector, which is constant
        mode = inverse @ (degrees * (mode - np.average(mode, weights=degrees)))
    return mode
