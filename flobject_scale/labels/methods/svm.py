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


class LinearSvm(NamedTuple):
    weights: np.ndarray
    bias: float

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias


def fit_svm(positives: np.ndarray, negatives: np.ndarray, start: LinearSvm | None = None) -> LinearSvm:
    """Fit an SVM to (n, d) positives and (m, d) negatives, optionally from an earlier one.

    Squared hinge loss is minimised by Newton's method, which is least squares on the examples inside the margin.
    """
    centre = negatives[:500].sum(axis=0) / max(len(negatives[:500]), 1)
    balance = np.clip(2000 / len(positives), 1, 10)

    def least_squares(plus: np.ndarray, minus: np.ndarray) -> LinearSvm:
        """Fit a ridge regression that scores some rows +1 and others -1. The former weigh `balance` times as much."""
        signs = np.repeat(np.array([balance**0.5, -1], np.float32), [len(plus), len(minus)])
        centred = np.concatenate([plus, minus]) - centre
        terms = np.column_stack([centred, np.full(len(signs), _BIAS_SCALE, np.float32)])
        terms *= np.abs(signs)[:, None]
        normal = (terms.T @ terms).astype(float) + _PENALTY * np.eye(terms.shape[1])
        solution = linalg.cho_solve(linalg.cho_factor(normal, check_finite=False), terms.T @ signs).astype(np.float32)
        return LinearSvm(solution[:-1], float(_BIAS_SCALE * solution[-1] - centre @ solution[:-1]))

    svm = start or least_squares(positives, negatives[:_FIRST_NEGATIVES])
    steps_left = _NEWTON_STEPS if start else _NEWTON_STEPS - 1
    for _ in range(steps_left):
        svm = least_squares(positives[svm.scores(positives) < 1.1], negatives[svm.scores(negatives) > -1.1])
    return svm


def held_out_scores(positives: np.ndarray, negatives: np.ndarray, svm: LinearSvm) -> np.ndarray:
    """Score each positive by cross-validation. An SVM that has seen it is far too sure, most of all with few."""
    negatives = negatives[svm.scores(negatives) > -1.4]  # the others are too far from the margin to matter
    folds = np.array_split(np.arange(len(positives)), _FOLDS)
    return np.concatenate(
        [fit_svm(np.delete(positives, fold, axis=0), negatives, svm).scores(positives[fold]) for fold in folds]
    )


def calibration(true: np.ndarray, false: np.ndarray, expected: float) -> tuple[float, float]:
    """Fit Platt scaling, and return the slope and offset that turn a score into log odds.

    `true` and `false` are the scores of objects and of false alarms. The pictures that gave those false alarms hold
    `expected` objects, so the true scores are weighted to that total.
    """
    from sklearn.linear_model import LogisticRegression

    # Each picture gives only its best few false alarms. Among low scores most are missing, which would flatten the fit.
    floor = min(np.median(false), true.max() - 0.1) if len(false) else -np.inf
    weight = expected / len(true)
    true = true[true >= floor]
    false = false[false >= floor]
    scores = np.concatenate([true, false, [min(true.min() - 0.1, -1)]])  # the last stands in where nothing was false
    is_true = np.arange(len(scores)) < len(true)
    weights = np.where(is_true, weight, 1)
    fit = LogisticRegression(C=10).fit(scores[:, None], is_true, weights)
    slope = max(float(fit.coef_[0, 0]), _LEAST_SLOPE)

    def surplus(offset: float) -> float:
        """Return the predicted number of true detections, less the real one."""
        return float(weights @ (expit(slope * scores + offset) - is_true))

    reach = slope * float(np.abs(scores).max()) + 50
    return slope, optimize.brentq(surplus, -reach, reach)
