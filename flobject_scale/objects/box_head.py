"""The box head: a small convolutional network in which every patch predicts the box of the object that it is on.

It is a dense detector in the manner of FCOS (Tian et al., 2019). `box_learning.py` trains it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit

from flobject_scale.objects.figure import completed
from flobject_scale.objects.head import Head
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.tokens import SPREAD, Tokens, unit

DILATIONS = (1, 2, 4)  # of the residual 3 x 3 convolutions
OUTPUTS = 5  # a score's log odds, and the logs of the distances to the box's left, top, right and bottom
LEAST_SCORE = 0.05
_FIGURE_LEVELS = (0.0, 0.3)  # margins, above which patches are joined into regions
FIGURE_CUES = 2 + 4 * len(_FIGURE_LEVELS)
_TOKEN_SCALE = 0.2 / SPREAD  # keeps the tokens' many inputs from drowning the few cues
_CENTRING = 0.5  # the share of the picture's mean token that is subtracted
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # from a patch to its box's left, top, right and bottom
_MOST_LOG_DISTANCE = 5.0
_LEAST_SIDE = 0.25  # patches
_MOST_CANDIDATES = 400  # patches that take part in non-maximum suppression
_MOST_BOXES = 100
_SAME_OBJECT = 0.45  # the IoU from which a box is suppressed by a better one
_VOTING_IOU = 0.6  # and from which it is averaged into that one


class Inputs(NamedTuple):
    """What the network sees of a picture. The tokens stay in bytes, since training holds many pictures."""

    grid: np.ndarray  # (rows, columns, d) int8
    mean: np.ndarray  # (d,) float32: the mean token
    cues: np.ndarray  # (rows, columns, c) float32, of which the last `FIGURE_CUES` may come from a segmentation head

    @classmethod
    def of(cls, tokens: Tokens, head: Head | None) -> Self:
        """Compute the cues: each patch's likeness to the whole picture, its place, and its figure by any `head`."""
        patches = tokens.patches()
        rows, columns = patches.shape[:2]
        class_cosines = patches @ unit(tokens.whole)
        y, x = np.indices((rows, columns))
        cues = [  # each is scaled to about unit variance
            4 * class_cosines,
            (class_cosines - class_cosines.mean()) / (class_cosines.std() + 1e-6),
            4 * (patches @ unit(patches.mean(axis=(0, 1))) - 0.6),
            np.log(np.dstack([x + 1, y + 1, columns - x, rows - y])) - 2,  # the distances to the picture's edges
            _figure_cues(tokens, head) if head else np.zeros((rows, columns, FIGURE_CUES)),
        ]
        return cls(tokens.grid, tokens.grid.mean(axis=(0, 1), dtype=np.float32), np.dstack(cues).astype(np.float32))

    def features(self) -> np.ndarray:
        """Return the first layer's (rows, columns, d + c) inputs."""
        features = np.concatenate([self.grid, self.cues], axis=2, dtype=np.float32)
        tokens = features[..., : len(self.mean)]
        tokens -= _CENTRING * self.mean
        tokens *= _TOKEN_SCALE
        return features


class PatchBoxes(NamedTuple):
    """Each patch's own prediction."""

    boxes: np.ndarray  # (rows, columns, 4): x, y, width and height in pixels
    scores: np.ndarray  # (rows, columns): from 0 to 1; high near an object's middle, if the box fits it well


@dataclass(frozen=True)
class BoxHead:
    """Finds the separate objects in a picture's tokens. The last row of each layer is its bias."""

    first: np.ndarray  # (features + 1, channels)
    convolutions: np.ndarray  # (len(DILATIONS), 9 * channels + 1, channels)
    last: np.ndarray  # (channels + 1, OUTPUTS)
    head: Head | None = None  # whose figure is among the cues

    def boxes(self, tokens: Tokens, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 4) boxes of the objects in a picture of that shape, and their (n,) scores, best first.

        Boxes are x, y, width and height in its pixels. Scores are from `LEAST_SCORE` to 1.
        """
        return suppressed(self.patch_boxes(tokens, shape))

    def patch_boxes(self, tokens: Tokens, shape: tuple[int, ...]) -> PatchBoxes:
        """Return the box and score that each patch predicts, within a picture of that shape."""
        outputs = self.activations(Inputs.of(tokens, self.head).features())[-1]
        rows, columns = outputs.shape[:2]
        corners = predicted_corners(outputs).clip(0, (columns, rows, columns, rows))
        sizes = np.maximum(corners[..., 2:] - corners[..., :2], _LEAST_SIDE)
        pixels_a_patch = np.array([shape[1] / columns, shape[0] / rows] * 2, np.float32)
        return PatchBoxes(
            np.dstack([corners[..., :2], sizes]).astype(np.float32) * pixels_a_patch, expit(outputs[..., 0])
        )

    def activations(self, features: np.ndarray) -> list[np.ndarray]:
        """Run the network on (rows, columns, f) features, and return what each layer gives. The outputs are last."""
        layers = [np.maximum(_affine(features, self.first), 0)]
        for weights, dilation in zip(self.convolutions, DILATIONS, strict=True):
            layers.append(layers[-1] + np.maximum(_affine(neighbourhoods(layers[-1], dilation), weights), 0))
        return [*layers, _affine(layers[-1], self.last)]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the layers, by the names that they have in a file."""
        return {"box_head_first": self.first, "box_head_convolutions": self.convolutions, "box_head_last": self.last}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], head: Head | None = None) -> Self | None:
        """Read what `arrays` wrote, or return None if the file has no box head. `head` is the one it learnt with."""
        if "box_head_first" not in arrays:
            return None
        return cls(arrays["box_head_first"], arrays["box_head_convolutions"], arrays["box_head_last"], head)


def neighbourhoods(grid: np.ndarray, dilation: int) -> np.ndarray:
    """Return each cell's 3 x 3 neighbours in a (rows, columns, c) grid, as (rows, columns, 9c). Outside it is 0."""
    rows, columns, channels = grid.shape
    padded = np.zeros((rows + 2 * dilation, columns + 2 * dilation, channels), np.float32)
    padded[dilation:-dilation, dilation:-dilation] = grid
    starts = (0, dilation, 2 * dilation)
    return np.concatenate([padded[y : y + rows, x : x + columns] for y in starts for x in starts], axis=2)


def patch_corners(rows: int, columns: int) -> np.ndarray:
    """Return the (rows, columns, 4) points from which a patch measures its box's left, top, right and bottom.

    Each is the patch's own opposite side, so that the distance to a box that the patch touches is never negative.
    """
    y, x = np.indices((rows, columns), np.float32)
    return np.dstack([x + 1, y + 1, x, y])


def side_distances(boxes: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the (..., 4) distances from `patch_corners` to the left, top, right and bottom of boxes, in patches."""
    corners = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
    return (corners - origins) * _OUTWARD


def predicted_corners(outputs: np.ndarray) -> np.ndarray:
    """Convert (rows, columns, OUTPUTS) outputs to each box's left, top, right and bottom, in patches."""
    distances = np.exp(np.minimum(outputs[..., 1:], _MOST_LOG_DISTANCE))
    return patch_corners(*outputs.shape[:2]) + distances * _OUTWARD


def suppressed(predicted: PatchBoxes) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 4) boxes and (n,) scores, best first, by non-maximum suppression.

    Each kept box is the weighted mean of those that nearly coincide with it (box voting).
    """
    scores = predicted.scores.ravel()
    best = np.argsort(-scores, kind="stable")[: min(np.count_nonzero(scores >= LEAST_SCORE), _MOST_CANDIDATES)]
    boxes = predicted.boxes.reshape(-1, 4)[best]
    scores = scores[best]
    kept_boxes: list[np.ndarray] = []
    kept_scores = []
    while len(boxes) and len(kept_boxes) < _MOST_BOXES:
        [ious] = overlaps(boxes[:1], boxes)
        weights = (ious > _VOTING_IOU) * scores**2
        kept_boxes.append(weights @ boxes / weights.sum())
        kept_scores.append(scores[0])
        boxes = boxes[ious < _SAME_OBJECT]
        scores = scores[ious < _SAME_OBJECT]
    return np.array(kept_boxes, np.float32).reshape(-1, 4), np.array(kept_scores, np.float32)


def _figure_cues(tokens: Tokens, head: Head) -> np.ndarray:
    """Return each patch's figure scores, and the logs of its distances to the sides of its connected region.

    They are (rows, columns, FIGURE_CUES). Unlike the tokens, they mean the same for kinds that the corpus lacks.
    """
    scores = head.scores(tokens)
    margins = completed(scores, tokens)
    cues = [2 * scores, 2 * margins]
    for level in _FIGURE_LEVELS:
        is_figure = margins > level
        _, regions, stats, _ = cv2.connectedComponentsWithStats(is_figure.view(np.uint8), connectivity=4)
        distances = side_distances(stats[regions, :4], patch_corners(*scores.shape))
        cues.append(np.log(distances.clip(1)) * is_figure[..., None])
    return np.dstack(cues)


def _affine(grid: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Apply a layer to each cell of a (rows, columns, inputs) grid."""
    return (grid.reshape(-1, grid.shape[2]) @ layer[:-1] + layer[-1]).reshape(*grid.shape[:2], -1)
