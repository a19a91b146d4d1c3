"""When and where something moves on its own in a run of small grey pictures, by three-frame differencing.

A cell is active if it differs both from a little earlier and from a little later. A lamp that is switched on, or the
tick of a clock, changes it only once. Arrays of cells are (steps, rows, columns), with a step for each picture.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.change import CELL_SIDE, block_maxima, change_between
from flobject_scale.vision.clutter import BLOCK, clock_cells, clutter_of, inside_bars
from flobject_scale.vision.fitting import upper_median

_AREA = 160 * 96  # pixels of a picture
_LEAST_SIDE = 16
_LEAST_STEPS = 3
_SCENE_SAMPLES = 8
_LAG_SECONDS = 0.4  # between the compared pictures. It is under half of a clock's tick
_SLOW_LAGS = 4  # slow things are looked for over so many lags
# The threshold of change, in grey levels, follows the picture's brightness and the clutter all over it.
_THRESHOLD_RANGE = (1, 6)
_BRIGHTNESS_SHARE = 0.05  # of the brightest pixel
_BLACK = 16
_OVER_CLUTTER = 1.4
_MOST_CLUTTER = 150
_BLIND = 3  # times the least threshold, above which things may go unseen
_HOPELESS = 2.5  # times the least threshold. After a step with so much clutter, a few are not worth comparing
_HOPELESS_STEPS = 3
_LEAST_CAMERA_MOVE = 0.25  # pixels at 240 lines, between the compared pictures


class Activity(NamedTuple):
    """What a run of pictures shows."""

    cells: np.ndarray  # (steps, rows, columns) bool
    is_blind: np.ndarray  # (steps,): where so much of the picture changes that nothing may stand out


class _Thing(NamedTuple):
    """A kind of thing to look for. Unlike a raindrop, it can be followed from step to step."""

    side: int  # cells that it covers each way, at least
    seconds: float  # that it can be followed for
    speed: float  # cells a second, at most
    clutter_steps: int  # over which clutter is gathered. Thin rain needs several, but traffic then counts too


# The smaller a thing, the more proof it needs.
_THINGS = (_Thing(1, 0.6, 10, 5), _Thing(2, 0.2, 30, 5), _Thing(3, 0.2, 40, 1))
_SLOW_THING = _Thing(1, 2.0, 1, 5)


class _Scene(NamedTuple):
    """What all steps of a run share."""

    least: float  # the threshold of change where there is no clutter
    inside: tuple[slice, slice]  # the cells between any bars


def small_size(width: int, height: int) -> tuple[int, int]:
    """Return the width and height at which a picture of that size is watched."""
    scale = min((_AREA / (width * height)) ** 0.5, 1)
    across, down = (max(round(side * scale / 8) * 8, _LEAST_SIDE) for side in (width, height))
    return across, down


def smoothed(luma: np.ndarray) -> np.ndarray:
    """Blur a picture of `small_size` a little, as `activity_in` needs: noise lessens, and a shift does not alias."""
    return cv2.GaussianBlur(luma, (3, 3), 0)


def activity_in(pictures: Sequence[np.ndarray], step_seconds: float, path: np.ndarray | None = None) -> Activity:
    """Find the active cells of one shot's `smoothed` pictures, which are about `step_seconds` apart.

    With their `camera_path`, even a pan or zoom that changes few edges is allowed for.
    """
    count = len(pictures)
    height, width = pictures[0].shape
    if count < _LEAST_STEPS:
        return Activity(np.zeros((count, height // CELL_SIDE, width // CELL_SIDE), bool), np.ones(count, bool))
    if path is None:
        path = np.zeros((count, 3))
    scene = _scene_of(pictures[:: max(count // _SCENE_SAMPLES, 1)])
    lag = max(min(round(_LAG_SECONDS / step_seconds), count // 4), 1)
    cells, is_blind = _activity(scene, pictures, path, lag, step_seconds, _THINGS)
    slow_pictures = pictures[::lag]
    is_long_enough = (len(slow_pictures) - 2 * _SLOW_LAGS) * lag * step_seconds > _SLOW_THING.seconds
    if is_long_enough and lag > 1 and not is_blind.all():
        slow_cells, _ = _activity(scene, slow_pictures, path[::lag], _SLOW_LAGS, lag * step_seconds, [_SLOW_THING])
        cells |= slow_cells.repeat(lag, axis=0)[:count]
    return Activity(cells, is_blind)


def _scene_of(pictures: Sequence[np.ndarray]) -> _Scene:
    brightest = int(np.max(pictures))
    return _Scene(float(np.clip(_BRIGHTNESS_SHARE * (brightest - _BLACK), *_THRESHOLD_RANGE)), inside_bars(pictures))


def _activity(
    scene: _Scene,
    pictures: Sequence[np.ndarray],
    path: np.ndarray,
    lag: int,
    step_seconds: float,
    things: Sequence[_Thing],
) -> Activity:
    """Find the cells that differ from both `lag` steps before and after, and that move as one of the `things` does."""
    levels, blocks = map(np.array, zip(*_changes(scene, pictures, path, lag), strict=True))
    # Over the long lag, the seconds of any clock change without a pause.
    levels[:, clock_cells(levels, len(levels) * step_seconds, scene.least, anywhere=_SLOW_THING in things)] = 0
    cells = np.zeros((len(levels) - lag, *levels.shape[1:]), bool)
    is_blind = np.zeros(len(levels), bool)
    for thing in things:
        thresholds = scene.least + _OVER_CLUTTER * clutter_of(blocks, thing.clutter_steps).clip(max=_MOST_CLUTTER)
        is_blind |= thresholds > _BLIND * scene.least
        changed = levels > thresholds[:, None, None].astype(np.uint8)
        since = changed[:-lag]
        until = changed[lag:]
        both = (since & _dilated(until, 1)) | (until & _dilated(since, 1))
        reach = max(round(thing.speed * min(step_seconds, 1)), 1)
        cells |= _in_chains(_in_squares(both, thing.side), round(thing.seconds / step_seconds), reach)
    return Activity(_padded(cells, lag), _padded(is_blind[:-lag] | is_blind[lag:], lag))


def _padded(steps: np.ndarray, lag: int) -> np.ndarray:
    """Add the steps at each end, which lack a picture on one side, as copies of their nearest neighbour."""
    return steps[np.arange(-lag, len(steps) + lag).clip(0, len(steps) - 1)]


def _changes(
    scene: _Scene, pictures: Sequence[np.ndarray], path: np.ndarray, lag: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the cells' change from each picture to that `lag` steps later, and the largest in each block of them."""
    number = 0
    count = len(pictures) - lag
    camera_moves = np.linalg.norm(path[lag:] - path[:-lag], axis=1) > _LEAST_CAMERA_MOVE
    while number < count:
        levels = change_between(
            pictures[number], pictures[number + lag], scene.least, camera_moves=camera_moves[number]
        )
        blocks = block_maxima(levels[scene.inside], BLOCK).ravel()
        steps = min(_HOPELESS_STEPS, lag, count - number) if upper_median(blocks) > _HOPELESS * scene.least else 1
        yield from [(levels, blocks)] * steps
        number += steps


def _in_squares(cells: np.ndarray, side: int) -> np.ndarray:
    """Keep the cells that are part of a full square with that side."""
    _, rows, columns = cells.shape
    shifts = [np.s_[:, y : rows - side + y + 1, x : columns - side + x + 1] for y, x in np.ndindex(side, side)]
    squares = reduce(np.logical_and, (cells[shift] for shift in shifts))
    kept = np.zeros_like(cells)
    for shift in shifts:
        kept[shift] |= squares
    return kept


def _in_chains(cells: np.ndarray, links: int, reach: int) -> np.ndarray:
    """Keep the cells that lie on a path of `links` + 1 steps, which moves by `reach` cells a step at most."""
    if not cells.any():
        return cells
    links = min(links, len(cells) - 1)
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
