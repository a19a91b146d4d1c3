"""Detection against annotations, by pycocotools."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.evaluation.annotated import Case
from flobject_scale.evaluation.average_precision import box_record, precisions
from flobject_scale.evaluation.results import Plot, Table
from flobject_scale.labels import answers
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.names import CONTEXTS

_PRUNED = "clusters, pruned"  # only sliding windows are many enough for that


def evaluate_detect(
    labelled: LabelledImages, cases: Iterable[Case], labels: Sequence[str] = (), *, min_side: float = 16
) -> Table:
    """Tabulate each class's average precision at an IoU of 0.5, under each kind of context.

    Crowds, difficult objects and boxes with a side under `min_side` pixels are ignored.
    """
    ids = labelled.state.classes
    wanted = answers.known_classes(labelled.state, labels) or ids
    modes = CONTEXTS if labelled.settings.features.feature_set.labels_from_tokens else (*CONTEXTS, _PRUNED)
    truths: list[dict[str, Any]] = []
    detections: dict[str, list[dict[str, Any]]] = {mode: [] for mode in modes}
    scored_shares: dict[str, list[float]] = {mode: [] for mode in modes}
    for image, (picture, framing, truth, own_sources) in enumerate(cases):
        for instance in truth.objects:
            ignored = min(instance.box[2:]) < min_side or "difficult" in instance.flags
            record = box_record(image, instance.id, instance.box, ignored)
            truths.append(record | {"iscrowd": "crowd" in instance.flags})
        for mode, records in detections.items():
            context = "clusters" if mode == _PRUNED else mode
            detected, share = answers.detect(
                labelled, picture, framing, context, without=own_sources, prune=mode == _PRUNED
            )
            records += [
                box_record(image, ids[detection.label], detection.box) | {"score": detection.score}
                for detection in detected
                if detection.label in wanted
            ]
            scored_shares[mode].append(share)

    # An ignored box has a negative area in its record.
    boxes_by_id = Counter(record["category_id"] for record in truths if record["area"] > 0 and not record["iscrowd"])
    counts = {name: boxes_by_id[ids[name]] for name in sorted(ids) if boxes_by_id[ids[name]] and name in wanted}
    if not counts:
        raise FlobjectError(
            f"the test images have no such box of {min_side:g} px or more; check --label and --min-side"
        )
    images = len(scored_shares["none"])
    class_ids = [ids[name] for name in counts]
    curves = {mode: precisions(truths, records, images, class_ids) for mode, records in detections.items()}
    return _table(counts, curves, scored_shares)


def _table(counts: dict[str, int], curves: dict[str, np.ndarray], scored_shares: dict[str, list[float]]) -> Table:
    """Lay out the results. `counts` has each class's true boxes, and `curves` each mode's (classes, 101) precisions."""
    rows: list[dict[str, object]] = []
    plots = []
    recalls = np.linspace(0, 1, 101)
    for number, (name, count) in enumerate(counts.items()):
        by_mode = {mode: 100 * float(curve[number].mean()) for mode, curve in curves.items()}
        rows.append({"class": name, "boxes": count, **by_mode})
        plots.append(Plot(name, "recall", "precision", {mode: (recalls, curves[mode][number]) for mode in CONTEXTS}))
    means = {mode: 100 * float(curve.mean()) for mode, curve in curves.items()}
    rows.append({"class": "mean", "boxes": sum(counts.values()), **means})
    scored = {mode: 100 * float(np.mean(shares)) for mode, shares in scored_shares.items()}
    rows.append({"class": "candidates scored, %", "boxes": "", **scored})
    return Table("detect", "average precision at IoU 0.5, %", rows, plots)
