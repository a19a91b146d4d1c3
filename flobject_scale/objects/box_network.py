"""The box head's first stage: a small convolutional network in which every patch predicts its object's box.

It is a dense detector in the manner of FCOS (Tian et al., 2019). `box_learning.py` trains it.
"""

from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit

from flobject_scale.objects.figure import completed
from flobject_scale.objects.head import Head
from flobject_scale.vision.tokens import SPREAD, Tokens, unit

DILATIONS = (1, 1, 2)  # of the residual 3 x 3 convolutions
OUTPUTS = 5  # a score's log odds, and the logs of the distances to the box's left, top, right and bottom
_FIGURE_LEVELS = (0.0, 0.3)  # margins, above which patches are joined into regions
FIGURE_CUES = 2 + 4 * len(_FIGURE_LEVELS)
_TOKEN_SCALE = 0.28 / SPREAD  # keeps the tokens' many inputs from drowning the few cues
_CENTRING = 0.5  # the share of the picture's mean token that is subtracted
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # from a patch to its box's left, top, right and bottom
_MOST_LOG_DISTANCE = 5.0
_LEAST_SIDE = 0.25  # patches


class Inputs(NamedTuple):
    """What the network sees of a picture. The tokens stay in bytes, since training holds many pictures."""

    grid: np.ndarray  # (rows, columns, d) int8
    mean: np.ndarray  # (d,) float32: the mean token
    cues: np.ndarray  # (rows, columns, c) float32, of which the last `FIGURE_CUES` may come from a segmentation head

    @classmethod
    def of(cls, tokens: Tokens, head: Head | None) -> Self:
        """Compute the cues: each patch's likeness to the whole picture, and its figure by any `head`."""
        patches = tokens.patches()
        rows, columns = patches.shape[:2]
        class_cosines = patches @ unit(tokens.whole)
        cues = [  # each is scaled to about unit variance
            4 * class_cosines,
            (class_cosines - class_cosines.mean()) / (class_cosines.std() + 1e-6),
            4 * (patches @ unit(patches.mean(axis=(0, 1))) - 0.6),
            _figure_cues(tokens, head) if head else np.zeros((rows, columns, FIGURE_CUES)),
        ]
        return cls(tokens.grid, tokens.grid.mean(axis=(0, 1), dtype=np.float32), np.dstack(cues).astype(np.float32))

    def features(self) -> np.ndarray:
        """Return the first layer's (rows, columns, d + 4 + c) inputs: tokens, distances to the edges, and cues."""
        rows, columns = self.grid.shape[:2]
        to_edges = side_distances(np.array([0, 0, columns, rows]), patch_corners(rows, columns))
        features = np.concatenate([self.grid, np.log(to_edges) - 2, self.cues], axis=2, dtype=np.float32)
        tokens = features[..., : len(self.mean)]
        tokens -= _CENTRING * self.mean
        tokens *= _TOKEN_SCALE
        return features

    def resampled(self, rows: np.ndarray, columns: np.ndarray, zoom: float) -> Self:
        """Return the inputs at some rows and columns, which repeat or skip patches so as to enlarge by `zoom`."""
        window = np.ix_(rows, columns)
        cues = self.cues[window]
        log_distances = cues[..., -4 * len(_FIGURE_LEVELS) :]
        to_edges = side_distances(np.array([0, 0, len(columns), len(rows)]), patch_corners(len(rows), len(columns)))
        scaled = np.where(log_distances > 0, log_distances + np.log(zoom), 0)
        log_distances[:] = scaled.clip(0, np.tile(np.log(to_edges), len(_FIGURE_LEVELS)))
        return self._replace(grid=self.grid[window], cues=cues)

    def figure(self) -> np.ndarray:
        """Return each patch's score and margin by the segmentation head, as (patches, 2)."""
        return self.cues.reshape(-1, self.cues.shape[2])[:, -FIGURE_CUES:][:, :2]


class PatchBoxes(NamedTuple):
    """Each patch's own prediction, row by row."""

    boxes: np.ndarray  # (patches, 4): x, y, width and height, in patches
    scores: np.ndarray  # (patches,) from 0 to 1; high near an object's middle, if the box fits it well


class BoxNetwork(NamedTuple):
    """The layers' weights. The last row of each is its bias."""

    first: np.ndarray  # (features + 1, channels)
    convolutions: np.ndarray  # (len(DILATIONS), 9 * channels + 1, channels)
    last: np.ndarray  # (channels + 1, OUTPUTS)

    def predict(self, inputs: Inputs) -> PatchBoxes:
        """Return each patch's box, within the picture, and its score."""
        outputs = self.activations(inputs.features())[-1]
        rows, columns = outputs.shape[:2]
        distances = np.exp(np.minimum(outputs[..., 1:], _MOST_LOG_DISTANCE))
        corners = patch_corners(rows, columns) + distances * _OUTWARD
        corners = corners.reshape(-1, 4).clip(0, np.array([columns, rows, columns, rows], np.float32))
        sizes = np.maximum(corners[:, 2:] - corners[:, :2], _LEAST_SIDE)
        return PatchBoxes(np.hstack([corners[:, :2], sizes]), expit(outputs[..., 0].ravel()))

    def activations(self, features: np.ndarray) -> list[np.ndarray]:
        """Run the network on (rows, columns, f) features, and return what each layer gives. The outputs are last."""
        layers = [np.maximum(_affine(features, self.first), 0)]
        for weights, dilation in zip(self.convolutions, DILATIONS, strict=True):
            layers.append(layers[-1] + np.maximum(_affine(neighbourhoods(layers[-1], dilation), weights), 0))
        return [*layers, _affine(layers[-1], self.last)]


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
