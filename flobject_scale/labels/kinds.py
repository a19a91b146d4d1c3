"""Whether labels cover whole scenes or only some objects, and which classes have enough of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from flobject_scale.labels.methods.appearance import MIN_EXAMPLES, MIN_SIDE
from flobject_scale.names import Task
from flobject_scale.settings import Features
from flobject_scale.store.label_tables import UNLABELLED, Instance, Labels, class_positions, objects_of

_LOOKED_AT, _LEAST_IMAGES = 10, 3  # of each class


def is_background(name: str) -> bool:
    return name.strip("_") == "background"


def is_typical(instance: Instance) -> bool:
    """Tell whether a detector should learn from an object."""
    return min(instance.box[2:]) >= MIN_SIDE and not {"crowd", "difficult"} & {*instance.flags}


def is_scene(labels: Labels, classes: Mapping[str, int]) -> bool:
    """Tell whether half of a picture or more is labelled, and not merely by boxes."""
    nothing = [UNLABELLED, *(number for name, number in classes.items() if is_background(name))]
    is_labelled, in_boxes = ~np.isin(labels.mask, nothing), np.zeros(labels.mask.shape, bool)
    for x, y, width, height in (each.box for each in labels.objects if each.id not in nothing):
        in_boxes[round(y) : round(y + height), round(x) : round(x + width)] = True
    is_boxed = (in_boxes != is_labelled).mean() < 0.01 and is_labelled.mean() < 0.99
    return bool(is_labelled.mean() >= 0.5 and not is_boxed)


def task_for(table: pa.Table, classes: Mapping[str, int]) -> Task:
    """Return "parse" if every class is labelled in whole scenes, where no object is left out, and else "detect"."""
    rows = defaultdict[str, list[int]](list)
    for number, names in enumerate(table["labels"].to_pylist()):
        for name in names:
            rows[name].append(number)

    @cache
    def scene_at(number: int) -> bool:
        return is_scene(Labels.of(table.slice(number, 1).to_pylist()[0]), classes)

    common = [own for own in rows.values() if len(own) >= _LEAST_IMAGES] or list(rows.values())
    return "parse" if all(np.mean(list(map(scene_at, own[:_LOOKED_AT]))) > 0.4 for own in common) else "detect"


class Positions:
    """Turns masks into positions among the classes. "None of these" comes after them, and -1 is unknown."""

    def __init__(self, classes: dict[str, int], task: Task) -> None:
        self._classes, self._task, self._by_id = classes, task, class_positions(classes)

    def of(self, row: dict[str, Any]) -> np.ndarray:
        """What a labelled scene leaves out is unknown. Around labelled objects, it is none of them."""
        positions = self._by_id[(labels := Labels.of(row)).mask]
        if self._task == "detect" and not is_scene(labels, self._classes):
            positions[positions < 0] = len(self._classes)
        return positions


def typical_counts(rows: list[dict[str, Any]]) -> Counter[int]:
    return Counter(each.id for row in rows for each in objects_of(row) if is_typical(each))


def least_boxes(features: Features) -> int:
    return 1 if features.feature_set.labels_from_tokens else MIN_EXAMPLES


def scarcities(rows: list[dict[str, Any]], classes: Mapping[str, int], features: Features) -> Iterator[str]:
    """Yield a line for each class that has too few boxes to be detected well."""
    counts, present = typical_counts(rows), {name for row in rows for name in row["labels"]}
    for name in sorted(present):
        if (count := counts[classes[name]]) < MIN_EXAMPLES and not is_background(name):
            effect = "will miss many" if count >= least_boxes(features) else "cannot find it"
            yield f"{name} has {count} clear boxes of {MIN_SIDE} px, and needs {MIN_EXAMPLES}; `detect` {effect}"
