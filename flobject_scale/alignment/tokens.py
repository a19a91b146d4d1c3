"""SIFT Flow's energy and solver on a transformer's patch tokens, which match like parts of different things."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.alignment.affine import fit_affine, mapped, stretch
from flobject_scale.alignment.propagation import best_labels, padded
from flobject_scale.settings import Align
from flobject_scale.vision.flow import interpolated, pixel_grid
from flobject_scale.vision.tokens import Tokens, stretched, unit

_CENTRING = 0.5  # the share of a picture's mean token that is taken off
_COST_OF_COSINE = 20_000  # puts the data term on the scale of SIFT's, so that one set of weights serves both
_PIXELS_A_PATCH = 8  # for the cost of displacement
_HUB_WEIGHT = 0.5  # the share of a patch's best similarity that all matches with it lose
_MUTUAL_SCALE = 0.1  # the cosine by which a rival must be better for a patch's data term to fall to 1 / e
_TOLERANCE = 0.1  # of a side, for the affine map's inliers
_REACH = 0.6  # of a side: the radius of the search window
_OUTSIDE_SIGMAS = 1.0  # a match outside the second picture is so much better than a patch's mean match
_ROUNDS = 4
_TEMPERATURE = 0.03  # of the soft argmax between patches, in cosine
_SMOOTHING_PATCHES = 1.5
_DISCONTINUITY_PATCHES = 1.5  # flows that differ by more belong to different things
_NEAR_PATCHES = 2.0
_UNRELATED, _ALIKE = 0.15, 0.55  # the cosines at which confidence is 0 and 1


@dataclass(frozen=True)
class PatchMatches:
    """Where each patch of one picture lies in another. Coordinates are in patches, with whole numbers at centres."""

    affine: np.ndarray  # 3 x 3: the one map that fits the most matches
    offsets: np.ndarray  # (rows, columns, 2) float32: patch p matches affine(p + offset)
    similarity: np.ndarray  # (rows, columns) float32: each patch's cosine with its match; 0 outside the second picture
    confidence: np.ndarray  # (rows, columns) float32, from 0 to 1
    second_shape: tuple[int, ...]  # its rows and columns

    @property
    def agreement(self) -> np.ndarray:
        """Each patch's confidence, less as its match lies further from where the affine map puts it."""
        nearness = np.exp(-np.square(self.offsets).sum(axis=2, dtype=float) / (2 * _NEAR_PATCHES**2))
        return self.confidence * nearness

    def positions(self, first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> np.ndarray:
        """Return each pixel's (x, y) in the second picture, for pictures of any sizes, as (height, width, 2) float32.

        Offsets are interpolated between patches, except across a discontinuity.
        """
        height, width = first_shape[:2]
        offsets = cv2.resize(self.offsets, (width, height), interpolation=cv2.INTER_LINEAR)
        nearest = cv2.resize(self.offsets, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        is_discontinuous = cv2.magnitude(*cv2.split(offsets - nearest)) > _DISCONTINUITY_PATCHES / 2
        cv2.copyTo(nearest, is_discontinuous.view(np.uint8), offsets)
        in_patches = mapped(stretch(first_shape, self.offsets.shape), pixel_grid(height, width))
        return mapped(stretch(self.second_shape, second_shape) @ self.affine, in_patches + offsets)


def token_flow(first: Tokens, second: Tokens, weights: Align = Align()) -> PatchMatches:  # noqa: B008
    """Match each patch of one picture to a place in another, which may differ in shape and scale.

    An affine map is fitted to the mutual nearest neighbours. SIFT Flow's energy then applies to the offsets from that
    map, so a change of scale costs no smoothness.
    """
    shape = first.grid.shape[:2]
    second_shape = second.grid.shape[:2]
    depth = first.grid.shape[2]
    # Each row is a patch of the second picture, and each column one of the first.
    cosines = second.distinct(_CENTRING).reshape(-1, depth) @ first.distinct(_CENTRING).reshape(-1, depth).T
    best_of_second = cosines.max(axis=1)
    nearest = cosines.argmax(axis=0)
    # This is 1 if a patch's nearest neighbour has it for its own, and small if another patch suits that one better.
    mutuality = np.exp((cosines.max(axis=0) - best_of_second[nearest]) / _MUTUAL_SCALE)
    affine = _dominant_affine(cosines, nearest, mutuality == 1, shape, second_shape)

    # Some patches, called hubs, are near to very many others.
    scores = cosines - _HUB_WEIGHT * best_of_second[:, None]
    radius = max(round(_REACH * np.sqrt(shape[0] * shape[1])), 2)
    windows = _windows(scores.reshape(*second_shape, *shape), affine, radius)
    offsets = _solve(windows, mutuality.reshape(shape), weights)

    grid = pixel_grid(*shape)
    similarity, rivals = _similarities(cosines, mapped(affine, grid + offsets), second_shape)
    is_alike = np.clip((similarity - _UNRELATED) / (_ALIKE - _UNRELATED), 0, 1)
    is_unrivalled = np.exp((similarity - rivals) / (2 * _MUTUAL_SCALE))
    confidence = is_alike * is_unrivalled
    offsets = _between_patches(windows, offsets)
    if weights.smoothness:
        offsets = _smoothed(offsets, confidence)
    return PatchMatches(affine, offsets, similarity, confidence, second_shape)


def unaligned_similarity(first: Tokens, second: Tokens) -> np.ndarray:
    """Return the (rows, columns) `similarity` that stretching the second picture over the first would give."""
    rows, columns, _ = first.grid.shape
    return np.sum(first.distinct(_CENTRING) * unit(stretched(second.distinct(_CENTRING), rows, columns)), axis=2)


def _dominant_affine(
    cosines: np.ndarray,
    nearest: np.ndarray,
    is_mutual: np.ndarray,
    shape: tuple[int, ...],
    second_shape: tuple[int, ...],
) -> np.ndarray:
    """Fit an affine map to the patches that are each other's `nearest`, with more weight on the closer pairs."""
    sources = np.flatnonzero(is_mutual)
    targets = nearest[sources]
    return fit_affine(
        pixel_grid(*shape).reshape(-1, 2)[sources],
        pixel_grid(*second_shape).reshape(-1, 2)[targets],
        weights=np.square(np.maximum(cosines[targets, sources], 0.01), dtype=float),
        tolerance=_TOLERANCE * np.sqrt(shape[0] * shape[1]),
    )


def _windows(scores: np.ndarray, affine: np.ndarray, radius: int) -> np.ndarray:
    """Return each patch's scores for the offsets within a radius, as (rows, columns, side, side), by dy and then dx.

    `scores` is (second's rows, second's columns, rows, columns). It is interpolated at affine(patch + offset).
    """
    second_rows, second_columns, rows, columns = scores.shape
    places = mapped(affine, pixel_grid(rows + 2 * radius, columns + 2 * radius) - radius)
    last = (second_columns - 1, second_rows - 1)
    is_inside = np.all((places > -0.6) & (places < np.add(last, 0.6)), axis=2)
    inside = places[is_inside].clip(0, last).astype(np.float32)

    resampled = np.empty((*places.shape[:2], rows, columns), np.float32)
    resampled[~is_inside] = scores.mean(axis=(0, 1)) + _OUTSIDE_SIGMAS * scores.std(axis=(0, 1))
    resampled[is_inside] = interpolated(scores, inside)
    side = 2 * radius + 1
    # Of all windows in each patch's scores, take the one that is centred on that patch.
    return np.einsum("yxyxij->yxij", sliding_window_view(resampled, (side, side), axis=(0, 1))).copy()


def _solve(windows: np.ndarray, mutuality: np.ndarray, weights: Align) -> np.ndarray:
    """Return the (rows, columns, 2) whole offsets of least energy. Low mutuality weakens a patch's data term."""
    rows, columns, _, _ = windows.shape
    scores = windows.reshape(rows, columns, -1)
    data = (scores.max(axis=2, keepdims=True) - scores) * (_COST_OF_COSINE * mutuality[..., None])
    costs = np.zeros((padded(rows), scores.shape[2], padded(columns)), np.uint16)
    costs[:rows, :, :columns] = data.astype(np.uint16).swapaxes(1, 2)
    centres = np.zeros((rows, columns, 2), np.int32)
    displacement = weights.displacement * _PIXELS_A_PATCH
    return best_labels(costs, centres, weights.smoothness, weights.smoothness_cap, displacement, _ROUNDS)


def _similarities(
    cosines: np.ndarray, matches: np.ndarray, second_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each patch's cosine with its match, and the best cosine that either of the two has with any patch.

    `matches` is (rows, columns, 2), and both results (rows, columns). A match outside has a cosine of 0.
    """
    x, y = np.rint(matches).astype(int).reshape(-1, 2).T
    is_inside = (x >= 0) & (x < second_shape[1]) & (y >= 0) & (y < second_shape[0])
    targets = np.ravel_multi_index((y, x), second_shape, mode="clip")
    similarity = cosines[targets, np.arange(len(targets))] * is_inside
    rivals = np.maximum(np.maximum(cosines.max(axis=0), cosines.max(axis=1)[targets]), 0)
    return similarity.reshape(matches.shape[:2]), rivals.reshape(matches.shape[:2])


def _between_patches(windows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Refine (rows, columns, 2) whole offsets by a soft argmax over the 3 x 3 scores around each."""
    rows, columns, side, _ = windows.shape
    steps = pixel_grid(3, 3).reshape(-1, 2).astype(int) - 1
    candidates = (offsets[:, :, None] + steps).clip(-(side // 2), side // 2)
    labels = (candidates + side // 2) @ (1, side)
    scores = np.take_along_axis(windows.reshape(rows, columns, -1), labels, axis=2)
    odds = np.exp((scores - scores.max(axis=2, keepdims=True)) / _TEMPERATURE - np.square(steps).sum(axis=1) / 2)
    return (np.einsum("yxk,yxkd->yxd", odds, candidates) / odds.sum(axis=2, keepdims=True)).astype(np.float32)


def _smoothed(offsets: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Replace each of (rows, columns, 2) offsets by a local affine fit to its confident neighbours with a like offset.

    This is moving least squares. It removes the steps that an L1 penalty leaves, and keeps the discontinuities.
    """
    reach = round(2 * _SMOOTHING_PATCHES)
    side = 2 * reach + 1
    steps = pixel_grid(side, side).reshape(-1, 2) - reach
    margins = ((reach, reach), (reach, reach))
    neighbours = sliding_window_view(np.pad(offsets, (*margins, (0, 0))), (side, side), axis=(0, 1))
    neighbours = neighbours.reshape(-1, 2, side * side)
    trust = sliding_window_view(np.pad(confidence + 0.01, margins), (side, side)).reshape(-1, side * side)
    differences = np.square(neighbours - offsets.reshape(-1, 2, 1)).sum(axis=1) / _DISCONTINUITY_PATCHES**2
    distances = np.square(steps).sum(axis=1) / _SMOOTHING_PATCHES**2
    weights = trust * np.exp(-np.minimum(differences + distances, 60) / 2)
    weights /= weights.sum(axis=1, keepdims=True)

    design = np.column_stack([np.ones(len(steps)), steps]).astype(np.float32)
    weighted = weights[:, None] * design.T
    ridge = np.diag([0, 0.5, 0.5]).astype(np.float32)  # on the slopes
    fits = np.linalg.solve(weighted @ design + ridge, weighted @ neighbours.swapaxes(1, 2))
    return np.ascontiguousarray(fits[:, 0]).reshape(offsets.shape)
