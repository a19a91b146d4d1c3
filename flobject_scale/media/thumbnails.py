"""Thumbnails that are read straight from the decoder's luma plane, and how much two of them differ."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from flobject_scale.jit import kernel
from flobject_scale.media.shrinking import plane_of
from flobject_scale.vision.flow import pixel_grid

_WIDTH, _HEIGHT = 128, 72
_COARSER = 4
_CONTRAST = 48


@dataclass
class Thumbnail:
    """A frame's luma at two small sizes."""

    fine: np.ndarray
    coarse: np.ndarray

    @cached_property
    def standardised(self) -> np.ndarray:
        smooth = cv2.GaussianBlur(self.fine, (5, 5), 1.0)
        mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(smooth))
        gain = _CONTRAST / max(deviation, 12)
        return cv2.addWeighted(smooth, gain, smooth, 0, 128 - gain * mean)


def thumbnail_of(frame: av.VideoFrame) -> Thumbnail:
    if not (depth := _depth(frame.format.name)):
        frame, depth = _scaler().reformat(frame, _WIDTH, _HEIGHT, "yuv420p", interpolation="POINT", threads=1), 8
    luma = plane_of(frame, 0, np.uint8 if depth == 8 else np.uint16)
    return Thumbnail(*_sampled(luma, _points(frame.width, _WIDTH), _points(frame.height, _HEIGHT), depth - 8))


def difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def unexplained(first: Thumbnail, second: Thumbnail) -> float:
    """Return two thumbnails' difference after brightness and motion are compensated, in units of their contrast."""
    a, b = first.standardised, second.standardised
    flow = _coarse_flow().calc(a, b, None)
    moved = cv2.remap(b, flow + pixel_grid(*a.shape), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return difference(a, moved) / _CONTRAST


def unexplained_by_brightness(first: Thumbnail, second: Thumbnail) -> float:
    """Return the same with no motion compensated, which is far cheaper and seldom less."""
    return difference(first.standardised, second.standardised) / _CONTRAST


@cache
def _scaler() -> VideoReformatter:
    return VideoReformatter()


@cache
def _coarse_flow() -> cv2.DISOpticalFlow:
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(1)
    return solver


@cache
def _depth(format_name: str) -> int:
    """Return the bit depth of a planar YUV format, and 0 for any other."""
    is_plain = format_name.startswith("yuv") and not format_name.endswith("be")
    return av.VideoFormat(format_name).components[0].bits if is_plain else 0


@lru_cache(maxsize=4)
def _points(side: int, count: int) -> np.ndarray:
    return (np.arange(count) * (1 / (count / side))).astype(np.uint32)


@kernel
def _sampled(luma: np.ndarray, columns: np.ndarray, rows: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
    fine = np.empty((_HEIGHT, _WIDTH), np.uint8)
    coarse = np.empty((_HEIGHT // _COARSER, _WIDTH // _COARSER), np.uint8)
    for y in range(_HEIGHT):
        line = luma[rows[y]]
        for x in range(_WIDTH):
            fine[y, x] = line[columns[x]] >> shift
    for y in range(coarse.shape[0]):
        for x in range(coarse.shape[1]):
            total = 0
            for down in range(_COARSER):
                for across in range(_COARSER):
                    total += fine[y * _COARSER + down, x * _COARSER + across]
            coarse[y, x] = np.rint(total / _COARSER**2)
    return fine, coarse
