"""How two thumbnails differ once brightness and motion are allowed for."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.media.shot_detection.thumbnails import CONTRAST, Thumbnail, difference
from flobject_scale.vision.flow import pixel_grid

_BLOCK = 8
# A block's standard deviation, after standardising, at which it counts for nothing, and at which it counts fully.
_FLAT = 2.0
_TEXTURED = 10.0
# The correlation at which two blocks match, and at which they are the same without moving.
_MATCHED = 0.75
_STILL = 0.9
_MUCH_OF_A_ROW = 0.15


class Mismatch(NamedTuple):
    """Shares are of the blocks that have texture, so a plain background counts for nothing."""

    unexplained: float  # the difference that is left, in units of the pictures' contrast
    lost: float  # the share that has no match, in the picture that keeps more; a caption only adds
    gained: float  # and in the other
    central: float  # the same in the middle of the picture, which a channel's graphics leave free
    still: float  # the share that matches where it is
    spread: float  # the share of the picture's rows of blocks with much that is lost; a caption takes few
    textured: float  # the share of all blocks
    roughness: float  # of the flow, in pixels


def mismatch(first: Thumbnail, second: Thumbnail) -> Mismatch:
    """Warp the second thumbnail onto the first by optical flow, and measure what still differs."""
    before = first.standardised
    after = second.standardised
    flow = _coarse_flow().calc(before, after, None)
    positions = flow + pixel_grid(*before.shape)
    warped = cv2.remap(after, positions, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # How much the flow differs from each block to the next on its right.
    roughness = difference(flow[::_BLOCK, _BLOCK::_BLOCK].copy(), flow[::_BLOCK, :-_BLOCK:_BLOCK].copy())
    return Mismatch(difference(before, warped) / CONTRAST, *_block_shares(before, after, warped), roughness)


def unexplained_by_brightness(first: Thumbnail, second: Thumbnail) -> float:
    """Return `Mismatch.unexplained` with no motion allowed for, which is far cheaper and seldom less."""
    return difference(first.standardised, second.standardised) / CONTRAST


def most_gained(first: Thumbnail, second: Thumbnail) -> float:
    """Return `Mismatch.gained` with no motion allowed for, which is far cheaper and never less."""
    flat = np.zeros_like(first.standardised)  # as the warped picture, it matches nothing
    return _block_shares(first.standardised, second.standardised, flat)[1]


@cache
def _coarse_flow() -> cv2.DISOpticalFlow:
    """Return this process's DIS optical flow solver: the fastest preset, stopping at half the resolution."""
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(1)
    return solver


@kernel
def _block_shares(
    first: np.ndarray, second: np.ndarray, warped: np.ndarray
) -> tuple[float, float, float, float, float, float]:
    """Compare two grey pictures block by block, and return the fields of a `Mismatch` from `lost` to `textured`.

    `warped` is the second picture warped onto the first. A block is lost if it correlates poorly both where it is and
    after warping. Each block counts by how much texture it has.
    """
    rows = first.shape[0] // _BLOCK
    columns = first.shape[1] // _BLOCK
    in_first = in_second = in_either = in_middle = 0.0  # sums of the blocks' weights
    lost_of_first = lost_of_second = lost_in_middle = still = 0.0
    rows_with_loss = 0
    for row in range(rows):
        lost_in_row = 0.0
        for column in range(columns):
            first_scatter = _scatter(first, first, row, column)
            second_scatter = _scatter(second, second, row, column)
            warped_scatter = _scatter(warped, warped, row, column)
            # The block's correlation: where it is, and once the second picture is warped.
            in_place = 2 * _scatter(first, second, row, column) / (first_scatter + second_scatter + 1)
            after_warp = _scatter(first, warped, row, column) / (np.sqrt(first_scatter * warped_scatter) + 1)
            is_lost = max(in_place, after_warp) < _MATCHED
            first_weight = _texture_weight(first_scatter)
            second_weight = _texture_weight(second_scatter)
            weight = max(first_weight, second_weight)
            in_first += first_weight
            in_second += second_weight
            in_either += weight
            lost_of_first += first_weight * is_lost
            lost_of_second += second_weight * is_lost
            lost_in_row += weight * is_lost
            still += weight * (in_place > _STILL)
            if 1 <= row < rows - 3 and 3 <= column < columns - 3:  # a channel's logo and captions leave these free
                in_middle += weight
                lost_in_middle += weight * is_lost
        rows_with_loss += lost_in_row > _MUCH_OF_A_ROW * columns
    # A caption adds texture to one picture and takes none from the other, so it raises only the larger share.
    shares = _share(lost_of_first, in_first), _share(lost_of_second, in_second)
    central = _share(lost_in_middle, in_middle)
    textured = in_either / (rows * columns)
    return min(shares), max(shares), central, still / (in_either + 1), rows_with_loss / rows, textured


@inlined
def _scatter(first: np.ndarray, second: np.ndarray, row: int, column: int) -> float:
    """Return the sum of the products of two pictures about their means, in one block."""
    first_sum = second_sum = products = np.int64(0)
    for down in range(_BLOCK):
        for across in range(_BLOCK):
            at = np.uintp(row * _BLOCK + down), np.uintp(column * _BLOCK + across)
            first_sum += np.int64(first[at])
            second_sum += np.int64(second[at])
            products += np.int64(first[at]) * np.int64(second[at])
    return float(products - first_sum * second_sum / _BLOCK**2)


@inlined
def _texture_weight(scatter: float) -> float:
    """Return how much a block counts, given its sum of squares about the mean: from 0 if it is flat to 1."""
    return min(max((np.sqrt(scatter) / _BLOCK - _FLAT) / (_TEXTURED - _FLAT), 0.0), 1.0)


@inlined
def _share(weight: float, of_all: float) -> float:
    """Return some blocks' share of the weights. With no weight at all, it comes to a half."""
    return (weight + 0.5) / (of_all + 1)
