"""The box head's second stage: which patches belong to the object that a box is on.

Its inputs say only how a patch relates to the box and to the object, so it carries over to kinds that it never saw.
"""

import numpy as np
from scipy.special import expit

from flobject_scale.objects.box_network import Inputs, PatchBoxes
from flobject_scale.vision.boxes import areas, centres, overlaps
from flobject_scale.vision.perceptron import Perceptron
from flobject_scale.vision.tokens import unit

_REACH = 2.2  # from a box's middle, where 1 is its side; no patch beyond that is of its object
_OUTSIDE = 1.1  # likewise, where its surroundings begin
_TINY = np.float32(1e-9)  # keeps a sum of weights from being zero


def soft_masks(branch: Perceptron, inputs: Inputs, predicted: PatchBoxes, boxes: np.ndarray) -> np.ndarray:
    """Return the probability that each patch is of the object in each of (n, 4) boxes, as (n, rows, columns)."""
    box_numbers, patches, features = mask_features(inputs, predicted, boxes)
    masks = np.zeros((len(boxes), len(predicted.scores)), np.float32)
    masks[box_numbers, patches] = expit(branch(features)[:, 0])
    return masks.reshape(len(boxes), *inputs.grid.shape[:2])


def mask_features(inputs: Inputs, predicted: PatchBoxes, boxes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Pair each of (n, 4) boxes with each patch within its reach, and describe the m pairs.

    Return their (m,) numbers of boxes, their (m,) flat indices of patches, and (m, f) features of about unit variance.
    """
    y, x = np.indices(inputs.grid.shape[:2], np.float32).reshape(2, -1) + 0.5
    middles = centres(boxes)
    half_sides = boxes[:, 2:] / 2 + 0.5
    across = np.abs(x - middles[:, :1]) / half_sides[:, :1]  # this and the like are (n, patches)
    down = np.abs(y - middles[:, 1:]) / half_sides[:, 1:]
    distances = np.maximum(across, down)
    agreement = overlaps(boxes, predicted.boxes)

    # An object's core is the patches near its middle that confidently predict its box.
    core = agreement**2 * predicted.scores * np.exp(-np.square(np.minimum(distances, 4))) + _TINY
    core /= core.sum(axis=1, keepdims=True)
    surroundings = (distances > _OUTSIDE) * np.exp(-np.minimum(distances, 16)) + _TINY
    tokens = unit(inputs.grid.reshape(len(x), -1) - inputs.mean)
    like_core, like_surroundings = np.split(unit(np.vstack([core, surroundings]) @ tokens) @ tokens.T, 2)
    above_core = like_core - (core * like_core).sum(axis=1, keepdims=True)

    of_patches = np.column_stack([4 * predicted.scores, inputs.figure()])
    of_boxes = np.column_stack([core @ of_patches, np.log(areas(boxes)) / 2 - 2])
    pairs = box_numbers, patches = np.nonzero(distances < _REACH)
    places = [values[pairs] for values in (across, down, distances)]
    likenesses = [3 * values[pairs] for values in (agreement, like_core, above_core, like_surroundings)]
    return box_numbers, patches, np.column_stack([*places, *likenesses, of_patches[patches], of_boxes[box_numbers]])
