"""When and where something moves on its own in a run of small grey pictures, by three-frame differencing.

A cell is active if it differs both from a little earlier and from a little later. A lamp that is switched on, or the
tick of a clock, changes it only once. Arrays of cells are (steps, rows, columns), with a step for each picture.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.change import CELL_SIDE, block_maxima, change_between

_AREA = 160 * 96  # pixels of a picture
_LEAST_SIDE = 16
_LEAST_STEPS = 3
_LAG_SECONDS = 0.4  # between the compared pictures. It is under half of a clock's tick
_SLOW_LAGS = 4  # slow things are looked for over so many lags
_SLOW_LINKS = 3
_CHAIN_SECONDS = 0.3  # that a thing can be followed for, and a raindrop cannot
_FASTEST = 20  # cells a second, from one step's trace of a thing to the next
# The threshold of change, in grey levels, follows the picture's contrast and the clutter all over it.
_THRESHOLD_RANGE = (2, 7)
_CONTRAST_SHARE = 0.2
_BLOCK = 4  # cells a side. Clutter is the median of the blocks' largest changes
_OVER_CLUTTER = 2.0
_BLIND = 3  # times the least threshold, above which things may go unseen
# A clock is a restless spot near the top or the bottom.
_RESTLESS_SHARE = 0.4  # of the steps, in each third of the run
_LEAST_RESTLESS_SECONDS = 2
_CLOCK_BAND = 0.3  # of the height
_TALLEST_CLOCK = 0.22


class Activity(NamedTuple):
    """What a run of pictures shows."""

    cells: np.ndarray  # (steps, rows, columns) bool
    is_blind: np.ndarray  # (steps,): where so much of the picture changes that nothing may stand out


def small_size(width: int, height: int) -> tuple[int, int]:
    """Return the width and height at which a picture of that size is watched."""
    scale = min((_AREA / (width * height)) ** 0.5, 1)
    across, down = (max(round(side * scale / 8) * 8, _LEAST_SIDE) for side in (width, height))
    return across, down


def smoothed(luma: np.ndarray) -> np.ndarray:
    """Blur a picture of `small_size` a little, as `activity_in` needs: noise lessens, and a shift does not alias."""
    return cv2.GaussianBlur(luma, (3, 3), 0)


def activity_in(pictures: Sequence[np.ndarray], step_seconds: float) -> Activity:
    """Find the active cells of one shot's `smoothed` pictures, which are about `step_seconds` apart."""
    count = len(pictures)
    height, width = pictures[0].shape
    if count < _LEAST_STEPS:
        return Activity(np.zeros((count, height // CELL_SIDE, width // CELL_SIDE), bool), np.ones(count, bool))
    lag = max(min(round(_LAG_SECONDS / step_seconds), count // 4), 1)
    links = round(_CHAIN_SECONDS / step_seconds)
    cells, is_blind = _active_cells(pictures, lag, step_seconds, links, reach=round(_FASTEST * min(step_seconds, 1)))
    slow_pictures = pictures[::lag]
    if len(slow_pictures) >= 3 * _SLOW_LAGS and lag > 1 and not is_blind.all():
        slow_cells, _ = _active_cells(slow_pictures, _SLOW_LAGS, lag * step_seconds, _SLOW_LINKS, reach=1)
        cells |= slow_cells.repeat(lag, axis=0)[:count]
    return Activity(cells, is_blind)


def _active_cells(pictures: Sequence[np.ndarray], lag: int, step_seconds: float, links: int, reach: int) -> Activity:
    """Find the cells that differ from both `lag` steps before and after, and lie on paths as `_in_chains` has them."""
    changed, is_blind = _changed_cells(pictures, lag)
    if len(changed) * step_seconds >= _LEAST_RESTLESS_SECONDS:
        changed &= ~_clocks(changed)
    since, until = changed[:-lag], changed[lag:]
    cells = (since & _dilated(until, 1)) | (until & _dilated(since, 1))
    cells = _in_chains(cells, min(links, len(cells) - 1), reach)
    # The steps at each end lack a picture on one side, and so follow their neighbours.
    cells = np.pad(cells, ((lag, lag), (0, 0), (0, 0)), "edge")
    return Activity(cells, np.pad(is_blind[:-lag] | is_blind[lag:], lag, "edge"))


def _changed_cells(pictures: Sequence[np.ndarray], lag: int) -> Activity:
    """Return the cells in which each picture differs from that `lag` steps later, and where that cannot be told."""
    middle = pictures[len(pictures) // 2]
    least = float(np.clip(_CONTRAST_SHARE * cv2.meanStdDev(middle)[1][0, 0], *_THRESHOLD_RANGE))
    levels = np.array([change_between(*pair, least).levels for pair in zip(pictures, pictures[lag:], strict=False)])
    thresholds = least + _OVER_CLUTTER * _clutter(levels)
    return Activity(levels > thresholds[:, None, None].astype(np.uint8), thresholds > _BLIND * least)


def _clutter(levels: np.ndarray) -> np.ndarray:
    """Return each step's change that is all over the picture, as noise and rain are."""
    blocks = np.array([block_maxima(plane, _BLOCK).ravel() for plane in levels])
    return np.median(blocks, axis=1).clip(max=100)


def _clocks(changed: np.ndarray) -> np.ndarray:
    """Return the (rows, columns) cells of small spots near the top or the bottom that never stop changing."""
    shares = [third.mean(axis=0) for third in np.array_split(changed, min(len(changed), 3))]
    is_restless = np.min(shares, axis=0) > _RESTLESS_SHARE
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_restless.view(np.uint8))
    tops = statistics[:, cv2.CC_STAT_TOP] / len(labels)
    heights = statistics[:, cv2.CC_STAT_HEIGHT] / len(labels)
    is_clock = (heights <= _TALLEST_CLOCK) & ((tops + heights <= _CLOCK_BAND) | (tops >= 1 - _CLOCK_BAND))
    return _dilated((is_clock[labels] & is_restless)[None], 1)[0]


def _in_chains(cells: np.ndarray, links: int, reach: int) -> np.ndarray:
    """Keep the cells that lie on a path of `links` + 1 steps, which moves by `reach` cells a step at most."""
    starts = [cells]  # for each length, the cells from which a path that long leads on
    for _ in range(links):
        starts.append(cells[: len(starts[-1]) - 1] & _dilated(starts[-1][1:], reach))
    kept = np.zeros_like(cells)
    reached = starts[-1]
    for link in range(links + 1):
        if link:
            reached = _dilated(reached, reach) & starts[links - link][link : link + len(reached)]
        kept[link : link + len(reached)] |= reached
    return kept


def _dilated(cells: np.ndarray, reach: int) -> np.ndarray:
    """Widen each step's cells by `reach` on every side."""
    steps, rows, columns = cells.shape
    apart = np.zeros((steps, rows + reach, columns), np.uint8)  # one tall plane, with empty rows between the steps
    apart[:, :rows] = cells
    wider = cv2.dilate(apart.reshape(-1, columns), np.ones((2 * reach + 1, 2 * reach + 1), np.uint8))
    return wider.reshape(apart.shape)[:, :rows].view(bool)
