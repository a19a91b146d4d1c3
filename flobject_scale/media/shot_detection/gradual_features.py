"""The signs of a gradual transition, measured at each step of a run of thumbnails.

In a transition the picture changes in a way that motion does not explain, and that change keeps its direction. Each
pixel passes straight from one value to another. In a dissolve, detail sinks and comes back, and is spread more evenly
meanwhile. Sizes are ratios, or in units of the contrast, so a dim scene measures the same as a bright one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.media.shot_detection.gradual_kernels import (
    BLOCK,
    RESIDUAL_SCALE,
    compared,
    mean_products,
    motion_residuals,
)
from flobject_scale.media.shot_detection.thumbnails import Thumbnail

_REACHES = (1, 2, 4, 8, 16)  # steps on each side
_LONG_REACH = 4
_SAME_DETAIL = 0.7  # a correlation
_CHANGED = 0.3  # of the contrast
_LOG_SCALE = 32  # logarithms are integers in these parts of 1
_JUST_OVER_ONE = 1.02  # keeps one less a squared correlation above zero, for pictures that are equal


class _Trio(NamedTuple):
    """For each step, the number of the picture some steps before it, of its own, and of that as many steps after."""

    before: np.ndarray
    middle: np.ndarray
    after: np.ndarray


class _Comparison(NamedTuple):
    """How a vector, such as a picture's pixels, moves over each step's trio. Each is a mean over its items."""

    direct: np.ndarray  # the distance between the ends
    via_middle: np.ndarray  # the distance by way of the middle
    nearer: np.ndarray  # that from the middle to the nearer end
    product: np.ndarray  # of the ends
    changed: np.ndarray  # the share of items that differ between the ends
    move_in_squared: np.ndarray  # the squared distance from the first to the middle
    move_out_squared: np.ndarray  # and from the middle to the last
    moves_product: np.ndarray  # the product of those two moves

    @property
    def detour(self) -> np.ndarray:
        """The log of how much longer the way through the middle is than the direct one. It is 0 in a dissolve."""
        return np.log((self.via_middle + 0.2) / (self.direct + 0.2))

    @property
    def cosine(self) -> np.ndarray:
        """The cosine between the move to the middle and the move on from it."""
        return self.moves_product / (np.sqrt(self.move_in_squared * self.move_out_squared) + 0.05)


class _Pictures:
    """A run of thumbnails, and what is derived from them. Each array has a plane, a row or a number for each."""

    def __init__(self, thumbnails: list[Thumbnail]) -> None:
        self.half = _resized([thumbnail.fine for thumbnail in thumbnails], 0.5)  # (pictures, 36, 64)
        self.coarse = np.array([thumbnail.coarse for thumbnail in thumbnails])
        self.mean = np.array([thumbnail.mean for thumbnail in thumbnails], np.float32)
        self.contrast = np.array([thumbnail.contrast for thumbnail in thumbnails], np.float32)
        self.luma = _rows(self.coarse)
        self.centred_luma = self.luma - np.rint(self.mean[:, None]).astype(np.int16)  # luma less its mean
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
        self.luma_rms = _root_mean_square(self.centred_luma) + 0.3
        self.block_rms = _root_mean_square(self.detail_by_block) + 0.1
        self.detail_rms = _root_mean_square(self.detail) + 0.3
        # Edges are sparse, and two pictures' edges together are less so, however they move.
        self.evenness = np.log((block_detail.mean(axis=1) + 0.2) / self.detail_rms)

    def compared(self, rows: np.ndarray, trio: _Trio) -> _Comparison:
        """Measure how a picture's vector changes over each step's trio: an earlier picture, its own, and a later.

        `rows` is (pictures, items), such as `self.luma`. Each field of the result has one number for each step.
        """
        limits = (_CHANGED * self.scale(trio)).astype(np.int32) + 1
        return _Comparison(*compared(rows, *trio, limits))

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
        np.log(pictures.detail_rms / pictures.luma_rms),
        pictures.evenness,
        *_motion_features(pictures),
    ]
    columns = [column[shown] for column in of_each_picture]
    steps = np.arange(len(shown))
    for reach in _REACHES:
        trio = _Trio(shown[np.maximum(steps - reach, 0)], shown, shown[np.minimum(steps + reach, steps[-1])])
        columns += _path_features(pictures, trio)
        columns += _mixture_features(pictures.compared(pictures.centred_luma, trio), pictures.luma_rms, trio)
        columns += _mixture_features(pictures.compared(pictures.detail, trio), pictures.detail_rms, trio)
        columns += _detail_features(pictures, trio)
        if reach >= _LONG_REACH:
            columns += _lasting_features(pictures, trio)
    return np.array(columns, np.float32).T


def _path_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features, with a value for each step, of how far the picture changes and how straight a path it takes.

    A step's trio is its own picture with one some steps before it and one as many after, which are its ends. A dissolve
    goes straight from one end to the other, and motion does not. The small constants keep ratios and logarithms finite.
    """
    before, _, after = trio
    scale = pictures.scale(trio)
    luma = pictures.compared(pictures.luma, trio)
    # The RMS difference between the ends.
    distance = np.sqrt(np.maximum(luma.move_in_squared + luma.move_out_squared + 2 * luma.moves_product, 0))
    yield luma.changed
    yield luma.nearer / (luma.direct + 0.2)  # near 0 at a cut, where the middle equals one end
    yield np.log((distance + 0.2) / (luma.direct + 0.2))  # high if few pixels make the change
    yield np.abs(pictures.mean[before] - pictures.mean[after]) / (luma.direct + 0.2)
    others = [pictures.compared(rows, trio) for rows in (pictures.colour, pictures.levels, pictures.layout)]
    for comparison in (luma, *others):
        yield np.log(comparison.direct / scale + 0.01)
        yield comparison.detour
        yield comparison.cosine


def _mixture_features(comparison: _Comparison, rms: np.ndarray, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features, with a value for each step, of how well its picture is a weighted sum of two others.

    A step's trio is its own picture with one some steps before it and one as many after, which are its ends. The
    weights are fitted by least squares, and any will do, as a dissolve may be eased. `rms` has the RMS of each
    picture's compared vector.
    """
    first_rms, middle_rms, last_rms = (rms[numbers] for numbers in trio)
    # The correlations of the two ends, and of the middle with each, by the law of cosines.
    between_ends = comparison.product / (first_rms * last_rms)
    with_first = np.clip(
        (first_rms**2 + middle_rms**2 - comparison.move_in_squared) / (2 * first_rms * middle_rms), -1, 1
    )
    with_last = np.clip(
        (last_rms**2 + middle_rms**2 - comparison.move_out_squared) / (2 * last_rms * middle_rms), -1, 1
    )
    determinant = _JUST_OVER_ONE - between_ends**2
    first_weight = (with_first - between_ends * with_last) / determinant
    last_weight = (with_last - between_ends * with_first) / determinant
    explained = np.clip(first_weight * with_first + last_weight * with_last, 0, 1)
    yield between_ends
    yield comparison.cosine
    yield np.log(2 * middle_rms / (first_rms + last_rms))
    yield np.abs(np.log(first_rms / last_rms))
    yield np.log(_JUST_OVER_ONE - explained)  # the share that a mix of both ends leaves unexplained
    yield np.log(_JUST_OVER_ONE - np.maximum(with_first, with_last) ** 2)  # and that the better end alone does


def _detail_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield features, with a value for each step, of how the amount of detail in each block changes.

    A step's trio is its own picture with one some steps before it and one as many after, which are its ends. Detail
    dips in the middle of a dissolve, while motion hardly affects it.
    """
    before, middle, after = trio
    blocks = pictures.compared(pictures.log_block_detail, trio)
    at_first, at_middle, at_last = (pictures.log_block_detail[numbers] for numbers in trio)
    yield np.log(blocks.direct / _LOG_SCALE + 0.02)
    yield blocks.detour
    # The last two compare the middle with the mean of the ends: by detail, squashed for each block, and by evenness.
    yield np.tanh((2 * at_middle - at_first - at_last) / np.float32(_LOG_SCALE / 4)).mean(axis=1)
    yield 2 * pictures.evenness[middle] - pictures.evenness[before] - pictures.evenness[after]


def _lasting_features(pictures: _Pictures, trio: _Trio) -> Iterator[np.ndarray]:
    """Yield, for each step, the share of blocks whose detail is the same in an earlier and a later picture.

    It comes three ways: of all blocks, weighted by their amount of detail, and of the central blocks alone. Most blocks
    keep their detail under a title or a change of light, and few do across a transition.
    """
    blocks = pictures.detail_by_block
    blocks_a_picture = len(blocks) // len(pictures.detail)
    before = (blocks_a_picture * trio.before[:, None] + np.arange(blocks_a_picture)).ravel()  # rows of `blocks`
    after = (blocks_a_picture * trio.after[:, None] + np.arange(blocks_a_picture)).ravel()
    rms_before = pictures.block_rms[before].reshape(-1, blocks_a_picture)
    rms_after = pictures.block_rms[after].reshape(-1, blocks_a_picture)
    products = mean_products(blocks, before, blocks, after).reshape(-1, blocks_a_picture)
    correlations = products / (rms_before * rms_after)
    is_same = correlations > _SAME_DETAIL
    weights = np.minimum(rms_before, rms_after)
    yield is_same.mean(axis=1)
    yield (is_same * weights).sum(axis=1) / weights.sum(axis=1)
    grid = is_same.reshape(len(is_same), -1, pictures.half.shape[2] // BLOCK[1])
    yield grid[:, 1:-2, 1:-1].mean(axis=(1, 2))  # the part that a channel's graphics leave free


def _motion_features(pictures: _Pictures) -> Iterator[np.ndarray]:
    """Yield features, with a value for each picture, of its residual: the change that motion does not explain.

    It is measured three times: between neighbouring pictures at half size and at the coarse size, and between coarse
    ones that are three apart. The small constants keep ratios and logarithms finite.
    """
    numbers = np.arange(len(pictures.luma))

    def shifted(count: int) -> np.ndarray:
        """Return the number of the picture that is `count` after each, stopping at the ends."""
        return np.clip(numbers + count, 0, numbers[-1])

    for planes, content, content_rms, reach in (
        (pictures.half, pictures.detail, pictures.detail_rms, 1),
        (pictures.coarse, pictures.centred_luma, pictures.luma_rms, 1),
        (pictures.coarse, pictures.centred_luma, pictures.luma_rms, 2),
    ):
        before = shifted(-reach)
        after = shifted(reach - 1)
        summaries, residuals = motion_residuals(planes, before, after)
        mean_change, mean_residual, in_worst_column, in_worst_row = summaries
        residual_rms = _root_mean_square(residuals) + 0.3
        yield np.log(mean_residual / (pictures.contrast + 1) + 0.01)
        yield (mean_residual + 0.05) / (mean_change + 0.15)
        in_worst_line = np.maximum(in_worst_column, in_worst_row)
        yield np.log((in_worst_line + 0.2) / (mean_residual + 0.2))  # high at the edge of a wipe
        yield RESIDUAL_SCALE * mean_residual / residual_rms
        for count in (reach, reach + 1):  # motion leaves another residual each time, and a dissolve the same
            earlier = shifted(1 - count)
            later = shifted(count)
            yield mean_products(residuals, earlier, residuals, later) / (residual_rms[earlier] * residual_rms[later])
        # The residual of a change of light correlates with the picture itself. That of a dissolve correlates
        # negatively with an earlier picture, and positively with a later one.
        for nearby in (before, after, shifted(-reach - 3), shifted(reach + 2)):
            yield mean_products(residuals, numbers, content, nearby) / (residual_rms * content_rms[nearby])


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
    rows, columns = BLOCK
    return planes.reshape(-1, rows, planes.shape[2] // columns, columns).swapaxes(1, 2).reshape(-1, rows * columns)


def _pooled(planes: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Average (planes, height, width) over blocks of `rows` x `columns`, which must divide the planes evenly."""
    count, height, width = planes.shape
    size = width // columns, count * height // rows
    return cv2.resize(planes.reshape(-1, width), size, interpolation=cv2.INTER_AREA).reshape(count, -1, size[0])


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    """Return the root mean square of each row."""
    numbers = np.arange(len(rows))
    return np.sqrt(mean_products(rows, numbers, rows, numbers))


def _mean_magnitudes(rows: np.ndarray) -> np.ndarray:
    """Return the mean absolute value of each row of int16, as float32."""
    totals = np.einsum("ij->i", np.abs(rows), dtype=np.int32)
    return (totals / rows.shape[1]).astype(np.float32)
