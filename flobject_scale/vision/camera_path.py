"""The camera's path through a run of small grey pictures, by matching integral projections as a stabiliser does.

A picture has 3 x 3 tiles. A tile's profile is the slope of the sums of its columns, or else of its rows.
"""

from collections.abc import Sequence

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision.change import CELL_SIDE
from flobject_scale.vision.clutter import inside_bars
from flobject_scale.vision.flow import NOMINAL_LINES

_TILES = 3  # each way
_REACH = 16  # pixels that a picture may shift in one step
_LEAST_TILES = 3  # that must match
_MOST_MISMATCH = 0.25  # where unrelated profiles have 1
_LEAST_SLOPE = 0.5  # grey levels over two pixels, below which a tile is flat
_BAR_SAMPLES = 4


def camera_path(pictures: Sequence[np.ndarray], times: Sequence[float]) -> np.ndarray:
    """Return (n, 3): how far the scene has moved right, down and outward in each picture, in pixels at 240 lines.

    The last is the zoom, at 120 pixels from the middle. Where pictures cannot be matched, the camera is taken to go on
    as it does before and after.
    """
    rows, columns = inside_bars(pictures[:: max(len(pictures) // _BAR_SAMPLES, 1)])
    height, width = pictures[0].shape
    top, left = ((cells.start or 0) * CELL_SIDE for cells in (rows, columns))
    shifts = _shifts(np.array([picture[top : height - top, left : width - left] for picture in pictures]))
    seconds = np.diff(times)
    path = np.zeros((len(pictures), 3))
    for axis, steps in enumerate(shifts):
        known = np.flatnonzero(~np.isnan(steps))
        if len(known):
            speeds = np.interp(np.arange(len(steps)), known, steps[known] / seconds[known])
            path[1:, axis] = np.cumsum(speeds * seconds)
    return path * NOMINAL_LINES / min(height - 2 * top, width - 2 * left)


@inlined
def _mismatch(before: np.ndarray, after: np.ndarray, start: int, stop: int, shift: int) -> float:
    """Return the squared difference of a tile's profile from a shifted part of the next, as a share of their energy."""
    first = max(start, -shift)
    last = min(stop, len(after) - shift)
    if 2 * (last - first) < stop - start:  # most of the tile has left the picture
        return 1.0
    old = before[first:last]
    new = after[first + shift : last + shift]
    difference = energy = 0
    for index in range(len(old)):
        difference += (old[index] - new[index]) ** 2
        energy += old[index] ** 2 + new[index] ** 2
    return (difference + 1) / (energy + 1)


@inlined
def _tile_shift(before: np.ndarray, after: np.ndarray, start: int, stop: int, usual: int) -> float:
    """Return the shift at which a tile matches best, to a fraction of a pixel, or NaN if it does not match.

    The `usual` shift is taken without a search if it is a good match, and better than those beside it.
    """
    best = usual
    lower = _mismatch(before, after, start, stop, best - 1)
    least = _mismatch(before, after, start, stop, best)
    upper = _mismatch(before, after, start, stop, best + 1)
    if least > min(lower, upper, _MOST_MISMATCH / 2):
        for shift in range(-_REACH, _REACH + 1):
            mismatch = _mismatch(before, after, start, stop, shift)
            if mismatch < least:
                best = shift
                least = mismatch
        lower = _mismatch(before, after, start, stop, best - 1)
        upper = _mismatch(before, after, start, stop, best + 1)
    if least > min(lower, upper, _MOST_MISMATCH):
        return np.nan
    return best + (lower - upper) / (2 * (lower + upper - 2 * least) + 1e-9)  # the vertex of a parabola


@kernel
def _shifts(pictures: np.ndarray) -> np.ndarray:
    """Return (3, n - 1): the tiles' median shift right, down and outward from each picture to the next, or else NaN."""
    count, height, width = pictures.shape
    shifts = np.full((3, count - 1), np.nan)
    tiles = np.empty((_TILES, _TILES))
    outward = np.empty((2, _TILES))
    after = _profiles(pictures[0])
    for step in range(count - 1):
        before = after
        after = _profiles(pictures[step + 1])
        for axis in range(2):
            length = after[axis].shape[1]
            least_slope = _LEAST_SLOPE * (width if axis else height) / _TILES
            usual = 0 if step == 0 or np.isnan(shifts[axis, step - 1]) else round(shifts[axis, step - 1])
            for strip in range(_TILES):
                for tile in range(_TILES):
                    start = tile * length // _TILES
                    stop = (tile + 1) * length // _TILES
                    tiles[strip, tile] = np.nan
                    if _has_slope(before[axis][strip, start:stop], least_slope):
                        tiles[strip, tile] = _tile_shift(before[axis][strip], after[axis][strip], start, stop, usual)
                apart = length * (_TILES - 1) / _TILES  # the first and the last tile
                outward[axis, strip] = (tiles[strip, -1] - tiles[strip, 0]) / apart * min(height, width) / 2
            shifts[axis, step] = _median(tiles.ravel(), _LEAST_TILES)
        shifts[2, step] = _median(outward.ravel(), _LEAST_TILES - 1)
    return shifts


@inlined
def _has_slope(profile: np.ndarray, least: float) -> bool:
    """Tell whether a profile's mean size is over `least`."""
    total = 0
    for slope in profile:
        total += abs(slope)
    return total > least * len(profile)


@inlined
def _median(values: np.ndarray, least_count: int) -> float:
    """Return the median of the values that are not NaN, or NaN if they are too few. It sorts them in place."""
    count = 0
    for value in values:  # an insertion sort, since `np.nanmedian` would take seconds to compile
        if not np.isnan(value):
            index = count
            while index and values[index - 1] > value:
                values[index] = values[index - 1]
                index -= 1
            values[index] = value
            count += 1
    return (values[count // 2] + values[(count - 1) // 2]) / 2 if count >= least_count else np.nan


@kernel
def _profiles(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the profiles along three horizontal strips, (3, width - 2), and three vertical ones, (3, height - 2)."""
    height, width = picture.shape
    across = np.zeros((_TILES, width), np.int32)
    down = np.zeros((_TILES, height), np.int32)
    for y in range(height):
        line = picture[y]
        sums = across[y * _TILES // height]
        for x in range(width):
            sums[x] += line[x]
        for strip in range(_TILES):
            part = line[strip * width // _TILES : (strip + 1) * width // _TILES]
            total = 0
            for x in range(len(part)):
                total += part[x]
            down[strip, y] = total
    return _slopes(across), _slopes(down)


@kernel
def _slopes(sums: np.ndarray) -> np.ndarray:
    """Return the central differences along each row. They are blind to a change of brightness."""
    slopes = np.empty((len(sums), sums.shape[1] - 2), np.int32)
    for strip, index in np.ndindex(slopes.shape):
        slopes[strip, index] = sums[strip, index + 2] - sums[strip, index]
    return slopes
