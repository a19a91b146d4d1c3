"""Shrinking the planes of a frame by area, several times as fast as FFmpeg's scaler or OpenCV's."""

import math
from functools import lru_cache

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane

from flobject_scale.jit import kernel

_WEIGHT_SUM = 256  # the sum of a row's weights, so that sums fit 16 bits


def values_of(plane: VideoPlane, dtype: type = np.uint8) -> np.ndarray:
    """Return a view of a plane as (height, stride). Each row ends with FFmpeg's padding."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]


def shrunk(frame: av.VideoFrame, number: int, width: int, height: int) -> np.ndarray:
    """Resize a frame's 8-bit plane of that number by area averaging, and return it as (height, width).

    Only whole rows can be mixed quickly, so the plane is shrunk vertically, transposed, and shrunk again.
    """
    plane = frame.planes[number]
    lower = _mixed_rows(values_of(plane), plane.width, *_area_filter(plane.height, height))
    return cv2.transpose(_mixed_rows(cv2.transpose(lower), height, *_area_filter(plane.width, width)))


@lru_cache(maxsize=16)
def _area_filter(old_rows: int, new_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the filter that shrinks `old_rows` rows to `new_rows` by area averaging, as two arrays.

    The first has, for each new row, the number of the first old row that it covers. The second is (new_rows, taps): the
    integer weights of the old rows from there on, which add up to `_WEIGHT_SUM` for each new row.
    """
    starts = np.arange(new_rows) * old_rows / new_rows  # of the new rows, in old rows
    firsts = starts.astype(np.intp)
    taps = math.ceil(old_rows / new_rows) + 1
    # The share of each new row that lies above each border between old rows.
    covered = (firsts[:, None] + np.arange(taps + 1) - starts[:, None]) * new_rows / old_rows
    return firsts, np.diff(np.rint(_WEIGHT_SUM * covered.clip(0, 1))).astype(np.uint16)


@kernel
def _mixed_rows(plane: np.ndarray, width: int, firsts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shrink a plane vertically, to (len(firsts), width) uint8.

    New row `r` is the mean of the old rows from `firsts[r]` on, weighted by `weights[r]`.
    """
    mixed = np.empty((len(firsts), width), np.uint8)
    sums = np.empty(width, np.uint16)
    for row in range(len(firsts)):
        for x in range(width):
            sums[x] = _WEIGHT_SUM // 2  # so that the division rounds
        for tap in range(weights.shape[1]):
            weight = weights[row, tap]
            if weight:
                line = plane[firsts[row] + tap]
                for x in range(width):
                    sums[x] += weight * line[x]
        for x in range(width):
            mixed[row, x] = sums[x] // _WEIGHT_SUM
    return mixed
