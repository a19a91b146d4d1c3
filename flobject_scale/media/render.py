"""From a decoded frame to the picture that a player shows."""

from functools import cache, lru_cache

import av
import cv2
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, Interpolation, VideoReformatter

from flobject_scale.media.shrinking import shrunk
from flobject_scale.vision.picture import grey

_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS = 203  # HDR's reference white (ITU-R BT.2408)
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_PLANAR = {f"yuv{full}{chroma}p" for full in ("", "j") for chroma in (420, 422, 444)}
_BT601, _BT709 = (0.299, 0.114), (0.2126, 0.0722)  # the shares of red and blue in luma
_MATRICES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601}  # by their numbers in H.273; 2 is none
_KNEE = 0.6  # brighter than this share of white is rolled off


class Renderer:
    """Converts decoded frames to RGB, and keeps the scaler's tables from one frame to the next."""

    def __init__(self) -> None:
        self._scaler = VideoReformatter()
        self._shrunk = lru_cache(maxsize=3)(shrunk)  # a sample is drawn in colour, and then in grey

    def render(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        """Return a frame as upright RGB of that size, deinterlaced, and tone-mapped if it is HDR."""
        return self._upright(frame, width, height, is_grey=False)

    def luma(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        """Return that picture in grey, at less cost."""
        return self._upright(frame, width, height, is_grey=True)

    def _upright(self, frame: av.VideoFrame, width: int, height: int, *, is_grey: bool) -> np.ndarray:
        swap, flip_x, flip_y = _orientation(frame)
        if swap:
            width, height = height, width
        if _is_ordinary(frame) and width < frame.width and height < frame.height:
            picture = self._from_planes(frame, width, height, is_grey)
        else:
            picture = self._scaled(frame, width, height)
            picture = grey(picture) if is_grey else picture
        if swap:
            picture = picture.swapaxes(0, 1)
        return np.ascontiguousarray(picture[:: -1 if flip_y else 1, :: -1 if flip_x else 1])

    def _from_planes(self, frame: av.VideoFrame, width: int, height: int, is_grey: bool) -> np.ndarray:
        is_full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
        matrix = _to_rgb(*_MATRICES[frame.colorspace], is_full_range)
        luma, *chroma = (self._shrunk(frame, plane, width, height) for plane in range(1 if is_grey else 3))
        if is_grey:
            return cv2.addWeighted(luma, matrix[0, 0], luma, 0, 0 if is_full_range else -16 * matrix[0, 0])
        return cv2.transform(cv2.merge([luma, *chroma]), matrix)

    def _scaled(self, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
        is_hdr = frame.color_trc in _HDR
        picture = self._scaler.reformat(
            _deinterlaced(frame) if frame.interlaced_frame else frame,
            width,
            height,
            "rgb48le" if is_hdr else "rgb24",
            interpolation=Interpolation.AREA if width < frame.width else Interpolation.BICUBIC,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        ).to_ndarray()
        return _tone_mapped(picture, frame.color_trc, frame.color_primaries) if is_hdr else picture


def _is_ordinary(frame: av.VideoFrame) -> bool:
    is_plain = frame.format.name in _PLANAR and frame.planes[0].line_size > 0 and not frame.interlaced_frame
    return is_plain and frame.colorspace in _MATRICES and frame.color_trc not in _HDR


@cache
def _to_rgb(red: float, blue: float, is_full_range: bool) -> np.ndarray:
    """Return the 3 x 4 affine map from Y, Cb and Cr."""
    to_green = np.array([blue * (1 - blue), red * (1 - red)]) * -2 / (1 - red - blue)
    matrix = np.array([[1, 0, 2 * (1 - red)], [1, *to_green], [1, 2 * (1 - blue), 0]])
    matrix *= 1 if is_full_range else 255 / np.array([219, 224, 224])
    return np.column_stack([matrix, -matrix @ (0 if is_full_range else 16, 128, 128)])


def display_shape(frame: av.VideoFrame, pixel_shape: float) -> tuple[float, float]:
    """Return a frame's width and height as a player shows it."""
    shape = frame.width * pixel_shape, float(frame.height)
    return shape[::-1] if _orientation(frame)[0] else shape


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Whether to swap the axes, and then whether to mirror x and y."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    """Return the earlier field, which is the moment that the frame's time names. It has about enough lines."""
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    even = graph.add("crop", "iw:trunc(ih/2)*2:0:0")
    graph.link_nodes(source, even, graph.add("separatefields"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def _tone_mapped(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert BT.2100 to BT.709. Mid-tones keep their brightness, and highlights roll off without changing hue."""
    light = _linear_light(transfer)[signal >> 4]
    if transfer == ColorTrc.ARIB_STD_B67:
        light *= (1000 * (light @ _BT2020_LUMA) ** 0.2)[..., None]  # HLG's system gamma, on a 1,000-nit display
    if primaries != ColorPrimaries.BT709:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    light /= _WHITE_NITS
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    rolled = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
    return (255 * (light * (rolled / peak)[..., None]) ** (1 / 2.4) + 0.5).astype(np.uint8)


@cache
def _linear_light(transfer: int) -> np.ndarray:
    """Return linear light for each 12-bit signal: nits for PQ, and scene light from 0 to 1 for HLG."""
    signal = np.linspace(0, 1, 4096, dtype=np.float32)
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (32 / 2523)
        return 10_000 * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
