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
    """Return the fields of a `Mismatch` from `lost` to `textured`. Each block counts by how much texture it has."""
    rows = first.shape[0] // _BLOCK
    columns = first.shape[1] // _BLOCK
    in_first = in_second = in_either = in_middle = 0.0  # the sums of all blocks' weights
    lost_of_first = lost_of_second = lost_in_middle = still = 0.0
    rows_with_loss = 0.0
    for row in range(rows):
        lost_in_row = 0.0
        for column in range(columns):
            first_weight, second_weight, in_place, after_warp = _compare_block(first, second, warped, row, column)
            weight = max(first_weight, second_weight)
            is_in_middle = 1 <= row < rows - 3 and 3 <= column < columns - 3
            in_first += first_weight
            in_second += second_weight
            in_either += weight
            if is_in_middle:
                in_middle += weight
            if in_place > _STILL:
                still += weight
            if max(in_place, after_warp) < _MATCHED:
                lost_of_first += first_weight
                lost_of_second += second_weight
                lost_in_row += weight
                if is_in_middle:
                    lost_in_middle += weight
        if lost_in_row > _MUCH_OF_A_ROW * columns:
            rows_with_loss += 1
    # With no texture at all, these shares come to a half.
    first_share = (lost_of_first + 0.5) / (in_first + 1)
    second_share = (lost_of_second + 0.5) / (in_second + 1)
    return (
        min(first_share, second_share),
        max(first_share, second_share),
        (lost_in_middle + 0.5) / (in_middle + 1),
        still / (in_either + 1),
        rows_with_loss / rows,
        in_either / (rows * columns),
    )


@inlined
def _compare_block(
    first: np.ndarray, second: np.ndarray, warped: np.ndarray, row: int, column: int
) -> tuple[float, float, float, float]:
    """Return a block's texture weight in the first and second picture, and its correlation in place and once warped."""
    # Sums of the values (a, b and w for the three pictures), and of their products.
    a = b = w = aa = bb = ww = ab = aw = np.int64(0)
    for y in range(row * _BLOCK, (row + 1) * _BLOCK):
        for x in range(column * _BLOCK, (column + 1) * _BLOCK):
            first_value = np.int64(first[y, x])
            second_value = np.int64(second[y, x])
            warped_value = np.int64(warped[y, x])
            a += first_value
            b += second_value
            w += warped_value
            aa += first_value * first_value
            bb += second_value * second_value
            ww += warped_value * warped_value
            ab += first_value * second_value
            aw += first_value * warped_value
    count = _BLOCK**2
    first_norm = (aa - a * a / count) ** 0.5
    second_norm = (bb - b * b / count) ** 0.5
    warped_norm = (ww - w * w / count) ** 0.5
    in_place = 2 * (ab - a * b / count) / (first_norm * first_norm + second_norm * second_norm + 1)
    after_warp = (aw - a * w / count) / (first_norm * warped_norm + 1)
    return _texture_weight(first_norm / _BLOCK), _texture_weight(second_norm / _BLOCK), in_place, after_warp


@inlined
def _texture_weight(deviation: float) -> float:
    """Return how much a block with that standard deviation counts, from 0 if it is flat to 1."""
    return min(max((deviation - _FLAT) / (_TEXTURED - _FLAT), 0.0), 1.0)
