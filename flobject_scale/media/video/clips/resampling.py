"""Bicubic resizing of a part of a plane, with antialiasing. It gives FFmpeg's picture in a fraction of its time."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import kernel

_WEIGHT_BITS = 14
_TAPS_AT_ONCE = 4
_SHARPNESS = -0.6  # the parameter of Keys' cubic, as FFmpeg has it


class Taps(NamedTuple):
    """A filter along one axis. Each new line is a weighted sum of old lines."""

    first: int  # the old lines that it reads are from here
    stop: int  # up to here
    lines: np.ndarray  # (new lines, taps), counted from `first`
    weights: np.ndarray  # of the same shape. Each row adds up to 2 ** _WEIGHT_BITS


def bicubic_taps(start: float, end: float, count: int) -> Taps:
    """Return the filter that makes `count` lines of the old ones from `start` to `end`. It reads none outside those."""
    first = math.floor(round(start, 3))
    stop = max(math.ceil(round(end, 3)), first + 1)
    step = (end - start) / count
    stretch = max(step, 1)  # in shrinking, the cubic is as wide as four new lines, which is the antialiasing
    centres = start - first + (np.arange(count)[:, None] + 0.5) * step - 0.5
    lines = np.floor(centres - 2 * stretch) + 1 + np.arange(_TAPS_AT_ONCE * math.ceil(4 * stretch / _TAPS_AT_ONCE))
    distance = np.abs(lines - centres) / stretch
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)
    shares = np.select([distance < 1, distance < 2], [near, far]).cumsum(axis=1)
    weights = np.diff(np.rint(2**_WEIGHT_BITS * shares / shares[:, -1:]), prepend=0)  # rounded so that the sum is exact
    return Taps(first, stop, lines.clip(0, stop - first - 1).astype(np.intp), weights.astype(np.int16))


def resampled(plane: np.ndarray, rows: Taps, columns: Taps) -> np.ndarray:
    """Resize a part of a contiguous uint8 plane, and return it transposed, as (columns, rows).

    Only whole rows can be mixed quickly, so the plane is resized vertically, transposed, and resized again.
    """
    lower = _mixed_rows(plane[rows.first : rows.stop], columns.first, columns.stop, rows.lines, rows.weights)
    return _mixed_rows(cv2.transpose(lower), 0, len(lower), columns.lines, columns.weights)


@kernel
def _mixed_rows(plane: np.ndarray, left: int, right: int, lines: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (len(lines), right - left) uint8. Row `r` is the sum of the plane's `lines[r]` times `weights[r]`."""
    width = right - left
    mixed = np.empty((len(lines), width), np.uint8)
    sums = np.empty(width, np.int32)
    for row in range(len(lines)):
        sums[:] = 2 ** (_WEIGHT_BITS - 1)  # so that the shift rounds
        for tap in range(0, lines.shape[1], _TAPS_AT_ONCE):
            first = plane[lines[row, tap], left:right]
            second = plane[lines[row, tap + 1], left:right]
            third = plane[lines[row, tap + 2], left:right]
            fourth = plane[lines[row, tap + 3], left:right]
            a, b, c, d = weights[row, tap], weights[row, tap + 1], weights[row, tap + 2], weights[row, tap + 3]
            for x in range(width):
                sums[x] += a * first[x] + b * second[x] + c * third[x] + d * fourth[x]
        for x in range(width):
            mixed[row, x] = min(max(sums[x] >> _WEIGHT_BITS, 0), 255)
    return mixed
