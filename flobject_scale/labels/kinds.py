"""Whether labels cover whole scenes or only some objects, and which classes have enough of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from flobject_scale.labels.methods.appearance import MIN_EXAMPLES, MIN_SIDE
from flobject_scale.names import Task
from flobject_scale.settings import Features
from flobject_scale.store.label_tables import UNLABELLED, Instance, Labels, class_positions, objects_of

_LOOKED_AT = 10  # images of each class, in choosing the task
_LEAST_IMAGES = 3  # a rarer class does not count in that choice
_SCENE_SHARE = 0.4  # of a class's images, above which it counts as labelled in whole scenes
_LEAST_LABELLED = 0.5  # of a picture, for it to be a labelled scene
_BOX_TOLERANCE = 0.02  # of the borders between classes, which may lie off the boxes' sides
_SIDE_THICKNESS = 2  # to OpenCV, which draws a pixel on each side of the line
_WHOLE_PICTURE = 0.99


def is_background(name: str) -> bool:
    return name.strip("_") == "background"


def is_clear(instance: Instance) -> bool:
    """Tell whether an object is a single one that is not marked as difficult."""
    return not {"crowd", "difficult"} & {*instance.flags}


def is_typical(instance: Instance) -> bool:
    """Tell whether every kind of detector can learn from an object: it is clear, and not tiny."""
    return min(instance.box[2:]) >= MIN_SIDE and is_clear(instance)


def is_scene(labels: Labels, classes: Mapping[str, int]) -> bool:
    """Tell whether half of a picture or more is labelled, and not merely by boxes."""
    ignored = [UNLABELLED, *(class_id for name, class_id in classes.items() if is_background(name))]
    labelled_share = np.mean(~np.isin(labels.mask, ignored))
    if labelled_share >= _WHOLE_PICTURE:
        return True  # a mask that covers everything may well be made of rectangles
    return bool(labelled_share >= _LEAST_LABELLED) and not _is_only_boxes(labels)


def _is_only_boxes(labels: Labels) -> bool:
    """Tell whether the mask's classes change only along the sides of the objects' boxes."""
    mask = labels.mask
    sides = np.zeros(mask.shape, np.uint8)
    for x, y, width, height in (instance.box for instance in labels.objects):
        cv2.rectangle(sides, (round(x), round(y)), (round(x + width), round(y + height)), 1, _SIDE_THICKNESS)
    is_border = (mask[1:, 1:] != mask[:-1, 1:]) | (mask[1:, 1:] != mask[1:, :-1])
    return bool(np.sum(is_border & (sides[1:, 1:] == 0)) <= _BOX_TOLERANCE * is_border.sum())


def task_for(table: pa.Table, classes: Mapping[str, int]) -> Task:
    """Return "parse" if every common class is labelled in whole scenes, and "detect" if any is in single objects."""
    rows_by_class = defaultdict[str, list[int]](list)
    for number, names in enumerate(table["labels"].to_pylist()):
        for name in names:
            rows_by_class[name].append(number)

    @cache
    def row_is_scene(number: int) -> bool:
        return is_scene(Labels.of(table.slice(number, 1).to_pylist()[0]), classes)

    common = [rows for rows in rows_by_class.values() if len(rows) >= _LEAST_IMAGES]
    for rows in common or rows_by_class.values():
        if np.mean([row_is_scene(number) for number in rows[:_LOOKED_AT]]) <= _SCENE_SHARE:
            return "detect"
    return "parse"


class Positions:
    """Renumbers masks from class ids to positions 0 to C - 1. Position C is "none of these", and -1 is unknown."""

    def __init__(self, classes: dict[str, int], task: Task) -> None:
        self._classes = classes
        self._task = task
        self._by_id = class_positions(classes)

    def of(self, row: dict[str, Any]) -> np.ndarray:
        """Return a labelled image's mask as (height, width) positions.

        What a labelled scene leaves out is unknown. Around labelled objects, it is "none of these".
        """
        labels = Labels.of(row)
        positions = self._by_id[labels.mask]
        if self._task == "detect" and not is_scene(labels, self._classes):
            positions[positions < 0] = len(self._classes)
        return positions


def typical_counts(rows: list[dict[str, Any]]) -> Counter[int]:
    """Count the objects that a detector can learn from, by class id."""
    return Counter(instance.id for row in rows for instance in objects_of(row) if is_typical(instance))


def least_boxes(features: Features) -> int:
    """Return how many typical boxes a class needs to get a detector."""
    return 1 if features.feature_set.labels_from_tokens else MIN_EXAMPLES


def scarcities(rows: list[dict[str, Any]], classes: Mapping[str, int], features: Features) -> Iterator[str]:
    """Yield a line for each class that has too few boxes to be detected well."""
    counts = typical_counts(rows)
    present = {name for row in rows for name in row["labels"]}
    for name in sorted(present):
        count = counts[classes[name]]
        if count < MIN_EXAMPLES and not is_background(name):
            effect = "will miss many" if count >= least_boxes(features) else "cannot find it"
            yield f"{name} has {count} clear boxes of {MIN_SIDE} px, and needs {MIN_EXAMPLES}; `detect` {effect}"
