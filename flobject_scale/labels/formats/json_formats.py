"""COCO, and the labelme program's own JSON."""

import base64
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.records import (
    Annotation,
    Complain,
    MaskCrop,
    Shape,
    box_between,
    points_of,
)
from flobject_scale.media.images import MAX_PIXELS, decode_binary_mask

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


def read_json(text: str, uri: str, complain: Complain) -> list[Annotation]:
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: {key.lower(): value for key, value in pairs})
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"it is not JSON: {error}") from None
    try:
        if isinstance(document, dict) and "shapes" in document:
            return [_labelme(document, uri, complain)]
        if isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys():
            return list(_coco(document, uri, complain))
    except _MALFORMED as error:
        raise BadInputError(_problem(error)) from None
    raise BadInputError("it is neither a COCO data set nor labelme JSON")


def _problem(error: Exception) -> str:
    return f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)


def _size(width: Any, height: Any) -> tuple[int, int] | None:
    return (int(width), int(height)) if width and height and int(width) > 0 < int(height) else None


def _labelme(document: dict[str, Any], uri: str, complain: Complain) -> Annotation:
    shapes: dict[Any, Shape] = {}
    for number, record in enumerate(document["shapes"], 1):
        try:
            shape = _labelme_shape(record)
        except _MALFORMED as error:
            complain(f"{uri}, shape {number}: {_problem(error)}")
            continue
        # Polygons with one label and one group are the pieces of one object.
        is_piece = record.get("group_id") is not None and shape.polygons
        first = shapes.setdefault((shape.name, str(record["group_id"])) if is_piece else number, shape)
        first.polygons += shape.polygons if first is not shape else []
    size = _size(document.get("imagewidth"), document.get("imageheight"))
    return Annotation(uri, [uri, str(document.get("imagepath") or "")], size, list(shapes.values()))


def _labelme_shape(record: dict[str, Any]) -> Shape:
    flags = {flag.lower() for flag, is_set in (record.get("flags") or {}).items() if is_set}
    shape = Shape(str(record["label"] or ""), flags=frozenset(flags & {"occluded", "crop", "difficult"}))
    match kind := (record.get("shape_type") or "polygon").lower():
        case "polygon" | "oriented_rectangle":
            shape.polygons = [points_of(record["points"])]
        case "rectangle" | "mask":
            corners = points_of(record["points"], 2)
            shape.box = left, top, _, _ = box_between(corners.min(axis=0), corners.max(axis=0))
            if kind == "mask":
                data, shape.box = base64.b64decode(record["mask"]), None
                shape.patch = lambda: MaskCrop(int(left), int(top), decode_binary_mask(data))
        case "circle":
            middle, rim = points_of(record["points"], 2)
            turns = np.linspace(0, 2 * np.pi, 64, endpoint=False)
            shape.polygons = [middle + np.hypot(*(rim - middle)) * np.column_stack([np.cos(turns), np.sin(turns)])]
        case _:
            raise ValueError(f"a {kind} has no area")
    return shape


def _coco(document: dict[str, Any], uri: str, complain: Complain) -> Iterator[Annotation]:
    names = {str(category["id"]): str(category.get("name") or "") for category in document["categories"]}
    ids = {name: int(number) for number, name in names.items() if number.isdecimal()}
    images = {}
    for number, image in enumerate(document["images"], 1):
        try:
            size, origin = _size(image.get("width"), image.get("height")), f"{uri}, image {image['id']}"
            images[str(image["id"])] = Annotation(origin, [str(image["file_name"])], size, ids=ids)
        except _MALFORMED as error:
            complain(f"{uri}, image {number} of the list: {_problem(error)}")
    for number, record in enumerate(document["annotations"], 1):
        try:
            owner = images[str(record["image_id"])]
            owner.shapes.append(_coco_shape(record, names[str(record["category_id"])], owner.size))
        except _MALFORMED as error:
            complain(f"{uri}, annotation {number} of the list: {_problem(error)}")
    yield from images.values()


def _coco_shape(record: dict[str, Any], name: str, size: tuple[int, int] | None) -> Shape:
    shape = Shape(name, flags=frozenset(["crowd"] if int(record.get("iscrowd") or 0) else []))
    if any((record.get("bbox") or ())[2:]):
        x, y, width, height = map(float, record["bbox"])
        shape.box = box_between((x, y), (x + width, y + height))
    outline = record.get("segmentation") or []
    if isinstance(outline, dict):
        if size and tuple(map(int, outline["size"])) != size[::-1]:
            raise ValueError("its mask is not of its image's size")
        shape.patch = partial(_run_lengths, outline["counts"], *map(int, outline["size"]))
    else:
        shape.polygons = [points_of(polygon) for polygon in outline if len(polygon) >= 6]
    if not (shape.box or shape.polygons or shape.patch):
        raise ValueError("it has neither a box nor a segmentation")
    return shape


def _run_lengths(counts: str | list[int], height: int, width: int) -> MaskCrop:
    """Decode a run-length mask. Runs go down the columns, and start with background."""
    try:
        if not 0 < height * width <= MAX_PIXELS or height < 0:
            raise ValueError(f"its size is {width}x{height}")
        counts = _unpacked(counts) if isinstance(counts, str) else counts
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("its runs do not add up to its size")
        return MaskCrop(0, 0, np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T)
    except _MALFORMED as error:
        raise BadInputError(f"its run-length mask is malformed: {error}") from None


def _unpacked(text: str) -> list[int]:
    """Decode COCO's text form: signed numbers in five-bit groups, from the fourth on relative to the one two before.

    pycocotools would read it too, but it fills a mask whose runs fall short with whatever its memory held.
    """
    counts: list[int] = []
    value = shift = 0
    for letter in text:
        group = ord(letter) - 48
        value, shift = value | (group & 31) << shift, shift + 5
        if shift > 60:
            raise ValueError("a run is too long")
        if not group & 32:
            counts.append(value - (bool(group & 16) << shift) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
