"""The size at which a player shows a source. The boxes of events, tracks and hits are all in those pixels."""

from collections.abc import Mapping
from math import isclose
from typing import Any

from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box


def shown_size(source: Source, frame: Mapping[str, Any]) -> tuple[int, int]:
    """Return a source's width and height, upright and with square pixels, given one of its stored frames.

    The store has a video's coded size, so its rotation and the shape of its pixels are judged by the frame's `width`,
    `height` and `crop`. If the source's size is unknown, that of the frame with its bars is returned.
    """
    crop = Box(*frame["crop"])
    width = frame["width"] / (crop.right - crop.left)
    height = frame["height"] / (crop.bottom - crop.top)
    if not (source.width and source.height):
        return round(width), round(height)
    aspect = width / height
    rounding = 1 / frame["width"] + 1 / frame["height"]
    if source.kind == "image" or isclose(aspect, source.width / source.height, rel_tol=rounding):
        return source.width, source.height
    if isclose(aspect, source.height / source.width, rel_tol=rounding):
        return source.height, source.width
    # The pixels are not square, so a player stretches the coded width. None are so narrow that a wide picture is tall.
    is_turned = aspect < 1 < source.width / source.height
    if is_turned:
        return source.height, round(source.height / aspect)
    return round(source.height * aspect), source.height
