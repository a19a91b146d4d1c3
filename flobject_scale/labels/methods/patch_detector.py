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

from flobject_scale.labels.methods.boxes import pooled
from flobject_scale.labels.methods.patch_labels import CELLS, from_cells, in_cells, on_unit_vectors
from flobject_scale.labels.methods.perceptron import Perceptron
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.objects.exemplar import figure_weights, peaks
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.tokens import unit

# The networks are trained for a class that has this many boxes, in this many images.
_MANY_BOXES = 40
_MANY_IMAGES = 16

# The exemplar LDA.
_RIDGE = 0.01
_BEST_PATCHES = 16  # a picture's similarity is the mean of its best few patches'
_USUAL_LEVEL = 0.45  # the held-out similarity that is assumed where there is only one exemplar
_LEAST_LEVEL = 0.25  # a lower one is raised to this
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
_BATCH = 256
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
_BOX_HEAD_OUTPUTS = 5  # a score, and offsets for the left, top, right and bottom
_BOX_HEAD_DROPOUT = 0.05
_NEAR_IOU = 0.3  # under which two boxes are not of one object
_IOU_RAMP = 0.4  # the further IoU over which a box's target score rises from 0 to 1
_OFFSET_WEIGHT = 0.3  # of the offsets' loss, beside the score's
_LEAST_SPREAD = 0.05  # is added to each input's deviation, as some hardly vary
_AREA_POWER = (
    0.8  # a region's summed probability is divided by its area to this power, which favours large ones a little
)
_MOST_MOVE = 2  # in units of `_MOVE`
_LEAST_BOX_SIDE = 2  # pixels


class ClassExample(NamedTuple):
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

        `patches` is its (rows, columns, d) unit vectors, and `objects` the (m, 4) boxes of its discovered objects. A
        class with few examples has no box head, and takes the peaks of its template. Otherwise the segmentation heads
        propose regions, and the box head moves their corners and then scores them.
        """
        similarity = patches @ self.template
        if self.box_head is None:
            return self._peak_boxes(similarity, shape, objects)
        probabilities = np.mean([_probability_map(head, patches, shape) for head in self.segmentation_heads], axis=0)
        proposals = _proposals(probabilities)
        if not len(proposals):
            return np.empty((0, 4), np.float32), np.empty(0, np.float32)
        is_near_proposal = overlaps(objects, proposals).max(axis=1) > _NEAR_IOU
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
        """Return (n, 4) boxes in pixels, and their (n,) log odds, for the peaks of the similarity to the template.

        `similarity` is (rows, columns), `shape` is the picture's, and `objects` has the (m, 4) boxes of its discovered
        objects. A peak that overlaps such an object enough takes its box, which follows the picture's edges better.
        """
        height, width = shape[:2]
        peak_boxes = []
        log_odds = []
        for box, without_stronger_peaks in islice(peaks(similarity), _MOST_PEAKS):
            peak_boxes.append(box.pixels(width, height))
            log_odds.append(self._log_odds(without_stronger_peaks))
        boxes = np.array(peak_boxes, np.float32)
        for number, ious in enumerate(overlaps(boxes, objects)):
            if ious.max(initial=0) > _SAME_OBJECT:
                boxes[number] = objects[ious.argmax()]
        return boxes, np.array(log_odds)

    def _log_odds(self, similarity: np.ndarray) -> float:
        """Return the log odds that the class is present, from its patches' similarity to the template."""
        return float(logit(LIKELY_SCORE) + (_mean_of_best(similarity) - self.min_similarity) / _SIMILARITY_STEP)

    @classmethod
    def learn(cls, examples: Sequence[ClassExample], labelled_images: int) -> Self:
        """Train on images with and without the class. `labelled_images` is the size of the set they were drawn from.

        Every class gets a template. Only one with many boxes also gets the networks that segment it and score its
        boxes.
        """
        positives = [example for example in examples if example.is_typical.any()]
        negatives = [example for example in examples if not len(example.boxes)]
        template = _exemplar_lda(positives[:_MOST_EXEMPLARS], negatives[:_MOST_BACKGROUNDS])
        if len(positives) < _MANY_IMAGES or sum(example.is_typical.sum() for example in positives) < _MANY_BOXES:
            return cls(template, _LIKELY_SIMILARITY)
        # Each half of the images is segmented by the other half's head, so that the box head learns from maps
        # like those of unseen pictures.
        random = np.random.default_rng(0)
        # Those with boxes come first, so that both halves get as many.
        ordered = sorted(examples, key=lambda example: len(example.boxes) == 0)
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
        count = (len(arrays) - 2) // 2  # two arrays are the template's, and each network has two layers
        networks = [Perceptron(arrays[f"first {number}"], arrays[f"second {number}"]) for number in range(count)]
        box_head = networks[-1] if networks else None
        return cls(arrays["likeness"], float(arrays["least likeness"]), networks[:-1], box_head)


def _exemplar_lda(positives: Sequence[ClassExample], negatives: Sequence[ClassExample]) -> np.ndarray:
    """Return a class's (d,) template by linear discriminant analysis: its mean patch, whitened by the background.

    No background mean is subtracted, so a patch that is unlike both scores about 0: a few pictures cannot show all that
    the class is not. The template is scaled by how well each image matches the template of the others, since the
    objects of some classes are more alike than those of others.
    """
    object_means = []
    object_patches = []
    scatter = 0
    background_count = 1
    for example in (*positives, *negatives):
        grid = example.grid()
        patches = unit(grid).reshape(-1, grid.shape[2])
        cover = in_cells(example.mask().astype(np.float32), grid.shape, 1, cv2.INTER_AREA)[:, 0]
        background = patches[cover == 0]
        scatter = scatter + background.T @ background
        background_count += len(background)
        if len(example.boxes) and cover.any():
            weights = figure_weights(patches, cover)
            object_means.append(weights @ patches / weights.sum())
            object_patches.append(patches[cover > 0])
    if not object_means:  # other objects are painted over all of it
        return np.zeros(patches.shape[1], np.float32)
    whitened = np.linalg.solve(
        scatter / background_count + _RIDGE * np.eye(len(object_means[0])), np.transpose(object_means)
    ).T
    total = whitened.sum(axis=0)
    held_out = [
        _mean_of_best(inside @ unit(total - left_out))
        for inside, left_out in zip(object_patches, whitened, strict=True)
    ]
    usual_similarity = float(np.mean(held_out)) if len(object_means) > 1 else _USUAL_LEVEL
    return unit(total) / np.float32(max(usual_similarity, _LEAST_LEVEL) ** 0.5)


def _learn_segmentation_head(examples: Sequence[ClassExample], random: np.random.Generator) -> Perceptron:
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

    steps = max(_EPOCHS * len(tokens) // _BATCH, _LEAST_STEPS)
    return on_unit_vectors(Perceptron.learn(tokens, gradient, (_HIDDEN, CELLS**2), steps, random, batch=_BATCH))


def _learn_box_head(
    examples: Sequence[ClassExample], segmentation_heads: Sequence[Perceptron], random: np.random.Generator
) -> Perceptron | None:
    """Train a network to score a proposal and regress its corners. Return None if no proposal fits a true box.

    One segmentation head learnt from the even examples, and one from the odd. Each example is given to the other.
    """
    samples = [
        _box_samples(example, segmentation_heads[1 - number % 2], random) for number, example in enumerate(examples)
    ]
    inputs = np.concatenate([features for features, _ in samples])
    truth = np.concatenate([targets for _, targets in samples], dtype=np.float32)
    if not (truth[:, 0] > 0.5).any():  # column 0 is the score, and the others are the corners' offsets
        return None

    def gradient(rows: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Differentiate the score's cross-entropy and, for boxes near an object, the offsets' Huber loss."""
        targets = truth[rows]
        offset_gradient = _OFFSET_WEIGHT * (outputs[:, 1:] - targets[:, 1:]).clip(-1, 1) * (targets[:, :1] > 0)
        return np.hstack([expit(outputs[:, :1]) - targets[:, :1], offset_gradient])

    mean = inputs.mean(axis=0)
    spread = inputs.std(axis=0) + _LEAST_SPREAD
    standardised = (inputs - mean) / spread
    widths = (_BOX_HEAD_HIDDEN, _BOX_HEAD_OUTPUTS)
    network = Perceptron.learn(standardised, gradient, widths, _BOX_HEAD_STEPS, random, dropout=_BOX_HEAD_DROPOUT)
    return network.for_raw_inputs(mean, spread)


def _box_samples(example: ClassExample, head: Perceptron, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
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
    # A box on an untypical object, such as a crowd, is neither right nor wrong, and is left out.
    is_used = (best_iou < _NEAR_IOU) | np.append(example.is_typical, True)[nearest]
    scores = ((best_iou - _NEAR_IOU) / _IOU_RAMP).clip(0, 1)
    offsets = (_corners(true_boxes[nearest]) - _corners(boxes)) / np.tile(boxes[:, 2:], 2) / _MOVE
    return _box_features(boxes, proposals, probabilities)[is_used], np.column_stack([scores, offsets])[is_used]


def _probability_map(head: Perceptron, patches: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (height, width) probability that each pixel is of the class."""
    by_cell = expit(head(patches.reshape(-1, patches.shape[2])))
    return cv2.resize(from_cells(by_cell, patches.shape), shape[1::-1])


def _proposals(probabilities: np.ndarray) -> np.ndarray:
    """Return the strongest connected regions of a probability map, cut at each of several thresholds.

    The result is (n, 5): x, y, width, height, and the index of the region's threshold in `_LEVELS`.
    """
    rows = [np.empty((0, 6))]
    for number, level in enumerate(level for level in _LEVELS if level < probabilities.max()):
        _, labels, stats, _ = cv2.connectedComponentsWithStats((probabilities > level).view(np.uint8))
        areas = stats[1:, cv2.CC_STAT_AREA]
        strengths = np.bincount(labels.ravel(), probabilities.ravel())[1:] / areas**_AREA_POWER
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
    """Move boxes' corners by (n, 4) offsets, and keep the boxes in the picture and from vanishing.

    An offset of 1 is `_MOVE` times the box's side.
    """
    corners = _corners(boxes) + _MOVE * moves.clip(-_MOST_MOVE, _MOST_MOVE) * np.tile(boxes[:, 2:], 2)
    top_left = corners[:, :2].clip(0, np.subtract(shape[1::-1], _LEAST_BOX_SIDE))
    bottom_right = corners[:, 2:].clip(0, shape[1::-1])
    return np.hstack([top_left, (bottom_right - top_left).clip(_LEAST_BOX_SIDE)]).astype(np.float32)


def _corners(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) boxes to left, top, right and bottom."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _mean_of_best(values: np.ndarray) -> float:
    """Return the mean of the `_BEST_PATCHES` highest values."""
    return float(np.sort(values, axis=None)[-_BEST_PATCHES:].mean())
