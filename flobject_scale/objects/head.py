"""A linear head on a picture's tokens. FLDA and the frames' own motion teach it, and it has no other labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.objects.figure import figure_of, on_patches
from flobject_scale.vision.tokens import Tokens, unit

_MOTION_SHARE = 0.3  # of a seed; the rest is its words' objectness
_MOVING_SPEED = 0.75
_KEY_WEIGHT = 0.7
_GROUND_STEP = 4  # one in so many patches of the background stands for them all
_RIDGE = 4e-3


class Lesson(NamedTuple):
    """The normal equations of some frames."""

    gram: np.ndarray
    moments: np.ndarray

    @classmethod
    def of(cls, frames: Iterable[tuple[Tokens, np.ndarray, float]]) -> Self:
        """Sum frames, each given as its tokens, its patches' targets and its weight."""
        rows = []
        for tokens, targets, weight in frames:
            is_figure = targets.ravel() > 0.1
            chosen = is_figure | (np.arange(targets.size) % _GROUND_STEP == 0)
            roots = np.sqrt(np.where(is_figure, 1, _GROUND_STEP) * weight / targets.size, dtype=np.float32)
            rows.append((np.column_stack([_features(tokens), targets.ravel()]) * roots[:, None])[chosen])
        design = np.concatenate(rows)
        products = design.T @ design
        return cls(products[:-1, :-1], products[:-1, -1])


@dataclass(frozen=True)
class Head:
    weights: np.ndarray

    @classmethod
    def learn(cls, lessons: Sequence[Lesson]) -> Self:
        """Fit it by ridge regression, and scale it so that the objects that it was taught score 1 on average."""
        gram, moments = (np.sum(parts, axis=0, dtype=float) for parts in zip(*lessons, strict=True))
        weights = np.linalg.solve(gram + _RIDGE * gram[-1, -1] * np.eye(len(gram)), moments)
        return cls((weights * moments[-1] / max(weights @ moments, 1e-12)).astype(np.float32))

    def scores(self, tokens: Tokens) -> np.ndarray:
        return (_features(tokens) @ self.weights).reshape(tokens.grid.shape[:2])


def targets_for(picture: np.ndarray, tokens: Tokens, objectness: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return the share of each patch that is an object's, going by its words' objectness and its motion."""
    moved = np.linalg.norm(motion, axis=2) > _MOVING_SPEED
    seeds = tokens.shared(on_patches((1 - _MOTION_SHARE) * objectness + _MOTION_SHARE * moved, tokens))
    return cv2.resize(
        (figure_of(seeds, picture) > 0).astype(np.float32), seeds.shape[::-1], interpolation=cv2.INTER_AREA
    )


def _features(tokens: Tokens) -> np.ndarray:
    """Return how each patch differs from its picture, its likeness to the whole, and last a 1. Not where it is."""
    assert tokens.keys is not None
    patches, keys = (unit(grid.reshape(-1, grid.shape[2])) for grid in (tokens.grid, tokens.keys))
    mean, whole = patches.mean(axis=0), unit(tokens.whole)
    centred, likeness = patches - mean, patches @ whole
    relative = (likeness - likeness.mean()) / (5 * likeness.std() + 1e-6)
    cues = likeness, relative, unit(centred) @ whole, patches @ unit(mean), np.ones_like(likeness)
    return np.column_stack([centred, _KEY_WEIGHT * keys, *cues])
