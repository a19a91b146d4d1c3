"""Taking touching objects apart, by normalised cuts (Shi and Malik, 2000) among the patches of a connected region."""

from collections.abc import Iterator

import cv2
import numpy as np

_SHARPNESS = 6.0  # with which two patches' bond falls with their cosine
_REACH = 0.1  # of a bond, as a share of the region's side
_MOST_COST = 0.05  # of a cut that is made
_LEAST_SHARE, _LEAST_PATCHES = 0.1, 4  # on either side of it
_ITERATIONS = 6


def parts_of(region: np.ndarray, descriptors: np.ndarray) -> list[np.ndarray]:
    """Return the masks that a region's falls into. `descriptors` is a grid of unit vectors over the same picture."""
    covered = cv2.resize(region.astype(np.float32), descriptors.shape[1::-1], interpolation=cv2.INTER_AREA)
    places = np.argwhere(covered > 0.3)
    groups = list(_groups(places, descriptors[tuple(places.T)]))
    if len(groups) < 2:
        return [region]
    best, owners = np.zeros(region.shape, np.float32), np.zeros(region.shape, np.uint8)
    for number, group in enumerate(groups):
        members = np.zeros(covered.shape, np.float32)
        members[tuple(group.T)] = 1
        claims = cv2.resize(cv2.GaussianBlur(members, (9, 9), 0.8), region.shape[::-1])
        owners[claims > best] = number
        best = np.maximum(best, claims)
    return [part for number in range(len(groups)) if (part := region & (owners == number) & (best > 0)).any()]


def _groups(places: np.ndarray, descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the places of each group of patches that no cheap cut divides."""
    count, least = len(places), max(_LEAST_PATCHES, int(_LEAST_SHARE * len(places)))
    if count >= 2 * least:
        distances = sum(np.square(np.subtract.outer(axis, axis)) for axis in places.T.astype(np.float32))
        exponents = _SHARPNESS * (descriptors @ descriptors.T - 1) - distances / (2 * _REACH**2 * count)
        bonds = np.exp(np.maximum(exponents, -12))
        np.fill_diagonal(bonds, 0)
        order = np.argsort(_fiedler(bonds, places))
        bonds = bonds[np.ix_(order, order)]
        volumes = np.cumsum(bonds.sum(axis=1))
        crossing = volumes - 2 * np.cumsum(np.tril(bonds).sum(axis=1))
        cuts = slice(least - 1, count - least)
        costs = crossing[cuts] * (1 / volumes[cuts] + 1 / (volumes[-1] - volumes[cuts]))
        if costs.min() < _MOST_COST:
            for side in np.split(order, [least + costs.argmin()]):
                yield from _groups(places[side], descriptors[side])
            return
    yield places


def _fiedler(bonds: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the slowest mode of a random walk on the bonds, by inverse iteration from the ramps along both axes."""
    degrees = bonds.sum(axis=1, dtype=float)
    inverse = np.linalg.inv(np.diag(1.001 * degrees) - bonds)
    mode = places @ (1.0, 0.618)
    for _ in range(_ITERATIONS):
        mode = inverse @ (degrees * (mode - np.average(mode, weights=degrees)))
    return mode
