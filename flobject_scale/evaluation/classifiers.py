"""The paper's classifiers: nearest neighbour and SVM, each with the L2 and the intersection kernel."""

import numpy as np
from sklearn.svm import SVC

from flobject_scale.jit import kernel
from flobject_scale.simd import LANES, load, splat, store, where

CLASSIFIERS = ("L2 NN", "IK NN", "L2 SVM", "IK SVM")
_C = 10.0  # on kernels whose diagonal is about 1


def predictions(
    train: np.ndarray, labels: np.ndarray, test: np.ndarray, names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Fit the named classifiers to (n, d) descriptors, and return each one's labels for the (m, d) test ones."""
    predicted = {}
    count = len(train)
    queries = np.concatenate([train, test]) if any("SVM" in name for name in names) else test
    for family in {name.split()[0] for name in names}:
        similarity = intersections(queries, train) if family == "IK" else -_squared_distances(queries, train)
        predicted[f"{family} NN"] = labels[similarity[-len(test) :].argmax(axis=1)]
        if f"{family} SVM" in names:
            if family == "IK":
                gram = similarity / max(similarity[:count].diagonal().mean(), 1e-12)
            else:
                gram = np.exp(similarity / max(-similarity[:count].mean(), 1e-12))
            predicted[f"{family} SVM"] = SVC(C=_C, kernel="precomputed").fit(gram[:count], labels).predict(gram[count:])
    return {name: predicted[name] for name in names}


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1) - 2 * first @ second.T).clip(0)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the histogram intersection kernel, sum_k min(first[i, k], second[j, k]), of float32 histograms."""
    columns = np.ascontiguousarray(np.pad(second, ((0, -len(second) % LANES), (0, 0))).T)
    return _intersections(first, columns)[:, : len(second)]


@kernel
def _intersections(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Sum the minima, skipping the zeros that make up most of a histogram of words."""
    width = columns.shape[1]
    sums = np.zeros((len(rows), width), np.float32)
    for k in range(len(columns)):
        for i in range(len(rows)):
            if rows[i, k]:
                own = splat(rows[i, k])
                for j in range(0, width, LANES):
                    other = load(columns, k * width + j)
                    store(sums, i * width + j, load(sums, i * width + j) + where(other < own, other, own))
    return sums
