"""Found objects against true boxes of any class: CorLoc and class-agnostic average precision."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import FlobjectError
from flobject_scale.evaluation.average_precision import box_record, precisions
from flobject_scale.evaluation.results import Table
from flobject_scale.objects.analyzer import Analysis, Region
from flobject_scale.store.label_tables import Labels

_CENTRAL_SHARE = 0.7  # of each side


class Boxes(NamedTuple):
    """One picture's found and true objects."""

    found: Sequence[Region]  # best first
    true: np.ndarray  # (n, 4)
    crowds: Sequence[Sequence[float]] = ()  # in which a box is neither right nor wrong


def evaluate_boxes(analyze: Callable[[np.ndarray], Analysis], pictures: Iterable[tuple[np.ndarray, Labels]]) -> Table:
    """Tabulate CorLoc and AP50 of the model's objects, beside a baseline of one fixed box in the middle.

    A picture without a true box counts only for AP50.
    """
    model = []
    baseline = []
    for picture, truth in pictures:
        true = np.reshape([instance.box for instance in truth.objects if "crowd" not in instance.flags], (-1, 4))
        crowds = [instance.box for instance in truth.objects if "crowd" in instance.flags]
        model.append(Boxes(analyze(picture).objects, true, crowds))
        baseline.append(Boxes([_central_box(picture)], true, crowds))
    if not any(len(boxes.true) for boxes in model):
        raise FlobjectError("the annotations have no object; check the path")
    methods = {"model": model, "central box": baseline}
    rows = [{"boxes": name, "images": len(model), **box_scores(boxes)} for name, boxes in methods.items()]
    return Table("boxes", "objects against true boxes, at an IoU of 0.5", rows)


def _central_box(picture: np.ndarray) -> Region:
    """Return the baseline's one object: a box in the middle, with 70% of the picture's width and height."""
    size = np.array(picture.shape[1::-1])
    corner = size * (1 - _CENTRAL_SHARE) / 2
    x, y, width, height = np.rint([*corner, *(size * _CENTRAL_SHARE)]).astype(int).tolist()
    return Region((x, y, width, height), 1.0, 0)


def box_scores(pictures: Sequence[Boxes]) -> dict[str, float]:
    """Return CorLoc, the share of pictures whose best box fits a true one, and AP50. Both are from 0 to 1."""
    is_right = []
    truths = []
    detections = []
    for number, (found, true, crowds) in enumerate(pictures):
        if len(true):
            is_right.append(bool(found) and _best_iou(found[0].box, true) >= 0.5)
        truths += [box_record(number, 1, box) | {"iscrowd": 0} for box in true.tolist()]
        truths += [box_record(number, 1, box) | {"iscrowd": 1} for box in crowds]
        detections += [box_record(number, 1, region.box) | {"score": region.score} for region in found]
    average_precision = precisions(truths, detections, len(pictures), [1]).mean()
    return {"CorLoc": float(np.mean(is_right)), "AP50": float(average_precision)}


def _best_iou(box: Sequence[float], others: np.ndarray) -> float:
    return float(rle.iou([list(map(float, box))], others.astype(float), [0] * len(others)).max())
