"""SIFT Flow on dense SIFT, from coarse to fine."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.affine import mapped, stretch
from flobject_scale.alignment.propagation import MAX_PENALTY, best_labels, padded
from flobject_scale.alignment.result import Alignment
from flobject_scale.jit import inlined, kernel
from flobject_scale.settings import Align
from flobject_scale.simd import WIDE, byte_distance, load, minimum, store, where
from flobject_scale.vision.dense_sift import SIZE, dense_sift, halved
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized

MAX_PIXELS = 4_200_000  # about 2 GB of descriptors and costs

_TOP_SIDE = 40  # the pyramid ends once the long side is within this
_TOP_RADIUS = 16  # of the search window, in pixels of the coarsest level
_MOST_STRETCH = 20  # pixels by which that radius may grow
_RADII = (2, 3, 4)  # from the finest level up
_START_STEPS = 4  # the fewest pixels of the first level to a rough flow's spacing
_START_ERROR = 1.0  # the spacings by which such a flow may be wrong
_TOP_ROUNDS, _ROUNDS = 8, 4  # of belief propagation
_OUTSIDE = 2**16 - 1  # marks the cost of a match outside the second picture; no real one is so high
_CHANCE_SAMPLES = 1024
_SURE_MISMATCH, _UNSURE_MISMATCH = 0.25, 0.65  # residuals, as shares of chance, at which confidence is 1 and 0
_CONFIDENCE_WINDOW = 9  # pixels


class Start(NamedTuple):
    """A rough flow, which takes the place of the solver's coarse levels."""

    flow: np.ndarray  # (height, width, 2), in pixels
    spacing: float  # the pixels between the places at which it was measured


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
    is_in_range = 0 <= smoothness <= MAX_PENALTY and 0 <= smoothness_cap <= MAX_PENALTY
    if not (is_in_range and displacement >= 0 and (data_cap or 0) >= 0):
        raise ValueError(f"smoothness and its cap are from 0 to {MAX_PENALTY}, and no weight is negative")
    if not 0 <= halvings <= 8 or data_cap == 0:
        raise ValueError("halvings is from 0 to 8, and data_cap is positive or None")
    for shape in (np.shape(picture) for picture in (first, second) if not isinstance(picture, Pyramid)):
        if np.prod(shape[:2]) > MAX_PIXELS or max(shape, default=0) > 2**14:
            raise ValueError(f"SIFT Flow takes up to {MAX_PIXELS:,} pixels, and {2**14:,} a side; shrink the picture")
    source = first if isinstance(first, Pyramid) else Pyramid(first)
    target = second if isinstance(second, Pyramid) else Pyramid(second)
    weights = Align(smoothness=smoothness, smoothness_cap=smoothness_cap, displacement=displacement, data_cap=data_cap)
    return coarse_to_fine(source, target, weights, halvings=halvings)


def coarse_to_fine(
    source: "Pyramid",
    target: "Pyramid",
    weights: Align,
    *,
    halvings: int = 0,
    start: Start | None = None,
    origin: tuple[int, int] | None = None,
) -> Alignment:
    """Minimise the energy of `sift_flow` level by level, each in a window around the flow of the level above.

    `origin` is where the source's first pixel lies in the target, if that is known. Displacement counts from there.
    """
    if start:
        # At any coarser level, smoothness would flatten the flow of small things.
        top = max(int(np.log2(start.spacing / _START_STEPS)), halvings)
        height, width, _ = source[top].shape
        flow = np.rint(resized(start.flow, width, height, cv2.INTER_NEAREST_EXACT) / 2**top).astype(np.int32)
        radius = int(np.ceil(_START_ERROR * start.spacing / 2**top))
        rounds = _ROUNDS
    else:
        top = max(int(np.ceil(np.log2(max(source[0].shape[:2]) / _TOP_SIDE))), halvings)
        flow = proportional_flow(source[top].shape, (source if origin else target)[top].shape)
        # Pictures of different sizes start out stretched, and need a wider window to undo that.
        widening = min(int(np.abs(flow).max()), _MOST_STRETCH)
        radius = min(max(target[top].shape[:2]), _TOP_RADIUS + widening)
        rounds = _TOP_ROUNDS
        flow += _rest(origin, top)

    data_cap = weights.data_cap or _OUTSIDE
    for level in range(top, halvings - 1, -1):
        height, width, _ = source[level].shape
        if level < top:
            flow = np.rint(2 * cv2.resize(flow.astype(np.float32), None, fx=2, fy=2)[:height, :width]).astype(np.int32)
            radius = _RADII[0 if start else min(level - halvings, len(_RADII) - 1)]
            rounds = _ROUNDS
        costs = np.zeros((padded(height), (2 * radius + 1) ** 2, padded(width)), np.uint16)
        _fill_costs(source[level], target[level], flow, radius, min(data_cap, _OUTSIDE), costs)
        rest = _rest(origin, level)
        displacement = weights.displacement * 2**level
        flow = rest + best_labels(costs, flow - rest, weights.smoothness, weights.smoothness_cap, displacement, rounds)

    return rated(source[halvings], target[halvings], flow, weights, tuple(rest))


def rated(
    first: np.ndarray, second: np.ndarray, flow: np.ndarray, weights: Align, origin: tuple[int, ...] = (0, 0)
) -> Alignment:
    """Return a (height, width, 2) flow between two dense SIFT images as an alignment, with its energy.

    Displacement counts from the flow `origin`. A match outside the second picture costs as much as a random one.
    """
    whole = np.rint(flow).astype(np.int32)
    residual = residuals(first, second, whole)
    chance = chance_distance(first, second)
    steps = (np.abs(np.diff(whole, axis=axis)) for axis in (0, 1))
    return Alignment(
        flow=flow.astype(np.float32),
        residual=residual,
        confidence=confidence_of(residual, chance),
        data=float(np.minimum(np.nan_to_num(residual, nan=chance), weights.data_cap or _OUTSIDE).sum(dtype=float)),
        displacement=weights.displacement * float(np.abs(whole - origin).sum()),
        smoothness=float(sum(np.minimum(weights.smoothness * step, weights.smoothness_cap).sum() for step in steps)),
        second_shape=second.shape[:2],
    )


def _rest(origin: tuple[int, int] | None, level: int) -> np.ndarray:
    """Return the (dx, dy) that costs no displacement, in a level's pixels."""
    return np.rint(np.divide(origin or (0, 0), 2**level)).astype(np.int32)


class Pyramid:
    """A picture's dense SIFT at each level of detail, made as it is needed. Level 0 has every pixel."""

    def __init__(self, picture: np.ndarray) -> None:
        self._levels = {0: dense_sift(picture)}

    def __getitem__(self, level: int) -> np.ndarray:
        """Return the (height, width, 128) descriptors after so many halvings."""
        if level not in self._levels:
            self._levels[level] = halved(self[level - 1])
        return self._levels[level]


def proportional_flow(first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> np.ndarray:
    """Return the (height, width, 2) int32 flow that stretches the first picture over the second."""
    grid = pixel_grid(*first_shape[:2])
    return np.rint(mapped(stretch(first_shape, second_shape), grid) - grid).astype(np.int32)


def residuals(first: np.ndarray, second: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return the L1 distance of each descriptor from its match, (height, width) float32; NaN where that is outside.

    `first` and `second` are dense SIFT, and `flow` is (height, width, 2) in whole pixels.
    """
    height, width, _ = first.shape
    rows, columns, _ = second.shape
    x = flow[..., 0] + np.arange(width)
    y = flow[..., 1] + np.arange(height)[:, None]
    matches = second.reshape(-1, SIZE).take((y * columns + x).ravel(), axis=0, mode="clip")
    differences = cv2.absdiff(first.reshape(-1, SIZE), matches, dst=matches)
    sums = cv2.reduce(differences, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S)
    distances = sums.reshape(height, width).astype(np.float32)
    distances[(x < 0) | (x >= columns) | (y < 0) | (y >= rows)] = np.nan
    return distances


def chance_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean L1 distance between descriptors at random places of two (height, width, depth) images."""
    random = np.random.default_rng(0)
    first_samples = random.choice(first.reshape(-1, first.shape[2]), _CHANCE_SAMPLES)
    second_samples = random.choice(second.reshape(-1, second.shape[2]), _CHANCE_SAMPLES)
    return max(cv2.norm(first_samples, second_samples, cv2.NORM_L1) / _CHANCE_SAMPLES, 1.0)


def confidence_of(residual: np.ndarray, chance: float) -> np.ndarray:
    """Rate each match from 0 to 1, by how far the `residual` around it is below that of random matches, `chance`."""
    is_outside = np.isnan(residual)
    mismatch = np.where(is_outside, _SURE_MISMATCH, residual / np.float32(chance))
    nearby = cv2.blur(mismatch, (_CONFIDENCE_WINDOW, _CONFIDENCE_WINDOW))
    confidence = np.clip((_UNSURE_MISMATCH - nearby) / (_UNSURE_MISMATCH - _SURE_MISMATCH), 0, 1)
    confidence[is_outside] = 0
    return confidence


@kernel
def _fill_costs(
    first: np.ndarray, second: np.ndarray, centres: np.ndarray, radius: int, cap: int, costs: np.ndarray
) -> None:
    """Fill `costs` with the data term: the L1 distance from each descriptor to each candidate match, up to a cap.

    A candidate outside the second picture costs the median of the others.

    Args:
        first, second: dense SIFT, each (height, width, 128) at its own size.
        centres: (height, width, 2) integer flow. The candidates are the square of that radius around it.
        costs: (padded height, candidates, padded width) uint16, by dy and then dx.
    """
    height, width, _ = first.shape
    rows, columns, _ = second.shape
    side = 2 * radius + 1
    stride = costs.shape[2]
    histogram = np.zeros(2**15, np.int32)  # of a sample of the costs, for their median
    sample_step = 37 if height > _TOP_SIDE else 7  # primes, so that the sample does not keep to a few columns
    for y in range(height):
        for x in range(width):
            descriptor_at = (y * width + x) * SIZE
            at = y * side * side * stride + x
            left, top = x + centres[y, x, 0] - radius, y + centres[y, x, 1] - radius
            for row in range(top, top + side):
                for column in range(left, left + side):
                    is_inside = 0 <= row < rows and 0 <= column < columns
                    match_at = (row * columns + column) * SIZE
                    # With a store in each branch of an `if`, LLVM would not use the SAD instruction.
                    costs.flat[at] = byte_distance(first, descriptor_at, second, match_at) if is_inside else _OUTSIDE
                    at += stride
        for sample in range(y % 7, side * side * width, sample_step):
            cost = costs[y, sample // width, sample % width]
            if cost != _OUTSIDE:
                histogram[cost] += 1
    median = _median(histogram)
    for at in range(0, costs.size, WIDE):  # replace the marks of outside candidates, and apply the cap
        values = load(costs, at)
        store(costs, at, minimum(where(values == _OUTSIDE, median, values), cap))


@inlined
def _median(histogram: np.ndarray) -> int:
    """Return the first bin by which a histogram has half of its counts, or 0 if it is empty."""
    total = 0
    for value in range(len(histogram)):
        total += histogram[value]
    median = 0
    so_far = np.int64(histogram[0])
    while 2 * so_far < total:
        median += 1
        so_far += histogram[median]
    return median
