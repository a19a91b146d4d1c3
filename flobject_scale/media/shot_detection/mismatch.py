"""How two thumbnails differ once brightness and motion are allowed for."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.media.shot_detection.thumbnails import CONTRAST, Thumbnail, difference
from flobject_scale.vision.flow import pixel_grid

_BLOCK = 8
_FLAT, _TEXTURED = 2.0, 10.0  # a block's deviation, after standardising, between which it comes to count fully
_MATCHED, _STILL = 0.75, 0.9  # correlations of two blocks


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
    a, b = first.standardised, second.standardised
    flow = _coarse_flow().calc(a, b, None)
    moved = cv2.remap(b, flow + pixel_grid(*a.shape), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    roughness = difference(flow[::_BLOCK, _BLOCK::_BLOCK].copy(), flow[::_BLOCK, :-_BLOCK:_BLOCK].copy())
    return Mismatch(difference(a, moved) / CONTRAST, *_by_blocks(a, b, moved), roughness)


def unexplained_by_brightness(first: Thumbnail, second: Thumbnail) -> float:
    """Return `unexplained` with no motion allowed for, which is far cheaper and seldom less."""
    return difference(first.standardised, second.standardised) / CONTRAST


@cache
def _coarse_flow() -> cv2.DISOpticalFlow:
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(1)
    return solver


@kernel
def _by_blocks(
    first: np.ndarray, second: np.ndarray, moved: np.ndarray
) -> tuple[float, float, float, float, float, float]:
    rows, columns = first.shape[0] // _BLOCK, first.shape[1] // _BLOCK
    own = other = lost = gained = still = either = spread = middle = lost_in_middle = 0.0
    for row in range(rows):
        in_row = 0.0
        for column in range(columns):
            a = b = m = aa = bb = mm = ab = am = np.int64(0)
            for y in range(row * _BLOCK, (row + 1) * _BLOCK):
                for x in range(column * _BLOCK, (column + 1) * _BLOCK):
                    p, q, r = np.int64(first[y, x]), np.int64(second[y, x]), np.int64(moved[y, x])
                    a, b, m, aa, bb, mm = a + p, b + q, m + r, aa + p * p, bb + q * q, mm + r * r
                    ab, am = ab + p * q, am + p * r
            count = _BLOCK**2
            da, db, dm = (aa - a * a / count) ** 0.5, (bb - b * b / count) ** 0.5, (mm - m * m / count) ** 0.5
            weight = min(max((da / _BLOCK - _FLAT) / (_TEXTURED - _FLAT), 0.0), 1.0)
            its_weight = min(max((db / _BLOCK - _FLAT) / (_TEXTURED - _FLAT), 0.0), 1.0)
            in_place = 2 * (ab - a * b / count) / (da * da + db * db + 1)
            is_lost = max(in_place, (am - a * m / count) / (da * dm + 1)) < _MATCHED
            own, other, either = own + weight, other + its_weight, either + max(weight, its_weight)
            lost, gained = lost + weight * is_lost, gained + its_weight * is_lost
            still += max(weight, its_weight) * (in_place > _STILL)
            if 1 <= row < rows - 3 and 3 <= column < columns - 3:
                middle += max(weight, its_weight)
                lost_in_middle += max(weight, its_weight) * is_lost
            in_row += max(weight, its_weight) * is_lost
        spread += in_row > 0.15 * columns
    lost, gained = (lost + 0.5) / (own + 1), (gained + 0.5) / (other + 1)
    central = (lost_in_middle + 0.5) / (middle + 1)
    return min(lost, gained), max(lost, gained), central, still / (either + 1), spread / rows, either / (rows * columns)
