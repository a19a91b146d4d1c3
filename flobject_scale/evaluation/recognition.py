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
    ids, sources = list(labelled.names), labelled.table["source_id"].to_pylist()
    has = {
        s: np.isin(list(labelled.names.values()), own)
        for s, own in zip(sources, labelled.table["labels"].to_pylist(), strict=True)
    }
    truths, gists, tested, first = [], [], set[str](), None
    votes: dict[int, list[np.ndarray]] = {k: [] for k in _NEIGHBOURS}
    for case in cases:
        nearest, _ = labelled.neighbours_either_way(case.picture, _NEIGHBOURS[-1], case.twins)
        for k, shares in votes.items():
            ballots = [has[neighbour.source_id] for neighbour in nearest[:k]]
            shares.append(np.average(ballots, axis=0, weights=1 / (_RANK_OFFSET + np.arange(len(ballots)))))
        truths.append(np.isin(ids, [*np.unique(case.truth.mask), *(each.id for each in case.truth.objects)]))
        gists.append(gist(case.picture))
        tested.update(case.twins)
        first = case.picture
    truth = np.array(truths)
    counted = np.flatnonzero((truth.sum(axis=0) >= least) & ~truth.all(axis=0))
    if first is None or not len(counted):
        raise FlobjectError(
            f"no class is in {least} test images and missing from another; lower --least, or add images"
        )

    scores = {f"k={k}": np.array(shares) for k, shares in votes.items()}
    if len(tested.intersection(sources)) < len(sources):
        training = labelled.neighbours(first, len(sources), tested)
        training = sorted(training, key=lambda each: labelled.row(each)["content_hash"])[:_SVM_IMAGES]
        frames = labelled.searcher.frames(training, ["image"])
        known = scene_vectors(np.array([gist(jpeg.decode(frame["image"])) for frame in frames]))
        present = np.array([has[each.source_id] for each in training])
        scores["SVM"] = _svm_scores(known, present, scene_vectors(np.array(gists)), counted)
    rows: list[dict[str, object]] = []
    plots = []
    for c in counted:
        name = labelled.names[ids[c]]
        aucs = {method: float(roc_auc_score(truth[:, c], values[:, c])) for method, values in scores.items()}
        rows.append({"class": name, "images": int(truth[:, c].sum()), **aucs})
        curves = {
            method: roc_curve(truth[:, c], scores[method][:, c])[:2]
            for method in (f"k={_PLOTTED}", "SVM")
            if method in scores
        }
        plots.append(Plot(name, "false positive rate", "true positive rate", curves))
    means = {method: float(np.mean(np.array([row[method] for row in rows]))) for method in scores}
    rows.append({"class": "mean", "images": len(truth), **means})
    return Table("presence", "object presence: ROC AUC", rows, plots=plots)


def _svm_scores(known: np.ndarray, present: np.ndarray, asked: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return each class's SVM scores, with a Gaussian kernel that is computed once for all."""
    both = np.concatenate([known, asked])
    distances = np.square(both).sum(axis=1)[:, None] + np.square(known).sum(axis=1) - 2 * both @ known.T
    kernel, scores = (
        np.exp(-2 * distances.astype(float) / max(distances.mean(), 1e-9)),
        np.zeros((len(asked), present.shape[1])),
    )
    for c in (c for c in counted if 0 < present[:, c].sum() < len(known)):
        svm = SVC(kernel="precomputed", class_weight="balanced").fit(kernel[: len(known)], present[:, c])
        scores[:, c] = svm.decision_function(kernel[len(known) :])
    return scores


def evaluate_parse(labelled: LabelledImages, cases: Iterable[Case], *, unaligned: bool = True) -> Table:
    """Tabulate the share of labelled pixels that get their class, overall and by class."""
    methods = {"aligned": True, **({"unaligned": False} if unaligned else {})}
    if labelled.settings.features.feature_set.labels_from_tokens:
        methods = {"learned": True}
    right, pixels = {method: Counter[int]() for method in methods}, Counter[int]()

    def tally(ids: np.ndarray) -> dict[int, int]:
        return dict(
            zip(*(each.tolist() for each in np.unique(ids[ids != UNLABELLED], return_counts=True)), strict=True)
        )

    for picture, framing, truth, twins in cases:
        pixels.update(tally(truth.mask))
        for method, aligned in methods.items():
            guess = answers.parse(labelled, picture, framing, twins, aligned=aligned).classes
            right[method].update(tally(truth.mask[guess == truth.mask]))
    if not pixels:
        raise FlobjectError("the test images have no labelled pixel; check the annotations and --classes")

    def row(name: str, ids: list[int], by_class: bool = False) -> dict[str, object]:
        total = sum(pixels[i] for i in ids)
        shares = {
            m: sum(hits[i] / (pixels[i] * len(ids) if by_class else total) for i in ids) for m, hits in right.items()
        }
        return {"class": name, "pixels": total, **{method: 100 * share for method, share in shares.items()}}

    ids = sorted(pixels, key=lambda i: -pixels[i])
    rows = [row(labelled.names.get(i, f"id {i}, not in the store"), [i]) for i in ids]
    return Table("parse", "pixels right, %", [*rows, row("class mean", ids, by_class=True), row("all pixels", ids)])
