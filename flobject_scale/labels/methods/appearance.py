"""A calibrated linear SVM for each class, on the appearance of boxes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from flobject_scale.labels.methods.boxes import CELLS, CHANNELS, FeatureMap, candidates, nms
from flobject_scale.labels.methods.svm import LinearSvm, calibration, fit_svm, held_out_scores
from flobject_scale.vision.boxes import overlaps

MIN_SIDE = 12  # a smaller box has no candidate that overlaps it by half
MIN_EXAMPLES = 5  # objects of a class
_MAX_EXAMPLES = 750
_RANDOM_NEGATIVES = 12_000
_NEGATIVE_IOU = 0.3  # a box that overlaps an object more than this is no negative of its class
_MINING_ROUNDS = 3
_MINED_IMAGES = 150  # in each round
_MINED_BOXES = 6000  # that are scored in each of those images
_HARDEST = 8  # of which so many are kept for each class
_CALIBRATION_IMAGES = 80
_PEAKS = 20  # detections of each class in each of those images
FEATURES = CELLS * CHANNELS  # of one box
_CHUNK = 512  # boxes that are scored at a time
# Small windows far outnumber large ones, and so make most false alarms. A box's size is therefore part of its score.
_SIZE_WEIGHT = 0.17
_USUAL_AREA = 32**2
_RIGHT_IOU = 0.5  # from which a detection is of an object


class Example(NamedTuple):
    """A labelled image. Its feature map is large, and so is computed each time that it is needed."""

    feature_map: Callable[[], FeatureMap]
    classes: np.ndarray  # (n,) ids
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


@dataclass(frozen=True)
class Appearance:
    """A linear SVM for each class, calibrated to give the log odds that a locally best box is such an object."""

    classes: np.ndarray  # (C,) ids
    weights: np.ndarray  # (FEATURES, C)
    bias: np.ndarray  # (C,)
    slopes: np.ndarray  # (C,): of the calibration, which `weights` and `bias` already include; 0 while training

    @classmethod
    def joined(cls, parts: Sequence[Mapping[str, np.ndarray]]) -> Self:
        """Join the stored arrays of single classes into one model."""
        arrays = {field.name: np.concatenate([part[field.name] for part in parts], axis=-1) for field in fields(cls)}
        return cls(**arrays)

    def log_odds(self, features: FeatureMap, boxes: np.ndarray) -> np.ndarray:
        """Return each box's calibrated score for each class, (n, C)."""
        parts = (features.of(boxes[start : start + _CHUNK]) for start in range(0, len(boxes), _CHUNK))
        sizes = np.outer(_size_scores(boxes), self.slopes)
        return np.concatenate(list(map(self.products, parts))) + self.bias + sizes

    def products(self, features: np.ndarray) -> np.ndarray:
        """Return the (n, C) dot products of (n, FEATURES) features with each class's weights."""
        return features @ self.weights


def learn_appearance(examples: Sequence[Example], classes: Sequence[int], seed: int = 0) -> Appearance:
    """Train an SVM for each of some class ids, with hard negative mining, and calibrate its scores.

    The classes share the passes over the images, but no SVM depends on which others are trained with it.
    """
    random = np.random.default_rng(seed)
    ids = np.array(classes)
    weights = np.zeros((FEATURES, len(ids)), np.float32)
    bias = np.zeros(len(ids), np.float32)
    model = Appearance(ids, weights, bias, slopes=np.zeros(len(ids), np.float32))  # its arrays are filled in place

    def random_examples(count: int) -> list[Example]:
        return [examples[number] for number in random.permutation(len(examples))[:count]]

    samples = _first_samples(random_examples(len(examples)), ids, random)
    hard_negatives: list[list[np.ndarray]] = [[] for _ in ids]
    svms: list[LinearSvm | None] = [None] * len(ids)

    def negatives(k: int) -> np.ndarray:
        """Return the features of the kth class's negatives: the random ones, and those mined so far."""
        return np.concatenate([samples.background[samples.is_negative[:, k]], *hard_negatives[k]])

    def fit_all() -> None:
        """Fit each class's SVM, starting from its last one, and put it into the model."""
        for k in range(len(ids)):
            svm = fit_svm(samples.positives[k], negatives(k), svms[k])
            svms[k] = svm
            weights[:, k] = svm.weights
            bias[k] = svm.bias

    fit_all()
    for _ in range(_MINING_ROUNDS):
        for example in random_examples(_MINED_IMAGES):
            for k, features in enumerate(_hardest_negatives(example, model, random)):
                hard_negatives[k].append(features)
        fit_all()

    # Platt scaling, from held-out scores of objects and from the scores of false alarms.
    model.slopes.fill(1)  # the slopes multiply the bonus for a box's size, so this switches it on
    alarms_by_image = [_false_alarms(example, model) for example in random_examples(_CALIBRATION_IMAGES)]
    for k, class_id in enumerate(ids):
        held_out = held_out_scores(samples.positives[k], negatives(k), LinearSvm(weights[:, k], bias[k]))
        # An object's two positives are its mirror image and its best sliding window. Detection sees only windows.
        true_scores = held_out[1::2] + _size_scores(samples.windows[k])
        false_scores = np.concatenate([alarms[k] for alarms in alarms_by_image])
        objects_an_image = np.mean([np.sum(example.is_typical & (example.classes == class_id)) for example in examples])
        model.slopes[k], offset = calibration(true_scores, false_scores, float(objects_an_image) * len(alarms_by_image))
        weights[:, k] *= model.slopes[k]
        bias[k] = model.slopes[k] * bias[k] + offset
    return model


def _size_scores(boxes: np.ndarray) -> np.ndarray:
    """Return the (n,) part of boxes' scores that comes from their area: a bonus for large ones."""
    return _SIZE_WEIGHT * np.log(boxes[:, 2] * boxes[:, 3] / _USUAL_AREA, dtype=np.float32)


class _Samples(NamedTuple):
    """What the SVMs learn from before any mining. Each list has an array for each class."""

    positives: list[np.ndarray]  # (2 * objects, FEATURES)
    windows: list[np.ndarray]  # (objects, 4): the sliding window that fits each object best
    background: np.ndarray  # (n, FEATURES), of random boxes
    is_negative: np.ndarray  # (n, C) bool: the classes that each of those is a negative of


def _first_samples(examples: list[Example], ids: np.ndarray, random: np.random.Generator) -> _Samples:
    """Collect the features of each class's objects, and of random boxes, in one pass over the images.

    An object gives two positives: its mirror image, and then the window that fits it best, as detection will see it.
    """
    positives: list[list[np.ndarray]] = [[] for _ in ids]
    best_windows: list[list[np.ndarray]] = [[] for _ in ids]
    background = []
    is_negative = []
    boxes_an_image = math.ceil(_RANDOM_NEGATIVES / len(examples))
    for example in examples:
        features = example.feature_map()
        for k, class_id in enumerate(ids):
            boxes = example.boxes[example.is_typical & (example.classes == class_id)]
            if len(boxes) and len(positives[k]) < _MAX_EXAMPLES:
                windows = candidates(*features.shape)
                nearest = windows[overlaps(boxes, windows).argmax(axis=1)]
                best_windows[k].extend(nearest)
                positives[k].extend(np.stack([features.mirrored(features.of(boxes)), features.of(nearest)], axis=1))
        random_boxes = _random_windows(features, boxes_an_image, random)
        background.append(features.of(random_boxes))
        is_negative.append(_is_negative(example, random_boxes, ids))
    return _Samples(
        list(map(np.concatenate, positives)),
        list(map(np.array, best_windows)),
        np.concatenate(background),
        np.concatenate(is_negative),
    )


def _random_windows(features: FeatureMap, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw random windows, favouring large ones, which are so few that no SVM would otherwise meet one."""
    boxes = candidates(*features.shape)
    # The lowest keys are a sample without replacement, weighted by the windows' sides.
    keys = random.exponential(size=len(boxes)) / np.sqrt(boxes[:, 2] * boxes[:, 3])
    return boxes[np.argpartition(keys, min(count, len(boxes) - 1))[:count]]


def _is_negative(example: Example, boxes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return (n, C) bool: whether each box is clear of all of an image's objects of each class."""
    is_on_object = overlaps(boxes, example.boxes) > _NEGATIVE_IOU  # (n, objects)
    is_of_class = example.classes[:, None] == ids  # (objects, C)
    return is_on_object.astype(np.float32) @ is_of_class == 0


def _hardest_negatives(example: Example, model: Appearance, random: np.random.Generator) -> list[np.ndarray]:
    """Mine hard negatives: for each class, the features of the negatives that it scores highest."""
    features = example.feature_map()
    boxes = _random_windows(features, _MINED_BOXES, random)
    scores = np.where(_is_negative(example, boxes, model.classes), model.log_odds(features, boxes), -np.inf)
    highest = np.argpartition(-scores, min(_HARDEST, len(boxes) - 1), axis=0)[:_HARDEST]
    by_class = []
    for rows, class_scores in zip(highest.T, scores.T, strict=True):
        inside_margin = rows[class_scores[rows] > -1]
        by_class.append(features.of(boxes[inside_margin]))
    return by_class


def _false_alarms(example: Example, model: Appearance) -> list[np.ndarray]:
    """Run the detectors on an image, and return, for each class, the scores of the detections that are wrong."""
    features = example.feature_map()
    windows = candidates(*features.shape)
    alarms = []
    for class_id, log_odds in zip(model.classes, model.log_odds(features, windows).T, strict=True):
        detections = nms(windows, log_odds, _PEAKS)
        boxes = np.array([box for box, _ in detections])
        scores = np.array([score for _, score in detections])
        best_iou = overlaps(boxes, example.boxes[example.classes == class_id]).max(axis=1, initial=0)
        alarms.append(scores[best_iou < _RIGHT_IOU])
    return alarms
