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
    """Fit some of `CLASSIFIERS` to (n, d) descriptors, and return each one's labels for the (m, d) test ones."""
    predicted = {}
    train_count = len(train)
    # An SVM also needs the similarities among the training rows, which then come first.
    queries = np.concatenate([train, test]) if any("SVM" in name for name in names) else test
    for metric in {name.split()[0] for name in names}:  # "L2", or "IK" for the intersection kernel
        similarity = intersections(queries, train) if metric == "IK" else -_squared_distances(queries, train)
        predicted[f"{metric} NN"] = labels[similarity[-len(test) :].argmax(axis=1)]
        if f"{metric} SVM" in names:
            if metric == "IK":
                gram = similarity / max(similarity[:train_count].diagonal().mean(), 1e-12)
            else:  # a Gaussian kernel, as wide as the mean squared distance
                gram = np.exp(similarity / max(-similarity[:train_count].mean(), 1e-12))
            svm = SVC(C=_C, kernel="precomputed").fit(gram[:train_count], labels)
            predicted[f"{metric} SVM"] = svm.predict(gram[train_count:])
    return {name: predicted[name] for name in names}


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1) - 2 * first @ second.T).clip(0)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the histogram intersection kernel, sum_k min(first[i, k], second[j, k]), of float32 histograms."""
    columns = np.ascontiguousarray(np.pad(second, ((0, -len(second) % LANES), (0, 0))).T)
    return _intersections(first, columns)[:, : len(second)]


@kernel
def _intersections(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the (n, m) sums of minima of (n, d) `rows` and (d, m) `columns`, where m is a multiple of `LANES`.

    It skips the zeros of `rows`, which make up most of a histogram of words.
    """
    width = columns.shape[1]
    sums = np.zeros((len(rows), width), np.float32)
    for k in range(len(columns)):
        for i in range(len(rows)):
            if rows[i, k]:
                value = splat(rows[i, k])
                for j in range(0, width, LANES):
                    other = load(columns, k * width + j)
                    store(sums, i * width + j, load(sums, i * width + j) + where(other < value, other, value))
    return sums
