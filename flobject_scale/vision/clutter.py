"""Change that is no event: noise and rain all over a picture, and a clock in one spot of it.

`levels` is (steps, rows, columns) uint8: how much each cell changes from each step to a later one.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from flobject_scale.vision.change import CELL_SIDE, block_maxima

BLOCK = 4  # cells a side
_BAR_LEVEL = 20
_LEAST_INSIDE_BARS = 0.25  # of a side

_LEAST_RESTLESS_SECONDS = 2
_PERIOD_SECONDS = 1.5  # at least, in each of which a clock must change
_PERIODS = (2, 8)
_RESTLESS = 3  # times the usual cell's mean change
_LARGEST_CLOCK = (0.3, 0.22)  # shares of the width and the height, for the digits that change all the time
_CLOCK_BAND = 0.3  # of the height, at the top and the bottom
_SURE_SECONDS = 20  # after which a restless spot counts as a clock at any height
_CLOCK_SURROUND = np.ones((3, 7), np.uint8)  # cells, which take in the digits that change more seldom


def clutter_of(blocks: np.ndarray, window: int) -> np.ndarray:
    """Return for each step the change that most blocks reach in a `window` of steps. `blocks` is (steps, n) uint8."""
    return np.median(cv2.dilate(blocks, np.ones((window, 1), np.uint8)), axis=1)


def inside_bars(pictures: Sequence[np.ndarray]) -> tuple[slice, slice]:
    """Return the rows and columns of cells between any black bars, which have no noise and no rain."""
    is_lit = block_maxima(np.max(pictures, axis=0), CELL_SIDE) > _BAR_LEVEL

    def between(lines: np.ndarray) -> slice:
        bar = int(min(lines.argmax(), lines[::-1].argmax()))
        return slice(bar, len(lines) - bar) if len(lines) - 2 * bar >= _LEAST_INSIDE_BARS * len(lines) else slice(None)

    return between(is_lit.max(axis=1)), between(is_lit.max(axis=0))


def clock_cells(levels: np.ndarray, seconds: float, least: float, *, anywhere: bool) -> np.ndarray:
    """Return the (rows, columns) cells of the small spots that change all the time, by about `least` levels or more.

    In a run of few `seconds` such a spot may be a slow thing, so it must lie near the top or bottom unless `anywhere`.
    """
    if seconds < _LEAST_RESTLESS_SECONDS:
        return np.zeros(levels.shape[1:], bool)
    periods = min(int(np.clip(seconds / _PERIOD_SECONDS, *_PERIODS)), len(levels))
    changes = np.min([period.mean(axis=0) for period in np.array_split(levels, periods)], axis=0)
    is_restless = changes > least / 2 + _RESTLESS * np.median(changes)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_restless.view(np.uint8))
    rows, columns = labels.shape
    _, tops, widths, heights = (statistics[:, :4] / (columns, rows, columns, rows)).T
    is_clock = (widths <= _LARGEST_CLOCK[0]) & (heights <= _LARGEST_CLOCK[1])
    if not anywhere and seconds < _SURE_SECONDS:
        is_clock &= (tops + heights <= _CLOCK_BAND) | (tops >= 1 - _CLOCK_BAND)
    return cv2.dilate((is_clock[labels] & is_restless).view(np.uint8), _CLOCK_SURROUND).view(bool)
