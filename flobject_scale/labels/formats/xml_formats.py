"""MIT LabelMe and Pascal VOC, which share a root element."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.records import (
    Annotation,
    Complain,
    MaskCrop,
    Shape,
    box_between,
    points_of,
)
from flobject_scale.media.images import decode_binary_mask

_FLAG_WORDS = {"occluded": "occluded", "crop": "crop", "cropped": "crop"}
_FLAG_TAGS = {"occluded": "occluded", "truncated": "crop", "difficult": "difficult"}


def read_xml(text: str, uri: str, find_mask: Callable[[str], bytes], complain: Complain) -> Annotation:
    try:
        root = ElementTree.fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))  # the text is already decoded
    except DefusedXmlException:
        raise BadInputError("it declares XML entities, which are refused") from None
    except ParseError as error:
        raise BadInputError(f"it is not well-formed XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise BadInputError("it is neither LabelMe nor Pascal VOC XML")

    shapes = []
    for number, element in enumerate(root.findall("object"), 1):
        try:
            if not _is_set(element, "deleted"):
                shapes.append(_shape(element, find_mask))
        except ValueError as error:
            complain(f"{uri}, object {number} ({_text(element, 'name')}): {error}")
    size = _size(root, "imagesize/ncols", "imagesize/nrows") or _size(root, "size/width", "size/height")
    # Files are often renamed together with their images, and the tag inside then goes stale.
    return Annotation(uri, [uri, posixpath.join(_text(root, "folder"), _text(root, "filename"))], size, shapes)


def _shape(element: Element, find_mask: Callable[[str], bytes]) -> Shape:
    name = _text(element, "name").casefold()
    words = [word.strip(",;()") for word in name.split()] if element.find("bndbox") is None else []  # LabelMe's habit
    flags = {_FLAG_WORDS[word] for word in words[1:] if word in _FLAG_WORDS} | ({"occluded"} & {*words[:-1]})
    if flags:
        name = " ".join(word for word in words if _FLAG_WORDS.get(word) not in flags) or words[0]
    flags |= {flag for tag, flag in _FLAG_TAGS.items() if _is_set(element, tag)}
    flags |= {"part"} if _text(element, "parts/ispartof") else set()
    shape = Shape(name, flags=frozenset(flags))
    if element.find("polygon") is not None:
        shape.polygons = [points_of(_number(point, axis) for point in element.findall("polygon/pt") for axis in "xy")]
    elif element.find("segm") is not None:
        shape.box = box_between(*_corners(element, "segm/box"))
        shape.patch = partial(_patch, find_mask, _text(element, "segm/mask"), shape.box)
    elif element.find("bndbox") is not None:
        (left, top), far = _corners(element, "bndbox")
        shape.box = box_between((left - 1, top - 1), far)  # VOC counts pixels from 1, and includes the last
    else:
        raise ValueError("it has no outline")
    return shape


def _patch(find_mask: Callable[[str], bytes], name: str, box: tuple[float, ...]) -> MaskCrop:
    """Load an object's mask. The web tool saves it at the image's size, and some exporters save only the box's part."""
    mask = decode_binary_mask(find_mask(name))
    is_whole = mask.shape[1] > box[2] - box[0] + 2 or mask.shape[0] > box[3] - box[1] + 2
    return MaskCrop(0, 0, mask) if is_whole else MaskCrop(int(box[0]), int(box[1]), mask)


def _size(root: Element, *paths: str) -> tuple[int, int] | None:
    try:
        width, height = (round(_number(root, path)) for path in paths)
    except (ValueError, OverflowError):
        return None
    return (width, height) if width > 0 < height else None


def _corners(element: Element, path: str) -> list[list[float]]:
    return [[_number(element, f"{path}/{axis}{end}") for axis in "xy"] for end in ("min", "max")]


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str) -> float:
    return float(_text(element, path).replace(",", "."))


def _is_set(element: Element, tag: str) -> bool:
    return _text(element, tag).lower() in ("1", "yes", "true")
