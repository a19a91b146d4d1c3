"""Min-sum belief propagation on two grids, one for dx and one for dy, which a table of costs joins at each pixel.

The grids are called layers: 0 is dx and 1 is dy. A label is a place along one side of the pixel's search window.

Sixteen pixels share a vector of saturating 16-bit lanes. Arrays are (rows, labels, columns) uint16, with rows and
columns padded to multiples of 16. The messages along a column depend on no other column, so a sweep down and up is
vectorised across them, and the sweep along rows is the same code on the transpose. Only the sum of each pixel's two
messages along an axis is kept.
"""

import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import WIDE, load, minimum, splat, store, transpose, where

MAX_PENALTY = 12_000  # four messages at this cap, and a data cost, still fit 16 bits
_BIAS = 2**15  # added to the windows' centres, to keep them unsigned

_INFINITE = np.uint16(2**16 - 1)


def padded(size: int) -> int:
    """Round a size up to a multiple of 16, the lanes of a vector."""
    return size + -size % WIDE


def best_labels(
    costs: np.ndarray, centres: np.ndarray, smoothness: int, cap: int, displacement: float, rounds: int
) -> np.ndarray:
    """Return the (height, width, 2) flow that approximately minimises the energy, each pixel within a square window.

    Args:
        costs: (padded height, side * side, padded width) uint16, by dy and then dx.
        centres: (height, width, 2) integer (dx, dy) at the middle of each window.
        smoothness, cap: neighbours pay min(smoothness * |difference|, cap) in dx, and again in dy.
        displacement: the cost of a unit of |dx| + |dy|.
        rounds: each sweeps both grids in all four directions.
    """
    height, width, _ = centres.shape
    side = round(costs.shape[1] ** 0.5)
    # The kernel works in unsigned 16-bit numbers, so a bias is added to the centres, which may be negative.
    biased_centres = np.full((2, costs.shape[0], 1, costs.shape[2]), _BIAS, np.uint16)
    biased_centres[:, :height, 0, :width] = np.moveaxis(centres, 2, 0) + _BIAS
    distances = np.arange(np.abs(centres).max() + side)
    displacement_costs = np.rint(displacement * distances).clip(0, MAX_PENALTY).astype(np.uint16)
    labels = _propagate(costs, biased_centres, displacement_costs, side, height, width, smoothness, cap, rounds)
    dy, dx = np.divmod(labels[:height, :width], side)
    return centres + np.dstack([dx, dy]).astype(centres.dtype) - side // 2


@kernel
def _propagate(
    costs: np.ndarray,
    centres: np.ndarray,
    displacement_costs: np.ndarray,
    side: int,
    height: int,
    width: int,
    smoothness: int,
    cap: int,
    rounds: int,
) -> np.ndarray:
    """Run the rounds of belief propagation, and return each pixel's best pair of labels as dy * side + dx.

    `centres` is (2, rows, 1, columns), plus `_BIAS`. `displacement_costs` is indexed by |dx| or |dy|. The result is
    (rows, columns). The other arguments are as for `best_labels`; `height` and `width` are without the padding.

    A layer is one of two grids, for dx and for dy. A label is a position along one side of a pixel's search window.
    """
    rows, _, columns = costs.shape
    shape = (rows, side, columns)
    # Kept for each layer: the cost of displacement, the messages along rows, and the message to the other layer.
    prior = np.empty((2, *shape), np.uint16)
    horizontal = np.zeros((2, *shape), np.uint16)
    outgoing = np.empty((2, *shape), np.uint16)
    # Working space, for one layer at a time.
    unary = np.empty(shape, np.uint16)
    beliefs = np.empty(shape, np.uint16)
    vertical = np.zeros(shape, np.uint16)
    transposed_beliefs = np.empty((columns, side, rows), np.uint16)
    transposed = np.zeros((columns, side, rows), np.uint16)  # the messages along rows
    transposed_centres = np.empty((2, columns, 1, rows), np.uint16)
    carried = np.empty((side, max(rows, columns)), np.uint16)
    scratch = np.empty((3 * side, WIDE), np.uint16)
    # A label's prior is the cost of its displacement. It is also the first message to the other layer.
    for layer in range(2):
        _transpose(centres[layer], transposed_centres[layer])
        for y, label in np.ndindex(rows, side):
            line_centres = centres[layer, y, 0]
            line = prior[layer, y, label]
            for x in range(columns):
                distance = np.uintp(abs(line_centres[x] - _BIAS + label - side // 2))
                line[x] = outgoing[layer, y, label, x] = displacement_costs[distance]

    for _ in range(rounds):
        for layer in range(2):
            _fill_unary(costs, outgoing[1 - layer], prior[layer], layer, height, scratch, unary)
            # Down and up the columns.
            _sum(unary, horizontal[layer], beliefs)
            _sweep(beliefs, centres[layer], height, smoothness, cap, carried, scratch, vertical)
            # Along the rows and back.
            _sum(unary, vertical, beliefs)
            _transpose(beliefs, transposed_beliefs)
            _sweep(transposed_beliefs, transposed_centres[layer], width, smoothness, cap, carried, scratch, transposed)
            _transpose(transposed, horizontal[layer])
            # To the other layer.
            _sum(vertical, horizontal[layer], beliefs)
            _sum(beliefs, prior[layer], outgoing[layer])
    labels = np.zeros((rows, columns), np.uint16)
    _choose_labels(costs, outgoing[0], outgoing[1], height, labels)
    return labels


@inlined
def _sum(first: np.ndarray, second: np.ndarray, result: np.ndarray) -> None:
    """Add two uint16 arrays into a third. A sum that would overflow stays at the highest value."""
    for at in range(0, result.size, WIDE):
        store(result, at, load(first, at) + load(second, at))


@inlined
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Copy (rows, labels, columns) into (columns, labels, rows), in squares of 16 x 16."""
    rows, labels, columns = source.shape
    for y in range(0, rows, WIDE):
        for label in range(labels):
            for x in range(0, columns, WIDE):
                source_at = (y * labels + label) * columns + x
                target_at = (x * labels + label) * rows + y
                transpose(source, source_at, labels * columns, target, target_at, labels * rows)


@inlined
def _fill_unary(
    costs: np.ndarray,
    incoming: np.ndarray,
    prior: np.ndarray,
    layer: int,
    height: int,
    scratch: np.ndarray,
    unary: np.ndarray,
) -> None:
    """Fill one layer's `unary` costs: its prior, plus the message from the other layer.

    That message is, for each label, the least over the other layer's labels of the data cost plus `incoming`.

    Layer 0 is the grid of dx, and layer 1 that of dy. Arrays are (rows, labels, columns), and each step handles sixteen
    columns at once.
    """
    _, side, columns = unary.shape
    # `costs` is ordered by dy and then dx.
    label_stride, other_stride = (side * columns, columns) if layer else (columns, side * columns)
    for y in range(height):
        for x in range(0, columns, WIDE):
            here = y * side * columns + x
            least = splat(_INFINITE)
            for label in range(side):
                best = splat(_INFINITE)
                costs_at = y * side * side * columns + label * label_stride + x
                for other in range(side):
                    cost = load(costs, costs_at + other * other_stride) + load(incoming, here + other * columns)
                    best = minimum(best, cost)
                store(scratch, label * WIDE, best)
                least = minimum(least, best)
            for label in range(side):  # taking off the least keeps the message within 16 bits
                at = here + label * columns
                store(unary, at, load(scratch, label * WIDE) - least + load(prior, at))


@inlined
def _sweep(
    beliefs: np.ndarray,
    centres: np.ndarray,
    height: int,
    smoothness: int,
    cap: int,
    carried: np.ndarray,
    scratch: np.ndarray,
    messages: np.ndarray,
) -> None:
    """Pass min-sum messages down each column and then up it, and leave the sum of the two at each pixel in `messages`.

    `beliefs` is all that a pixel knows apart from these messages. `carried` holds the latest row's messages.
    `scratch` holds a vector for each of the sender's labels, and then one for each difference of two labels.

    A label is an offset within a search window, and `centres` has the flow at each window's middle. A message is, for
    each of the receiver's labels, the least over the sender's labels of belief plus smoothness penalty.
    """
    _, side, columns = beliefs.shape
    capped_distance = cap // max(smoothness, 1) + 1
    penalties_at = side * WIDE
    for at in range(0, side * columns, WIDE):  # the first row gets no message from above
        store(messages, at, splat(np.uint16(0)))
    for direction in (1, -1):
        for at in range(0, side * columns, WIDE):
            store(carried, at, splat(np.uint16(0)))
        for step in range(height - 1):
            y = step if direction > 0 else height - 1 - step  # the sender's row
            for x in range(0, columns, WIDE):
                least = splat(_INFINITE)
                for label in range(side):
                    belief = load(beliefs, (y * side + label) * columns + x) + load(carried, label * columns + x)
                    store(scratch, label * WIDE, belief)
                    least = minimum(least, belief)
                # The two windows' centres differ from lane to lane, and so does the penalty for a pair of labels.
                sender = load(centres, y * columns + x)
                receiver = load(centres, (y + direction) * columns + x) + (side - 1)
                for apart in range(2 * side - 1):  # the sender's label less the receiver's, plus side - 1
                    # Differences saturate at 0, so this is the absolute one.
                    distance = (sender + apart - receiver) + (receiver - (sender + apart))
                    penalty = minimum(minimum(distance, capped_distance) * smoothness, cap)
                    store(scratch, penalties_at + apart * WIDE, penalty)
                for label in range(side):  # the receiver's
                    best = splat(_INFINITE)
                    first_penalty_at = penalties_at + (side - 1 - label) * WIDE
                    for at in range(0, side * WIDE, WIDE):
                        best = minimum(best, load(scratch, at) + load(scratch, first_penalty_at + at))
                    message = best - least
                    at = ((y + direction) * side + label) * columns + x
                    store(carried, label * columns + x, message)
                    store(messages, at, message if direction > 0 else message + load(messages, at))


@inlined
def _choose_labels(costs: np.ndarray, for_dx: np.ndarray, for_dy: np.ndarray, height: int, labels: np.ndarray) -> None:
    """Fill (rows, columns) `labels` with the dy * side + dx of least data cost plus both layers' messages."""
    _, side, columns = for_dx.shape
    middle = side * side // 2
    for y in range(height):
        for x in range(0, columns, WIDE):
            here = y * side * columns + x
            best = splat(_INFINITE)
            chosen = splat(np.uint16(middle))
            for dy in range(side):
                for dx in range(side):
                    candidate = dy * side + dx
                    # All but the window's middle pay 1 more, so that it wins a tie.
                    total = load(costs, (y * side * side + candidate) * columns + x) + (candidate != middle)
                    total = total + load(for_dx, here + dx * columns) + load(for_dy, here + dy * columns)
                    chosen = where(total < best, splat(np.uint16(candidate)), chosen)
                    best = minimum(best, total)
            store(labels, y * columns + x, chosen)
