"""The signs of a gradual transition, measured at each step of a run of thumbnails.

In a transition the picture changes in a way that motion does not explain, and that change keeps its direction. Each
pixel passes straight from one value to another. In a dissolve, detail sinks and comes back, and is spread more evenly
meanwhile. Sizes are ratios, or in units of the contrast, so a dim scene measures the same as a bright one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.media.shot_detection.thumbnails import Thumbnail

_REACHES = (1, 2, 4, 8, 16)  # steps on each side
_LONG_REACH = 4
_SAME_DETAIL = 0.7  # a correlation
_CHANGED = 0.3  # of the contrast
_BLOCK = (6, 8)  # rows and columns
_RESIDUAL_SCALE = 3  # residuals are integers in these parts of a grey level; with more, their products could overflow
_LOG_SCALE = 32  # and logarithms in these parts of 1
_RIDGE = 30  # keeps a plain block's shift near zero
_BATCH_ITEMS = 2**16  # so many float32 in each of a few arrays stay in the cache


class _Trio(NamedTuple):
    """For each step, the number of the picture some steps before it, of its own, and of that as many steps after."""

    before: np.ndarray
    middle: np.ndarray
    after: np.ndarray


class _Comparison(NamedTuple):
    """How a vector, such as a picture's pixels, moves over each step's trio. Each is a mean over its items."""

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
        """The log of how much longer the way through the middle is than the direct one. It is 0 in a dissolve."""
        return np.log((self.way + 0.2) / (self.across + 0.2))

    @property
    def cosine(self) -> np.ndarray:
        """The cosine between the move to the middle and the move on from it."""
        return self.onward / (np.sqrt(self.early * self.late) + 0.05)


class _Pictures:
    """A run of thumbnails, and what is derived from them. Each array has a plane, a row or a number for each."""

    def __init__(self, thumbnails: list[Thumbnail]) -> None:
        self.half = _resized([thumbnail.fine for thumbnail in thumbnails], 0.5)  # (pictures, 36, 64)
        self.coarse = np.array([thumbnail.coarse for thumbnail in thumbnails])
        self.mean = np.array([thumbnail.mean for thumbnail in thumbnails], np.float32)
        self.contrast = np.array([thumbnail.contrast for thumbnail in thumbnails], np.float32)
        self.luma = _rows(self.coarse)
        self.shapes = self.luma - np.rint(self.mean[:, None]).astype(np.int16)  # luma less its mean
        self.levels = np.sort(self.luma[:, ::5], axis=1)  # quantiles, which ignore where things are
        self.colour = _rows(np.array([thumbnail.chroma for thumbnail in thumbnails]))
        self.layout = _rows(_pooled(self.coarse, 6, 4))  # so coarse that motion hardly changes it
        blurred = _resized([thumbnail.coarse for thumbnail in thumbnails], 2)
        detail = np.subtract(self.half, blurred, dtype=np.int16)  # a high-pass filter
        self.detail = _rows(detail)
        self.detail_by_block = _by_block(detail)
        block_detail = _mean_magnitudes(self.detail_by_block).reshape(len(detail), -1)
        self.log_block_detail = _rows(_LOG_SCALE * np.log(block_detail + 0.3))
        # The small constants keep ratios and logarithms finite on a plain picture.
        self.shape_size = _root_mean_square(self.shapes) + 0.3
        self.block_sizes = _root_mean_square(self.detail_by_block) + 0.1
        self.detail_size = _root_mean_square(self.detail) + 0.3
        # Edges are sparse, and two pictures' edges together are less so, however they move.
        self.evenness = np.log((block_detail.mean(axis=1) + 0.2) / self.detail_size)

    def compared(self, rows: np.ndarray, trio: _Trio) -> _Comparison:
        """Measure how one of the arrays of rows, such as `luma`, moves over each step's trio."""
        limits = (_CHANGED * self.scale(trio)).astype(np.int32) + 1
        before, middle, after = trio
        means = [
            _compared(rows[before[steps]], rows[middle[steps]], rows[after[steps]], limits[steps])
            for steps in _batches(len(middle), rows.shape[1])
        ]
        return _Comparison(*np.hstack(means))

    def scale(self, trio: _Trio) -> np.ndarray:
        """Return, for each step, the larger contrast of its trio's two ends, plus 1."""
        return np.maximum(self.contrast[trio.before], self.contrast[trio.after]) + 1


def features_of(thumbnails: list[Thumbnail], shown: np.ndarray) -> np.ndarray:
    """Return the network's input, as (steps, features). `shown` has the number of each step's thumbnail.

    Some features are of the step's own picture. The rest compare it with those 1, 2, 4, 8 and 16 steps on each side.
    """
    pictures = _Pictures(thumbnails)
    of_each_picture = [
        np.log(pictures.contrast + 1),
        pictures.mean / 128,
        np.log(pictures.detail_size / pictures.shape_size),
        pictures.evenness,
        *_motion_features(pictures),
    ]
    columns = [column[shown] for column in of_each_picture]
    steps = np.arange(len(shown))
    for reach in _REACHES:
        trio = _Trio(shown[np.maximum(steps - reach, 0)], shown, shown[np.minimum(steps + reach, steps[-1])])
        columns += _path_features(pictures, trio)
        columns += _mixture_features(pictures.compared(pictures.shapes, trio), pictures.shape_size, trio)
        columns += _mixture_features(pictures.compared(pictures.detail, trio), pictures.detail_size, trio)
        columns += _detail_features(pictures, trio)
        if reach >= _LONG_REACH:
            columns += _lasting_features(pictures, trio)
    return np.array(columns, np.float32).T


def _path_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features of how far the picture changes between a trio's ends, and how straight a path it takes."""
    before, _, after = trio
    scale = pictures.scale(trio)
    luma = pictures.compared(pictures.luma, trio)
    distance = np.sqrt(np.maximum(luma.early + luma.late + 2 * luma.onward, 0))  # RMS, from end to end
    yield luma.changed
    yield luma.nearer / (luma.across + 0.2)
    yield np.log((distance + 0.2) / (luma.across + 0.2))
    yield np.abs(pictures.mean[before] - pictures.mean[after]) / (luma.across + 0.2)
    others = [pictures.compared(rows, trio) for rows in (pictures.colour, pictures.levels, pictures.layout)]
    for comparison in (luma, *others):
        yield np.log(comparison.across / scale + 0.01)
        yield comparison.detour
        yield comparison.cosine


def _mixture_features(comparison: _Comparison, sizes: np.ndarray, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features of how well a trio's middle is a weighted sum of its ends, by least squares.

    Any weights will do, as a dissolve may be eased. `sizes` has the RMS of each picture's compared row.
    """
    first, middle, last = (sizes[numbers] for numbers in trio)
    # The correlations of the two ends, and of the middle with each.
    ends = comparison.product / (first * last)
    with_first = np.clip((first**2 + middle**2 - comparison.early) / (2 * first * middle), -1, 1)
    with_last = np.clip((last**2 + middle**2 - comparison.late) / (2 * last * middle), -1, 1)
    determinant = 1.02 - ends**2  # a little over 1, so that equal ends still have a solution
    first_weight = (with_first - ends * with_last) / determinant
    last_weight = (with_last - ends * with_first) / determinant
    explained = np.clip(first_weight * with_first + last_weight * with_last, 0, 1)
    yield ends
    yield comparison.cosine
    yield np.log(2 * middle / (first + last))
    yield np.abs(np.log(first / last))
    yield np.log(1.02 - explained)
    yield np.log(1.02 - np.maximum(with_first, with_last) ** 2)


def _detail_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features of how each block's amount of detail changes over a trio. Motion hardly affects that."""
    before, middle, after = trio
    blocks = pictures.compared(pictures.log_block_detail, trio)
    at_first, at_middle, at_last = (pictures.log_block_detail[numbers] for numbers in trio)
    yield np.log(blocks.across / _LOG_SCALE + 0.02)
    yield blocks.detour
    yield np.tanh((2 * at_middle - at_first - at_last) / np.float32(_LOG_SCALE / 4)).mean(axis=1)
    yield 2 * pictures.evenness[middle] - pictures.evenness[before] - pictures.evenness[after]


def _lasting_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield the share of blocks that have the same detail at both ends of a trio: plain, weighted, and in the middle.

    Most do under a title or a change of light, and few do across a transition.
    """
    blocks = pictures.detail_by_block
    count = len(blocks) // len(pictures.detail)  # of each picture
    before = (count * trio.before[:, None] + np.arange(count)).ravel()  # rows of `blocks`
    after = (count * trio.after[:, None] + np.arange(count)).ravel()
    sizes_before = pictures.block_sizes[before].reshape(-1, count)
    sizes_after = pictures.block_sizes[after].reshape(-1, count)
    correlations = _mean_products(blocks[before], blocks[after]).reshape(-1, count) / (sizes_before * sizes_after)
    is_same = correlations > _SAME_DETAIL
    weights = np.minimum(sizes_before, sizes_after)
    yield is_same.mean(axis=1)
    yield (is_same * weights).sum(axis=1) / weights.sum(axis=1)
    grid = is_same.reshape(len(is_same), -1, pictures.half.shape[2] // _BLOCK[1])
    yield grid[:, 1:-2, 1:-1].mean(axis=(1, 2))  # the part that a channel's graphics leave free


def _motion_features(pictures: _Pictures) -> Iterator[np.ndarray]:
    """Yield features of each picture's residual: the change near it that motion does not explain, at three scales."""
    numbers = np.arange(len(pictures.luma))

    def shifted(count: int) -> np.ndarray:
        """Return the number of the picture that is `count` after each, stopping at the ends."""
        return np.clip(numbers + count, 0, numbers[-1])

    for planes, content, content_size, reach in (
        (pictures.half, pictures.detail, pictures.detail_size, 1),
        (pictures.coarse, pictures.shapes, pictures.shape_size, 1),
        (pictures.coarse, pictures.shapes, pictures.shape_size, 2),
    ):
        before = shifted(-reach)
        after = shifted(reach - 1)
        (change, residual, in_column, in_row), residuals = _motion_residuals(planes, before, after)
        size = _root_mean_square(residuals) + 0.3
        yield np.log(residual / (pictures.contrast + 1) + 0.01)
        yield (residual + 0.05) / (change + 0.15)
        yield np.log((np.maximum(in_column, in_row) + 0.2) / (residual + 0.2))
        yield _RESIDUAL_SCALE * residual / size
        for count in (reach, reach + 1):  # motion leaves another residual each time, and a dissolve the same
            earlier = shifted(1 - count)
            later = shifted(count)
            yield _mean_products(residuals[earlier], residuals[later]) / (size[earlier] * size[later])
        # A change of light leaves the picture itself; a dissolve takes one picture away, and adds another.
        for nearby in (before, after, shifted(-reach - 3), shifted(reach + 2)):
            yield _mean_products(residuals, content[nearby]) / (size * content_size[nearby])


def _rows(planes: np.ndarray) -> np.ndarray:
    """Flatten each plane into one row of int16."""
    return planes.reshape(len(planes), -1).astype(np.int16, copy=False)


def _resized(planes: list[np.ndarray], factor: float) -> np.ndarray:
    """Resize uint8 planes of one size by a factor, and return them as (planes, height, width)."""
    height, width = (round(factor * side) for side in planes[0].shape)
    result = np.empty((len(planes), height, width), np.uint8)
    for plane, target in zip(planes, result, strict=True):
        cv2.resize(plane, (width, height), target)
    return result


def _by_block(planes: np.ndarray) -> np.ndarray:
    """Cut (planes, height, width) into blocks, and return each block's pixels as a row, plane after plane."""
    rows, columns = _BLOCK
    return planes.reshape(-1, rows, planes.shape[2] // columns, columns).swapaxes(1, 2).reshape(-1, rows * columns)


def _pooled(planes: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Average (planes, height, width) over blocks of `rows` x `columns`, which must divide the planes evenly."""
    count, height, width = planes.shape
    size = width // columns, count * height // rows
    return cv2.resize(planes.reshape(-1, width), size, interpolation=cv2.INTER_AREA).reshape(count, -1, size[0])


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    """Return the root mean square of each row."""
    return np.sqrt(_mean_products(rows, rows))


def _mean_magnitudes(rows: np.ndarray) -> np.ndarray:
    """Return the mean absolute value of each row of int16, as float32."""
    totals = np.einsum("ij->i", np.abs(rows), dtype=np.int32)
    return (totals / rows.shape[1]).astype(np.float32)


def _mean_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean product of each pair of rows of two (rows, items) int16 arrays, as (rows,) float32."""
    totals = np.einsum("ij,ij->i", first, second, dtype=np.int32)
    return (totals / first.shape[1]).astype(np.float32)


def _batches(count: int, items: int) -> list[slice]:
    """Divide `count` rows of so many items each into slices that are small enough for the cache."""
    size = max(_BATCH_ITEMS // items, 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def _compared(first: np.ndarray, middle: np.ndarray, last: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return the fields of a `_Comparison`, as (8, steps), from the (steps, items) rows of each step's trio.

    An item has changed if it differs between the ends by more than the step's limit.
    """
    first, middle, last = (rows.astype(np.float32) for rows in (first, middle, last))
    move_in = middle - first
    move_out = last - middle
    distance_in = np.abs(move_in)
    distance_out = np.abs(move_out)
    distance = np.abs(last - first)
    has_changed = distance > limits[:, None].astype(np.float32)
    ones = np.ones(first.shape[1], np.float32)  # a product with these is the quickest sum of each row
    sums = _Comparison(
        across=distance @ ones,
        way=(distance_in + distance_out) @ ones,
        nearer=np.minimum(distance_in, distance_out) @ ones,
        product=np.vecdot(first, last),
        changed=has_changed.astype(np.float32) @ ones,
        early=np.vecdot(move_in, move_in),
        late=np.vecdot(move_out, move_out),
        onward=np.vecdot(move_in, move_out),
    )
    return np.array(sums) / first.shape[1]


def _motion_residuals(pictures: np.ndarray, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Explain the change in each pair of pictures by one Lucas-Kanade shift for each block, and return what is left.

    `before` and `after` number the pairs' pictures. The results are (4, pairs) sizes and (pairs, pixels) residuals.
    The sizes are the mean absolute change and residual, and the residual's largest mean in a column and in a row. The
    edge of a wipe is such a line.
    """
    _, height, width = pictures.shape
    sizes = np.empty((4, len(before)), np.float32)
    residuals = np.empty((len(before), height, width), np.int16)
    for pairs in _batches(len(before), height * width):
        across, down, change = _gradients(pictures[before[pairs]], pictures[after[pairs]])
        u, v = _block_shifts(across, down, change)
        residual = change - u * across - v * down
        residuals[pairs] = _RESIDUAL_SCALE * residual
        magnitudes = np.abs(residual)
        row_means = np.einsum("nyx->ny", magnitudes) / width
        column_means = np.einsum("nyx->nx", magnitudes) / height
        mean_change = np.abs(change).mean(axis=(1, 2))
        sizes[:, pairs] = mean_change, row_means.mean(axis=1), column_means.max(axis=1), row_means.max(axis=1)
    return sizes, residuals.reshape(len(before), height * width)


def _gradients(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the gradients in x, in y and in time of pairs of pictures, (3, pairs, height, width). The border is 0."""
    both = np.add(first, second, dtype=np.float32).reshape(-1, first.shape[2])  # stacked into one tall plane
    gradients = np.empty((3, *first.shape), np.float32)
    gradients[0] = cv2.Sobel(both, -1, 1, 0, ksize=1).reshape(first.shape)
    gradients[1] = cv2.Sobel(both, -1, 0, 1, ksize=1).reshape(first.shape)
    gradients[2] = np.subtract(second, first, dtype=np.float32)
    gradients[:, :, [0, -1]] = 0
    gradients[:, :, :, [0, -1]] = 0
    return gradients


def _block_shifts(across: np.ndarray, down: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the u and v for which `u * across + v * down` best fits `change` in each block, by ridge regression.

    All are (pairs, height, width): each pixel gets its block's shift.
    """
    rows, columns = _BLOCK

    def block_sums(values: np.ndarray) -> np.ndarray:
        return rows * columns * _pooled(values, rows, columns)

    xx = block_sums(across * across) + _RIDGE
    yy = block_sums(down * down) + _RIDGE
    xy = block_sums(across * down)
    xt = block_sums(across * change)
    yt = block_sums(down * change)
    determinant = xx * yy - xy * xy
    u = (yy * xt - xy * yt) / determinant
    v = (xx * yt - xy * xt) / determinant
    return u.repeat(columns, axis=2).repeat(rows, axis=1), v.repeat(columns, axis=2).repeat(rows, axis=1)
