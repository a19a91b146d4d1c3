"""CVAT's own XML, for images."""

import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.records import (
    Annotation,
    Complain,
    MaskCrop,
    Shape,
    box_around,
    ellipse,
    mask_of_runs,
    numbers_in,
    points_of,
    skipping,
)


def read_cvat(root: Element, uri: str, complain: Complain) -> Iterator[Annotation]:
    """Yield an annotation for each image of a document."""
    if root.find("track") is not None and root.find("image") is None:
        raise BadInputError('it has the tracks of a video; export the task as "CVAT for images", with its images')
    for image_number, image in enumerate(root.findall("image"), 1):
        origin = f"{uri}, image {image.get('name', image_number)}"
        with skipping(complain, origin):
            width, height = numbers_in([image.get("width", 0), image.get("height", 0)], "size").astype(int).tolist()
            size = (width, height) if width > 0 and height > 0 else None
            annotation = Annotation(origin, [image.attrib["name"]], size)
            for number, element in enumerate((child for child in image if child.tag != "tag"), 1):
                annotation.has_objects = True
                with skipping(complain, f"{origin}, object {number} ({element.get('label')})"):
                    annotation.shapes.append(_shape(element))
            yield annotation


def _shape(element: Element) -> Shape:
    """Read one of CVAT's objects: a box, polygon, ellipse or mask, with any rotation."""

    def numbers(*names: str) -> list[float]:
        return numbers_in([element.attrib[name] for name in names], element.tag).tolist()

    shape = Shape(element.attrib["label"], flags=frozenset(["occluded"] if element.get("occluded") == "1" else []))
    match element.tag:
        case "box":
            shape.box = box_around(points_of(numbers("xtl", "ytl", "xbr", "ybr"), 2))
        case "polygon":
            shape.polygons = [points_of(re.split("[,;]", element.attrib["points"].strip(";")))]
        case "ellipse":
            shape.polygons = [ellipse(*points_of(numbers("cx", "cy", "rx", "ry"), 2))]
        case "mask":
            shape.load_mask = partial(
                _decode_mask, element.attrib["rle"], *map(int, numbers("left", "top", "width", "height"))
            )
        case kind:
            raise BadInputError(f"CVAT's {kind} has no area")
    shape.turn(*numbers_in([element.get("rotation", 0)], "rotation"))
    return shape


def _decode_mask(runs: str, left: int, top: int, width: int, height: int) -> MaskCrop:
    """Decode one of CVAT's masks, whose run lengths go along the rows of its box."""
    return MaskCrop(left, top, mask_of_runs(runs.split(","), height, width))
