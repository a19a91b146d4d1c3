"""The segmentation head: a linear scorer of patch tokens. Its only labels come from FLDA and the frames' motion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.objects.figure import figure_log_odds, on_patches
from flobject_scale.vision.linear_head import head_features, head_scores
from flobject_scale.vision.tokens import Tokens

_MOTION_SHARE = 0.3  # of a patch's seed score; the rest is its words' objectness
_MOVING_SPEED = 0.75
_BACKGROUND_STEP = 4  # one background patch in this many is used, with the weight of them all
_RIDGE = 4e-3
_LEAST_FIGURE = 0.1  # of a patch, above which it is always used


class RidgeStatistics(NamedTuple):
    """The normal equations of a weighted regression of patches' targets y on their features X. They add over frames."""

    gram: np.ndarray  # (f, f): X'X
    moments: np.ndarray  # (f,): X'y

    @classmethod
    def of(cls, frames: Iterable[tuple[Tokens, np.ndarray, float]]) -> Self:
        """Sum the normal equations over frames, each given as its tokens, its (rows, columns) targets and its weight.

        Background patches are plentiful, so only one in a few is used, with the weight of them all.
        """
        weighted_rows = []
        for tokens, targets, frame_weight in frames:
            is_figure = targets.ravel() > _LEAST_FIGURE
            is_used = is_figure | (np.arange(targets.size) % _BACKGROUND_STEP == 0)
            patch_weights = np.where(is_figure, 1, _BACKGROUND_STEP) * frame_weight / targets.size
            rows = np.column_stack([*head_features(tokens), targets.ravel()])
            weighted_rows.append((rows * np.sqrt(patch_weights, dtype=np.float32)[:, None])[is_used])
        design = np.concatenate(weighted_rows)  # X, with y as its last column
        products = design.T @ design
        return cls(products[:-1, :-1], products[:-1, -1])


@dataclass(frozen=True)
class Head:
    """Scores each patch by a dot product with its features."""

    weights: np.ndarray  # (f,) float32

    @classmethod
    def learn(cls, statistics: Sequence[RidgeStatistics]) -> Self:
        """Fit a head by ridge regression, and scale it so that the training objects score 1 on average."""
        gram = np.sum([part.gram for part in statistics], axis=0, dtype=float)
        moments = np.sum([part.moments for part in statistics], axis=0, dtype=float)
        # The last feature is 1, so its entries are the total weight of all patches, and of the objects' patches.
        total_weight = gram[-1, -1]
        object_weight = moments[-1]
        weights = np.linalg.solve(gram + _RIDGE * total_weight * np.eye(len(gram)), moments)
        # `weights @ moments` is the sum of the objects' patches' scores.
        return cls((weights * object_weight / max(weights @ moments, 1e-12)).astype(np.float32))

    def scores(self, tokens: Tokens) -> np.ndarray:
        """Return (rows, columns) scores: about 1 on objects, and 0 elsewhere."""
        return head_scores(self.weights, tokens)


def targets_for(picture: np.ndarray, tokens: Tokens, objectness: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return a frame's training targets: the share of each patch that is figure, as (rows, columns).

    `objectness` is (h, w), from the frame's words, and `motion` is (h, w, 2). Both are on the flow's grid.
    """
    seeds = tokens.shared(on_patches((1 - _MOTION_SHARE) * objectness + _MOTION_SHARE * has_moved(motion), tokens))
    figure = figure_log_odds(seeds, picture) > 0
    return cv2.resize(figure.astype(np.float32), seeds.shape[::-1], interpolation=cv2.INTER_AREA)


def has_moved(motion: np.ndarray) -> np.ndarray:
    """Tell for each cell of (h, w, 2) independent motion whether it moved."""
    return np.linalg.norm(motion, axis=2) > _MOVING_SPEED
