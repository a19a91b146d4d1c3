"""Thumbnails that are read straight from the decoder's planes."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from flobject_scale.jit import kernel
from flobject_scale.media.video.shrinking import values_of

_WIDTH = 128
_HEIGHT = 72
_COARSER = 4  # fine pixels along the side of a coarse one
_CHROMA_WIDTH = 20
_CHROMA_HEIGHT = 10
_BLACK = 21  # with video's black at 16
_BAR_EDGE = 0.75  # of a coarse line, which is cropped beyond a bar, as it may be partly black
_LEAST_ROWS_LEFT = 4  # coarse ones, between bars
_LEAST_COLUMNS_LEFT = 6
CONTRAST = 48  # of a standardised thumbnail
LEAST_CONTRAST = 5  # a picture with less is not amplified further, as that would show mostly noise


@dataclass
class Thumbnail:
    """A frame's luma at two small sizes, and its chroma."""

    fine: np.ndarray  # (72, 128) uint8, sampled at points
    coarse: np.ndarray  # (18, 32), the means of its blocks
    chroma: np.ndarray  # (2, 10, 20), Cb and Cr

    @cached_property
    def mean(self) -> float:
        """The mean luma, in grey levels."""
        return cv2.mean(self.coarse)[0]

    @cached_property
    def contrast(self) -> float:
        """The standard deviation of the coarse luma, in grey levels."""
        return float(cv2.meanStdDev(self.coarse)[1][0, 0])

    @cached_property
    def margins(self) -> tuple[int, ...]:
        """The numbers of mostly black coarse lines at the top, the bottom, the left and the right."""
        is_lit = self.coarse > _BLACK
        height, width = is_lit.shape
        # A line counts as lit if over a quarter of its pixels are.
        lit_rows = 4 * is_lit.sum(axis=1) > width
        lit_columns = 4 * is_lit.sum(axis=0) > height
        from_each_edge = lit_rows, lit_rows[::-1], lit_columns, lit_columns[::-1]
        return tuple(int(np.argmax(lit)) if lit.any() else len(lit) for lit in from_each_edge)

    @cached_property
    def standardised(self) -> np.ndarray:
        """The fine luma, smoothed, and scaled to a mean of 128 and a standard deviation of `CONTRAST`."""
        smooth = cv2.GaussianBlur(self.fine.astype(np.float32), (5, 5), 1.0)  # rounding would band a dim picture
        mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(smooth))
        gain = CONTRAST / max(deviation, LEAST_CONTRAST)
        return cv2.addWeighted(smooth, gain, smooth, 0, 128 - gain * mean, dtype=cv2.CV_8U)


def thumbnail_of(frame: av.VideoFrame) -> Thumbnail:
    """Sample a frame's planes at a grid of points. A frame that is not planar YUV is converted first."""
    format_name = frame.format.name
    depth = _planar_yuv_depth(format_name)
    if not depth:
        return thumbnail_of(_scaler().reformat(frame, _WIDTH, _HEIGHT, "yuv420p", interpolation="POINT", threads=1))
    luma, blue, red = (values_of(plane, np.uint8 if depth == 8 else np.uint16) for plane in frame.planes[:3])
    return Thumbnail(*_sampled(luma, blue, red, *_grid(frame.width, frame.height, format_name), depth - 8))


def inside_bars(thumbnails: list[Thumbnail]) -> list[Thumbnail]:
    """Crop the black bars that all of the thumbnails have, whose edges would make any two look alike.

    Only bars on two opposite sides count. The thumbnails keep their size.
    """
    rows, columns = thumbnails[0].coarse.shape
    bar_rows = rows
    bar_columns = columns
    for thumbnail in thumbnails:
        top, bottom, left, right = thumbnail.margins
        bar_rows = min(bar_rows, top, bottom)
        bar_columns = min(bar_columns, left, right)
        if not (bar_rows or bar_columns):
            return thumbnails
    if rows - 2 * bar_rows < _LEAST_ROWS_LEFT or columns - 2 * bar_columns < _LEAST_COLUMNS_LEFT:
        return thumbnails  # they have no bars, and are simply dark

    def cropped(plane: np.ndarray) -> np.ndarray:
        """Cut the bars off a plane, and resize the rest to the plane's own size."""
        height, width = plane.shape
        y = round((bar_rows + _BAR_EDGE) * height / rows) if bar_rows else 0
        x = round((bar_columns + _BAR_EDGE) * width / columns) if bar_columns else 0
        return cv2.resize(plane[y : height - y, x : width - x], (width, height))

    result = []
    for thumbnail in thumbnails:
        fine = cropped(thumbnail.fine)
        coarse = cv2.resize(fine, (columns, rows), interpolation=cv2.INTER_AREA)
        result.append(Thumbnail(fine, coarse, np.array([cropped(plane) for plane in thumbnail.chroma])))
    return result


def difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean absolute difference of two arrays."""
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


@cache
def _scaler() -> VideoReformatter:
    return VideoReformatter()


@cache
def _planar_yuv_depth(format_name: str) -> int:
    """Return the bit depth of a planar YUV format, and 0 for any other."""
    is_plain = format_name.startswith("yuv") and not format_name.endswith("be")
    return av.VideoFormat(format_name).components[0].bits if is_plain else 0


@lru_cache(maxsize=4)
def _grid(width: int, height: int, format_name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows and columns at which a frame's luma is sampled, and then those for its chroma."""
    chroma = av.VideoFormat(format_name, width, height).components[1]

    def points(side: int, count: int, offset: float) -> np.ndarray:
        return ((np.arange(count) + offset) * (side / count)).astype(np.uint32)

    luma_points = points(height, _HEIGHT, 0), points(width, _WIDTH, 0)
    return *luma_points, points(chroma.height, _CHROMA_HEIGHT, 0.5), points(chroma.width, _CHROMA_WIDTH, 0.5)


@kernel
def _sampled(
    luma: np.ndarray,
    blue: np.ndarray,
    red: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    chroma_rows: np.ndarray,
    chroma_columns: np.ndarray,
    shift: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of a `Thumbnail`, from three planes and a `_grid`. `shift` bits of each value are dropped."""
    fine = np.empty((_HEIGHT, _WIDTH), np.uint8)
    for y in range(_HEIGHT):
        line = luma[rows[y]]
        for x in range(_WIDTH):
            fine[y, x] = line[columns[x]] >> shift
    coarse = np.empty((_HEIGHT // _COARSER, _WIDTH // _COARSER), np.uint8)
    for y in range(_HEIGHT // _COARSER):
        for x in range(_WIDTH // _COARSER):
            total = 0
            for down in range(_COARSER):
                for across in range(_COARSER):
                    total += fine[y * _COARSER + down, x * _COARSER + across]
            coarse[y, x] = np.rint(total / _COARSER**2)
    chroma = np.empty((2, _CHROMA_HEIGHT, _CHROMA_WIDTH), np.uint8)
    for y, x in np.ndindex(_CHROMA_HEIGHT, _CHROMA_WIDTH):
        chroma[0, y, x] = blue[chroma_rows[y], chroma_columns[x]] >> shift
        chroma[1, y, x] = red[chroma_rows[y], chroma_columns[x]] >> shift
    return fine, coarse, chroma
