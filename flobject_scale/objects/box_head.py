"""The box head, which finds the separate objects in a picture's tokens.

Every patch predicts its object's box (`box_network.py`). The best boxes get masks (`mask_branch.py`), which correct
the larger boxes and their scores. `box_learning.py` trains both stages.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.objects.box_network import BoxNetwork, Inputs, PatchBoxes
from flobject_scale.objects.head import Head
from flobject_scale.objects.mask_branch import soft_masks
from flobject_scale.vision.boxes import areas, overlaps
from flobject_scale.vision.perceptron import Perceptron
from flobject_scale.vision.tokens import Tokens

LEAST_SCORE = 0.05
MASK_LEVEL = 0.45  # the probability above which a place is in a mask
_MOST_CANDIDATES = 400  # patches that take part in non-maximum suppression
_MOST_BOXES = 60
_SAME_OBJECT = 0.45  # the IoU from which a box is suppressed by a better one
_VOTING_IOU = 0.6  # and from which it is averaged into that one
_MASK_ZOOM = 3  # at which a mask's box is measured
_MASK_SIZES = (5, 10)  # in patches: from the size at which a mask starts to move its box, to that at which it decides
_USUAL_CRISPNESS = 0.65  # the IoU of a soft mask with its thresholded self, at which a score stays as it is
_CRISPNESS_POWER = 1.5


class Instances(NamedTuple):
    """The objects in a picture, best first."""

    boxes: np.ndarray  # (n, 4): x, y, width and height, in patches
    scores: np.ndarray  # (n,) from 0 to 1
    masks: np.ndarray | None  # (n, rows, columns) probabilities, which may overlap; None without a mask branch


@dataclass(frozen=True)
class BoxHead:
    """A trained box head."""

    network: BoxNetwork
    mask_branch: Perceptron | None  # None if there was too little to learn it from
    head: Head | None = None  # whose figure is among the network's cues

    def boxes(self, tokens: Tokens, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 4) boxes of the objects in a picture of that shape, and their (n,) scores, best first.

        Boxes are x, y, width and height in its pixels. Scores are from about `LEAST_SCORE` to 1.
        """
        boxes, scores, _ = self.instances(tokens)
        rows, columns = tokens.grid.shape[:2]
        return boxes * np.array([shape[1] / columns, shape[0] / rows] * 2, np.float32), scores

    def instances(self, tokens: Tokens) -> Instances:
        """Return a picture's objects on its grid of patches, with their masks."""
        inputs = Inputs.of(tokens, self.head)
        predicted = self.network.predict(inputs)
        boxes, scores = suppressed(predicted, LEAST_SCORE)
        if self.mask_branch is None:
            return Instances(boxes, scores, None)
        masks = soft_masks(self.mask_branch, inputs, predicted, boxes)
        # The network underrates the extent of large things, and a mask is too coarse for small ones.
        trust = np.interp(np.sqrt(areas(boxes)), _MASK_SIZES, (0, 1))
        for number, mask in enumerate(masks):
            box, crispness = _outline(mask)
            if crispness:
                boxes[number] += trust[number] * (box - boxes[number])
            scores[number] *= (crispness / _USUAL_CRISPNESS) ** (_CRISPNESS_POWER * trust[number])
        kept = [group[0] for group, _ in _groups(boxes, scores, LEAST_SCORE)]  # parts may have grown into one box
        return Instances(boxes[kept], scores[kept].clip(0, 1), masks[kept])

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the layers, by the names that they have in a file."""
        arrays = {f"box_network_{name}": layer for name, layer in self.network._asdict().items()}
        if self.mask_branch:
            arrays |= {f"mask_branch_{name}": layer for name, layer in self.mask_branch._asdict().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], head: Head | None = None) -> Self | None:
        """Read what `arrays` wrote, or return None if the file has no box head. `head` is the one it learnt with."""
        if "box_network_first" not in arrays:
            return None
        mask_branch = None
        if "mask_branch_first" in arrays:
            mask_branch = Perceptron(*(arrays[f"mask_branch_{name}"] for name in Perceptron._fields))
        return cls(BoxNetwork(*(arrays[f"box_network_{name}"] for name in BoxNetwork._fields)), mask_branch, head)


def suppressed(predicted: PatchBoxes, least_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 4) boxes and (n,) scores, best first, by non-maximum suppression.

    Each kept box is the weighted mean of those that nearly coincide with it (box voting).
    """
    boxes = []
    scores = []
    for group, ious in _groups(predicted.boxes, predicted.scores, least_score):
        weights = (ious > _VOTING_IOU) * predicted.scores[group] ** 2
        boxes.append(weights @ predicted.boxes[group] / weights.sum())
        scores.append(predicted.scores[group[0]])
    return np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32)


def _groups(boxes: np.ndarray, scores: np.ndarray, least_score: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Group boxes greedily around the best ones. Return each group's indices, best first, and its IoUs with that."""
    remaining = np.argsort(-scores, kind="stable")[: min(np.count_nonzero(scores >= least_score), _MOST_CANDIDATES)]
    groups: list[tuple[np.ndarray, np.ndarray]] = []
    while len(remaining) and len(groups) < _MOST_BOXES:
        [ious] = overlaps(boxes[remaining[:1]], boxes[remaining])
        is_same = ious >= _SAME_OBJECT
        groups.append((remaining[is_same], ious[is_same]))
        remaining = remaining[~is_same]
    return groups


def _outline(mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the box of a soft mask's largest region, in patches, and the soft mask's IoU with that region."""
    fine = cv2.resize(mask, None, fx=_MASK_ZOOM, fy=_MASK_ZOOM)
    count, regions, stats, _ = cv2.connectedComponentsWithStats((fine > MASK_LEVEL).view(np.uint8))
    if count < 2:
        return np.zeros(4), 0.0
    largest = stats[1:, cv2.CC_STAT_AREA].argmax() + 1
    shared = fine[regions == largest].sum()
    return stats[largest, :4] / _MASK_ZOOM, float(shared / (fine.sum() + stats[largest, cv2.CC_STAT_AREA] - shared))
