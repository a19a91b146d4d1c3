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
    found: Sequence[Region]  # best first
    true: np.ndarray  # (n, 4)
    crowds: Sequence[Sequence[float]] = ()  # in which a box is neither right nor wrong


def evaluate_boxes(analyze: Callable[[np.ndarray], Analysis], pictures: Iterable[tuple[np.ndarray, Labels]]) -> Table:
    """Tabulate the model beside one fixed box in the middle. Pictures without a true box count only against AP50."""
    own, central = [], []
    for picture, truth in pictures:
        true = np.reshape([each.box for each in truth.objects if "crowd" not in each.flags], (-1, 4))
        own.append(Boxes(analyze(picture).objects, true, [each.box for each in truth.objects if "crowd" in each.flags]))
        size = np.array(picture.shape[1::-1])
        x, y, width, height = (
            np.rint([*(size * (1 - _CENTRAL_SHARE) / 2), *(size * _CENTRAL_SHARE)]).astype(int).tolist()
        )
        central.append(own[-1]._replace(found=[Region((x, y, width, height), 1.0, 0)]))
    if not any(len(each.true) for each in own):
        raise FlobjectError("the annotations have no object; check the path")
    methods = {"model": own, "central box": central}
    rows = [{"boxes": name, "images": len(own), **box_scores(boxes)} for name, boxes in methods.items()]
    return Table("boxes", "objects against true boxes, at an IoU of 0.5", rows)


def box_scores(pictures: Sequence[Boxes]) -> dict[str, float]:
    """Return the share of pictures whose best box fits a true one, and the average precision of all, from 0 to 1."""
    is_right = [
        bool(found) and rle.iou([list(map(float, found[0].box))], true.astype(float), [0] * len(true)).max() >= 0.5
        for found, true, _ in pictures
        if len(true)
    ]
    truths = [
        box_record(number, 1, box) | {"iscrowd": is_crowd}
        for number, each in enumerate(pictures)
        for is_crowd, boxes in enumerate((each.true.tolist(), each.crowds))
        for box in boxes
    ]
    guesses = [
        box_record(n, 1, one.box) | {"score": one.score} for n, each in enumerate(pictures) for one in each.found
    ]
    return {"CorLoc": float(np.mean(is_right)), "AP50": float(precisions(truths, guesses, len(pictures), [1]).mean())}
