"""Object presence and label transfer, against annotations."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.svm import SVC

from flobject_scale.errors import FlobjectError
from flobject_scale.evaluation.annotated import Case
from flobject_scale.evaluation.results import Plot, Table
from flobject_scale.labels import answers
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.media import jpeg
from flobject_scale.search.searcher import Hit
from flobject_scale.store.label_tables import UNLABELLED
from flobject_scale.vision.gist import gist, scene_vectors

_NEIGHBOURS = (1, 5, 10, 25, 50, 100, 200)
_PLOTTED = 50
_RANK_OFFSET = 10  # a vote counts 1 / (its rank + this)
_SVM_IMAGES = 5000


def evaluate_presence(labelled: LabelledImages, cases: Iterable[Case], *, least: int = 10) -> Table:
    """Tabulate how well each class's presence in a test image is predicted, as ROC AUC.

    The predictors are votes of the k nearest labelled images, and an SVM on gist. A class counts if it is in `least`
    test images or more, and not in all.
    """
    ids = list(labelled.names)
    names = list(labelled.names.values())
    rows = labelled.table.select(["source_id", "labels"]).to_pylist()
    classes_in = {row["source_id"]: np.isin(names, row["labels"]) for row in rows}  # (C,) bool for each image
    truths = []
    gists = []
    tested = set[str]()  # the labelled images that are test images too
    any_picture = None
    votes: dict[int, list[np.ndarray]] = {k: [] for k in _NEIGHBOURS}
    for case in cases:
        nearest, _ = labelled.neighbours_either_way(case.picture, _NEIGHBOURS[-1], case.twins)
        for k, shares in votes.items():
            shares.append(_vote([classes_in[neighbour.source_id] for neighbour in nearest[:k]]))
        true_ids = [*np.unique(case.truth.mask), *(instance.id for instance in case.truth.objects)]
        truths.append(np.isin(ids, true_ids))
        gists.append(gist(case.picture))
        tested.update(case.twins)  # the test image's own sources in the store
        any_picture = case.picture
    truth = np.array(truths)
    counted_classes = np.flatnonzero((truth.sum(axis=0) >= least) & ~truth.all(axis=0))
    if any_picture is None or not len(counted_classes):
        raise FlobjectError(
            f"no class is in {least} test images and missing from another; lower --least, or add images"
        )

    scores = {f"k={k}": np.array(shares) for k, shares in votes.items()}
    if classes_in.keys() - tested:
        training, train_vectors = _svm_training_set(labelled, any_picture, tested)
        present = np.array([classes_in[hit.source_id] for hit in training])
        scores["SVM"] = _svm_scores(train_vectors, present, scene_vectors(np.array(gists)), counted_classes)
    return _presence_table(names, truth, scores, counted_classes)


def _vote(neighbour_classes: list[np.ndarray]) -> np.ndarray:
    """Return each class's share of the votes, from neighbours' (C,) flags of presence. The first count most."""
    weights = 1 / (_RANK_OFFSET + np.arange(len(neighbour_classes)))
    return np.average(neighbour_classes, axis=0, weights=weights)


def _svm_training_set(
    labelled: LabelledImages, any_picture: np.ndarray, tested: set[str]
) -> tuple[list[Hit], np.ndarray]:
    """Return a sample of the labelled images that were not `tested`, with their (n, d) gist vectors."""
    # A search for as many neighbours as there are images lists them all, whatever the query.
    untested = labelled.neighbours(any_picture, len(labelled.table), tested)
    sample = sorted(untested, key=lambda hit: labelled.row(hit)["content_hash"])[:_SVM_IMAGES]
    frames = labelled.searcher.frames(sample, ["image"])
    return sample, scene_vectors(np.array([gist(jpeg.decode(frame["image"])) for frame in frames]))


def _presence_table(names: list[str], truth: np.ndarray, scores: dict[str, np.ndarray], counted: np.ndarray) -> Table:
    """Lay out each method's AUC and ROC curves, for the `counted` columns of (images, C) truth and scores."""
    rows: list[dict[str, object]] = []
    plots = []
    for column in counted:
        is_present = truth[:, column]
        aucs = {method: float(roc_auc_score(is_present, values[:, column])) for method, values in scores.items()}
        rows.append({"class": names[column], "images": int(is_present.sum()), **aucs})
        plotted = [method for method in (f"k={_PLOTTED}", "SVM") if method in scores]
        curves = {method: roc_curve(is_present, scores[method][:, column])[:2] for method in plotted}
        plots.append(Plot(names[column], "false positive rate", "true positive rate", curves))
    means = {method: float(np.mean(np.array([row[method] for row in rows]))) for method in scores}
    rows.append({"class": "mean", "images": len(truth), **means})
    return Table("presence", "object presence: ROC AUC", rows, plots=plots)


def _svm_scores(train: np.ndarray, present: np.ndarray, test: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return (test images, classes) SVM scores, with a Gaussian kernel that is computed once for all classes.

    `present` is (train images, classes) bool. Only the columns in `counted` are fitted.
    """
    both = np.concatenate([train, test])
    distances = np.square(both).sum(axis=1)[:, None] + np.square(train).sum(axis=1) - 2 * both @ train.T
    kernel = np.exp(-2 * distances.astype(float) / max(distances.mean(), 1e-9))
    scores = np.zeros((len(test), present.shape[1]))
    for column in counted:
        if present[:, column].all() or not present[:, column].any():
            continue
        svm = SVC(kernel="precomputed", class_weight="balanced").fit(kernel[: len(train)], present[:, column])
        scores[:, column] = svm.decision_function(kernel[len(train) :])
    return scores


def evaluate_parse(labelled: LabelledImages, cases: Iterable[Case], *, unaligned: bool = True) -> Table:
    """Tabulate the share of labelled pixels that get their class, overall and by class.

    With classic features, `unaligned` adds a column for voting without SIFT Flow.
    """
    # Each column's name, and whether its voters are aligned.
    if labelled.settings.features.feature_set.labels_from_tokens:
        methods = {"learned": True}
    elif unaligned:
        methods = {"aligned": True, "unaligned": False}
    else:
        methods = {"aligned": True}
    right_pixels = {method: Counter[int]() for method in methods}
    true_pixels = Counter[int]()

    def pixel_counts(ids: np.ndarray) -> dict[int, int]:
        classes, counts = np.unique(ids[ids != UNLABELLED], return_counts=True)
        return dict(zip(classes.tolist(), counts.tolist(), strict=True))

    for picture, framing, truth, twins in cases:
        true_pixels.update(pixel_counts(truth.mask))
        for method, aligned in methods.items():
            guess = answers.parse(labelled, picture, framing, twins, aligned=aligned).classes
            right_pixels[method].update(pixel_counts(truth.mask[guess == truth.mask]))
    if not true_pixels:
        raise FlobjectError("the test images have no labelled pixel; check the annotations and --classes")

    def row(name: str, ids: list[int], by_class: bool = False) -> dict[str, object]:
        """Return the accuracy over some classes' pixels or, `by_class`, the mean of the classes' accuracies."""
        total = sum(true_pixels[class_id] for class_id in ids)
        divisors = {class_id: true_pixels[class_id] * len(ids) if by_class else total for class_id in ids}
        accuracies = {
            method: 100 * sum(right[class_id] / divisors[class_id] for class_id in ids)
            for method, right in right_pixels.items()
        }
        return {"class": name, "pixels": total, **accuracies}

    ids = sorted(true_pixels, key=lambda class_id: -true_pixels[class_id])
    rows = [row(labelled.names.get(class_id, f"id {class_id}, not in the store"), [class_id]) for class_id in ids]
    return Table("parse", "pixels right, %", [*rows, row("class mean", ids, by_class=True), row("all pixels", ids)])
