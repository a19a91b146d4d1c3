"""Thumbnails that are read straight from the decoder's planes."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from flobject_scale.jit import kernel
from flobject_scale.media.video.shrinking import values_of

_WIDTH, _HEIGHT = 128, 72
_COARSER = 4
_CHROMA_WIDTH, _CHROMA_HEIGHT = 20, 10
_BLACK = 21  # with video's black at 16
CONTRAST = 48  # of a standardised thumbnail
LEAST_CONTRAST = 5  # a picture with less is not amplified further, as that would show mostly noise


@dataclass
class Thumbnail:
    """A frame's luma at two small sizes, and its chroma."""

    fine: np.ndarray
    coarse: np.ndarray
    chroma: np.ndarray

    @cached_property
    def mean(self) -> float:
        return cv2.mean(self.coarse)[0]

    @cached_property
    def contrast(self) -> float:
        return float(cv2.meanStdDev(self.coarse)[1][0, 0])

    @cached_property
    def margins(self) -> tuple[int, ...]:
        """The coarse rows above and below, and then the columns left and right, that are mostly black."""
        is_lit = self.coarse > _BLACK
        lines = (4 * is_lit.sum(axis) > is_lit.shape[axis] for axis in (1, 0))
        return tuple(int(np.argmax(way)) if way.any() else len(way) for each in lines for way in (each, each[::-1]))

    @cached_property
    def standardised(self) -> np.ndarray:
        smooth = cv2.GaussianBlur(self.fine.astype(np.float32), (5, 5), 1.0)  # rounding would band a dim picture
        mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(smooth))
        gain = CONTRAST / max(deviation, LEAST_CONTRAST)
        return cv2.addWeighted(smooth, gain, smooth, 0, 128 - gain * mean, dtype=cv2.CV_8U)


def thumbnail_of(frame: av.VideoFrame) -> Thumbnail:
    if not (depth := _depth(frame.format.name)):
        frame, depth = _scaler().reformat(frame, _WIDTH, _HEIGHT, "yuv420p", interpolation="POINT", threads=1), 8
    planes = frame.planes
    luma, blue, red = (values_of(plane, np.uint8 if depth == 8 else np.uint16) for plane in planes[:3])
    chroma = _points(planes[1].width, _CHROMA_WIDTH, 0.5), _points(planes[1].height, _CHROMA_HEIGHT, 0.5)
    return Thumbnail(
        *_sampled(luma, _points(frame.width, _WIDTH), _points(frame.height, _HEIGHT), depth - 8),
        _colours(blue, red, *chroma, depth - 8),
    )


def inside_bars(thumbnails: list[Thumbnail]) -> list[Thumbnail]:
    """Return them without the black bars that all have, whose edges would make any two look alike."""
    rows, columns = thumbnails[0].coarse.shape
    down, across = rows, columns
    for each in thumbnails:
        down, across = min(down, *each.margins[:2]), min(across, *each.margins[2:])
        if not (down or across):
            return thumbnails
    if 2 * down > rows - 4 or 2 * across > columns - 6:
        return thumbnails  # they are simply dark

    def cropped(plane: np.ndarray) -> np.ndarray:
        height, width = plane.shape
        y, x = (
            round((bar + 0.75) * side / cells) * bool(bar)
            for bar, side, cells in ((down, height, rows), (across, width, columns))
        )
        return cv2.resize(plane[y : height - y, x : width - x], (width, height))

    fines = [cropped(each.fine) for each in thumbnails]
    coarse = (cv2.resize(fine, (columns, rows), interpolation=cv2.INTER_AREA) for fine in fines)
    return list(map(Thumbnail, fines, coarse, (np.array(list(map(cropped, each.chroma))) for each in thumbnails)))


def difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


@cache
def _scaler() -> VideoReformatter:
    return VideoReformatter()


@cache
def _depth(format_name: str) -> int:
    """Return the bit depth of a planar YUV format, and 0 for any other."""
    is_plain = format_name.startswith("yuv") and not format_name.endswith("be")
    return av.VideoFormat(format_name).components[0].bits if is_plain else 0


@lru_cache(maxsize=8)
def _points(side: int, count: int, offset: float = 0) -> np.ndarray:
    return ((np.arange(count) + offset) * (side / count)).astype(np.uint32)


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


@kernel
def _colours(blue: np.ndarray, red: np.ndarray, columns: np.ndarray, rows: np.ndarray, shift: int) -> np.ndarray:
    chroma = np.empty((2, len(rows), len(columns)), np.uint8)
    for y, x in np.ndindex(len(rows), len(columns)):
        chroma[0, y, x], chroma[1, y, x] = blue[rows[y], columns[x]] >> shift, red[rows[y], columns[x]] >> shift
    return chroma
