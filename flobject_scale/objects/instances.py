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


def split_region(region: np.ndarray, descriptors: np.ndarray) -> list[np.ndarray]:
    """Split a (height, width) mask into a mask for each object in it.

    `descriptors` are (rows, columns, d) unit vectors over the same picture.
    """
    cover = cv2.resize(region.astype(np.float32), descriptors.shape[1::-1], interpolation=cv2.INTER_AREA)
    places = np.argwhere(cover > 0.3)
    groups = list(_cut_recursively(places, descriptors[tuple(places.T)]))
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
    parts = (region & (owners == number) & (strongest > 0) for number in range(len(groups)))
    return [part for part in parts if part.any()]


def _cut_recursively(places: np.ndarray, descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Divide patches by cheap cuts for as long as there are any, and yield each group's places.

    `places` are (n, 2) rows and columns, and `descriptors` are (n, d).
    """
    sides = _cheap_cut(places, descriptors)
    if not sides:
        yield places
    for side in sides:
        yield from _cut_recursively(places[side], descriptors[side])


def _cheap_cut(places: np.ndarray, descriptors: np.ndarray) -> list[np.ndarray]:
    """Return the patches' numbers on the two sides of the best normalised cut, or nothing if it costs too much."""
    count = len(places)
    least = max(_LEAST_PATCHES, int(_LEAST_SHARE * count))
    if count < 2 * least:
        return []
    squared_distances = sum(np.square(np.subtract.outer(axis, axis)) for axis in places.T.astype(np.float32))
    exponents = _SHARPNESS * (descriptors @ descriptors.T - 1) - squared_distances / (2 * _REACH**2 * count)
    affinities = np.exp(np.maximum(exponents, -12))
    np.fill_diagonal(affinities, 0)

    # Try each cut along the Fiedler vector. Entry i is for the cut after the first i + 1 patches.
    order = np.argsort(_fiedler_vector(affinities, places))
    affinities = affinities[np.ix_(order, order)]
    volumes = np.cumsum(affinities.sum(axis=1))
    cut_weights = volumes - 2 * np.cumsum(np.tril(affinities).sum(axis=1))
    allowed = slice(least - 1, count - least)
    costs = cut_weights[allowed] * (1 / volumes[allowed] + 1 / (volumes[-1] - volumes[allowed]))
    return np.split(order, [least + costs.argmin()]) if costs.min() < _MOST_COST else []


def _fiedler_vector(affinities: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the (n,) slowest mode of a random walk on (n, n) affinities, by inverse iteration."""
    degrees = affinities.sum(axis=1, dtype=float)
    inverse = np.linalg.inv(np.diag(1.001 * degrees) - affinities)  # the Laplacian alone is singular
    mode = places @ (1.0, 0.618)  # a ramp along both axes
    for _ in range(_ITERATIONS):
        mode = inverse @ (degrees * (mode - np.average(mode, weights=degrees)))
    return mode
