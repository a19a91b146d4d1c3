"""Exemplar-based inpainting, coarse to fine (Wexler et al., 2007), with PatchMatch as its search (Barnes et al., 2009).

Patches are compared by texture as well as colour (Newson et al., 2014), as smooth patches would otherwise win.
"""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision.picture import grey, resized

_RADIUS = 3  # of a patch
_SIDE = 2 * _RADIUS + 1
_CHANNELS = 5  # red, green, blue, and the strength of the texture across and down
_TEXTURE_GAIN = 4.0
_TEXTURE_BLUR = 3.0  # pixels
_LEAST_SIDE = 40  # pixels of the coarsest level
_COARSEST_DEPTH = 6  # pixels from the hole's deepest point to its edge, at which no coarser level is needed
_ROUNDS = (8, 5, 3, 2, 2, 1)  # of searching and voting, from the coarsest level on
_CONTEXT = 7  # pixels of each level that are filled around the wanted ones
# What a patch's source costs, in squared levels a value, if it is a whole picture's side away. Things in one row are
# mostly at one distance from the camera, and so have the same scale and focus.
_COST_ACROSS = 150.0
_COST_DOWN = 12000.0
_DEPTH_DECAY = 1.3  # of a patch's weight, for each pixel that it lies inside the hole
_DEEPEST = 30  # pixels, beyond which the weight stays the same
_LEAST_COST = 10  # added to a cost before it gives a weight
_ROW_PREFERENCE = 4.0  # how much more the first guess follows rows than columns


class _Level(NamedTuple):
    """One size of the pyramid."""

    features: np.ndarray  # (height, width, 5) uint8
    hole: np.ndarray  # (height, width) bool
    wanted: np.ndarray  # the part of the hole that is filled at this size
    is_source: np.ndarray  # the centres of the patches that may be copied


def inpainted(
    picture: np.ndarray, hole: np.ndarray, *, wanted: np.ndarray | None = None, avoided: np.ndarray | None = None
) -> np.ndarray:
    """Return an RGB picture whose `hole` is filled with patches from the rest of it. Masks are (height, width) bool.

    Only the `wanted` part of the hole gets fine detail, which saves time. Nothing is copied from `avoided` pixels.
    """
    wanted = hole if wanted is None else wanted & hole
    levels = _pyramid(picture, hole, wanted, hole if avoided is None else hole | avoided)
    if not levels:  # no whole patch is left to copy
        return _interpolated(picture, hole)

    filled = _interpolated(levels[-1].features, levels[-1].hole)
    offsets = np.zeros((*filled.shape[:2], 2), np.int32)
    for number, level in enumerate(reversed(levels)):
        height, width = level.hole.shape
        filled = np.where(level.hole[..., None], resized(filled, width, height, cv2.INTER_LINEAR), level.features)
        if number:
            offsets = 2 * offsets.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
        targets = np.argwhere(_grown(level.wanted, _RADIUS) & _interior(level.hole.shape))
        sources = np.argwhere(level.is_source)
        costs = np.zeros(len(targets), np.float32)
        if number:
            _vote(filled, level.wanted, level.is_source, targets, offsets, costs + 1)
        depths = cv2.distanceTransform(level.hole.view(np.uint8), cv2.DIST_L2, 3)[tuple(targets.T)]
        trust = np.float32(_DEPTH_DECAY) ** -np.minimum(depths, _DEEPEST)
        for turn in range(_ROUNDS[min(number, len(_ROUNDS) - 1)]):
            _search(filled, level.is_source, sources, targets, offsets, costs, turn)
            _vote(filled, level.wanted, level.is_source, targets, offsets, trust / (costs + _LEAST_COST) ** 2)
    return np.ascontiguousarray(filled[..., :3])


def _pyramid(picture: np.ndarray, hole: np.ndarray, wanted: np.ndarray, banned: np.ndarray) -> list[_Level]:
    """Return the levels, finest first, each half the size of the last. All have some patch that is not `banned`."""
    features = np.dstack([picture, _texture(picture, hole)])
    depth = cv2.distanceTransform(hole.view(np.uint8), cv2.DIST_L2, 3).max()
    levels: list[_Level] = []
    while (is_source := ~_grown(banned, _RADIUS) & _interior(hole.shape)).any():
        levels.append(_Level(features, hole, hole & _grown(wanted, _CONTEXT), is_source))
        if depth <= _COARSEST_DEPTH or min(hole.shape) < 2 * _LEAST_SIDE:
            break
        features = _halved(features)
        hole, wanted, banned = (_halved(255 * mask.view(np.uint8)) > 0 for mask in (hole, wanted, banned))
        depth /= 2
    return levels


def _texture(picture: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return the mean size of the nearby gradients outside the hole, across and down, as (height, width, 2) uint8."""
    luma = grey(picture)
    known = (~_grown(hole, 1)).astype(np.float32)
    total = cv2.GaussianBlur(known, (0, 0), _TEXTURE_BLUR) + 1e-6
    gradients = (cv2.Sobel(luma, cv2.CV_32F, dx, 1 - dx, ksize=1) for dx in (1, 0))
    means = [cv2.GaussianBlur(np.abs(gradient) * known, (0, 0), _TEXTURE_BLUR) / total for gradient in gradients]
    return cv2.convertScaleAbs(cv2.merge(means), alpha=_TEXTURE_GAIN / 2)


def _interpolated(values: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Fill the hole of (height, width, channels) uint8 values from its nearest known pixels in four directions."""
    sums = np.zeros(values.shape, np.float32)
    totals = np.full(hole.shape, 1e-12, np.float32)
    for axis, preference in ((0, 1.0), (1, _ROW_PREFERENCE)):
        length = hole.shape[axis]
        places = np.indices(hole.shape)[axis]
        before = np.maximum.accumulate(np.where(hole, -1, places), axis)
        after = np.flip(np.minimum.accumulate(np.flip(np.where(hole, length, places), axis), axis), axis)
        for nearest in (before, after):
            exists = (nearest >= 0) & (nearest < length)
            weights = exists * (preference / np.maximum(np.abs(nearest - places), 1)) ** 2
            sums += weights[..., None] * np.take_along_axis(values, nearest.clip(0, length - 1)[..., None], axis)
            totals += weights
    return np.where(hole[..., None], np.rint(sums / totals[..., None]).astype(np.uint8), values)


def _halved(values: np.ndarray) -> np.ndarray:
    """Average 2 x 2 pixels. An odd last row or column is repeated first."""
    height, width = values.shape[:2]
    even = np.pad(values, [(0, height % 2), (0, width % 2)] + [(0, 0)] * (values.ndim - 2), "edge")
    return cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _grown(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)).view(bool)


def _interior(shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the pixels whose patches lie wholly in a picture of that shape."""
    mask = np.zeros(shape, bool)
    mask[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] = True
    return mask


@inlined
def _may_copy(is_source: np.ndarray, y: int, x: int) -> bool:
    return 0 <= y < is_source.shape[0] and 0 <= x < is_source.shape[1] and is_source[y, x]


@inlined
def _cost(values: np.ndarray, width: int, side: int, y: int, x: int, down: int, across: int, limit: float) -> float:
    """Return the cost of copying to (x, y) from an offset, or stop at some cost over `limit`. `values` is flat."""
    cost = (_COST_DOWN * down * down + _COST_ACROSS * across * across) / (side * side)
    for row in range(y - _RADIUS, y + _RADIUS + 1):
        if cost >= limit:
            break
        here = np.uint64((row * width + x - _RADIUS) * _CHANNELS)
        there = np.uint64(((row + down) * width + x + across - _RADIUS) * _CHANNELS)
        total = np.int32(0)
        for step in range(_SIDE * _CHANNELS):
            difference = np.int32(values[here + np.uint64(step)]) - np.int32(values[there + np.uint64(step)])
            total = np.int32(total + difference * difference)
        cost += total * (1 / (_SIDE * _SIDE * _CHANNELS))
    return cost


@kernel
def _search(
    features: np.ndarray,
    is_source: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    turn: int,
) -> None:
    """Improve each target's offset to its source by one pass of PatchMatch, and write its cost. Points are (y, x)."""
    height, width = is_source.shape
    side = max(height, width)
    values = features.reshape(-1)
    step = 1 - 2 * (turn % 2)  # passes go forward and backward in turn
    random = turn + 1
    for visit in range(len(targets)):
        number = visit if step > 0 else len(targets) - 1 - visit
        y = targets[number, 0]
        x = targets[number, 1]
        best = np.inf
        reach = side // 2
        trial = 0
        while reach > 0:
            random = (random * 1103515245 + 12345) & 0x7FFFFFFF
            if trial < 3:  # its own offset, and then those of the two neighbours that this pass has visited
                row = y - step * (trial == 1)
                column = x - step * (trial == 2)
                down = offsets[row, column, 0]
                across = offsets[row, column, 1]
            elif trial == 3:  # any source, so that each target has one
                down = sources[(random >> 4) % len(sources), 0] - y
                across = sources[(random >> 4) % len(sources), 1] - x
            else:  # near the best so far, within a shrinking reach
                down = offsets[y, x, 0] + (((random >> 5) & 0x1FFF) * (2 * reach + 1) >> 13) - reach
                across = offsets[y, x, 1] + ((random >> 18) * (2 * reach + 1) >> 13) - reach
                reach //= 2
            trial += 1
            if _may_copy(is_source, y + down, x + across):
                cost = _cost(values, width, side, y, x, down, across, best)
                if cost < best:
                    best = cost
                    offsets[y, x, 0] = down
                    offsets[y, x, 1] = across
        costs[number] = best


@kernel
def _vote(
    features: np.ndarray,
    wanted: np.ndarray,
    is_source: np.ndarray,
    targets: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Give each wanted pixel the weighted mean of what the targets whose patches cover it would copy there."""
    height, width = wanted.shape
    sums = np.zeros((height, width, _CHANNELS + 1), np.float32)
    for number in range(len(targets)):
        y = targets[number, 0]
        x = targets[number, 1]
        down = offsets[y, x, 0]
        across = offsets[y, x, 1]
        if _may_copy(is_source, y + down, x + across):
            for row in range(y - _RADIUS, y + _RADIUS + 1):
                for column in range(x - _RADIUS, x + _RADIUS + 1):
                    for channel in range(_CHANNELS):
                        sums[row, column, channel] += weights[number] * features[row + down, column + across, channel]
                    sums[row, column, _CHANNELS] += weights[number]
    for row in range(height):
        for column in range(width):
            if wanted[row, column] and sums[row, column, _CHANNELS] > 0:
                for channel in range(_CHANNELS):
                    features[row, column, channel] = sums[row, column, channel] / sums[row, column, _CHANNELS] + 0.5
