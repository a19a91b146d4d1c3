"""The inner loops of `gradual_features`. Sums are cast back to 32 bits, as numba would widen them, which is slower."""

import numpy as np

from flobject_scale.jit import inlined, kernel

BLOCK = (6, 8)  # rows and columns
RESIDUAL_SCALE = 3  # residuals are integers in these parts of a grey level; with more, their products could overflow
_RIDGE = 30  # keeps a plain block's shift near zero


@kernel
def mean_products(first: np.ndarray, in_first: np.ndarray, second: np.ndarray, in_second: np.ndarray) -> np.ndarray:
    """Return the mean product of the int16 rows `first[in_first[i]]` and `second[in_second[i]]`, for each i."""
    means = np.empty(len(in_first), np.float32)
    for pair in range(len(means)):
        first_row = first[in_first[pair]]
        second_row = second[in_second[pair]]
        total = np.int32(0)
        for item in range(len(first_row)):
            total = np.int32(total + np.int32(first_row[item]) * np.int32(second_row[item]))
        means[pair] = total / len(first_row)
    return means


@kernel
def compared(
    rows: np.ndarray, before: np.ndarray, middle: np.ndarray, after: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return the fields of a `_Comparison`, as (8, steps), given the numbers of each step's three `rows`.

    An item has changed if it differs between the first row and the last by more than the step's limit.
    """
    means = np.empty((8, len(middle)), np.float32)
    for step in range(len(middle)):
        first_row = rows[before[step]]
        middle_row = rows[middle[step]]
        last_row = rows[after[step]]
        limit = limits[step]
        direct = via_middle = nearer = product = changed = in_squared = out_squared = moves_product = np.int32(0)
        for item in range(len(middle_row)):
            at_first = np.int32(first_row[item])
            at_middle = np.int32(middle_row[item])
            at_last = np.int32(last_row[item])
            move_in = np.int32(at_middle - at_first)
            move_out = np.int32(at_last - at_middle)
            distance = np.int32(abs(at_last - at_first))
            direct = np.int32(direct + distance)
            via_middle = np.int32(via_middle + abs(move_in) + abs(move_out))
            nearer = np.int32(nearer + min(abs(move_in), abs(move_out)))
            product = np.int32(product + at_first * at_last)
            changed = np.int32(changed + (distance > limit))
            in_squared = np.int32(in_squared + move_in * move_in)
            out_squared = np.int32(out_squared + move_out * move_out)
            moves_product = np.int32(moves_product + move_in * move_out)
        sums = direct, via_middle, nearer, product, changed, in_squared, out_squared, moves_product
        for field, total in enumerate(sums):
            means[field, step] = total / len(middle_row)
    return means


@kernel
def motion_residuals(pictures: np.ndarray, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Explain the change in each pair of pictures by one Lucas-Kanade shift for each block, and return what is left.

    `before` and `after` are the indices of each pair's two pictures. The first result is (4, pairs): the mean absolute
    change, the mean absolute residual, and the residual's largest mean in any column and in any row, which shows the
    edge of a wipe. The second is the (pairs, pixels) residuals, as int16 times `RESIDUAL_SCALE`.
    """
    height, width = pictures.shape[1:]
    summaries = np.empty((4, len(before)), np.float32)
    residuals = np.empty((len(before), height, width), np.int16)
    gradients = np.zeros((3, height, width), np.float32)
    shifts = np.empty((2, width), np.float32)
    products = np.empty((5, width), np.float32)
    column_sums = np.empty((2, width), np.float32)  # of the change, and of the residual
    for pair in range(len(before)):
        _fill_gradients(pictures[before[pair]], pictures[after[pair]], gradients)
        column_sums[:] = 0
        worst_row = 0
        for y in range(height):
            if y % BLOCK[0] == 0:
                _fill_shifts(gradients, y, products, shifts)
            magnitudes = products[0]
            for x in range(width):
                change = gradients[2, y, x]
                residual = change - shifts[0, x] * gradients[0, y, x] - shifts[1, x] * gradients[1, y, x]
                residuals[pair, y, x] = np.int32(np.float32(RESIDUAL_SCALE) * residual)
                magnitudes[x] = abs(residual)
            for x in range(width):
                column_sums[0, x] += abs(gradients[2, y, x])
                column_sums[1, x] += magnitudes[x]
            worst_row = max(worst_row, magnitudes.sum())
        summaries[0, pair] = column_sums[0].sum() / (height * width)
        summaries[1, pair] = column_sums[1].sum() / (height * width)
        summaries[2, pair] = column_sums[1].max() / height
        summaries[3, pair] = worst_row / width
    return summaries, residuals.reshape(len(before), height * width)


@inlined
def _fill_gradients(first: np.ndarray, second: np.ndarray, gradients: np.ndarray) -> None:
    """Write two pictures' gradients in x, in y and in time into (3, height, width), but for its border."""
    for y in range(1, first.shape[0] - 1):
        for x in range(1, first.shape[1] - 1):
            gradients[0, y, x] = np.int32(first[y, x + 1]) + second[y, x + 1] - first[y, x - 1] - second[y, x - 1]
        for x in range(1, first.shape[1] - 1):
            gradients[1, y, x] = np.int32(first[y + 1, x]) + second[y + 1, x] - first[y - 1, x] - second[y - 1, x]
        for x in range(1, first.shape[1] - 1):
            gradients[2, y, x] = np.int32(second[y, x]) - first[y, x]


@inlined
def _fill_shifts(gradients: np.ndarray, top: int, products: np.ndarray, shifts: np.ndarray) -> None:
    """Fit a shift to each block of one row of blocks, by ridge regression, and write it to its columns of `shifts`.

    `shifts` is (2, width), for the u and v by which the gradients in x and y best give that in time. `products` is
    (5, width) scratch space.
    """
    width = gradients.shape[2]
    for number, (first, second) in enumerate(((0, 0), (1, 1), (0, 1), (0, 2), (1, 2))):
        for x in range(width):
            products[number, x] = 0
        for y in range(top, top + BLOCK[0]):
            for x in range(width):
                products[number, x] += gradients[first, y, x] * gradients[second, y, x]
    for left in range(0, width, BLOCK[1]):
        xx = yy = np.float32(_RIDGE)
        xy = xt = yt = np.float32(0)
        for x in range(left, left + BLOCK[1]):
            xx += products[0, x]
            yy += products[1, x]
            xy += products[2, x]
            xt += products[3, x]
            yt += products[4, x]
        determinant = xx * yy - xy * xy
        for x in range(left, left + BLOCK[1]):
            shifts[0, x] = (yy * xt - xy * yt) / determinant
            shifts[1, x] = (xx * yt - xy * xt) / determinant
