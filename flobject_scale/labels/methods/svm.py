"""A linear SVM for few positives among many negatives, and the calibration of its scores."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize
from scipy.special import expit

_PENALTY = 40.0  # on the squared weights
_NEWTON_STEPS = 4
_FIRST_NEGATIVES = 2000
_BIAS_SCALE = 10  # the constant feature is large, so that the penalty barely touches the bias
_FOLDS = 3
_LEAST_SLOPE = 3.0  # a rare class gives too little to fit one, and its scores must still outweigh context
_CENTRE_NEGATIVES = 500  # whose mean is subtracted from all features
_POSITIVES_WEIGHT = 2000  # in all, as far as `_MOST_BALANCE` allows
_MOST_BALANCE = 10  # negatives that one positive may weigh as much as
_MARGIN = 1.1  # a little over 1, so that examples on the margin do not go in and out from step to step
_FAR_SCORE = -1.4
_SCORE_SLACK = 0.1
_SURE_LOG_ODDS = 50  # at which a probability is 0 or 1 for any purpose


class LinearSvm(NamedTuple):
    weights: np.ndarray
    bias: float

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias


def fit_svm(positives: np.ndarray, negatives: np.ndarray, start: LinearSvm | None = None) -> LinearSvm:
    """Fit an SVM to (n, d) positives and (m, d) negatives, optionally from an earlier one.

    Squared hinge loss is minimised by Newton's method, which is least squares on the examples inside the margin.
    """
    some_negatives = negatives[:_CENTRE_NEGATIVES]
    centre = some_negatives.sum(axis=0) / max(len(some_negatives), 1)
    balance = np.clip(_POSITIVES_WEIGHT / len(positives), 1, _MOST_BALANCE)  # the weight of each positive

    def least_squares(plus: np.ndarray, minus: np.ndarray) -> LinearSvm:
        """Fit a ridge regression that scores some rows +1 and others -1. The former weigh `balance` times as much."""
        weighted_targets = np.repeat(np.array([balance**0.5, -1], np.float32), [len(plus), len(minus)])
        centred = np.concatenate([plus, minus]) - centre
        # Each row and its target are multiplied by the root of its weight. The last column is for the bias.
        design = np.column_stack([centred, np.full(len(weighted_targets), _BIAS_SCALE, np.float32)])
        design *= np.abs(weighted_targets)[:, None]
        gram = (design.T @ design).astype(float) + _PENALTY * np.eye(design.shape[1])
        solution = linalg.cho_solve(linalg.cho_factor(gram, check_finite=False), design.T @ weighted_targets).astype(
            np.float32
        )
        return LinearSvm(solution[:-1], float(_BIAS_SCALE * solution[-1] - centre @ solution[:-1]))

    svm = start or least_squares(positives, negatives[:_FIRST_NEGATIVES])
    steps_left = _NEWTON_STEPS if start else _NEWTON_STEPS - 1
    for _ in range(steps_left):
        svm = least_squares(positives[svm.scores(positives) < _MARGIN], negatives[svm.scores(negatives) > -_MARGIN])
    return svm


def held_out_scores(positives: np.ndarray, negatives: np.ndarray, svm: LinearSvm) -> np.ndarray:
    """Score each positive by cross-validation. An SVM that has seen it is far too sure, most of all with few."""
    negatives = negatives[svm.scores(negatives) > _FAR_SCORE]  # the others are too far from the margin to matter
    folds = np.array_split(np.arange(len(positives)), _FOLDS)
    return np.concatenate(
        [fit_svm(np.delete(positives, fold, axis=0), negatives, svm).scores(positives[fold]) for fold in folds]
    )


def calibration(true_scores: np.ndarray, false_scores: np.ndarray, expected_objects: float) -> tuple[float, float]:
    """Fit Platt scaling, and return the slope and offset that turn a score into log odds.

    `true_scores` are those of objects, and `false_scores` those of false alarms. The pictures that gave the false
    alarms hold `expected_objects`, so the true scores are weighted to that total.
    """
    from sklearn.linear_model import LogisticRegression

    # Each picture gives only its best few false alarms, so most low ones are missing. Fit only to scores above a floor.
    floor = min(np.median(false_scores), true_scores.max() - _SCORE_SLACK) if len(false_scores) else -np.inf
    weight = expected_objects / len(true_scores)
    true_scores = true_scores[true_scores >= floor]
    false_scores = false_scores[false_scores >= floor]
    made_up_alarm = min(true_scores.min() - _SCORE_SLACK, -1)  # so that there is a false one in any case
    scores = np.concatenate([true_scores, false_scores, [made_up_alarm]])
    is_true = np.arange(len(scores)) < len(true_scores)
    weights = np.where(is_true, weight, 1)
    fit = LogisticRegression(C=10).fit(scores[:, None], is_true, weights)
    slope = max(float(fit.coef_[0, 0]), _LEAST_SLOPE)

    def surplus(offset: float) -> float:
        """Return the predicted number of true detections, less the real one."""
        return float(weights @ (expit(slope * scores + offset) - is_true))

    # The slope may have been raised, so find the offset anew: the one at which the predicted number is right.
    offset_bound = slope * float(np.abs(scores).max()) + _SURE_LOG_ODDS
    return slope, optimize.brentq(surplus, -offset_bound, offset_bound)
