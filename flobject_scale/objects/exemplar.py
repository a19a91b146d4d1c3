"""Finding one example of an object again, on other pictures' patch tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.vision.picture import Box
from flobject_scale.vision.tokens import Tokens, unit

_LEAST_GROUND = 10  # patches
_PART_WEIGHT = 0.25  # of the heaviest patch's, from which a patch counts as a part of the object
_RIDGE = 0.01
_BEST_PATCHES = 8  # that speak for a picture
_EXPANDING = 2  # best pictures, which together count as much as the example does
_LEVEL = 0.52  # from a picture's ground to its peak, at which an object ends
_BLEED = 0.45  # patches by which an object's tokens reach past its edge
_FINER = 4


class Exemplar(NamedTuple):
    """An object in its picture. All are unit vectors."""

    embedding: np.ndarray
    parts: np.ndarray
    ground: np.ndarray

    @classmethod
    def of(cls, tokens: Tokens, cover: np.ndarray) -> Self:
        """Return the object that covers those shares of the patches."""
        patches = _flat(tokens)
        weights = figure_weights(patches, cover.ravel())
        return cls(unit(weights @ patches), patches[weights > _PART_WEIGHT * weights.max()], patches[weights == 0])


class ExemplarLda:
    """A linear discriminant between an exemplar and all the patches of some pictures (Hariharan et al., 2012)."""

    def __init__(self, exemplar: Exemplar, pictures: Sequence[Tokens]) -> None:
        self._exemplar, self._pictures = exemplar, pictures
        patches = list(map(_flat, pictures))
        count, self._mean = sum(map(len, patches)), np.concatenate(patches).mean(axis=0)
        spread = sum(each.T @ each for each in patches) / count - np.outer(self._mean, self._mean)
        spread += _RIDGE * np.eye(len(spread), dtype=np.float32)
        embedding = exemplar.embedding
        for _ in range(2):  # the second time, with the best pictures as further examples
            weights = np.linalg.solve(spread, embedding - self._mean)
            self._weights = weights / max(weights @ (embedding - self._mean), 1e-6)
            best = unit(np.array([each[np.argsort(each @ weights)[-_BEST_PATCHES:]].sum(axis=0) for each in patches]))
            self.scores = (best - self._mean) @ self._weights  # about 1 for the example, and 0 for any patch
            embedding = unit(_EXPANDING * embedding + best[np.argsort(-self.scores)[:_EXPANDING]].sum(axis=0))

    def box_in(self, number: int) -> Box:
        """Return where the object is in one of the pictures."""
        tokens, (_, parts, ground) = self._pictures[number], self._exemplar
        patches = _flat(tokens) - self._mean
        # The discriminant favours the object's most typical part. Each part's nearest neighbours bring in the others.
        likeness = _best_mean(unit(patches) @ unit(parts - self._mean).T, 2)
        if len(ground) > _LEAST_GROUND:
            likeness -= _best_mean(unit(patches) @ unit(ground - self._mean).T, 2) / 2
        scores = _relative(likeness) + _relative(patches @ self._weights)
        return next(peaks(scores.reshape(tokens.grid.shape[:2])))[0]


def figure_weights(patches: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Return how much each patch is an object's, from its share inside a box. What is like the rest counts little."""
    ground = patches[cover == 0]
    return cover**2 * ((1 - _best_mean(patches @ ground.T, 3)).clip(0.02) ** 2 if len(ground) > _LEAST_GROUND else 1)


def cover_of(box: Box, grid: tuple[int, ...]) -> np.ndarray:
    """Return the share of each patch that lies in a box."""

    def along(start: float, stop: float, count: int) -> np.ndarray:
        return np.diff(np.arange(count + 1).clip(start * count, stop * count))

    return np.outer(along(box.top, box.bottom, grid[0]), along(box.left, box.right, grid[1])).astype(np.float32)


def peaks(scores: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the box of a grid's strongest region, again and again, with the grid from which the earlier are erased."""
    ground = np.quantile(scores, 0.2)
    while True:
        peak, fine = cv2.GaussianBlur(scores, (0, 0), 0.7).max(), cv2.resize(scores, None, fx=_FINER, fy=_FINER)
        is_in = fine >= min(ground + _LEVEL * (peak - ground), fine.max())
        _, regions, stats, _ = cv2.connectedComponentsWithStats(is_in.view(np.uint8), connectivity=4)
        best = 1 + np.bincount(regions.ravel(), ((fine - fine.min()) ** 3).ravel())[1:].argmax()
        (start, size), whole = np.split(stats[best, :4], 2), fine.shape[::-1]
        inset = np.minimum(_BLEED * _FINER, size / 4)
        corners = start + inset * (start > 0), start + size - inset * (start + size < whole)
        yield Box(*np.divide(corners, whole).ravel().tolist()), scores
        covered = cv2.resize((regions == best).astype(np.float32), scores.shape[::-1], interpolation=cv2.INTER_AREA)
        scores = np.where(cv2.dilate(covered, None) > 0, np.minimum(scores, ground), scores)


def _flat(tokens: Tokens) -> np.ndarray:
    return tokens.patches().reshape(-1, tokens.grid.shape[2])


def _best_mean(cosines: np.ndarray, count: int) -> np.ndarray:
    return np.sort(cosines, axis=1)[:, -count:].mean(axis=1)


def _relative(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.max() - values.mean() + 1e-9)
