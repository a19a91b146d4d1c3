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
from flobject_scale.store.label_tables import UNLABELLED
from flobject_scale.vision.gist import gist, scene_vectors

_NEIGHBOURS = (1, 5, 10, 25, 50, 100, 200)
_PLOTTED = 50
_RANK_OFFSET = 10  # a vote counts 1 / (its rank + this)
_SVM_IMAGES = 5000


def evaluate_presence(labelled: LabelledImages, cases: Iterable[Case], *, least: int = 10) -> Table:
    """Tabulate ROC AUC of k neighbours' votes and of an SVM, for classes that are in `least` test images."""
    ids = list(labelled.names)
    sources = labelled.table["source_id"].to_pylist()
    classes_in = {
        source_id: np.isin(list(labelled.names.values()), names)
        for source_id, names in zip(sources, labelled.table["labels"].to_pylist(), strict=True)
    }
    truths = []
    gists = []
    tested = set[str]()
    any_picture = None
    votes: dict[int, list[np.ndarray]] = {k: [] for k in _NEIGHBOURS}
    for case in cases:
        nearest, _ = labelled.neighbours_either_way(case.picture, _NEIGHBOURS[-1], case.twins)
        for k, shares in votes.items():
            neighbour_classes = [classes_in[neighbour.source_id] for neighbour in nearest[:k]]
            shares.append(
                np.average(neighbour_classes, axis=0, weights=1 / (_RANK_OFFSET + np.arange(len(neighbour_classes))))
            )
        truths.append(np.isin(ids, [*np.unique(case.truth.mask), *(hit.id for hit in case.truth.objects)]))
        gists.append(gist(case.picture))
        tested.update(case.twins)
        any_picture = case.picture
    truth = np.array(truths)
    counted = np.flatnonzero((truth.sum(axis=0) >= least) & ~truth.all(axis=0))
    if any_picture is None or not len(counted):
        raise FlobjectError(
            f"no class is in {least} test images and missing from another; lower --least, or add images"
        )

    scores = {f"k={k}": np.array(shares) for k, shares in votes.items()}
    if len(tested.intersection(sources)) < len(sources):
        # A search for as many neighbours as there are images lists all that were not tested.
        training = labelled.neighbours(any_picture, len(sources), tested)
        training = sorted(training, key=lambda hit: labelled.row(hit)["content_hash"])[:_SVM_IMAGES]
        frames = labelled.searcher.frames(training, ["image"])
        train = scene_vectors(np.array([gist(jpeg.decode(frame["image"])) for frame in frames]))
        present = np.array([classes_in[hit.source_id] for hit in training])
        scores["SVM"] = _svm_scores(train, present, scene_vectors(np.array(gists)), counted)
    rows: list[dict[str, object]] = []
    plots = []
    for column in counted:
        name = labelled.names[ids[column]]
        aucs = {method: float(roc_auc_score(truth[:, column], values[:, column])) for method, values in scores.items()}
        rows.append({"class": name, "images": int(truth[:, column].sum()), **aucs})
        curves = {
            method: roc_curve(truth[:, column], scores[method][:, column])[:2]
            for method in (f"k={_PLOTTED}", "SVM")
            if method in scores
        }
        plots.append(Plot(name, "false positive rate", "true positive rate", curves))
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
    for column in (column for column in counted if 0 < present[:, column].sum() < len(train)):
        svm = SVC(kernel="precomputed", class_weight="balanced").fit(kernel[: len(train)], present[:, column])
        scores[:, column] = svm.decision_function(kernel[len(train) :])
    return scores


def evaluate_parse(labelled: LabelledImages, cases: Iterable[Case], *, unaligned: bool = True) -> Table:
    """Tabulate the share of labelled pixels that get their class, overall and by class."""
    methods = {"aligned": True, **({"unaligned": False} if unaligned else {})}
    if labelled.settings.features.feature_set.labels_from_tokens:
        methods = {"learned": True}
    right = {method: Counter[int]() for method in methods}
    pixels = Counter[int]()

    def pixel_counts(ids: np.ndarray) -> dict[int, int]:
        classes, counts = np.unique(ids[ids != UNLABELLED], return_counts=True)
        return dict(zip(classes.tolist(), counts.tolist(), strict=True))

    for picture, framing, truth, twins in cases:
        pixels.update(pixel_counts(truth.mask))
        for method, aligned in methods.items():
            guess = answers.parse(labelled, picture, framing, twins, aligned=aligned).classes
            right[method].update(pixel_counts(truth.mask[guess == truth.mask]))
    if not pixels:
        raise FlobjectError("the test images have no labelled pixel; check the annotations and --classes")

    def row(name: str, ids: list[int], by_class: bool = False) -> dict[str, object]:
        """Return the accuracy over some classes' pixels or, `by_class`, the mean of the classes' accuracies."""
        total = sum(pixels[i] for i in ids)
        shares = {
            method: sum(hits[i] / (pixels[i] * len(ids) if by_class else total) for i in ids)
            for method, hits in right.items()
        }
        return {"class": name, "pixels": total, **{method: 100 * share for method, share in shares.items()}}

    ids = sorted(pixels, key=lambda i: -pixels[i])
    rows = [row(labelled.names.get(i, f"id {i}, not in the store"), [i]) for i in ids]
    return Table("parse", "pixels right, %", [*rows, row("class mean", ids, by_class=True), row("all pixels", ids)])
