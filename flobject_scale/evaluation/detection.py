"""Detection against annotations, by pycocotools."""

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
    """Tabulate average precision at an IoU of 0.5. Crowds, difficult objects and smaller boxes are ignored."""
    ids, wanted = labelled.state.classes, answers.known_classes(labelled.state, labels)
    truths: list[dict[str, Any]] = []
    modes = CONTEXTS if labelled.settings.features.feature_set.labels_from_tokens else (*CONTEXTS, _PRUNED)
    guesses: dict[str, list[dict[str, Any]]] = {mode: [] for mode in modes}
    shares: dict[str, list[float]] = {mode: [] for mode in guesses}
    for image, (picture, framing, truth, twins) in enumerate(cases):
        for each in truth.objects:
            ignored = min(each.box[2:]) < min_side or "difficult" in each.flags
            truths.append(box_record(image, each.id, each.box, ignored) | {"iscrowd": "crowd" in each.flags})
        for mode, records in guesses.items():
            found, share = answers.detect(labelled, picture, framing, mode.split(",")[0], twins, prune=mode == _PRUNED)
            records += [
                box_record(image, ids[each.label], each.box) | {"score": each.score}
                for each in found
                if each.label in (wanted or ids)
            ]
            shares[mode].append(share)

    counts = {
        name: sum(t["category_id"] == i and t["area"] > 0 and not t["iscrowd"] for t in truths)
        for name, i in sorted(ids.items())
    }
    names = [name for name, count in counts.items() if count and name in (wanted or ids)]
    if not names:
        raise FlobjectError(
            f"the test images have no such box of {min_side:g} px or more; check --label and --min-side"
        )
    images = len(shares["none"])
    curves = {
        mode: precisions(truths, records, images, [ids[name] for name in names]) for mode, records in guesses.items()
    }
    rows: list[dict[str, object]] = [
        {"class": name, "boxes": counts[name], **{mode: 100 * float(curves[mode][n].mean()) for mode in guesses}}
        for n, name in enumerate(names)
    ]
    rows.append(
        {
            "class": "mean",
            "boxes": sum(map(counts.__getitem__, names)),
            **{m: 100 * float(curves[m].mean()) for m in guesses},
        }
    )
    rows.append(
        {"class": "candidates scored, %", "boxes": "", **{mode: 100 * float(np.mean(shares[mode])) for mode in guesses}}
    )
    recalls = np.linspace(0, 1, 101)
    plots = [
        Plot(name, "recall", "precision", {mode: (recalls, curves[mode][n]) for mode in CONTEXTS})
        for n, name in enumerate(names)
    ]
    return Table("detect", "average precision at IoU 0.5, %", rows, plots)
