"""A calibrated linear SVM for each class, on the appearance of boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from flobject_scale.labels.methods.boxes import CELLS, CHANNELS, FeatureMap, candidates, nms, overlaps
from flobject_scale.labels.methods.svm import LinearSvm, calibration, fit_svm, held_out_scores

MIN_SIDE = 12  # a smaller box has no candidate that overlaps it by half
MIN_EXAMPLES, _MAX_EXAMPLES = 5, 750
_RANDOM_NEGATIVES = 12_000
_MINING_ROUNDS, _MINED_IMAGES, _MINED_BOXES, _HARDEST = 3, 150, 6000, 8
_CALIBRATION_IMAGES, _PEAKS = 80, 20
FEATURES = CELLS * CHANNELS  # of one box
_CHUNK = 512
# Small windows far outnumber large ones, and so make most false alarms. A box's size is therefore part of its score.
_SIZE_WEIGHT, _USUAL_AREA = 0.17, 32**2


class Example(NamedTuple):
    feature_map: Callable[[], FeatureMap]
    classes: np.ndarray  # (n,) ids
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


@dataclass(frozen=True)
class Appearance:
    """Gives the log odds that a box which beats those around it is an object of each class."""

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
    """Train an SVM for each of some classes. None depends on which others are trained with it."""
    random, ids = np.random.default_rng(seed), np.array(classes)
    weights, bias = np.zeros((FEATURES, len(ids)), np.float32), np.zeros(len(ids), np.float32)
    model = Appearance(ids, weights, bias, np.zeros(len(ids), np.float32))

    def some(count: int) -> list[Example]:
        return [examples[number] for number in random.permutation(len(examples))[:count]]

    positives, boxes, background, allowed = _gather(some(len(examples)), ids, random)
    hard: list[list[np.ndarray]] = [[] for _ in ids]
    planes: list[LinearSvm | None] = [None] * len(ids)

    def negatives(k: int) -> np.ndarray:
        return np.concatenate([background[allowed[:, k]], *hard[k]])

    for round_ in range(_MINING_ROUNDS + 1):
        for example in some(_MINED_IMAGES) if round_ else ():
            for k, features in enumerate(_hardest(example, model, random)):
                hard[k].append(features)
        for k in range(len(ids)):
            weights[:, k], bias[k] = planes[k] = fit_svm(positives[k], negatives(k), planes[k])

    model.slopes.fill(1)
    alarms = [_false_alarms(example, model) for example in some(_CALIBRATION_IMAGES)]
    for k, false in enumerate(zip(*alarms, strict=True)):
        true = held_out_scores(positives[k], negatives(k), LinearSvm(weights[:, k], bias[k]))
        true = true[1::2] + _size_scores(boxes[k])
        rate = np.mean([np.sum(each.is_typical & (each.classes == ids[k])) for each in examples])
        model.slopes[k], offset = calibration(true, np.concatenate(false), float(rate) * len(alarms))
        weights[:, k] *= model.slopes[k]
        bias[k] = model.slopes[k] * bias[k] + offset
    return model


def _size_scores(boxes: np.ndarray) -> np.ndarray:
    return _SIZE_WEIGHT * np.log(boxes[:, 2] * boxes[:, 3] / _USUAL_AREA, dtype=np.float32)


def _gather(
    examples: list[Example], ids: np.ndarray, random: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray, np.ndarray]:
    """Collect each class's positives and their windows; random boxes, and which classes those are negatives of.

    An object gives two positives: its mirror image, and then the candidate that fits it best, as detection will see it.
    """
    positives: list[list[np.ndarray]] = [[] for _ in ids]
    places: list[list[np.ndarray]] = [[] for _ in ids]
    background, is_negative = [], []
    for example in examples:
        features = example.feature_map()
        for found, where, class_id in zip(positives, places, ids, strict=True):
            boxes = example.boxes[example.is_typical & (example.classes == class_id)]
            if len(boxes) and len(found) < _MAX_EXAMPLES:
                windows = candidates(*features.shape)
                nearest = windows[overlaps(boxes, windows).argmax(axis=1)]
                where += list(nearest)
                found += list(np.stack([features.mirrored(features.of(boxes)), features.of(nearest)], axis=1))
        boxes = _sample(features, -(-_RANDOM_NEGATIVES // len(examples)), random)
        background.append(features.of(boxes))
        is_negative.append(_is_negative(example, boxes, ids))
    return (
        list(map(np.concatenate, positives)),
        list(map(np.array, places)),
        np.concatenate(background),
        np.concatenate(is_negative),
    )


def _sample(features: FeatureMap, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw random windows, favouring large ones, which are so few that no SVM would otherwise meet one."""
    boxes = candidates(*features.shape)
    keys = random.exponential(size=len(boxes)) / np.sqrt(boxes[:, 2] * boxes[:, 3])
    return boxes[np.argpartition(keys, min(count, len(boxes) - 1))[:count]]


def _is_negative(example: Example, boxes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Whether each box is a negative example of each class, (n, C)."""
    return ~((overlaps(boxes, example.boxes) > 0.3).astype(np.float32) @ (example.classes[:, None] == ids) > 0)


def _hardest(example: Example, model: Appearance, random: np.random.Generator) -> list[np.ndarray]:
    """Mine hard negatives: for each class, the features of the negatives that it scores highest."""
    features = example.feature_map()
    boxes = _sample(features, _MINED_BOXES, random)
    scores = np.where(_is_negative(example, boxes, model.classes), model.log_odds(features, boxes), -np.inf)
    worst = np.argpartition(-scores, min(_HARDEST, len(boxes) - 1), axis=0)[:_HARDEST]
    return [features.of(boxes[rows[column[rows] > -1]]) for rows, column in zip(worst.T, scores.T, strict=True)]


def _false_alarms(example: Example, model: Appearance) -> list[np.ndarray]:
    """Return, for each class, the scores of the detections that are none of its objects."""
    features = example.feature_map()
    boxes, alarms = candidates(*features.shape), []
    for class_id, column in zip(model.classes, model.log_odds(features, boxes).T, strict=True):
        found, scores = map(np.array, zip(*nms(boxes, column, _PEAKS), strict=True))
        alarms.append(scores[overlaps(found, example.boxes[example.classes == class_id]).max(axis=1, initial=0) < 0.5])
    return alarms
