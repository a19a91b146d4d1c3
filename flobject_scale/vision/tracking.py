"""Flow on the grid by inverse search (Kroeger et al., 2016): each cell is one patch, so no dense field is made."""

from typing import Any

import cv2
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import Typed, Vec, load, splat, store
from flobject_scale.vision import CELL

_MARGIN = 12  # a patch may leave the picture by a little less than this
_COARSEST_SIDE = 12  # in pixels
_AREA = np.float32(CELL * CELL)
_STEPS = 3  # of Gauss-Newton, in each of a level's two passes
_SETTLED = np.float32(0.03**2)  # squared pixels
_SAME = np.float32(0.25)  # a neighbour's flow that is this near would settle in the same place
_DAMPING = np.float32(16)  # keeps a flat patch, or one along an edge, from sliding

Pair = tuple[Any, Any]  # x and y, as float32


def grid_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (height // 8, width // 8, 2) float32 flow between two grey pictures of one size."""
    levels = [(first, second)]
    while min(levels[-1][0].shape) >= 2 * _COARSEST_SIDE:
        levels.append((halved(levels[-1][0]), halved(levels[-1][1])))
    flow = np.zeros((1, 1, 2), np.float32)
    for before, after in reversed(levels):
        # The median mends the cells that have too little texture, or match in the wrong place.
        flow = cv2.medianBlur(_tracked(_padded(before), _padded(after), flow), 3)
    return np.ascontiguousarray(flow[: first.shape[0] // CELL, : first.shape[1] // CELL])


def halved(plane: np.ndarray) -> np.ndarray:
    """Shrink a plane to half size, without any odd row or column."""
    even = plane[: plane.shape[0] // 2 * 2, : plane.shape[1] // 2 * 2]
    return cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _padded(plane: np.ndarray) -> np.ndarray:
    return cv2.copyMakeBorder(plane, _MARGIN, _MARGIN, _MARGIN, _MARGIN, cv2.BORDER_REPLICATE).astype(np.float32)


@intrinsic
def _total(_: Any, vector: Any) -> Typed:
    """The sum of the lanes, in an order that is the same on every processor."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, index = args[0], ir.IntType(32)
        while (half := value.type.count // 2) > 0:
            masks = (ir.Constant(ir.VectorType(index, half), list(range(at, at + half))) for at in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, index(0))

    return vector.dtype(vector), build


@inlined
def _describe(first: np.ndarray, at: int, patch: np.ndarray) -> tuple[float, float, float]:
    """Fill `patch` with a cell's pixels and its gradients less their means. Returns the inverse of their Hessian."""
    stride = first.shape[1]
    sum_x = sum_y = xx = xy = yy = splat(np.float32(0))
    for line in range(CELL):
        here = at + line * stride
        falling = load(first, here + stride + 1) - load(first, here - stride - 1)
        rising = load(first, here - stride + 1) - load(first, here + stride - 1)
        dx = (load(first, here + 1) - load(first, here - 1)) * 0.25 + (falling + rising) * 0.125
        dy = (load(first, here + stride) - load(first, here - stride)) * 0.25 + (falling - rising) * 0.125
        store(patch, line * CELL, load(first, here))
        store(patch, (CELL + line) * CELL, dx)
        store(patch, (2 * CELL + line) * CELL, dy)
        sum_x, sum_y, xx, xy, yy = sum_x + dx, sum_y + dy, xx + dx * dx, xy + dx * dy, yy + dy * dy
    mean_x, mean_y = _total(sum_x) / _AREA, _total(sum_y) / _AREA
    for line in range(CELL, 2 * CELL):
        store(patch, line * CELL, load(patch, line * CELL) - mean_x)
        store(patch, (CELL + line) * CELL, load(patch, (CELL + line) * CELL) - mean_y)
    a = _total(xx) - _AREA * mean_x * mean_x + _DAMPING
    b = _total(xy) - _AREA * mean_x * mean_y
    c = _total(yy) - _AREA * mean_y * mean_y + _DAMPING
    scale = np.float32(1) / (a * c - b * b)
    return c * scale, -b * scale, a * scale


@inlined
def _line(second: np.ndarray, at: int, share: float) -> Vec:
    left = load(second, at)
    return left + (load(second, at + 1) - left) * share


@inlined
def _compared(patch: np.ndarray, second: np.ndarray, corner: Pair, flow: Pair) -> tuple[float, float, float]:
    """Return the squared difference from the place that a flow leads to, brightness aside, and its gradient."""
    height, stride = second.shape
    x = min(max(corner[0] + flow[0], np.float32(0)), np.float32(stride - CELL - 1))
    y = min(max(corner[1] + flow[1], np.float32(0)), np.float32(height - CELL - 1))
    across, down, at = x - np.floor(x), y - np.floor(y), int(y) * stride + int(x)
    upper = _line(second, at, across)
    sums = squares = along_x = along_y = splat(np.float32(0))
    for line in range(CELL):
        lower = _line(second, at + (line + 1) * stride, across)
        difference = upper - load(patch, line * CELL) + (lower - upper) * down
        sums, squares, upper = sums + difference, squares + difference * difference, lower
        along_x = along_x + difference * load(patch, (CELL + line) * CELL)
        along_y = along_y + difference * load(patch, (2 * CELL + line) * CELL)
    total = _total(sums)
    return _total(squares) - total * total / _AREA, _total(along_x), _total(along_y)


@inlined
def _settle(first: np.ndarray, second: np.ndarray, flow: np.ndarray, cell: Any, way: int, patch: np.ndarray) -> None:
    """Improve a cell's flow: take that of a neighbour whose turn has passed if it fits better, and then descend."""
    row, column = cell
    own = best = flow[row, column, 0], flow[row, column, 1]
    beside, above = min(max(column - way, 0), flow.shape[1] - 1), min(max(row - way, 0), len(flow) - 1)
    others = (flow[row, beside, 0], flow[row, beside, 1]), (flow[above, column, 0], flow[above, column, 1])
    if way < 0 and _is_near(own, others[0]) and _is_near(own, others[1]):
        return
    left, top = _MARGIN + column * CELL, _MARGIN + row * CELL
    corner, inverse = (np.float32(left), np.float32(top)), _describe(first, top * first.shape[1] + left, patch)
    fit = _compared(patch, second, corner, own)
    for other in others:
        if not _is_near(best, other):
            its_fit = _compared(patch, second, corner, other)
            if its_fit[0] < fit[0]:
                best, fit = other, its_fit
    for _ in range(_STEPS):
        dx, dy = inverse[0] * fit[1] + inverse[1] * fit[2], inverse[1] * fit[1] + inverse[2] * fit[2]
        moved = best[0] - dx, best[1] - dy
        if dx * dx + dy * dy < _SETTLED:
            best = moved
            break
        its_fit = _compared(patch, second, corner, moved)
        if its_fit[0] >= fit[0]:
            break
        best, fit = moved, its_fit
    flow[row, column, 0], flow[row, column, 1] = best


@inlined
def _is_near(one: Pair, other: Pair) -> bool:
    return abs(one[0] - other[0]) + abs(one[1] - other[1]) < _SAME


@kernel
def _tracked(first: np.ndarray, second: np.ndarray, coarser: np.ndarray) -> np.ndarray:
    """Return the flow of each cell that the padded pictures have even a part of, starting from the level above."""
    rows, columns = -(-(first.shape[0] - 2 * _MARGIN) // CELL), -(-(first.shape[1] - 2 * _MARGIN) // CELL)
    flow, patch = np.empty((rows, columns, 2), np.float32), np.empty(3 * CELL * CELL, np.float32)
    for row in range(rows):
        for column in range(columns):
            for axis in range(2):
                parent = coarser[min(row // 2, len(coarser) - 1), min(column // 2, coarser.shape[1] - 1), axis]
                flow[row, column, axis] = parent + parent
    for way in (1, -1):
        for row in range(rows):
            for column in range(columns):
                cell = (row, column) if way > 0 else (rows - 1 - row, columns - 1 - column)
                _settle(first, second, flow, cell, way, patch)
    return flow
