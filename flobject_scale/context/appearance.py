"""A calibrated linear SVM for each class, on the appearance of boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from flobject_scale.context.boxes import FEATURES, box_features, candidates, feature_map, overlaps

MIN_SIDE = 12  # a smaller box has no candidate that overlaps it by half
_MIN_EXAMPLES, _MAX_EXAMPLES = 5, 1500
_RANDOM_NEGATIVES = 12_000
_MINING_ROUNDS, _MINED_IMAGES, _MINED_BOXES, _HARDEST = 3, 150, 6000, 8
_PENALTY = 40.0  # on the squared weights
_CHUNK = 2048


class Example(NamedTuple):
    picture: Callable[[], np.ndarray]
    classes: np.ndarray  # (n,) ids
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


@dataclass(frozen=True)
class Appearance:
    """`features @ weights + bias` is the log of how much likelier a box's looks are for the class than for any box."""

    classes: np.ndarray  # (C,) ids
    weights: np.ndarray  # (FEATURES, C)
    bias: np.ndarray  # (C,)
    rates: np.ndarray  # (C,): objects in an average image

    def log_ratios(self, integral: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """(n, C)."""
        parts = (box_features(integral, boxes[start : start + _CHUNK]) for start in range(0, len(boxes), _CHUNK))
        return np.concatenate([features @ self.weights + self.bias for features in parts])


def learn_appearance(examples: Sequence[Example], seed: int = 0) -> Appearance:
    """Classes with fewer than five boxes are left out."""
    random = np.random.default_rng(seed)
    usable = [each.is_typical & (each.boxes[:, 2:].min(axis=1, initial=1e9) >= MIN_SIDE) for each in examples]
    ids, counts = np.unique(
        np.concatenate([each.classes[ok] for each, ok in zip(examples, usable, strict=True)]), return_counts=True
    )
    ids, counts = ids[counts >= _MIN_EXAMPLES], counts[counts >= _MIN_EXAMPLES]
    positives: list[list[np.ndarray]] = [[] for _ in ids]
    background, is_negative = [], []
    for number in random.permutation(len(examples)) if len(ids) else ():
        example, picture = examples[number], examples[number].picture()
        integral, mirrored = feature_map(picture), feature_map(np.ascontiguousarray(picture[:, ::-1]))
        for found, class_id in zip(positives, ids, strict=True):
            boxes = example.boxes[usable[number] & (example.classes == class_id)]
            if len(boxes) and 2 * len(found) < _MAX_EXAMPLES:
                flipped = boxes * (-1, 1, 1, 1) + np.outer(picture.shape[1] - boxes[:, 2], (1, 0, 0, 0))
                found += list(np.stack([box_features(integral, boxes), box_features(mirrored, flipped)], axis=1))
        boxes = _sample(picture, -(-_RANDOM_NEGATIVES // len(examples)), random)
        background.append(box_features(integral, boxes))
        is_negative.append(_is_negative(example, boxes, ids))
    model = Appearance(
        ids, np.zeros((FEATURES, len(ids)), np.float32), np.zeros(len(ids), np.float32), counts / len(examples)
    )
    if not len(ids):
        return model

    common, allowed = np.concatenate(background), np.concatenate(is_negative)
    objects = [np.concatenate(found) for found in positives]
    hard = [np.empty((0, FEATURES), np.float32) for _ in ids]
    for round_ in range(_MINING_ROUNDS + 1):
        for number in random.permutation(len(examples))[: _MINED_IMAGES if round_ else 0]:
            _mine(examples[number], model, hard, random)
        for k in range(len(ids)):
            start = model.weights[:, k], model.bias[k]
            model.weights[:, k], model.bias[k] = _svm(
                objects[k], common, allowed[:, k], hard[k], start if round_ else None
            )
    for k in range(len(ids)):
        scores = (features @ model.weights[:, k] + model.bias[k] for features in (objects[k], common[allowed[:, k]]))
        slope, offset = _calibration(*scores)
        model.weights[:, k] *= slope
        model.bias[k] = slope * model.bias[k] + offset
    return model


def _sample(picture: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Large windows are few, so they are favoured, or no SVM would ever meet one."""
    boxes = candidates(*picture.shape[:2])
    keys = random.exponential(size=len(boxes)) / np.sqrt(boxes[:, 2] * boxes[:, 3])
    return boxes[np.argpartition(keys, min(count, len(boxes) - 1))[:count]]


def _is_negative(example: Example, boxes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """(n, C)."""
    return ~((overlaps(boxes, example.boxes) > 0.3).astype(np.float32) @ (example.classes[:, None] == ids) > 0)


def _mine(example: Example, model: Appearance, hard: list[np.ndarray], random: np.random.Generator) -> None:
    picture = example.picture()
    boxes, integral = _sample(picture, _MINED_BOXES, random), feature_map(picture)
    scores = np.where(_is_negative(example, boxes, model.classes), model.log_ratios(integral, boxes), -np.inf)
    for k, column in enumerate(scores.T):
        worst = np.argpartition(-column, min(_HARDEST, len(column) - 1))[:_HARDEST]
        hard[k] = np.concatenate([hard[k], box_features(integral, boxes[worst[column[worst] > -1]])])


def _svm(
    positives: np.ndarray,
    common: np.ndarray,
    allowed: np.ndarray,
    hard: np.ndarray,
    start: tuple[np.ndarray, float] | None,
) -> tuple[np.ndarray, float]:
    """Squared hinge loss, by Newton's method: least squares on the examples inside the margin, until those settle."""
    middle, balance = common[:500].mean(axis=0), float(np.clip(2000 / len(positives), 1, 10))
    if start is None:
        inside = [positives, common[:2000][allowed[:2000]], hard]
    for _ in range(4):
        if start is not None:
            weights, bias = start
            scores = [each @ weights + bias for each in (positives, common, hard)]
            inside = [positives[scores[0] < 1.1], common[(scores[1] > -1.1) & allowed], hard[scores[2] > -1.1]]
        signs = np.repeat(np.array([balance**0.5, -1, -1], np.float32), list(map(len, inside)))
        terms = (
            np.column_stack([np.concatenate(inside) - middle, np.full(len(signs), 10, np.float32)])
            * np.abs(signs)[:, None]
        )
        normal = terms.T @ terms + _PENALTY * np.eye(FEATURES + 1, dtype=np.float32)
        solution = linalg.cho_solve(
            linalg.cho_factor(normal.astype(float), check_finite=False), terms.T @ signs
        ).astype(np.float32)
        start = solution[:-1], float(10 * solution[-1] - middle @ solution[:-1])
    assert start is not None
    return start


def _calibration(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, float]:
    """A logistic fit with the two sides weighted alike, so that no base rate is in it."""
    from sklearn.linear_model import LogisticRegression

    if not len(negatives):
        return 1.0, 0.0
    scores, truth = (
        np.concatenate([positives, negatives])[:, None],
        np.arange(len(positives) + len(negatives)) < len(positives),
    )
    weights = np.where(truth, 1, len(positives) / len(negatives))
    fit = LogisticRegression(C=0.1).fit(scores, truth, weights)
    return float(fit.coef_[0, 0]), float(fit.intercept_[0])
