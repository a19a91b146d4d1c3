"""One class's detector on patch tokens.

With few boxes it is an exemplar LDA: one template, whose peaks in a picture are the detections. With many, segmentation
heads draw a probability map of the class, its connected regions are proposals, and a box head scores and refines those.
Boxes are (x, y, width, height) in pixels, and `shape` is always the picture's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.special import expit, logit

from flobject_scale.labels.methods.boxes import overlaps, pooled
from flobject_scale.labels.methods.patch_labels import CELLS, from_cells, in_cells, on_unit_vectors
from flobject_scale.labels.methods.perceptron import Perceptron
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.exemplar import figure_weights, peaks
from flobject_scale.vision.tokens import unit

# The networks are trained for a class that has this many boxes, in this many images.
_MANY_BOXES = 40
_MANY_IMAGES = 16

# The exemplar LDA.
_RIDGE = 0.01
_BEST_PATCHES = 16  # a picture's similarity is the mean of its best few patches'
_USUAL_LEVEL = 0.45  # the held-out similarity that is assumed where there is only one exemplar
_MOST_EXEMPLARS = 30  # images with the class
_MOST_BACKGROUNDS = 60  # images without it
_LIKELY_SIMILARITY = 0.6  # from which an object is likely
_SIMILARITY_STEP = 0.06  # adds 1 to the log odds
_SAFE_IMAGES = 1000  # among so many, the networks have met most of what they could mistake for the class
_MOST_PEAKS = 8
_SAME_OBJECT = 0.6  # IoU

# The segmentation heads.
_SAMPLES = 50_000
_HIDDEN = 192
_EPOCHS = 8
_LEAST_STEPS = 300

# Proposals, and the box head.
_LEVELS = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8)  # thresholds on the probability map
_LEAST_PIXELS = 20
_MOST_PROPOSALS = 100
_JITTERS = 2  # randomly moved copies of each proposal in training
_JITTER = 0.18  # their standard deviation, as a share of the box's side
_MOVE = 0.2  # the unit of the box head's corner offsets, likewise
_BOX_HEAD_HIDDEN = 64
_BOX_HEAD_STEPS = 1500


class Example(NamedTuple):
    """A labelled image, as one class sees it."""

    grid: Callable[[], np.ndarray]  # its `Tokens.grid`
    mask: Callable[[], np.ndarray]  # bool
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


@dataclass(frozen=True)
class PatchDetector:
    template: np.ndarray  # (d,): a patch's product with it is about `_LIKELY_SIMILARITY` or more on an object
    min_similarity: float  # below it, an object is unlikely
    segmentation_heads: Sequence[Perceptron] = ()  # each gives the log odds that the cells of a patch are of the class
    box_head: Perceptron | None = None  # gives a box's log odds, and how to move its corners

    def candidates(
        self, patches: np.ndarray, shape: tuple[int, ...], objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 4) candidate boxes in a picture, and their (n,) log odds.

        `patches` is its (rows, columns, d) unit vectors, and `objects` the (m, 4) boxes of its discovered objects.
        """
        similarity = patches @ self.template
        if self.box_head is None:
            return self._peak_boxes(similarity, shape, objects)
        probabilities = np.mean([_probability_map(head, patches, shape) for head in self.segmentation_heads], axis=0)
        proposals = _proposals(probabilities)
        if not len(proposals):
            return proposals[:, :4], proposals[:, 4]
        is_near_proposal = overlaps(objects, proposals).max(axis=1) > 0.3
        boxes = np.concatenate([proposals[:, :4], objects[is_near_proposal]])
        offsets = self.box_head(_box_features(boxes, proposals, probabilities))[:, 1:]
        boxes = _moved(boxes, offsets, shape)
        odds = self.box_head(_box_features(boxes, proposals, probabilities))[:, 0]
        # The template can only lower the scores, in a picture where nothing resembles the class.
        penalty = min(self._log_odds(similarity) - logit(LIKELY_SCORE), 0)
        return boxes, odds + penalty

    def _peak_boxes(
        self, similarity: np.ndarray, shape: tuple[int, ...], objects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a box and log odds for each peak of the (rows, columns) similarity to the template."""
        strongest = list(islice(peaks(similarity), _MOST_PEAKS))
        boxes = np.array([box.pixels(shape[1], shape[0]) for box, _ in strongest], np.float32)
        for box, ious in zip(boxes, overlaps(boxes, objects), strict=True):
            if ious.max(initial=0) > _SAME_OBJECT:  # a discovered object's outline follows the picture's edges
                box[:] = objects[ious.argmax()]
        return boxes, np.array([self._log_odds(remaining) for _, remaining in strongest])

    def _log_odds(self, similarity: np.ndarray) -> float:
        """Return the log odds that the class is present, from its patches' similarity to the template."""
        return float(logit(LIKELY_SCORE) + (_mean_of_best(similarity) - self.min_similarity) / _SIMILARITY_STEP)

    @classmethod
    def learn(cls, examples: Sequence[Example], labelled_images: int) -> Self:
        """Train on images with and without the class. `labelled_images` is the size of the set they were drawn from."""
        positives = [example for example in examples if example.is_typical.any()]
        negatives = [example for example in examples if not len(example.boxes)]
        template = _exemplar_lda(positives[:_MOST_EXEMPLARS], negatives[:_MOST_BACKGROUNDS])
        if len(positives) < _MANY_IMAGES or sum(example.is_typical.sum() for example in positives) < _MANY_BOXES:
            return cls(template, _LIKELY_SIMILARITY)
        # Each half of the images is segmented by the other half's head, so that the box head learns from maps
        # like those of unseen pictures.
        random = np.random.default_rng(0)
        ordered = sorted(examples, key=lambda example: not len(example.boxes))
        heads = [_learn_segmentation_head(ordered[half::2], random) for half in (0, 1)]
        # The more images the networks have met, the less the template may overrule them.
        trust = np.log(labelled_images / _MANY_IMAGES) / np.log(_SAFE_IMAGES / _MANY_IMAGES)
        return cls(template, _LIKELY_SIMILARITY * max(1 - trust, 0), heads, _learn_box_head(ordered, heads, random))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of a detector file, by their stored names. The box head is the last network."""
        arrays = {"likeness": self.template, "least likeness": np.array(self.min_similarity)}
        networks = [*self.segmentation_heads, self.box_head] if self.box_head else []
        for number, network in enumerate(networks):
            arrays[f"first {number}"] = network.first
            arrays[f"second {number}"] = network.second
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Read what `arrays` wrote."""
        count = len(arrays) // 2 - 1
        networks = [Perceptron(arrays[f"first {number}"], arrays[f"second {number}"]) for number in range(count)]
        box_head = networks[-1] if networks else None
        return cls(arrays["likeness"], float(arrays["least likeness"]), networks[:-1], box_head)


def _exemplar_lda(positives: Sequence[Example], negatives: Sequence[Example]) -> np.ndarray:
    """Return the (d,) template: the objects' mean patch, whitened by all other patches.

    It has no bias, so what is unlike both scores nothing: a handful of pictures cannot show all that the class is not.
    It is scaled by how each image scores when it is left out, as the objects of some classes are more alike.
    """
    means = []
    object_patches = []
    scatter = 0
    count = 1
    for example in (*positives, *negatives):
        grid = example.grid()
        patches = unit(grid).reshape(-1, grid.shape[2])
        cover = in_cells(example.mask().astype(np.float32), grid.shape, 1, cv2.INTER_AREA)[:, 0]
        background = patches[cover == 0]
        scatter = scatter + background.T @ background
        count += len(background)
        if len(example.boxes) and cover.any():
            weights = figure_weights(patches, cover)
            means.append(weights @ patches / weights.sum())
            object_patches.append(patches[cover > 0])
    if not means:  # other objects are painted over all of it
        return np.zeros(patches.shape[1], np.float32)
    whitened = np.linalg.solve(scatter / count + _RIDGE * np.eye(len(means[0])), np.transpose(means)).T
    total = whitened.sum(axis=0)
    held_out = [
        _mean_of_best(inside @ unit(total - left_out))
        for inside, left_out in zip(object_patches, whitened, strict=True)
    ]
    level = float(np.mean(held_out)) if len(means) > 1 else _USUAL_LEVEL
    return unit(total) / np.float32(max(level, 0.25) ** 0.5)


def _learn_segmentation_head(examples: Sequence[Example], random: np.random.Generator) -> Perceptron:
    """Train a network to tell which cells of a patch are of the class.

    It sees as many patches on or beside objects as away from them.
    """
    quota = _SAMPLES // len(examples) // 2
    inputs = []
    targets = []
    for example in examples:
        grid = example.grid()
        cells = in_cells(example.mask().astype(np.float32), grid.shape, CELLS, cv2.INTER_AREA)
        is_on_object = cells.any(axis=1).reshape(grid.shape[:2])
        is_near = cv2.dilate(is_on_object.view(np.uint8), None).ravel() > 0
        rows = np.concatenate([random.permutation(np.flatnonzero(side))[:quota] for side in (is_near, ~is_near)])
        inputs.append(grid.reshape(len(cells), -1)[rows])
        targets.append(cells[rows])
    tokens = np.concatenate(inputs)
    truth = np.concatenate(targets)

    def gradient(rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return expit(logits) - truth[rows]

    steps = max(_EPOCHS * len(tokens) // 256, _LEAST_STEPS)
    return on_unit_vectors(Perceptron.learn(tokens, gradient, (_HIDDEN, CELLS**2), steps, random))


def _learn_box_head(
    examples: Sequence[Example], segmentation_heads: Sequence[Perceptron], random: np.random.Generator
) -> Perceptron | None:
    """Train a network to score a proposal and regress its corners. Return None if no proposal fits a true box.

    One segmentation head learnt from the even examples, and one from the odd. Each example is given to the other.
    """
    samples = [
        _box_samples(example, segmentation_heads[1 - number % 2], random) for number, example in enumerate(examples)
    ]
    inputs = np.concatenate([features for features, _ in samples])
    truth = np.concatenate([targets for _, targets in samples], dtype=np.float32)
    if not (truth[:, 0] > 0.5).any():
        return None

    def gradient(rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Differentiate the score's cross-entropy and, for boxes near an object, the offsets' Huber loss."""
        targets = truth[rows]
        offset_gradient = 0.3 * (outputs[:, 1:] - targets[:, 1:]).clip(-1, 1) * (targets[:, :1] > 0)
        return np.hstack([expit(outputs[:, :1]) - targets[:, :1], offset_gradient])

    mean = inputs.mean(axis=0)
    spread = inputs.std(axis=0) + 0.05
    standardised = (inputs - mean) / spread
    network = Perceptron.learn(standardised, gradient, (_BOX_HEAD_HIDDEN, 5), _BOX_HEAD_STEPS, random, dropout=0.05)
    return network.for_raw_inputs(mean, spread)


def _box_samples(example: Example, head: Perceptron, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the box head's inputs and (n, 5) targets for one image's proposals and jittered copies of them.

    A target is a score, which rises from 0 to 1 as IoU goes from 0.3 to 0.7, and the offsets to the true corners.
    """
    shape = example.mask().shape
    probabilities = _probability_map(head, unit(example.grid()), shape)
    proposals = _proposals(probabilities)
    copies = proposals[:, :4].repeat(_JITTERS, axis=0)
    jittered = _moved(copies, random.normal(0, _JITTER / _MOVE, copies.shape), shape)
    boxes = np.concatenate([proposals[:, :4], jittered])
    true_boxes = np.vstack([example.boxes, (0, 0, 1, 1)])  # a dummy, for images without objects
    ious = overlaps(boxes, true_boxes)
    best_iou = ious.max(axis=1)
    nearest = ious.argmax(axis=1)
    is_used = (best_iou < 0.3) | np.append(example.is_typical, True)[nearest]
    scores = ((best_iou - 0.3) / 0.4).clip(0, 1)
    offsets = (_corners(true_boxes[nearest]) - _corners(boxes)) / np.tile(boxes[:, 2:], 2) / _MOVE
    return _box_features(boxes, proposals, probabilities)[is_used], np.column_stack([scores, offsets])[is_used]


def _probability_map(head: Perceptron, patches: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (height, width) probability that each pixel is of the class."""
    by_cell = expit(head(patches.reshape(-1, patches.shape[2])))
    return cv2.resize(from_cells(by_cell, patches.shape), shape[1::-1])


def _proposals(probabilities: np.ndarray) -> np.ndarray:
    """Return the strongest connected regions above each threshold, as (n, 5): a box and its index in `_LEVELS`."""
    rows = [np.empty((0, 6))]
    for number, level in enumerate(level for level in _LEVELS if level < probabilities.max()):
        _, labels, stats, _ = cv2.connectedComponentsWithStats((probabilities > level).view(np.uint8))
        areas = stats[1:, cv2.CC_STAT_AREA]
        strengths = np.bincount(labels.ravel(), probabilities.ravel())[1:] / areas**0.8
        rows.append(np.column_stack([stats[1:, :4], np.full(len(areas), number), strengths])[areas > _LEAST_PIXELS])
    regions = np.concatenate(rows, dtype=np.float32)  # each has a box, a level and a strength
    strongest = np.argsort(-regions[:, 5])[:_MOST_PROPOSALS]
    return regions[strongest, :5]


def _box_features(boxes: np.ndarray, proposals: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the box head's inputs: the map in and around each box, its best IoU at each threshold, and its size."""
    overlap = overlaps(boxes, proposals)
    fits = [overlap[:, proposals[:, 4] == number].max(axis=1, initial=0) for number in range(len(_LEVELS))]
    return np.column_stack([pooled(probabilities, boxes), *fits, np.log(boxes[:, 2:])]).astype(np.float32)


def _moved(boxes: np.ndarray, moves: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Move boxes' corners by (n, 4) offsets in units of `_MOVE`, and keep them in the picture and 2 px wide."""
    corners = _corners(boxes) + _MOVE * moves.clip(-2, 2) * np.tile(boxes[:, 2:], 2)
    near = corners[:, :2].clip(0, np.subtract(shape[1::-1], 2))
    far = corners[:, 2:].clip(0, shape[1::-1])
    return np.hstack([near, (far - near).clip(2)]).astype(np.float32)


def _corners(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) boxes to left, top, right and bottom."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _mean_of_best(values: np.ndarray) -> float:
    """Return the mean of the `_BEST_PATCHES` highest values."""
    return float(np.sort(values, axis=None)[-_BEST_PATCHES:].mean())
