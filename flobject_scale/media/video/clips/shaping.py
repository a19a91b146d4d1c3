"""Giving frames one size: upright, without their black bars, with square pixels, and cropped or padded to fit."""

from functools import lru_cache
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from flobject_scale.media.colour import BT709, HDR
from flobject_scale.media.video.clips.resampling import Taps, bicubic_taps, resampled
from flobject_scale.media.video.render import (
    Renderer,
    display_size,
    earlier_field,
    is_full_range,
    is_ordinary,
    orientation,
    settle_matrix,
)
from flobject_scale.media.video.shrinking import values_of
from flobject_scale.vision.picture import Box

BLACK = (16, 128, 128)  # Y, Cb and Cr, in limited range
_LIMITED_STEPS = (219, 224, 224)
_OVERSAMPLING = 2  # a frame that goes through RGB does so at this many times the size that it will have

Size = tuple[int, int]


class _Placement(NamedTuple):
    """Which part of an upright frame is taken, and where it goes in the clip. Any rest of the clip is black."""

    box: Box
    size: Size
    corner: tuple[int, int] = (0, 0)  # left and top


class Shaper:
    """Converts frames to 8-bit 4:2:0 of one size, in limited range, and tags them as BT.601 or BT.709."""

    def __init__(self, crop: Box, size: Size, fit: str) -> None:
        """`crop` is the part of an upright frame that is inside its bars, and `fit` is `crop` or `pad`."""
        self._crop = crop if crop.area else Box()
        self._size = size
        self._fit = fit
        self._renderer = Renderer()
        self._to_yuv = VideoReformatter()

    def shaped(self, frame: av.VideoFrame, pixel_shape: float) -> av.VideoFrame:
        """Return a frame in the shape. `pixel_shape` is the width of one of its pixels over the height."""
        settle_matrix(frame)
        turn = orientation(frame)
        placement = _placement(*display_size(frame, pixel_shape), self._crop, self._size, self._fit)
        if frame.interlaced_frame:  # a better filter would need the neighbours, which depend on the other clips
            frame = earlier_field(frame)
        if not is_ordinary(frame):
            frame = self._made_ordinary(frame, placement)
            turn = (False, False, False)
        shaped = av.VideoFrame(*self._size, "yuv420p")
        for number, (source, target) in enumerate(zip(frame.planes, shaped.planes, strict=True)):
            subsampling = 2 if number else 1
            left, top, width, height = (length // subsampling for length in (*placement.corner, *placement.size))
            part = _upright_part(source, placement.box, (width, height), turn)
            if is_full_range(frame):
                gain = _LIMITED_STEPS[number] / 255
                part = cv2.convertScaleAbs(part, alpha=gain, beta=128 * (1 - gain) if number else BLACK[0])
            values = values_of(target)
            values[:] = BLACK[number]
            values[top : top + height, left : left + width] = part
        shaped.colorspace = frame.colorspace
        shaped.color_primaries = frame.color_primaries
        shaped.color_trc = frame.color_trc
        shaped.color_range = ColorRange.MPEG
        return shaped

    def _made_ordinary(self, frame: av.VideoFrame, placement: _Placement) -> av.VideoFrame:
        """Return any frame as upright 8-bit YUV, by way of RGB. That is slow, so it is no larger than it need be."""
        box, (width, height), _ = placement
        own_width, own_height = display_size(frame, pixel_shape=1)
        picture = self._renderer.render(
            frame,
            round(min(_OVERSAMPLING * width / (box.right - box.left), own_width)),
            round(min(_OVERSAMPLING * height / (box.bottom - box.top), own_height)),
        )
        keeps_colours = frame.format.name.startswith("yuv") and frame.color_trc not in HDR
        rgb = av.VideoFrame.from_ndarray(picture, "rgb24")
        ordinary = self._to_yuv.reformat(
            rgb, format="yuv444p", dst_colorspace=Colorspace.ITU709, dst_color_range="MPEG", threads=1
        )
        ordinary.color_primaries = frame.color_primaries if keeps_colours else BT709
        ordinary.color_trc = frame.color_trc if keeps_colours else BT709
        return ordinary


@lru_cache(maxsize=16)
def _placement(width: float, height: float, crop: Box, size: Size, fit: str) -> _Placement:
    """Fit the `crop` of a picture, which a player shows at that width and height, into a clip's size."""
    across = size[0] / (width * (crop.right - crop.left))  # the scales at which it would fill each side
    down = size[1] / (height * (crop.bottom - crop.top))
    if fit == "pad":
        scale = min(across, down)
        inner = max(_even(size[0] * scale / across), 2), max(_even(size[1] * scale / down), 2)
        return _Placement(crop, inner, (_even((size[0] - inner[0]) / 2), _even((size[1] - inner[1]) / 2)))
    scale = max(across, down)
    left = (1 - across / scale) / 2
    top = (1 - down / scale) / 2
    return _Placement(crop.inner(Box(left, top, 1 - left, 1 - top)), size)


def _even(length: float) -> int:
    """Round to an even number of pixels, as 4:2:0 needs."""
    return 2 * round(length / 2)


def _upright_part(plane: av.video.plane.VideoPlane, box: Box, size: Size, turn: tuple[bool, bool, bool]) -> np.ndarray:
    """Return a box of a plane's upright picture, at that width and height. `turn` is its frame's `orientation`."""
    swap, flip_x, flip_y = turn
    transposed = resampled(values_of(plane), *_filters(plane.width, plane.height, box, size, turn))
    part = transposed if swap else cv2.transpose(transposed)
    return part[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


@lru_cache(maxsize=32)
def _filters(width: int, height: int, box: Box, size: Size, turn: tuple[bool, bool, bool]) -> tuple[Taps, Taps]:
    """Return the filters for the rows and the columns of a plane as it is stored, for `_upright_part`."""
    swap, flip_x, flip_y = turn
    across = (1 - box.right, 1 - box.left) if flip_x else (box.left, box.right)
    down = (1 - box.bottom, 1 - box.top) if flip_y else (box.top, box.bottom)
    upright_width, upright_height = (height, width) if swap else (width, height)
    left, right = np.clip(across, 0, 1) * upright_width
    top, bottom = np.clip(down, 0, 1) * upright_height
    columns = bicubic_taps(left, right, size[0])
    rows = bicubic_taps(top, bottom, size[1])
    return (columns, rows) if swap else (rows, columns)
