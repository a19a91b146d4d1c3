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
_MASK_SLACK = 2  # pixels by which a mask of only the box's part may be larger than the box


def read_xml(data: bytes, uri: str, find_mask: Callable[[str], bytes], complain: Complain) -> list[Annotation]:
    """Return the annotations in an XML file. `find_mask` reads a LabelMe object's mask file, by its name."""
    # The XML parser cannot decode encodings such as Shift JIS, so it is given text, without the declaration.
    declared = EncodingDetector.find_declared_encoding(data.lstrip()) or ""
    text = decoded_text(data, None if declared.startswith("utf") else _SUPERSETS.get(declared, declared))
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
    except DefusedXmlException:
        raise BadInputError("it declares XML entities, which are refused") from None
    except ParseError as error:
        raise BadInputError("it is not well-formed XML at line {}, column {}".format(*error.position)) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without its namespace
    if root.tag not in ("annotation", "annotations"):
        raise BadInputError("it is not the XML of LabelMe, Pascal VOC or CVAT")
    if root.tag == "annotations":
        return list(read_cvat(root, uri, complain))
    return [_annotation(root, uri, find_mask, complain)]


def _annotation(root: Element, uri: str, find_mask: Callable[[str], bytes], complain: Complain) -> Annotation:
    """Read a LabelMe or VOC file, which describes one image."""
    shapes = []
    objects = [(n, element) for n, element in enumerate(root.findall("object"), 1) if not _is_set(element, "deleted")]
    for number, element in objects:
        origin = f"{uri}, object {number} ({_text(element, 'name')})"
        with skipping(complain, origin):
            shapes.append(_shape(element, find_mask, skipping(complain, f"the outline in {origin}")))
    size = _size(root, "imagesize/ncols", "imagesize/nrows") or _size(root, "size/width", "size/height")
    # Files are often renamed together with their images, and the tag inside then goes stale.
    names = [uri, posixpath.join(_text(root, "folder"), _text(root, "filename"))]
    return Annotation(uri, names, size, shapes, has_objects=bool(objects))


def _shape(element: Element, find_mask: Callable[[str], bytes], skip_bad_outline: AbstractContextManager) -> Shape:
    """Read a LabelMe or VOC object: a mask, a box or a polygon. A bad polygon is skipped if there is a good box."""
    name, flags = _name_and_flags(element)
    shape = Shape(name, flags=flags)
    if element.find("segm") is not None:
        shape.box = box_around(_corners(element, "segm/box"))
        shape.load_mask = partial(_load_mask, find_mask, _text(element, "segm/mask"), shape.box)
    elif element.find("robndbox") is not None:  # roLabelImg's
        *centre_and_size, angle = _numbers(element, "robndbox", "cx", "cy", "w", "h", "angle")
        shape.box = box_around(centre_and_size[:2] + np.outer((-0.5, 0.5), centre_and_size[2:]))
        shape.turn(np.degrees(angle))
    elif element.find("bndbox") is not None:  # VOC counts pixels from 1, and includes the last
        shape.box = box_around(np.sort(_corners(element, "bndbox"), axis=0) - [[1], [0]])
        attributes = element.findall("attributes/attribute")  # CVAT's
        rotations = (_text(attribute, "value") for attribute in attributes if _text(attribute, "name") == "rotation")
        shape.turn(*numbers_in([next(rotations, 0)], "rotation"))
    if (polygon := element.find("polygon")) is not None:
        with skip_bad_outline if shape.box else nullcontext():
            shape.polygons = [points_of(_polygon_coordinates(polygon))]
    if not (shape.box or shape.polygons):
        raise BadInputError("it has no outline")
    return shape


def _name_and_flags(element: Element) -> tuple[str, frozenset[str]]:
    """Return an object's class and flags. LabelMe's users write flags into the name, as in `car occluded`."""
    name = _text(element, "name").casefold()
    is_voc = element.find("bndbox") is not None
    words = [] if is_voc else [word.strip(",;()") for word in name.split()]
    flags = {_FLAG_WORDS[word] for word in words[1:] if word in _FLAG_WORDS}
    if "occluded" in words[:-1]:  # it alone may also come first: `occluded car` has a flag, and `crop field` has none
        flags.add("occluded")
    if flags:  # take their words out of the name
        name = " ".join(word for word in words if _FLAG_WORDS.get(word) not in flags) or words[0]
    flags |= {flag for tag, flag in _FLAG_TAGS.items() if _is_set(element, tag)}
    if _text(element, "parts/ispartof"):
        flags.add("part")
    return name, frozenset(flags)


def _polygon_coordinates(polygon: Element) -> list[str]:
    """Return each point's x and y, from LabelMe's `pt` elements or else Roboflow's `x1`, `y1`, `x2` and so on."""
    if points := polygon.findall("pt"):
        return [_text(point, axis) for point in points for axis in "xy"]
    return [_text(polygon, f"{axis}{number}") for number in range(1, len(polygon) // 2 + 1) for axis in "xy"]


def _load_mask(find_mask: Callable[[str], bytes], name: str, box: tuple[float, ...]) -> MaskCrop:
    """Load an object's mask. The web tool saves it at the image's size, and some exporters save only the box's part."""
    mask = decode_binary_mask(find_mask(name))
    left, top, right, bottom = box
    height, width = mask.shape
    is_whole_image = width > right - left + _MASK_SLACK or height > bottom - top + _MASK_SLACK
    return MaskCrop(0, 0, mask) if is_whole_image else MaskCrop(int(left), int(top), mask)


def _size(root: Element, *paths: str) -> tuple[int, int] | None:
    """Return the width and height at two paths, or None if they are missing or unusable."""
    try:
        width, height = np.rint(numbers_in((_text(root, path) for path in paths), "size")).astype(int).tolist()
    except BadInputError:
        return None
    return (width, height) if width > 0 and height > 0 else None


def _corners(element: Element, path: str) -> np.ndarray:
    """Read the box under a path, as [[xmin, ymin], [xmax, ymax]]."""
    return _numbers(element, path, "xmin", "ymin", "xmax", "ymax").reshape(2, 2)


def _numbers(element: Element, path: str, *names: str) -> np.ndarray:
    """Read the numbers in the named children of the box under a path."""
    return numbers_in((_text(element, f"{path}/{name}") for name in names), "box")


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _is_set(element: Element, tag: str) -> bool:
    return _text(element, tag).lower() in ("1", "yes", "true")
