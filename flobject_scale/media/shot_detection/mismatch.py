"""How two thumbnails differ once brightness and motion are allowed for."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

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


def _block_shares(
    first: np.ndarray, second: np.ndarray, warped: np.ndarray
) -> tuple[float, float, float, float, float, float]:
    """Compare two grey pictures block by block, and return the fields of a `Mismatch` from `lost` to `textured`.

    `warped` is the second picture warped onto the first. A block is lost if it correlates poorly both where it is and
    after warping. Each block counts by how much texture it has.
    """
    scatters = _block_scatters(first, second, warped)
    first_scatter, second_scatter, warped_scatter = scatters[:3]  # each block's sum of squares about its mean
    with_second, with_warped = scatters[3:]  # and of products with the first picture
    # Each block's correlation: where it is, and once the second picture is warped.
    in_place = 2 * with_second / (first_scatter + second_scatter + 1)
    after_warp = with_warped / (np.sqrt(first_scatter * warped_scatter) + 1)
    is_lost = np.maximum(in_place, after_warp) < _MATCHED

    first_weights = _texture_weights(first_scatter)
    second_weights = _texture_weights(second_scatter)
    weights = np.maximum(first_weights, second_weights)
    # A caption adds texture to one picture and takes none from the other, so it raises only the larger share.
    lost, gained = sorted([_share(first_weights, is_lost), _share(second_weights, is_lost)])
    middle = np.s_[1:-3, 3:-3]  # the blocks that a channel's logo and captions leave free
    central = _share(weights[middle], is_lost[middle])
    still = float(weights[in_place > _STILL].sum() / (weights.sum() + 1))
    spread = float(np.mean((weights * is_lost).sum(axis=1) > _MUCH_OF_A_ROW * weights.shape[1]))
    return lost, gained, central, still, spread, float(weights.mean())


def _block_scatters(first: np.ndarray, second: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return five sums of products about the mean, in each 8 x 8 block of three pictures, as (5, rows, columns).

    They are of each picture with itself, and then of the first with the second and with the warped one.
    """
    left, right = [0, 1, 2, 0, 0], [0, 1, 2, 1, 2]
    pictures = np.array([first, second, warped], np.float32)
    means = _block_means(pictures)
    return _BLOCK**2 * (_block_means(pictures[left] * pictures[right]) - means[left] * means[right])


def _block_means(planes: np.ndarray) -> np.ndarray:
    """Average (planes, height, width) over 8 x 8 blocks, to (planes, rows, columns) float64."""
    stacked = planes.reshape(-1, planes.shape[2])
    means = cv2.resize(stacked, None, fx=1 / _BLOCK, fy=1 / _BLOCK, interpolation=cv2.INTER_AREA)
    return means.reshape(len(planes), -1, means.shape[1]).astype(np.float64)


def _texture_weights(scatter: np.ndarray) -> np.ndarray:
    """Return how much each block counts, given its sum of squares about the mean: from 0 if it is flat to 1."""
    deviation = np.sqrt(scatter) / _BLOCK
    return ((deviation - _FLAT) / (_TEXTURED - _FLAT)).clip(0, 1)


def _share(weights: np.ndarray, is_chosen: np.ndarray) -> float:
    """Return the chosen blocks' share of the weights. With no weight at all, it comes to a half."""
    return float((weights[is_chosen].sum() + 0.5) / (weights.sum() + 1))
