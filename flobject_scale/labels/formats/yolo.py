"""YOLO's text files, with a line for each box, rotated box or polygon."""

import re
from collections.abc import Mapping

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.class_lists import ClassList
from flobject_scale.labels.formats.records import (
    Annotation,
    Complain,
    Shape,
    box_around,
    numbers_in,
    points_of,
    skipping,
)

_SLACK = 0.5  # by which a fraction may lie outside its image


def is_yolo(text: str) -> bool:
    """Tell whether a text is empty, as for an image without objects, or has a line of five numbers or more."""
    return not text.strip() or bool(re.search(r"^[\s\"]*\d+(\.0*)?([\s,;\"]+-?\.?\d[\d.e+-]*){4}", text, re.M | re.I))


def read_yolo(text: str, uri: str, listed: ClassList, complain: Complain) -> Annotation:
    """Read one image's text file, which has a line for each object. `listed` names the class ids."""
    annotation = Annotation(uri, [uri], ids={name: number for number, name in listed.names.items()}, is_relative=True)
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip(" \t,;") and not line.lstrip().startswith("#"):
            annotation.has_objects = True
            with skipping(complain, f"{uri}, line {number}"):
                annotation.shapes.append(_shape(line.strip(" \t,;"), listed.names, listed.has_key_points))
    return annotation


def _shape(line: str, names: Mapping[int, str], has_key_points: bool) -> Shape:
    """Read a line: a class id, and then a box's middle and size, or a polygon's points."""
    # Where spaces separate the numbers, a comma within one is a decimal point.
    cells = re.split(r",?[\s;]+" if re.search(r"[\s;]", line) else ",", line.replace('"', ""))
    class_id = numbers_in(cells[:1], "class")[0]
    values = numbers_in(cells[1:], "box")
    if class_id not in names:
        raise BadInputError(f"its class is {cells[0]}, which the class list lacks")
    is_box = has_key_points or len(values) in (4, 5)  # a detector adds its score
    whole_points = values[: len(values) // 2 * 2]  # without a polygon's score
    points = points_of(values[:4], least=2) if is_box else points_of(whole_points)
    if abs(points - 0.5).max() > 0.5 + _SLACK:  # well outside 0 to 1
        raise BadInputError("its coordinates should be fractions of the image, from 0 to 1")
    if is_box:
        middle, size = points
        return Shape(names[class_id], box=box_around(np.array([middle - size / 2, middle + size / 2])))
    return Shape(names[class_id], [points])
