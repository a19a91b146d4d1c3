"""Min-sum belief propagation on two grids, one for dx and one for dy, which a table of costs joins at each pixel.

Sixteen pixels share a vector of saturating 16-bit lanes. Arrays are (rows, labels, columns), with rows and columns
padded to multiples of 16. The messages along a column depend on no other column, so a sweep down and up is
vectorised across them, and the sweep along rows is the same code on the transpose. Only the sum of each pixel's two
messages along an axis is kept.
"""

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import WIDE, load, minimum, splat, store, transpose, where

MAX_PENALTY = 12_000  # four messages at this cap, and a data cost, still fit 16 bits
BIAS = 2**15  # window centres are kept unsigned

_INFINITE = np.uint16(2**16 - 1)


def padded(size: int) -> int:
    return size + -size % WIDE


def best_labels(
    costs: np.ndarray, centres: np.ndarray, smoothness: int, cap: int, displacement: float, rounds: int
) -> np.ndarray:
    """The flow that approximately minimises the energy, each pixel within a square window.

    Args:
        costs: (padded height, side * side, padded width) uint16, by dy and then dx.
        centres: (height, width, 2) integer (dx, dy) at the middle of each window.
        smoothness, cap: neighbours pay min(smoothness * |difference|, cap) in dx, and again in dy.
        displacement: the cost of a unit of |dx| + |dy|.
        rounds: each sweeps both grids in all four directions.
    """
    (height, width, _), side = centres.shape, round(costs.shape[1] ** 0.5)
    planes = np.full((2, costs.shape[0], 1, costs.shape[2]), BIAS, np.uint16)
    planes[:, :height, 0, :width] = np.moveaxis(centres, 2, 0) + BIAS
    prices = np.rint(displacement * np.arange(np.abs(centres).max() + side)).clip(0, MAX_PENALTY).astype(np.uint16)
    labels = _solve(costs, planes, prices, side, height, width, smoothness, cap, rounds)[:height, :width]
    return centres + np.dstack([labels % side, labels // side]).astype(centres.dtype) - side // 2


@kernel
def _solve(
    costs: np.ndarray,
    centres: np.ndarray,
    prices: np.ndarray,
    side: int,
    height: int,
    width: int,
    smoothness: int,
    cap: int,
    rounds: int,
) -> np.ndarray:
    rows, _, columns = costs.shape
    shape = (2, rows, side, columns)
    prior, outgoing, horizontal = np.empty(shape, np.uint16), np.empty(shape, np.uint16), np.zeros(shape, np.uint16)
    unary, given, vertical = (
        np.empty(shape[1:], np.uint16),
        np.empty(shape[1:], np.uint16),
        np.zeros(shape[1:], np.uint16),
    )
    turned_given, turned = np.empty((columns, side, rows), np.uint16), np.zeros((columns, side, rows), np.uint16)
    turned_centres = np.empty((2, columns, 1, rows), np.uint16)
    carried, scratch = np.empty((side, max(rows, columns)), np.uint16), np.empty((3 * side, WIDE), np.uint16)
    for layer in range(2):
        _turn(centres[layer], turned_centres[layer])
        for y, label in np.ndindex(rows, side):
            middle, line = centres[layer, y, 0], prior[layer, y, label]
            for x in range(columns):
                line[x] = outgoing[layer, y, label, x] = prices[np.uintp(abs(middle[x] - BIAS + label - side // 2))]

    for _ in range(rounds):
        for layer in range(2):
            _across_layers(costs, outgoing[1 - layer], prior[layer], layer, height, scratch, unary)
            _sum(unary, horizontal[layer], given)
            _sweep(given, centres[layer], height, smoothness, cap, carried, scratch, vertical)
            _sum(unary, vertical, given)
            _turn(given, turned_given)
            _sweep(turned_given, turned_centres[layer], width, smoothness, cap, carried, scratch, turned)
            _turn(turned, horizontal[layer])
            _sum(vertical, horizontal[layer], given)
            _sum(given, prior[layer], outgoing[layer])
    labels = np.zeros((rows, columns), np.uint16)
    _choose(costs, outgoing[0], outgoing[1], height, labels)
    return labels


@inlined
def _sum(first: np.ndarray, second: np.ndarray, result: np.ndarray) -> None:
    for at in range(0, result.size, WIDE):
        store(result, at, load(first, at) + load(second, at))


@inlined
def _turn(source: np.ndarray, target: np.ndarray) -> None:
    rows, labels, columns = source.shape
    for y in range(0, rows, WIDE):
        for label in range(labels):
            for x in range(0, columns, WIDE):
                start, end = (y * labels + label) * columns + x, (x * labels + label) * rows + y
                transpose(source, start, labels * columns, target, end, labels * rows)


@inlined
def _across_layers(
    costs: np.ndarray,
    other: np.ndarray,
    prior: np.ndarray,
    layer: int,
    height: int,
    scratch: np.ndarray,
    unary: np.ndarray,
) -> None:
    """For each label of one layer: its prior, and the best that the other layer can do with it."""
    _, side, columns = unary.shape
    own_stride, other_stride = (side * columns, columns) if layer else (columns, side * columns)
    for y in range(height):
        for x in range(0, columns, WIDE):
            here, least = y * side * columns + x, splat(_INFINITE)
            for label in range(side):
                best, table = splat(_INFINITE), y * side * side * columns + label * own_stride + x
                for theirs in range(side):
                    best = minimum(
                        best, load(costs, table + theirs * other_stride) + load(other, here + theirs * columns)
                    )
                store(scratch, label * WIDE, best)
                least = minimum(least, best)
            for label in range(side):
                at = here + label * columns
                store(unary, at, load(scratch, label * WIDE) - least + load(prior, at))


@inlined
def _sweep(
    given: np.ndarray,
    centres: np.ndarray,
    height: int,
    smoothness: int,
    cap: int,
    carried: np.ndarray,
    scratch: np.ndarray,
    messages: np.ndarray,
) -> None:
    """Pass messages down each column and then up it, and leave the sum of the two at each pixel."""
    _, side, columns = given.shape
    reach, penalties = cap // max(smoothness, 1) + 1, side * WIDE
    for at in range(0, side * columns, WIDE):
        store(messages, at, splat(np.uint16(0)))
    for direction in (1, -1):
        for at in range(0, side * columns, WIDE):
            store(carried, at, splat(np.uint16(0)))
        for step in range(height - 1):
            y = step if direction > 0 else height - 1 - step
            for x in range(0, columns, WIDE):
                least = splat(_INFINITE)
                for label in range(side):
                    belief = load(given, (y * side + label) * columns + x) + load(carried, label * columns + x)
                    store(scratch, label * WIDE, belief)
                    least = minimum(least, belief)
                # The two windows' centres differ from lane to lane, and so does the penalty for a pair of labels.
                sender = load(centres, y * columns + x)
                receiver = load(centres, (y + direction) * columns + x) + (side - 1)
                for apart in range(2 * side - 1):
                    distance = (sender + apart - receiver) + (receiver - (sender + apart))
                    store(scratch, penalties + apart * WIDE, minimum(minimum(distance, reach) * smoothness, cap))
                for label in range(side):
                    best, first = splat(_INFINITE), penalties + (side - 1 - label) * WIDE
                    for at in range(0, side * WIDE, WIDE):
                        best = minimum(best, load(scratch, at) + load(scratch, first + at))
                    message, at = best - least, ((y + direction) * side + label) * columns + x
                    store(carried, label * columns + x, message)
                    store(messages, at, message if direction > 0 else message + load(messages, at))


@inlined
def _choose(costs: np.ndarray, across: np.ndarray, down: np.ndarray, height: int, labels: np.ndarray) -> None:
    """Each pixel's best pair of labels. A tie goes to the window's middle."""
    _, side, columns = across.shape
    for y in range(height):
        for x in range(0, columns, WIDE):
            here, best, chosen = y * side * columns + x, splat(_INFINITE), splat(np.uint16(side * side // 2))
            for dy in range(side):
                for dx in range(side):
                    pair = dy * side + dx
                    total = load(costs, (y * side * side + pair) * columns + x) + (pair != side * side // 2)
                    total = total + load(across, here + dx * columns) + load(down, here + dy * columns)
                    chosen, best = where(total < best, splat(np.uint16(pair)), chosen), minimum(best, total)
            store(labels, y * columns + x, chosen)
