"""Finding one example of an object again, on other pictures' patch tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.vision.picture import Box
from flobject_scale.vision.tokens import Tokens, unit

_LEAST_BACKGROUND = 10  # patches; with no more than this, the background is ignored
_FOREGROUND_WEIGHT = 0.25  # of the heaviest patch's, from which a patch counts as a part of the object
_RIDGE = 0.01
_BEST_PATCHES = 8  # whose mean gives a picture its score
_EXPANSION_PICTURES = 2  # the best ones, which together count as much as the exemplar does
_EDGE_LEVEL = 0.52  # of the way from a picture's background score to its peak, at which an object ends
_BLEED = 0.45  # patches by which an object's tokens reach past its edge
_UPSAMPLING = 4  # of a grid of scores, before a box is read from it
_NEAREST_PATCHES = 2  # of the exemplar, that a picture's patch is compared with
_BACKGROUND_WEIGHT = 0.5  # of a patch's likeness to the exemplar's background, against that to the object
_NEAREST_BACKGROUND = 3  # patches outside a box, that one inside it is compared with
_LEAST_DISTINCTNESS = 0.02
_BACKGROUND_QUANTILE = 0.2  # of a picture's scores
_PEAK_BLUR = 0.7  # patches


class Exemplar(NamedTuple):
    """The object that a query shows. All of its vectors have unit length."""

    embedding: np.ndarray  # (d,): the weighted mean of its patches
    foreground: np.ndarray  # (n, d): the patches that are surely on it
    background: np.ndarray  # (m, d): the patches of its picture that are not on it at all

    @classmethod
    def of(cls, tokens: Tokens, cover: np.ndarray) -> Self:
        """Return the object whose box or mask covers these (rows, columns) shares of the patches."""
        patches = _flat_patches(tokens)
        weights = figure_weights(patches, cover.ravel())
        is_foreground = weights > _FOREGROUND_WEIGHT * weights.max()
        return cls(unit(weights @ patches), patches[is_foreground], patches[weights == 0])


class ExemplarLda:
    """Scores and locates an exemplar in some pictures, by linear discriminant analysis (Hariharan et al., 2012).

    The negatives are all patches of those pictures. `scores` has a score for each picture: about 1 for the exemplar
    itself, and 0 for an average patch.
    """

    def __init__(self, exemplar: Exemplar, pictures: Sequence[Tokens]) -> None:
        """Fit the discriminant between the exemplar and the pictures' patches, and score each picture."""
        self._exemplar = exemplar
        self._pictures = pictures
        by_picture = [_flat_patches(tokens) for tokens in pictures]
        self._mean = np.concatenate(by_picture).mean(axis=0)
        second_moments = sum(patches.T @ patches for patches in by_picture) / sum(map(len, by_picture))
        covariance = second_moments - np.outer(self._mean, self._mean)
        covariance += _RIDGE * np.eye(len(covariance), dtype=np.float32)

        positive = exemplar.embedding
        for _ in range(2):  # the second round is a query expansion by the best pictures of the first
            weights = np.linalg.solve(covariance, positive - self._mean)
            # Scale the weights so that `positive` scores 1. A picture is scored by the sum of its best patches.
            self._weights = weights / max(weights @ (positive - self._mean), 1e-6)
            pooled = unit(np.array([_sum_of_best(patches, weights) for patches in by_picture]))
            self.scores = (pooled - self._mean) @ self._weights
            best_pictures = np.argsort(-self.scores)[:_EXPANSION_PICTURES]
            positive = unit(_EXPANSION_PICTURES * positive + pooled[best_pictures].sum(axis=0))

    def box_in(self, picture_number: int) -> Box:
        """Return the box of the object in one of the pictures, around the patches that score highest."""
        tokens = self._pictures[picture_number]
        patches = _flat_patches(tokens) - self._mean
        # The discriminant alone would box only the most typical bit of the object, such as a dog's head. A patch also
        # scores for resembling any few patches of the exemplar, and loses for resembling the exemplar's background.
        to_foreground = unit(patches) @ unit(self._exemplar.foreground - self._mean).T
        similarity = _top_mean(to_foreground, _NEAREST_PATCHES)
        if len(self._exemplar.background) > _LEAST_BACKGROUND:
            to_background = unit(patches) @ unit(self._exemplar.background - self._mean).T
            similarity -= _BACKGROUND_WEIGHT * _top_mean(to_background, _NEAREST_PATCHES)
        scores = _rescaled(similarity) + _rescaled(patches @ self._weights)
        box, _ = next(peaks(scores.reshape(tokens.grid.shape[:2])))
        return box


def figure_weights(patches: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Return (n,) weights for how much each of (n, d) patches belongs to the object in a box.

    `cover` is each patch's share inside the box. A patch that resembles those outside it counts for little.
    """
    background = patches[cover == 0]
    if len(background) <= _LEAST_BACKGROUND:
        return cover**2
    distinctness = (1 - _top_mean(patches @ background.T, _NEAREST_BACKGROUND)).clip(_LEAST_DISTINCTNESS)
    return cover**2 * distinctness**2


def cover_of(box: Box, grid: tuple[int, ...]) -> np.ndarray:
    """Return the share of each patch that lies in a box, for a grid of shape (rows, columns, ...)."""

    def along(start: float, stop: float, count: int) -> np.ndarray:
        return np.diff(np.arange(count + 1).clip(start * count, stop * count))

    return np.outer(along(box.top, box.bottom, grid[0]), along(box.left, box.right, grid[1])).astype(np.float32)


def peaks(scores: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the boxes of the high regions of (rows, columns) scores, strongest first and without end.

    Each comes with the scores that it was found in, from which the earlier regions have been erased.
    """
    background = np.quantile(scores, _BACKGROUND_QUANTILE)
    while True:
        peak = cv2.GaussianBlur(scores, (0, 0), _PEAK_BLUR).max()
        fine = cv2.resize(scores, None, fx=_UPSAMPLING, fy=_UPSAMPLING)
        is_high = fine >= min(background + _EDGE_LEVEL * (peak - background), fine.max())
        _, regions, stats, _ = cv2.connectedComponentsWithStats(is_high.view(np.uint8), connectivity=4)
        # Heights are cubed, so that a small, high region beats a wide, low one.
        strengths = np.bincount(regions.ravel(), ((fine - fine.min()) ** 3).ravel())
        best = 1 + strengths[1:].argmax()  # region 0 is all that is not high
        yield _inset_box(stats[best, :2], stats[best, 2:4], fine.shape[::-1]), scores
        # Lower that region and the patches next to it to the background's level.
        covered = cv2.resize((regions == best).astype(np.float32), scores.shape[::-1], interpolation=cv2.INTER_AREA)
        scores = np.where(cv2.dilate(covered, None) > 0, np.minimum(scores, background), scores)


def _inset_box(start: np.ndarray, size: np.ndarray, grid_size: tuple[int, ...]) -> Box:
    """Return a region's box as fractions, a little smaller than the region, as scores spill over an object's edge.

    A side at the picture's edge stays there. All arguments are (x, y), in cells of the upsampled grid of scores.
    """
    inset = np.minimum(_BLEED * _UPSAMPLING, size / 4)
    top_left = start + inset * (start > 0)
    bottom_right = start + size - inset * (start + size < grid_size)
    return Box(*np.divide((top_left, bottom_right), grid_size).ravel().tolist())


def _flat_patches(tokens: Tokens) -> np.ndarray:
    return tokens.patches().reshape(-1, tokens.grid.shape[2])


def _sum_of_best(patches: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum of those of (n, d) patches that a discriminant scores highest."""
    return patches[np.argsort(patches @ weights)[-_BEST_PATCHES:]].sum(axis=0)


def _top_mean(cosines: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of each row's `count` largest entries."""
    return np.sort(cosines, axis=1)[:, -count:].mean(axis=1)


def _rescaled(values: np.ndarray) -> np.ndarray:
    """Map the mean to 0 and the maximum to 1."""
    return (values - values.mean()) / (values.max() - values.mean() + 1e-9)
