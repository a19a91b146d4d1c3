"""The signs of a gradual transition, measured at each step of a run of thumbnails.

In a transition the picture changes in a way that motion does not explain, and that change keeps its direction. Each
pixel passes straight from one value to another. In a dissolve, detail sinks and comes back, and is spread more evenly
meanwhile. Sizes are ratios, or in units of the contrast, so a dim scene measures the same as a bright one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.media.shot_detection.thumbnails import Thumbnail

_REACHES = (1, 2, 4, 8, 16)  # steps on each side
_LONG_REACH = 4
_SAME_DETAIL = 0.7  # a correlation
_CHANGED = 0.3  # of the contrast
_BLOCK = (6, 8)  # rows and columns
_RESIDUAL_SCALE = 3  # residuals are integers in these parts of a grey level; with more, their products could overflow
_LOG_SCALE = 32  # and logarithms in these parts of 1

Trio = tuple[np.ndarray, np.ndarray, np.ndarray]  # for each step, the numbers of the pictures before, at and after it


class _Comparison(NamedTuple):
    """Means over the items of three rows, for each step."""

    across: np.ndarray  # the distance between the ends
    way: np.ndarray  # that by way of the middle
    nearer: np.ndarray  # that from the middle to the nearer end
    product: np.ndarray  # of the ends
    changed: np.ndarray  # the share of items that differ between the ends
    early: np.ndarray  # the squared distance from the first to the middle
    late: np.ndarray  # and from the middle to the last
    onward: np.ndarray  # the product of those two moves

    @property
    def detour(self) -> np.ndarray:
        return np.log((self.way + 0.2) / (self.across + 0.2))

    @property
    def cosine(self) -> np.ndarray:
        return self.onward / (np.sqrt(self.early * self.late) + 0.05)


class _Pictures:
    """Thumbnails as arrays, with one row of int16 or one number for each."""

    def __init__(self, thumbnails: list[Thumbnail]) -> None:
        self.half = _resized([thumbnail.fine for thumbnail in thumbnails], 0.5)
        self.coarse = np.array([thumbnail.coarse for thumbnail in thumbnails])
        self.mean = np.array([thumbnail.mean for thumbnail in thumbnails], np.float32)
        self.contrast = np.array([thumbnail.contrast for thumbnail in thumbnails], np.float32)
        self.luma = _rows(self.coarse)
        self.shapes = self.luma - np.rint(self.mean[:, None]).astype(np.int16)
        self.levels = np.sort(self.luma[:, ::5], axis=1)
        self.colour = _rows(np.array([thumbnail.chroma for thumbnail in thumbnails]))
        self.layout = _rows(_pooled(self.coarse, 6, 4))  # so coarse that motion hardly changes it
        blurred = _resized([thumbnail.coarse for thumbnail in thumbnails], 2)
        detail = np.subtract(self.half, blurred, dtype=np.int16)
        self.detail = _rows(detail)
        self.detail_by_block = _by_block(detail)
        block_detail = _mean_magnitudes(self.detail_by_block).reshape(len(detail), -1)
        self.log_block_detail = _rows(_LOG_SCALE * np.log(block_detail + 0.3))
        self.shape_size = _root_mean_square(self.shapes) + 0.3
        self.block_sizes = _root_mean_square(self.detail_by_block) + 0.1
        self.detail_size = _root_mean_square(self.detail) + 0.3
        # Edges are sparse, and two pictures' edges together are less so, however they move.
        self.evenness = np.log((block_detail.mean(axis=1) + 0.2) / self.detail_size)

    def compared(self, rows: np.ndarray, trio: Trio) -> _Comparison:
        limits = (_CHANGED * self.scale(trio)).astype(np.int32) + 1
        return _Comparison(*_compared(rows, *trio, limits))

    def scale(self, trio: Trio) -> np.ndarray:
        return np.maximum(self.contrast[trio[0]], self.contrast[trio[2]]) + 1


def features_of(thumbnails: list[Thumbnail], shown: np.ndarray) -> np.ndarray:
    """Return a row for each step. `shown` has the number of the thumbnail that each step shows."""
    pictures = _Pictures(thumbnails)
    own = [np.log(pictures.contrast + 1), pictures.mean / 128, np.log(pictures.detail_size / pictures.shape_size)]
    own += [pictures.evenness, *_motion_features(pictures)]
    columns = [column[shown] for column in own]
    steps = np.arange(len(shown))
    for reach in _REACHES:
        trio = shown[np.maximum(steps - reach, 0)], shown, shown[np.minimum(steps + reach, steps[-1])]
        columns += _path_features(pictures, trio)
        columns += _mixture_features(pictures.compared(pictures.shapes, trio), pictures.shape_size, trio)
        columns += _mixture_features(pictures.compared(pictures.detail, trio), pictures.detail_size, trio)
        columns += _detail_features(pictures, trio)
        if reach >= _LONG_REACH:
            columns += _lasting_features(pictures, trio)
    return np.array(columns, np.float32).T


def _path_features(pictures: _Pictures, trio: Trio) -> Iterator[np.ndarray]:
    """Yield how far the picture changes between the ends, and how straight a path it takes."""
    before, _, after = trio
    scale = pictures.scale(trio)
    luma = pictures.compared(pictures.luma, trio)
    distance = np.sqrt(np.maximum(luma.early + luma.late + 2 * luma.onward, 0))
    yield luma.changed
    yield luma.nearer / (luma.across + 0.2)
    yield np.log((distance + 0.2) / (luma.across + 0.2))
    yield np.abs(pictures.mean[before] - pictures.mean[after]) / (luma.across + 0.2)
    others = [pictures.compared(rows, trio) for rows in (pictures.colour, pictures.levels, pictures.layout)]
    for comparison in (luma, *others):
        yield np.log(comparison.across / scale + 0.01)
        yield comparison.detour
        yield comparison.cosine


def _mixture_features(comparison: _Comparison, sizes: np.ndarray, trio: Trio) -> Iterator[np.ndarray]:
    """Yield how well the middle is a weighted sum of the ends. Any weights will do, as a dissolve may be eased."""
    first, middle, last = (sizes[numbers] for numbers in trio)
    ends = comparison.product / (first * last)
    with_first = np.clip((first**2 + middle**2 - comparison.early) / (2 * first * middle), -1, 1)
    with_last = np.clip((last**2 + middle**2 - comparison.late) / (2 * last * middle), -1, 1)
    determinant = 1.02 - ends**2
    first_weight = (with_first - ends * with_last) / determinant
    last_weight = (with_last - ends * with_first) / determinant
    explained = np.clip(first_weight * with_first + last_weight * with_last, 0, 1)
    yield ends
    yield comparison.cosine
    yield np.log(2 * middle / (first + last))
    yield np.abs(np.log(first / last))
    yield np.log(1.02 - explained)
    yield np.log(1.02 - np.maximum(with_first, with_last) ** 2)


def _detail_features(pictures: _Pictures, trio: Trio) -> Iterator[np.ndarray]:
    """Yield how the amount of detail changes in each block, which holds when the detail itself moves."""
    before, middle, after = trio
    blocks = pictures.compared(pictures.log_block_detail, trio)
    first, own, last = (pictures.log_block_detail[numbers] for numbers in trio)
    yield np.log(blocks.across / _LOG_SCALE + 0.02)
    yield blocks.detour
    yield np.tanh((2 * own - first - last) / np.float32(_LOG_SCALE / 4)).mean(axis=1)
    yield 2 * pictures.evenness[middle] - pictures.evenness[before] - pictures.evenness[after]


def _lasting_features(pictures: _Pictures, trio: Trio) -> Iterator[np.ndarray]:
    """Yield how many blocks keep their detail from end to end, as most do under a title or a change of light."""
    blocks = pictures.detail_by_block
    count = len(blocks) // len(pictures.detail)
    before, after = ((count * numbers[:, None] + np.arange(count)).ravel() for numbers in (trio[0], trio[2]))
    first, last = (pictures.block_sizes[numbers].reshape(-1, count) for numbers in (before, after))
    correlations = _products(blocks, before, blocks, after).reshape(-1, count) / (first * last)
    is_same = correlations > _SAME_DETAIL
    weights = np.minimum(first, last)
    yield is_same.mean(axis=1)
    yield (is_same * weights).sum(axis=1) / weights.sum(axis=1)
    grid = is_same.reshape(len(is_same), -1, pictures.half.shape[2] // _BLOCK[1])
    yield grid[:, 1:-2, 1:-1].mean(axis=(1, 2))  # the part that a channel's graphics leave free


def _motion_features(pictures: _Pictures) -> Iterator[np.ndarray]:
    """Yield, for each picture, the size and the course of the change that motion does not explain."""
    numbers = np.arange(len(pictures.luma))

    def shifted(count: int) -> np.ndarray:
        return np.clip(numbers + count, 0, numbers[-1])

    for planes, content, content_size, reach in (
        (pictures.half, pictures.detail, pictures.detail_size, 1),
        (pictures.coarse, pictures.shapes, pictures.shape_size, 1),
        (pictures.coarse, pictures.shapes, pictures.shape_size, 2),
    ):
        before = shifted(-reach)
        after = shifted(reach - 1)
        (total, left, in_column, in_row), residuals = _not_motion(planes, before, after)
        size = _root_mean_square(residuals) + 0.3
        yield np.log(left / (pictures.contrast + 1) + 0.01)
        yield (left + 0.05) / (total + 0.15)
        yield np.log((np.maximum(in_column, in_row) + 0.2) / (left + 0.2))
        yield _RESIDUAL_SCALE * left / size
        for count in (reach, reach + 1):  # motion leaves another residual each time, and a dissolve the same
            earlier = shifted(1 - count)
            later = shifted(count)
            yield _products(residuals, earlier, residuals, later) / (size[earlier] * size[later])
        # A change of light leaves the picture itself; a dissolve takes one picture away, and adds another.
        for first, last in ((before, after), (shifted(-reach - 3), shifted(reach + 2))):
            for shown in (first, last):
                yield _products(residuals, numbers, content, shown) / (size * content_size[shown])


def _rows(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(len(planes), -1).astype(np.int16, copy=False)


def _resized(planes: list[np.ndarray], factor: float) -> np.ndarray:
    height, width = (round(factor * side) for side in planes[0].shape)
    result = np.empty((len(planes), height, width), np.uint8)
    for plane, target in zip(planes, result, strict=True):
        cv2.resize(plane, (width, height), target)
    return result


def _by_block(planes: np.ndarray) -> np.ndarray:
    """Return a row for each block of each plane."""
    rows, columns = _BLOCK
    return planes.reshape(-1, rows, planes.shape[2] // columns, columns).swapaxes(1, 2).reshape(-1, rows * columns)


def _pooled(planes: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return the means of blocks of that size, which must divide the planes' own."""
    count, height, width = planes.shape
    size = width // columns, count * height // rows
    return cv2.resize(planes.reshape(-1, width), size, interpolation=cv2.INTER_AREA).reshape(count, -1, size[0])


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    numbers = np.arange(len(rows))
    return np.sqrt(_products(rows, numbers, rows, numbers))


@kernel
def _mean_magnitudes(rows: np.ndarray) -> np.ndarray:
    result = np.empty(len(rows), np.float32)
    for row in range(len(rows)):
        total = np.int32(0)
        for item in range(rows.shape[1]):
            total = np.int32(total + abs(rows[row, item]))
        result[row] = total / rows.shape[1]
    return result


@kernel
def _products(first: np.ndarray, in_first: np.ndarray, second: np.ndarray, in_second: np.ndarray) -> np.ndarray:
    """Return the mean product of each chosen pair of rows."""
    result = np.empty(len(in_first), np.float32)
    for pair in range(len(result)):
        a, b = first[in_first[pair]], second[in_second[pair]]
        total = np.int32(0)
        for item in range(len(a)):
            total = np.int32(total + np.int32(a[item]) * np.int32(b[item]))
        result[pair] = total / len(a)
    return result


@kernel
def _compared(
    rows: np.ndarray, before: np.ndarray, middle: np.ndarray, after: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """Return the fields of a `_Comparison`. An item has changed if it differs by more than the step's limit."""
    result = np.empty((8, len(middle)), np.float32)
    for step in range(len(middle)):
        first, own, last = rows[before[step]], rows[middle[step]], rows[after[step]]
        limit = limits[step]
        across = way = nearer = product = changed = early = late = onward = np.int32(0)
        for item in range(len(own)):
            a, m, b = np.int32(first[item]), np.int32(own[item]), np.int32(last[item])
            there = np.int32(m - a)
            on = np.int32(b - m)
            whole = np.int32(abs(b - a))
            across = np.int32(across + whole)
            way = np.int32(way + abs(there) + abs(on))
            nearer = np.int32(nearer + min(abs(there), abs(on)))
            product = np.int32(product + a * b)
            changed = np.int32(changed + (whole > limit))
            early = np.int32(early + there * there)
            late = np.int32(late + on * on)
            onward = np.int32(onward + there * on)
        for field, total in enumerate((across, way, nearer, product, changed, early, late, onward)):
            result[field, step] = total / len(own)
    return result


@kernel
def _not_motion(pictures: np.ndarray, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take a Lucas-Kanade step in each block of each pair, and return four sizes, and the residuals as rows.

    The sizes are the mean difference, the mean residual, and the most of that in a column and in a row. The edge of a
    wipe is such a line.
    """
    height, width = pictures.shape[1:]
    sizes = np.zeros((4, len(before)), np.float32)
    residuals = np.zeros((len(before), height, width), np.int16)
    across, down, change = np.zeros((3, height, width), np.float32)
    columns = np.empty(width, np.float32)
    rows = np.empty(height, np.float32)
    for step in range(len(before)):
        a, b = pictures[before[step]], pictures[after[step]]
        residual = residuals[step]
        for y in range(1, height - 1):
            for x in range(1, width - 1):
                across[y, x] = np.int32(a[y, x + 1]) + b[y, x + 1] - a[y, x - 1] - b[y, x - 1]
                down[y, x] = np.int32(a[y + 1, x]) + b[y + 1, x] - a[y - 1, x] - b[y - 1, x]
                change[y, x] = np.int32(b[y, x]) - a[y, x]
        columns[:] = 0
        rows[:] = 0
        total = np.float32(0)
        for top in range(0, height, _BLOCK[0]):
            for left in range(0, width, _BLOCK[1]):
                xx = yy = np.float32(30)
                xy = xt = yt = np.float32(0)
                for y in range(np.uintp(top), np.uintp(top + _BLOCK[0])):
                    for x in range(np.uintp(left), np.uintp(left + _BLOCK[1])):
                        dx, dy, dt = across[y, x], down[y, x], change[y, x]
                        xx, yy, xy, xt, yt = xx + dx * dx, yy + dy * dy, xy + dx * dy, xt + dx * dt, yt + dy * dt
                determinant = xx * yy - xy * xy
                u = (yy * xt - xy * yt) / determinant
                v = (xx * yt - xy * xt) / determinant
                for y in range(np.uintp(top), np.uintp(top + _BLOCK[0])):
                    for x in range(np.uintp(left), np.uintp(left + _BLOCK[1])):
                        rest = change[y, x] - u * across[y, x] - v * down[y, x]
                        residual[y, x] = np.int16(np.float32(_RESIDUAL_SCALE) * rest)
                        columns[x] += abs(rest)
                        rows[y] += abs(rest)
                        total += abs(change[y, x])
        sizes[0, step] = total / a.size
        sizes[1, step] = rows.sum() / a.size
        sizes[2, step] = columns.max() / height
        sizes[3, step] = rows.max() / width
    return sizes, residuals.reshape(len(before), height * width)
