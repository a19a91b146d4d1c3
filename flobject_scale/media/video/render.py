"""From a decoded frame to the picture that a player shows."""

from functools import cache, lru_cache, partial

import av
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from flobject_scale.media.colour import HDR, tone_mapped
from flobject_scale.media.video.filtering import filtered
from flobject_scale.media.video.shrinking import shrunk
from flobject_scale.vision.picture import grey

_PLANAR = {f"yuv{full}{chroma}p" for full in ("", "j") for chroma in (420, 422, 444)}
# YUV matrices go by their numbers in H.273.
_BT709 = 1
_BT601 = 6
_BT2020 = 9
_RED_AND_BLUE = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114)}  # their shares in luma, by matrix
_NEAREST_SUPPORTED_MATRIX = {1: 1, 4: 4, 5: 5, 6: 6, 7: 7, 9: 9, 10: 9, 14: 9}  # the nearest that FFmpeg's scaler takes
_LEAST_HD_WIDTH = 1280
_LEAST_HD_HEIGHT = 577


class Renderer:
    """Converts decoded frames to RGB, and keeps the scaler's tables from one frame to the next."""

    def __init__(self, *, keeps_both_fields: bool = False) -> None:
        self._shrunk = lru_cache(maxsize=3)(shrunk)  # a sample is drawn in colour, and then in grey
        self._scaled = lru_cache(maxsize=1)(partial(_scaled, VideoReformatter(), keeps_both_fields))

    def render(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        """Return a frame as upright RGB of that size, deinterlaced, and tone-mapped if it is HDR."""
        return self._upright(frame, width, height, is_grey=False)

    def luma(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        """Return what `render` does, but in grey, which costs less."""
        return self._upright(frame, width, height, is_grey=True)

    def _upright(self, frame: av.VideoFrame, width: int, height: int, *, is_grey: bool) -> np.ndarray:
        """Scale a frame, and then turn and mirror it as its tags say. The width and height are the result's."""
        swap, flip_x, flip_y = orientation(frame)
        settle_matrix(frame)
        if swap:
            width, height = height, width
        if is_ordinary(frame) and width < frame.width and height < frame.height:
            picture = self._from_planes(frame, width, height, is_grey)
        else:
            picture = self._scaled(frame, width, height)
            picture = grey(picture) if is_grey else picture
        if swap:
            picture = picture.swapaxes(0, 1)
        return np.ascontiguousarray(picture[:: -1 if flip_y else 1, :: -1 if flip_x else 1])

    def _from_planes(self, frame: av.VideoFrame, width: int, height: int, is_grey: bool) -> np.ndarray:
        """The fast way, for an ordinary frame: shrink the YUV planes, and only then convert them to RGB or grey."""
        matrix = _yuv_to_rgb_matrix(*_RED_AND_BLUE[frame.colorspace], is_full_range(frame))
        luma, *chroma = (self._shrunk(frame, plane, width, height) for plane in range(1 if is_grey else 3))
        if is_grey:
            gain = matrix[0, 0]  # limited range has black at 16 and white at 235, and is stretched to 0 to 255
            return cv2.addWeighted(luma, gain, luma, 0, 0 if is_full_range(frame) else -16 * gain)
        return cv2.transform(cv2.merge([luma, *chroma]), matrix)


def _scaled(
    scaler: VideoReformatter, keeps_both_fields: bool, frame: av.VideoFrame, width: int, height: int
) -> np.ndarray:
    """The general way to RGB, by FFmpeg's scaler. It also handles interlacing, HDR and transparency."""
    is_hdr = frame.color_trc in HDR
    is_transparent = has_alpha(frame)
    sdr_format = "rgba" if is_transparent else "rgb24"
    picture = scaler.reformat(
        earlier_field(frame) if frame.interlaced_frame and not keeps_both_fields else frame,
        width,
        height,
        "rgb48le" if is_hdr else sdr_format,
        interpolation=Interpolation.AREA if width < frame.width else Interpolation.BICUBIC,
        dst_color_range=ColorRange.JPEG,
        threads=1,
    ).to_ndarray()
    if is_hdr:
        return tone_mapped(picture, frame.color_trc, frame.color_primaries)
    return _on_white(picture) if is_transparent else picture


def settle_matrix(frame: av.VideoFrame) -> None:
    """Retag a YUV frame in place with a colour matrix that FFmpeg's scaler supports.

    If its own is missing or unknown, guess as players do: BT.2020 for HDR, BT.709 for HD, and otherwise BT.601.
    """
    if frame.format.is_rgb or frame.format.has_palette:
        return
    if frame.colorspace in _NEAREST_SUPPORTED_MATRIX:
        frame.colorspace = _NEAREST_SUPPORTED_MATRIX[frame.colorspace]
    elif frame.color_trc in HDR:
        frame.colorspace = _BT2020
    elif frame.width >= _LEAST_HD_WIDTH or frame.height >= _LEAST_HD_HEIGHT:
        frame.colorspace = _BT709
    else:
        frame.colorspace = _BT601


def has_alpha(frame: av.VideoFrame) -> bool:
    """Tell whether a frame's format can hold transparency, as a palette can."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _on_white(picture: np.ndarray) -> np.ndarray:
    """Composite an RGBA picture over white, and return RGB."""
    colours = picture[..., :3]
    alpha = picture[..., 3:]
    # An alpha of 0 everywhere counts as opaque too, since screen recorders leave that byte unused.
    if alpha.mean() in (0, 255):
        return colours.copy()
    return 255 - ((255 - colours) * (alpha / 255) + 0.5).astype(np.uint8)


def is_full_range(frame: av.VideoFrame) -> bool:
    """Tell whether a YUV frame has black at 0 and white at 255, and not at 16 and 235."""
    return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")


def has_plain_planes(frame: av.VideoFrame) -> bool:
    """Tell whether a frame is 8-bit planar YUV that is stored from the top down."""
    return frame.format.name in _PLANAR and frame.planes[0].line_size > 0


def is_ordinary(frame: av.VideoFrame) -> bool:
    """Tell whether a frame can go the fast way: progressive 8-bit planar YUV, in BT.601 or BT.709, and not HDR."""
    is_plain = has_plain_planes(frame) and not frame.interlaced_frame
    return is_plain and frame.colorspace in _RED_AND_BLUE and frame.color_trc not in HDR


@cache
def _yuv_to_rgb_matrix(red: float, blue: float, is_full_range: bool) -> np.ndarray:
    """Return the 3 x 4 affine map from Y, Cb and Cr to RGB. `red` and `blue` are their shares in luma."""
    to_green = np.array([blue * (1 - blue), red * (1 - red)]) * -2 / (1 - red - blue)
    matrix = np.array([[1, 0, 2 * (1 - red)], [1, *to_green], [1, 2 * (1 - blue), 0]])
    matrix *= 1 if is_full_range else 255 / np.array([219, 224, 224])  # limited range has so many steps of Y, Cb, Cr
    # The last column subtracts the level of black from Y, and that of no colour from Cb and Cr.
    return np.column_stack([matrix, -matrix @ (0 if is_full_range else 16, 128, 128)])


def display_size(frame: av.VideoFrame, pixel_shape: float) -> tuple[float, float]:
    """Return a frame's width and height as a player shows it. `pixel_shape` is a pixel's width over its height."""
    size = frame.width * pixel_shape, float(frame.height)
    return size[::-1] if orientation(frame)[0] else size


def orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Read from a frame's display matrix whether to swap its axes, and then whether to mirror x, and y."""
    # `frame.side_data` would tie the frame into a cycle, and its memory would wait for the garbage collector.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def earlier_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Return an interlaced frame's earlier field, which is the moment that its time names, at half the height."""
    return filtered(frame, "crop=iw:trunc(ih/2)*2:0:0", "separatefields")
