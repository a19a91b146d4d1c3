"""COCO, and the labelme program's own JSON."""

import base64
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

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
    reading,
    skipping,
)
from flobject_scale.media.images import decode_binary_mask

Record = dict[str, Any]
_DIGIT_OFFSET = ord("0")  # of the letters in COCO's text form of run lengths, each of which holds six bits
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000
_CONTINUES_BIT = 0b100000
_MOST_BITS = 60  # of one number


def read_json(text: str, uri: str, complain: Complain) -> list[Annotation]:
    """Return the annotations in a COCO or labelme document. Keys may be in any letter case."""
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: {key.lower(): value for key, value in pairs})
    except (ValueError, RecursionError) as error:
        place = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadInputError(f"it is not JSON{place}") from None
    with reading("structure"):
        if isinstance(document, dict) and "shapes" in document:
            return [_labelme(document, uri, complain)]
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
            return list(_coco(document, uri, complain))
    raise BadInputError("it is neither a COCO data set nor labelme JSON")


def _size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return an image's stated width and height, or None if either is missing or not positive."""
    sides = numbers_in((width or 0, height or 0), "size").astype(int).tolist()
    return (sides[0], sides[1]) if min(sides) > 0 else None


def _labelme(document: Record, uri: str, complain: Complain) -> Annotation:
    """Read a labelme document, which describes one image."""
    shapes: dict[Any, Shape] = {}
    for number, record in enumerate(document["shapes"], 1):
        with skipping(complain, f"{uri}, shape {number}"):
            shape = _labelme_shape(record)
            # Polygons with one label and one group are the pieces of one object.
            is_piece = record.get("group_id") is not None and shape.polygons
            key = (shape.name, str(record["group_id"])) if is_piece else number
            if key in shapes:
                shapes[key].polygons += shape.polygons
            else:
                shapes[key] = shape
    size = _size(document.get("imagewidth"), document.get("imageheight"))
    return Annotation(
        uri,
        [uri, str(document.get("imagepath") or "")],
        size,
        list(shapes.values()),
        has_objects=bool(document["shapes"]),
    )


def _labelme_shape(record: Record) -> Shape:
    """Read one of labelme's shapes: a polygon, rectangle, mask or circle."""
    flags = {flag.lower() for flag, is_set in (record.get("flags") or {}).items() if is_set}
    shape = Shape(str(record["label"] or ""), flags=frozenset(flags & {"occluded", "crop", "difficult"}))
    match kind := (record.get("shape_type") or "polygon").lower():
        case "polygon" | "oriented_rectangle":
            shape.polygons = [points_of(record["points"])]
        case "rectangle":
            shape.box = box_around(points_of(record["points"], 2))
        case "mask":
            left, top = points_of(record["points"], 2).min(axis=0)
            data = base64.b64decode(record["mask"])
            shape.load_mask = lambda: MaskCrop(int(left), int(top), decode_binary_mask(data))
        case "circle":
            middle, rim = points_of(record["points"], 2)
            shape.polygons = [ellipse(middle, np.hypot(*(rim - middle)))]
        case _:
            raise BadInputError(f"a {kind} has no area")
    return shape


def _coco(document: Record, uri: str, complain: Complain) -> Iterator[Annotation]:
    """Yield an annotation for each image of a COCO data set, even one without objects."""
    names = {_id_text(category["id"]): str(category.get("name") or "") for category in document["categories"]}
    ids = {name: int(number) for number, name in names.items() if number.isdecimal()}
    images = {}
    for number, image in enumerate(document["images"], 1):
        with skipping(complain, f"{uri}, image {number} of the list"):
            size = _size(image.get("width"), image.get("height"))
            origin = f"{uri}, image {image['id']}"
            images[_id_text(image["id"])] = Annotation(origin, [str(image["file_name"])], size, ids=ids)
    for number, record in enumerate(document["annotations"], 1):
        origin = f"{uri}, annotation {number} of the list"
        with skipping(complain, origin):
            owner = images.get(_id_text(record["image_id"]))
            if owner:
                owner.has_objects = True  # even if this one turns out to be unreadable
            for field, known in (("image_id", images), ("category_id", names)):
                if _id_text(record[field]) not in known:
                    raise BadInputError(f"its {field}, {record[field]}, is not in the file's lists")
            owner = images[_id_text(record["image_id"])]
            shape = Shape(names[_id_text(record["category_id"])])
            _add_geometry(shape, record, owner.size, skipping(complain, f"the outline in {origin}"))
            owner.shapes.append(shape)
    yield from images.values()


def _id_text(identifier: Any) -> str:
    """Return an id as text, so that 7, "7" and 7.0 are equal. Tools such as pandas turn ids into floats."""
    return str(identifier).removesuffix(".0")


def _add_geometry(
    shape: Shape, record: Record, size: tuple[int, int] | None, skip_bad_outline: AbstractContextManager
) -> None:
    """Read a COCO annotation's box and outline into a shape. A bad outline is skipped if there is a good box.

    `size` is the image's width and height, if known. `skip_bad_outline` reports an error in its block, and goes on.
    """
    if numbers_in([record.get("iscrowd") or 0], "iscrowd").any():
        shape.flags = frozenset(["crowd"])
    box = numbers_in(record.get("bbox") or (), "bbox")  # x, y, width and height
    if box[2:].any():  # a box of no size counts as missing
        with reading("bbox"):
            shape.box = box_around(box.reshape(2, 2).cumsum(axis=0))
    with skip_bad_outline if shape.box else reading("outline"):
        _add_outline(shape, record.get("segmentation") or [], size)
    has_outline = shape.polygons or shape.load_mask
    if not (shape.box or has_outline):
        raise BadInputError("it has neither a box nor a segmentation")
    attributes = record.get("attributes")
    if isinstance(attributes, dict) and not has_outline:
        shape.turn(*numbers_in([attributes.get("rotation") or 0], "rotation"))  # as CVAT writes it


def _add_outline(shape: Shape, segmentation: Any, size: tuple[int, int] | None) -> None:
    """Read COCO's `segmentation` into a shape: a run-length mask, a list of polygons, or one polygon."""
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if size and (width, height) != size:
            raise BadInputError("its mask is not of its image's size")
        shape.load_mask = partial(_run_lengths, segmentation["counts"], height, width)
        return
    polygons = segmentation if segmentation and isinstance(segmentation[0], list) else [segmentation]
    if {len(polygon) for polygon in polygons} == {2}:  # one polygon, as pairs of x and y
        polygons = [segmentation]
    shape.polygons = [points_of(polygon) for polygon in polygons if np.size(polygon) >= 6]  # three points or more


def _run_lengths(counts: str | list[int], height: int, width: int) -> MaskCrop:
    """Decode a run-length mask, whose runs go down the columns."""
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    return MaskCrop(0, 0, mask_of_runs(runs, width, height).T)


def _unpacked(text: str) -> list[int]:
    """Decode COCO's text form of a mask's run lengths.

    Each letter holds five bits of a signed number, lowest first. From the fourth run on, the number is the difference
    from the run two before. pycocotools would read it too, but it fills a mask whose runs fall short with whatever its
    memory held.
    """
    counts: list[int] = []
    value = shift = 0
    for letter in text:
        group = ord(letter) - _DIGIT_OFFSET
        value |= (group & _VALUE_BITS) << shift
        shift += 5
        if shift > _MOST_BITS:
            raise BadInputError("a run of its mask is too long")
        if not group & _CONTINUES_BIT:  # the number's last group
            if group & _SIGN_BIT:
                value -= 1 << shift
            if len(counts) > 2:
                value += counts[-2]
            counts.append(value)
            value = shift = 0
    return counts
