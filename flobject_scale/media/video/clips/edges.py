"""Trimming dark lines that are too thin or too soft for extraction to take for bars, as analogue video has."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from flobject_scale.media.video.clips.shaping import BLACK, Shaper
from flobject_scale.media.video.clips.timing import Stamped
from flobject_scale.media.video.shrinking import values_of
from flobject_scale.vision.picture import Box

_THICKEST = 0.015  # of a side
_LEAST_LIGHT = 15  # levels above black, which the picture must have beside a line for that to show
_DARK_SHARE = 0.5  # of that light


def without_dark_edges(frames: Iterator[Stamped]) -> Iterator[Stamped]:
    """Yield a sized clip's frames, all enlarged a little if the first has a dark line along an edge."""
    first = next(frames)
    size = first.frame.width, first.frame.height
    luma = values_of(first.frame.planes[0])[:, : size[0]]
    left, top, right, bottom = (_dark_share(side) for side in (luma.T, luma, luma.T[::-1], luma[::-1]))
    box = Box(left, top, 1 - right, 1 - bottom)
    if box == Box():
        yield from chain([first], frames)
        return
    shaper = Shaper(box, size, "crop")
    for stamped in chain([first], frames):
        yield stamped._replace(frame=shaper.shaped(stamped.frame, pixel_shape=1))


def _dark_share(luma: np.ndarray) -> float:
    """Return the share of a picture's rows that a dark line along its top takes up, with its blurred edge."""
    most = math.ceil(_THICKEST * len(luma))
    light = luma[: most + 1].mean(axis=1) - BLACK[0]
    is_dark = light < _DARK_SHARE * light[most]
    if light[most] < _LEAST_LIGHT or not is_dark[0]:
        return 0
    return (int(np.argmin(is_dark)) + 1) / len(luma)
