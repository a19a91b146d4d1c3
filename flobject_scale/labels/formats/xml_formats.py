"""XML files: those of MIT LabelMe and Pascal VOC, which share a root element, and CVAT's."""

import posixpath
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from bs4.dammit import EncodingDetector
from defusedxml import DefusedXmlException, ElementTree

from flobject_scale.errors import BadInputError
from flobject_scale.files.storage import decoded_text
from flobject_scale.labels.formats.cvat import read_cvat
from flobject_scale.labels.formats.records import (
    Annotation,
    Complain,
    MaskCrop,
    Shape,
    box_around,
    numbers_in,
    points_of,
    skipping,
)
from flobject_scale.media.images import decode_binary_mask

_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc-kr": "cp949"}  # which Windows writes
_FLAG_WORDS = {"occluded": "occluded", "crop": "crop", "cropped": "crop"}
_FLAG_TAGS = {"occluded": "occluded", "truncated": "crop", "difficult": "difficult"}


def read_xml(data: bytes, uri: str, find_mask: Callable[[str], bytes], complain: Complain) -> list[Annotation]:
    # Expat knows no encoding of several bytes a letter, so it is given text.
    declared = EncodingDetector.find_declared_encoding(data.lstrip()) or ""
    text = decoded_text(data, None if declared.startswith("utf") else _SUPERSETS.get(declared, declared))
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except DefusedXmlException:
        raise BadInputError("it declares XML entities, which are refused") from None
    except ParseError as error:
        raise BadInputError("it is not well-formed XML at line {}, column {}".format(*error.position)) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag not in ("annotation", "annotations"):
        raise BadInputError("it is not the XML of LabelMe, Pascal VOC or CVAT")
    return (
        [_annotation(root, uri, find_mask, complain)] if root.tag == "annotation" else [*read_cvat(root, uri, complain)]
    )


def _annotation(root: Element, uri: str, find_mask: Callable[[str], bytes], complain: Complain) -> Annotation:
    shapes, objects = (
        [],
        [(n, each) for n, each in enumerate(root.findall("object"), 1) if not _is_set(each, "deleted")],
    )
    for number, element in objects:
        with skipping(complain, origin := f"{uri}, object {number} ({_text(element, 'name')})"):
            shapes.append(_shape(element, find_mask, skipping(complain, f"the outline in {origin}")))
    size = _size(root, "imagesize/ncols", "imagesize/nrows") or _size(root, "size/width", "size/height")
    # Files are often renamed together with their images, and the tag inside then goes stale.
    names = [uri, posixpath.join(_text(root, "folder"), _text(root, "filename"))]
    return Annotation(uri, names, size, shapes, has_objects=bool(objects))


def _shape(element: Element, find_mask: Callable[[str], bytes], if_boxed: AbstractContextManager) -> Shape:
    """Read an object. Where it has a good box, `if_boxed` deals with a bad outline."""
    name = _text(element, "name").casefold()
    words = [word.strip(",;()") for word in name.split()] if element.find("bndbox") is None else []  # LabelMe's habit
    flags = {_FLAG_WORDS[word] for word in words[1:] if word in _FLAG_WORDS} | ({"occluded"} & {*words[:-1]})
    if flags:
        name = " ".join(word for word in words if _FLAG_WORDS.get(word) not in flags) or words[0]
    flags |= {flag for tag, flag in _FLAG_TAGS.items() if _is_set(element, tag)}
    flags |= {"part"} if _text(element, "parts/ispartof") else set()
    shape = Shape(name, flags=frozenset(flags))
    if element.find("segm") is not None:
        shape.box = box_around(_corners(element, "segm/box"))
        shape.patch = partial(_patch, find_mask, _text(element, "segm/mask"), shape.box)
    elif element.find("robndbox") is not None:  # roLabelImg's
        *sides, angle = _numbers(element, "robndbox", "cx", "cy", "w", "h", "angle")
        shape.box = box_around(sides[:2] + np.outer((-0.5, 0.5), sides[2:]))
        shape.turn(np.degrees(angle))
    elif element.find("bndbox") is not None:  # VOC counts pixels from 1, and includes the last
        shape.box = box_around(np.sort(_corners(element, "bndbox"), axis=0) - [[1], [0]])
        rotations = (each for each in element.findall("attributes/attribute") if _text(each, "name") == "rotation")
        shape.turn(*numbers_in([next((_text(each, "value") for each in rotations), 0)], "rotation"))  # CVAT's
    if (polygon := element.find("polygon")) is not None:
        with if_boxed if shape.box else nullcontext():
            numbered = range(1, len(polygon) // 2 + 1) if polygon.find("pt") is None else ()  # as Roboflow has them
            coordinates = [_text(point, axis) for point in polygon.findall("pt") for axis in "xy"]
            shape.polygons = [
                points_of(coordinates or [_text(polygon, f"{axis}{n}") for n in numbered for axis in "xy"])
            ]
    if not (shape.box or shape.polygons):
        raise BadInputError("it has no outline")
    return shape


def _patch(find_mask: Callable[[str], bytes], name: str, box: tuple[float, ...]) -> MaskCrop:
    """Load an object's mask. The web tool saves it at the image's size, and some exporters save only the box's part."""
    mask = decode_binary_mask(find_mask(name))
    is_whole = mask.shape[1] > box[2] - box[0] + 2 or mask.shape[0] > box[3] - box[1] + 2
    return MaskCrop(0, 0, mask) if is_whole else MaskCrop(int(box[0]), int(box[1]), mask)


def _size(root: Element, *paths: str) -> tuple[int, int] | None:
    try:
        width, height = np.rint(numbers_in((_text(root, path) for path in paths), "size")).astype(int).tolist()
    except BadInputError:
        return None
    return (width, height) if width > 0 < height else None


def _corners(element: Element, path: str) -> np.ndarray:
    return _numbers(element, path, "xmin", "ymin", "xmax", "ymax").reshape(2, 2)


def _numbers(element: Element, path: str, *names: str) -> np.ndarray:
    return numbers_in((_text(element, f"{path}/{name}") for name in names), "box")


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _is_set(element: Element, tag: str) -> bool:
    return _text(element, tag).lower() in ("1", "yes", "true")
