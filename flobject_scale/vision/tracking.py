"""Flow on the grid by inverse search (Kroeger et al., 2016): each cell is one patch, so no dense field is made.

A patch is aligned by inverse compositional Lucas-Kanade. In the kernel, `first` and `second` are the float32 pictures
with a margin, and a vector holds one line of a cell. `template` is (3 * 8 * 8,): a cell's pixels, its dx and its dy.
"""

from typing import Any

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import Vec, load, splat, store, total
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import halved

_MARGIN = 12  # a patch may leave the picture by a little less than this
_COARSEST_SIDE = 12  # in pixels
_AREA = np.float32(CELL * CELL)
_STEPS = 3  # of Gauss-Newton, in each of a level's two passes
_SETTLED = np.float32(0.03**2)  # squared pixels
_SAME = np.float32(0.25)  # a neighbour's flow that is this near would settle in the same place
_DAMPING = np.float32(16)  # keeps a flat patch, or one along an edge, from sliding
_DX, _DY = CELL * CELL, 2 * CELL * CELL  # where the gradients start in a template

XY = tuple[Any, Any]  # x and y, as float32


def grid_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (height // 8, width // 8, 2) float32 flow between two grey pictures of one size."""
    levels = [(first, second)]  # a pyramid, finest first
    while min(levels[-1][0].shape) >= 2 * _COARSEST_SIDE:
        levels.append((halved(levels[-1][0]), halved(levels[-1][1])))
    flow = np.zeros((1, 1, 2), np.float32)
    for before, after in reversed(levels):
        # The median mends the cells that have too little texture, or match in the wrong place.
        flow = cv2.medianBlur(_level_flow(_padded(before), _padded(after), flow), 3)
    return np.ascontiguousarray(flow[: first.shape[0] // CELL, : first.shape[1] // CELL])


def _padded(luma: np.ndarray) -> np.ndarray:
    """Return a grey picture as float32, with its border repeated for `_MARGIN` pixels."""
    return cv2.copyMakeBorder(luma, _MARGIN, _MARGIN, _MARGIN, _MARGIN, cv2.BORDER_REPLICATE).astype(np.float32)


@inlined
def _fill_template(first: np.ndarray, at: int, template: np.ndarray) -> tuple[float, float, float]:
    """Copy the cell that starts at a flat offset into `template`, with its Sobel gradients less their means.

    Returns the xx, xy and yy entries of the inverse of the Gauss-Newton Hessian.
    """
    stride = first.shape[1]
    sum_x = sum_y = sum_xx = sum_xy = sum_yy = splat(np.float32(0))
    for line in range(CELL):
        here = at + line * stride
        # Differences along the two diagonals.
        falling = load(first, here + stride + 1) - load(first, here - stride - 1)
        rising = load(first, here - stride + 1) - load(first, here + stride - 1)
        dx = (load(first, here + 1) - load(first, here - 1)) * 0.25 + (falling + rising) * 0.125
        dy = (load(first, here + stride) - load(first, here - stride)) * 0.25 + (falling - rising) * 0.125
        store(template, line * CELL, load(first, here))
        store(template, _DX + line * CELL, dx)
        store(template, _DY + line * CELL, dy)
        sum_x, sum_y = sum_x + dx, sum_y + dy
        sum_xx, sum_xy, sum_yy = sum_xx + dx * dx, sum_xy + dx * dy, sum_yy + dy * dy
    # Without their means, the gradients are blind to a change of brightness.
    mean_x = total(sum_x) / _AREA
    mean_y = total(sum_y) / _AREA
    for line in range(CELL):
        store(template, _DX + line * CELL, load(template, _DX + line * CELL) - mean_x)
        store(template, _DY + line * CELL, load(template, _DY + line * CELL) - mean_y)
    xx = total(sum_xx) - _AREA * mean_x * mean_x + _DAMPING
    xy = total(sum_xy) - _AREA * mean_x * mean_y
    yy = total(sum_yy) - _AREA * mean_y * mean_y + _DAMPING
    over_determinant = np.float32(1) / (xx * yy - xy * xy)
    return yy * over_determinant, -xy * over_determinant, xx * over_determinant


@inlined
def _interpolated_line(second: np.ndarray, at: int, fraction: float) -> Vec:
    """Return eight pixels that start a fraction of a pixel to the right of a flat offset."""
    left = load(second, at)
    return left + (load(second, at + 1) - left) * fraction


@inlined
def _error_at(template: np.ndarray, second: np.ndarray, corner: XY, flow: XY) -> tuple[float, float, float]:
    """Compare a cell, whose top left is at `corner`, with the place in the second picture that a flow leads to.

    Returns the sum of squared differences, once their mean is taken off, and half its gradient along x and y.

    `template` holds the cell's pixels and then their x and y gradients. The second picture is interpolated bilinearly,
    one line of eight pixels at a time.
    """
    height, stride = second.shape
    x = min(max(corner[0] + flow[0], np.float32(0)), np.float32(stride - CELL - 1))
    y = min(max(corner[1] + flow[1], np.float32(0)), np.float32(height - CELL - 1))
    x_fraction, y_fraction = x - np.floor(x), y - np.floor(y)
    at = int(y) * stride + int(x)
    upper = _interpolated_line(second, at, x_fraction)
    sums = squares = along_x = along_y = splat(np.float32(0))
    for line in range(CELL):
        lower = _interpolated_line(second, at + (line + 1) * stride, x_fraction)
        difference = upper - load(template, line * CELL) + (lower - upper) * y_fraction
        sums = sums + difference
        squares = squares + difference * difference
        along_x = along_x + difference * load(template, _DX + line * CELL)
        along_y = along_y + difference * load(template, _DY + line * CELL)
        upper = lower
    summed_difference = total(sums)
    return total(squares) - summed_difference * summed_difference / _AREA, total(along_x), total(along_y)


@inlined
def _refine_cell(
    first: np.ndarray, second: np.ndarray, flow: np.ndarray, row: int, column: int, direction: int, template: np.ndarray
) -> None:
    """Improve one cell's flow in place: adopt a neighbour's if that fits better, and then take Gauss-Newton steps.

    `direction` is 1 in the pass from the top left and -1 in the pass back. The neighbours are those already passed.
    """
    best = flow[row, column, 0], flow[row, column, 1]
    previous_column = min(max(column - direction, 0), flow.shape[1] - 1)
    previous_row = min(max(row - direction, 0), len(flow) - 1)
    beside = flow[row, previous_column, 0], flow[row, previous_column, 1]
    above_or_below = flow[previous_row, column, 0], flow[previous_row, column, 1]
    if direction < 0 and _is_near(best, beside) and _is_near(best, above_or_below):
        return  # it settled in the first pass, and the neighbours offer nothing new
    left, top = _MARGIN + column * CELL, _MARGIN + row * CELL
    corner = np.float32(left), np.float32(top)
    inverse_xx, inverse_xy, inverse_yy = _fill_template(first, top * first.shape[1] + left, template)
    fit = _error_at(template, second, corner, best)  # the error, and its gradient
    for neighbour in (beside, above_or_below):
        if not _is_near(best, neighbour):
            trial_fit = _error_at(template, second, corner, neighbour)
            if trial_fit[0] < fit[0]:
                best, fit = neighbour, trial_fit
    for _ in range(_STEPS):
        error, along_x, along_y = fit
        dx = inverse_xx * along_x + inverse_xy * along_y
        dy = inverse_xy * along_x + inverse_yy * along_y
        trial = best[0] - dx, best[1] - dy
        if dx * dx + dy * dy < _SETTLED:
            best = trial
            break
        trial_fit = _error_at(template, second, corner, trial)
        if trial_fit[0] >= error:
            break
        best, fit = trial, trial_fit
    flow[row, column, 0], flow[row, column, 1] = best


@inlined
def _is_near(first: XY, second: XY) -> bool:
    """Tell whether two flow vectors are so close that a search from either would end in the same place."""
    return abs(first[0] - second[0]) + abs(first[1] - second[1]) < _SAME


@kernel
def _level_flow(first: np.ndarray, second: np.ndarray, coarser: np.ndarray) -> np.ndarray:
    """Return the (rows, columns, 2) flow of one level of the pyramid, starting from the flow of the `coarser` level.

    Cells that lie only partly inside the picture are included.
    """
    rows = (first.shape[0] - 2 * _MARGIN + CELL - 1) // CELL
    columns = (first.shape[1] - 2 * _MARGIN + CELL - 1) // CELL
    flow = np.empty((rows, columns, 2), np.float32)
    for row in range(rows):
        for column in range(columns):
            for axis in range(2):
                parent = coarser[min(row // 2, len(coarser) - 1), min(column // 2, coarser.shape[1] - 1), axis]
                flow[row, column, axis] = parent + parent
    template = np.empty(3 * CELL * CELL, np.float32)
    for direction in (1, -1):
        for down in range(rows):
            for across in range(columns):
                row, column = (down, across) if direction > 0 else (rows - 1 - down, columns - 1 - across)
                _refine_cell(first, second, flow, row, column, direction, template)
    return flow
