"""Shrinking the planes of a frame by area, several times as fast as FFmpeg's scaler or OpenCV's."""

from functools import lru_cache

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane

from flobject_scale.jit import kernel

_WHOLE = 256  # the sum of a row's weights, so that sums fit 16 bits


def values_of(plane: VideoPlane, dtype: type = np.uint8) -> np.ndarray:
    """Return a view of a plane's rows, with the padding after each."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]


def shrunk(frame: av.VideoFrame, number: int, width: int, height: int) -> np.ndarray:
    """Return an 8-bit plane at that size. Only whole rows can be mixed quickly, so it is turned in between."""
    plane = frame.planes[number]
    lower = _mixed_rows(values_of(plane), plane.width, *_weights(plane.height, height))
    return cv2.transpose(_mixed_rows(cv2.transpose(lower), height, *_weights(plane.width, width)))


@lru_cache(maxsize=16)
def _weights(given: int, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first given row that each wanted one covers, and its share of that row and the next few."""
    edges = np.arange(wanted) * given / wanted
    firsts = edges.astype(np.intp)
    covered = (firsts[:, None] + np.arange(-(-given // wanted) + 2) - edges[:, None]) * wanted / given
    return firsts, np.diff(np.rint(_WHOLE * covered.clip(0, 1))).astype(np.uint16)


@kernel
def _mixed_rows(plane: np.ndarray, width: int, firsts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mixed, sums = np.empty((len(firsts), width), np.uint8), np.empty(width, np.uint16)
    for row in range(len(firsts)):
        for x in range(width):
            sums[x] = _WHOLE // 2
        for tap in range(weights.shape[1]):
            weight = weights[row, tap]
            if weight:
                line = plane[firsts[row] + tap]
                for x in range(width):
                    sums[x] += weight * line[x]
        for x in range(width):
            mixed[row, x] = sums[x] // _WHOLE
    return mixed
