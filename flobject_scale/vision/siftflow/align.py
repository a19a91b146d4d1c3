"""The coarse-to-fine solver."""

from dataclasses import dataclass

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.simd import WIDE, byte_distance, load, minimum, store, where
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.siftflow.descriptors import SIZE, dense_sift, halved
from flobject_scale.vision.siftflow.propagation import MAX_PENALTY, best_labels, padded

MAX_PIXELS = 4_200_000  # about 2 GB of descriptors and costs

_TOP_SIDE = 40  # the pyramid ends once the long side is within this
_TOP_RADIUS = 16
_RADII = (2, 3, 4)  # from the finest level up
_TOP_ROUNDS, _ROUNDS = 8, 4
_OUTSIDE = 2**16 - 1


@dataclass(frozen=True)
class Alignment:
    """A dense correspondence between two pictures: `first(p) ~ second(p + flow(p))`.

    Attributes:
        flow: (height, width, 2) float32 on the first picture's pixels; (dx, dy) in whole pixels.
        residual: (height, width) float32; the L1 distance between matched descriptors. NaN where p + flow(p) is
            outside the second picture.
        data, displacement, smoothness: the terms of the energy.
    """

    flow: np.ndarray
    residual: np.ndarray
    data: float
    displacement: float
    smoothness: float
    second_shape: tuple[int, ...]

    @property
    def energy(self) -> float:
        return self.data + self.displacement + self.smoothness

    def warp(self, second: np.ndarray) -> np.ndarray:
        """Warp any array on the second picture's pixels onto the first's. What falls outside is 0."""
        if second.shape[:2] != self.second_shape:
            raise ValueError(f"the second picture has shape {self.second_shape}, and this array {second.shape[:2]}")
        targets = np.rint(self.flow + pixel_grid(*self.flow.shape[:2])).astype(np.int32)
        x, y, (height, width) = targets[..., 0], targets[..., 1], self.second_shape
        warped = second.reshape(height * width, *second.shape[2:]).take(y * width + x, axis=0, mode="clip")
        warped[(x < 0) | (x >= width) | (y < 0) | (y >= height)] = 0
        return warped


def sift_flow(
    first: "np.ndarray | Pyramid",
    second: "np.ndarray | Pyramid",
    *,
    smoothness: int = 510,
    smoothness_cap: int = 10_200,
    displacement: float = 1.275,
    data_cap: int | None = None,
    halvings: int = 0,
) -> Alignment:
    """Match each pixel of one picture to a pixel of another, which may be of another scene, size and shape.

    The flow w = (u, v) approximately minimises, over pixels p and their neighbours q,

        sum min(|s1(p) - s2(p + w)|, t) + gamma (|u| + |v|) + sum min(alpha |u - u_q|, d) + min(alpha |v - v_q|, d)

    where s is dense SIFT in bytes. A match outside the second picture costs the median of the candidates.

    Args:
        first, second: uint8, (height, width) or (height, width, 3); or the `Pyramid` of one, to use it again.
        smoothness: alpha, up to 12,000. With 0, each pixel is matched on its own.
        smoothness_cap: d, up to 12,000.
        displacement: gamma.
        data_cap: t; by default there is none.
        halvings: stop this many levels short of single pixels, for speed. The result is then in that level's pixels.
    """
    if not (
        0 <= smoothness <= MAX_PENALTY and 0 <= smoothness_cap <= MAX_PENALTY and displacement >= 0 <= (data_cap or 0)
    ):
        raise ValueError(f"smoothness and its cap are from 0 to {MAX_PENALTY}, and no weight is negative")
    if not 0 <= halvings <= 8 or data_cap == 0:
        raise ValueError("halvings is from 0 to 8, and data_cap is positive or None")
    ours, theirs = (each if isinstance(each, Pyramid) else Pyramid(each) for each in (first, second))
    top = max(int(np.ceil(np.log2(max(ours[0].shape[:2]) / _TOP_SIDE))), halvings)
    flow = proportional_flow(ours[top].shape, theirs[top].shape)
    for level in range(top, halvings - 1, -1):
        height, width, _ = ours[level].shape
        if level == top:
            # Pictures of different sizes start out stretched, and need a wider window to undo that.
            reach = _TOP_RADIUS + min(int(np.abs(flow).max()), _TOP_RADIUS + 4)
            radius, rounds = min(max(theirs[top].shape[:2]), reach), _TOP_ROUNDS
        else:
            radius, rounds = _RADII[min(level - halvings, len(_RADII) - 1)], _ROUNDS
            flow = np.rint(2 * cv2.resize(flow.astype(np.float32), None, fx=2, fy=2)[:height, :width]).astype(np.int32)
        costs = np.zeros((padded(height), (2 * radius + 1) ** 2, padded(width)), np.uint16)
        outside = _fill_costs(ours[level], theirs[level], flow, radius, min(data_cap or _OUTSIDE, _OUTSIDE), costs)
        flow = best_labels(costs, flow, int(smoothness), int(smoothness_cap), displacement * 2**level, rounds)

    residual = residuals(ours[halvings], theirs[halvings], flow)
    steps = (np.abs(np.diff(flow, axis=axis)) for axis in (0, 1))
    return Alignment(
        flow=flow.astype(np.float32),
        residual=residual,
        data=float(np.minimum(np.nan_to_num(residual, nan=outside), data_cap or _OUTSIDE).sum(dtype=float)),
        displacement=displacement * float(np.abs(flow).sum()),
        smoothness=float(sum(np.minimum(smoothness * step, smoothness_cap).sum() for step in steps)),
        second_shape=theirs[halvings].shape[:2],
    )


class Pyramid:
    """A picture's dense SIFT at each level of detail, made as it is needed. Level 0 has every pixel."""

    def __init__(self, picture: np.ndarray) -> None:
        if np.prod(np.shape(picture)[:2]) > MAX_PIXELS or max(np.shape(picture), default=0) > 2**14:
            raise ValueError(f"SIFT Flow takes up to {MAX_PIXELS:,} pixels, and {2**14:,} a side; shrink the picture")
        self._levels = {0: dense_sift(picture)}

    def __getitem__(self, level: int) -> np.ndarray:
        if level not in self._levels:
            self._levels[level] = halved(self[level - 1])
        return self._levels[level]


def proportional_flow(ours: tuple[int, ...], theirs: tuple[int, ...]) -> np.ndarray:
    """The flow that takes each pixel to the same relative place in the other picture."""
    growth = np.array([theirs[1] / ours[1], theirs[0] / ours[0]]) - 1
    return np.rint((pixel_grid(*ours[:2]) + 0.5) * growth).astype(np.int32)


@kernel
def _fill_costs(
    ours: np.ndarray, theirs: np.ndarray, centres: np.ndarray, radius: int, cap: int, costs: np.ndarray
) -> int:
    """Fill in the data term, and return the cost that was given to matches outside the second picture."""
    (height, width, _), (rows, columns, _) = ours.shape, theirs.shape
    side, stride = 2 * radius + 1, costs.shape[2]
    histogram, seen = np.zeros(2**15, np.int32), 0
    for y in range(height):
        for x in range(width):
            own, at = (y * width + x) * SIZE, y * side * side * stride + x
            left, top = x + centres[y, x, 0] - radius, y + centres[y, x, 1] - radius
            for row in range(top, top + side):
                for column in range(left, left + side):
                    is_inside = 0 <= row < rows and 0 <= column < columns
                    costs.flat[at] = (
                        byte_distance(ours, own, theirs, (row * columns + column) * SIZE) if is_inside else _OUTSIDE
                    )
                    at += stride
        for sample in range(y % 7, side * side * width, 7 + 30 * (height > _TOP_SIDE)):
            cost = costs[y, sample // width, sample % width]
            if cost != _OUTSIDE:
                histogram[cost] += 1
                seen += 1
    median = 0
    while seen > 0:
        seen -= 2 * histogram[median]
        median += seen > 0
    for at in range(0, costs.size, WIDE):
        values = load(costs, at)
        store(costs, at, minimum(where(values == _OUTSIDE, median, values), cap))
    return median


@kernel
def residuals(ours: np.ndarray, theirs: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The L1 distance of each descriptor from its match under an integer flow, and NaN where that is outside."""
    (height, width, _), (rows, columns, _) = ours.shape, theirs.shape
    distances = np.empty((height, width), np.float32)
    for y, x in np.ndindex(height, width):
        row, column = y + flow[y, x, 1], x + flow[y, x, 0]
        distances[y, x] = np.nan
        if 0 <= row < rows and 0 <= column < columns:
            distances[y, x] = byte_distance(ours, (y * width + x) * SIZE, theirs, (row * columns + column) * SIZE)
    return distances
