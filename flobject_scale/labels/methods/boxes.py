"""Candidate boxes, and their appearance from one map of features for the whole picture.

A box is (x, y, width, height) in pixels.
"""

from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, load, store
from flobject_scale.vision.boxes import overlaps

CHANNELS = 16  # of gradients and colour
_GRID = 7  # cells a side: five over the box, and a ring of its surroundings
CELLS = _GRID * _GRID
_ORIENTATIONS = 10

_STEP = 2  # pixels to a cell of the map
_SMALLEST = 16  # pixels, of a window's side
_GROWTH = 2**0.5  # from one length of side to the next
_MAX_ASPECT = 4.1
_STRIDE = 0.25  # between windows, as a share of their side
_NMS_CANDIDATES = 300  # the best boxes, among which non-maximum suppression chooses
_VOTING_IOU = 0.4  # from which a box is averaged into a better one
_AXES = ((1, 0), (-1, 0), (0, 1), (0, -1))
# The eight steps from a window to its neighbours, each as a shift and a growth along x and y.
_MOVES = [(step, (0, 0)) for step in _AXES] + [((0, 0), step) for step in _AXES]
_LEVELS_A_UNIT = 60  # brings gradients, contrasts and colours from 8-bit levels to about 1
_GRADIENT_WINDOW = (11, 11)  # pixels, over which gradients are normalised
_GRADIENT_FLOOR = 6  # keeps the noise of flat areas from being amplified
_CONTRAST_WINDOW = (15, 15)  # cells


@lru_cache(maxsize=8)
def candidates(height: int, width: int) -> np.ndarray:
    """Return (n, 4) float32 sliding windows of every size from 16 px, whose sides and places step in proportion."""

    def spans(length: int) -> list[tuple[float, np.ndarray]]:
        """Return each length of side that fits along an axis, with the places where such windows start."""
        count = max(int(np.ceil(np.log(length / _SMALLEST) / np.log(_GROWTH) - 1e-6)), 0) + 1
        sides = np.minimum(_SMALLEST * _GROWTH ** np.arange(count), length)
        return [(side, np.linspace(0, length - side, round((length - side) / (_STRIDE * side)) + 1)) for side in sides]

    windows = [
        np.stack(np.broadcast_arrays(xs, ys[:, None], w, h), axis=-1).reshape(-1, 4)
        for w, xs in spans(width)
        for h, ys in spans(height)
        if max(w / h, h / w) <= _MAX_ASPECT or w == width or h == height
    ]
    return np.concatenate(windows, dtype=np.float32)


@lru_cache(maxsize=8)
def adjacent(height: int, width: int) -> np.ndarray:
    """Return (n, 8): for each sliding window of a picture of this size, the indices of its neighbours.

    Four are one step to the right, left, down and up. Four are one step wider, narrower, taller and shorter.
    """
    boxes = candidates(height, width)
    # The windows of one size are consecutive, row by row.
    sizes, first_of_size, size_of_box = np.unique(boxes[:, 2:], axis=0, return_index=True, return_inverse=True)
    free_space = np.maximum((width, height) - sizes, 1e-3)  # how far a window of each size can slide, along x and y
    last_step = np.rint(free_space / (_STRIDE * sizes))  # the last column and row in the grid of windows of that size
    middles = boxes[:, :2] + boxes[:, 2:] / 2
    neighbours = []
    for shift, growth in _MOVES:
        wanted_log_sizes = np.log(sizes * _GROWTH ** np.array(growth))
        nearest_size = np.abs(wanted_log_sizes[:, None] - np.log(sizes)).sum(axis=2).argmin(axis=1)
        new_size = nearest_size[size_of_box]  # of each box's neighbour
        # In the grid of windows of that size, find the column and row with the box's middle, and shift from there.
        same_middle = np.rint((middles - sizes[new_size] / 2) / free_space[new_size] * last_step[new_size])
        column_and_row = (same_middle + shift).clip(0, last_step[new_size])
        neighbours.append(
            first_of_size[new_size] + column_and_row[:, 1] * (last_step[new_size, 0] + 1) + column_and_row[:, 0]
        )
    return np.column_stack(neighbours).astype(np.int32)


def as_fractions(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert boxes to (middle x, middle y, width, height), from 0 to 1."""
    boxes = np.reshape(boxes, (-1, 4))
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]) / np.tile(shape[1::-1], 2)


class FeatureMap:
    """An integral image, from which the features of any box follow."""

    def __init__(self, picture: np.ndarray, further: np.ndarray | None = None) -> None:
        """Compute an RGB picture's channels, and integrate them.

        `further` is (rows, columns, n) more channels, on any grid that covers the picture.
        """
        self.shape: tuple[int, int] = picture.shape[:2]
        cells = _gradients_and_colour(picture)
        if further is not None:
            # Pooling takes whole SIMD vectors of channels, and OpenCV resizes four channels at a time.
            padded = np.pad(further, ((0, 0), (0, 0), (0, -further.shape[2] % LANES)))
            planes = (padded[..., start : start + 4] for start in range(0, padded.shape[2], 4))
            cells = np.dstack([cells, *(cv2.resize(plane, cells.shape[1::-1]) for plane in planes)])
        self.channels = cells.shape[2]
        self._integral = cv2.integral(cells, sdepth=cv2.CV_32F)

    def of(self, boxes: np.ndarray) -> np.ndarray:
        """Return (n, CELLS * channels) features: each channel's root mean in each cell over and around each box."""
        means = np.empty((len(boxes), CELLS * self.channels), np.float32)
        _pool(self._integral, np.ascontiguousarray(boxes, np.float32), means)
        return np.sqrt(np.abs(means, out=means), out=means)

    def mirrored(self, features: np.ndarray) -> np.ndarray:
        """Return what those boxes' features would be in the picture's mirror image."""
        order = np.r_[-np.arange(_ORIENTATIONS) % _ORIENTATIONS, _ORIENTATIONS : self.channels]
        return features.reshape(-1, _GRID, _GRID, self.channels)[:, :, ::-1, order].reshape(features.shape)


def _gradients_and_colour(picture: np.ndarray) -> np.ndarray:
    """Return (height // 2, width // 2, 16) channels of an RGB picture.

    0 to 9 are locally normalised gradients by orientation, and 10 is their strength. 11 is lightness, 12 and 13 are
    how much lighter or darker a cell is than its surroundings, and 14 and 15 are Lab's colour axes.
    """
    luma = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY).astype(np.float32)
    gradient_x = cv2.Sobel(luma, cv2.CV_32F, 1, 0, ksize=1)
    gradient_y = cv2.Sobel(luma, cv2.CV_32F, 0, 1, ksize=1)
    magnitude, angle = cv2.cartToPolar(gradient_x, gradient_y)
    rows = len(luma) // _STEP
    columns = luma.shape[1] // _STEP
    cells = np.zeros((rows, columns, CHANNELS), np.float32)
    normalised = magnitude / (cv2.blur(magnitude, _GRADIENT_WINDOW) + _GRADIENT_FLOOR)
    cells[..., :_ORIENTATIONS] = _orientation_histograms(normalised, angle)
    cells[..., 10] = cv2.resize(magnitude, (columns, rows), interpolation=cv2.INTER_AREA) / _LEVELS_A_UNIT
    small = cv2.resize(picture, (columns, rows), interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(small, cv2.COLOR_RGB2Lab).astype(np.float32)
    contrast = (lab[..., 0] - cv2.blur(lab[..., 0], _CONTRAST_WINDOW)) / _LEVELS_A_UNIT
    cells[..., 11] = lab[..., 0] / 255
    cells[..., 12] = contrast.clip(0)
    cells[..., 13] = (-contrast).clip(0)
    # Colours are squared, since a box's features are the roots of these channels' means.
    cells[..., 14:] = np.square(((lab[..., 1:] - 128) / _LEVELS_A_UNIT + 0.5).clip(0))
    return cells


def _orientation_histograms(magnitude: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Return each cell's mean gradient by orientation, (rows, columns, 10). A pixel is shared between the nearest two.

    The arguments are (height, width), and the angle is from 0 to 2 pi.
    """
    rows = magnitude.shape[0] // _STEP
    columns = magnitude.shape[1] // _STEP
    histograms = np.zeros(rows * columns * _ORIENTATIONS, np.float32)
    first_bins = np.arange(rows * columns).reshape(rows, columns) * _ORIENTATIONS
    for y, x in np.ndindex(_STEP, _STEP):  # one pixel of every cell at a time
        pixels = np.s_[y : rows * _STEP : _STEP, x : columns * _STEP : _STEP]
        position = angle[pixels] * np.float32(_ORIENTATIONS / np.pi)
        lower = position.astype(np.intp)
        share = magnitude[pixels] / _STEP**2
        histograms[first_bins + lower % _ORIENTATIONS] += share * (lower + 1 - position)
        histograms[first_bins + (lower + 1) % _ORIENTATIONS] += share * (position - lower)
    return histograms.reshape(rows, columns, _ORIENTATIONS)


def nms(boxes: np.ndarray, scores: np.ndarray, max_boxes: int, max_iou: float = 0.25) -> list[tuple[np.ndarray, float]]:
    """Return up to `max_boxes` boxes with their scores, best first, by non-maximum suppression at an IoU of `max_iou`.

    Each kept box is the weighted mean of those that nearly coincide with it (box voting).
    """
    best = np.arange(len(scores))
    if len(scores) > _NMS_CANDIDATES:
        best = np.argpartition(-scores, _NMS_CANDIDATES)[:_NMS_CANDIDATES]
    best = best[np.argsort(-scores[best], kind="stable")]
    boxes = boxes[best]
    scores = scores[best]
    overlap = overlaps(boxes, boxes)
    is_remaining = np.ones(len(best), bool)
    kept = list[tuple[np.ndarray, float]]()
    while is_remaining.any() and len(kept) < max_boxes:
        first = is_remaining.argmax()
        weights = (is_remaining & (overlap[first] > _VOTING_IOU)) * np.exp(np.minimum(scores - scores[first], 0))
        kept.append((weights @ boxes / weights.sum(), float(scores[first])))
        is_remaining &= overlap[first] < max_iou
    return kept


@inlined
def _edges(start: float, length: float, limit: int, edges: np.ndarray) -> None:
    """Fill the (_GRID, 2) `edges` with where the grid's cells start and end along one axis of the feature map.

    The box has that `start` and `length` in pixels, and the first and last cells lie outside it. `limit` is the map's
    length. A cell beyond the map is moved onto its border.
    """
    for cell in range(_GRID):
        near = int((start + length * (cell - 1) / (_GRID - 2)) / _STEP + 0.5)
        far = int((start + length * cell / (_GRID - 2)) / _STEP + 0.5)
        edges[cell, 0] = min(max(near, 0), limit - 1)
        edges[cell, 1] = min(max(far, edges[cell, 0] + 1), limit)


@inlined
def _strip(integral: np.ndarray, row: int, left: int, right: int) -> Vec:
    """Return the sums of some channels between two columns, above a row. All three are flat offsets."""
    return load(integral, row + right) - load(integral, row + left)


@kernel
def _pool(integral: np.ndarray, boxes: np.ndarray, means: np.ndarray) -> None:
    """Fill the (n, CELLS * channels) `means` with each channel's mean in each cell of each box.

    `integral` is the feature map's integral image. It is read by flat offsets, `LANES` channels at a time.
    """
    xs = np.empty((_GRID, 2), np.intp)
    ys = np.empty((_GRID, 2), np.intp)
    channels = integral.shape[2]
    row_length = integral.shape[1] * channels
    for box in range(len(boxes)):
        _edges(boxes[box, 0], boxes[box, 2], integral.shape[1] - 1, xs)
        _edges(boxes[box, 1], boxes[box, 3], integral.shape[0] - 1, ys)
        for row in range(_GRID):
            top = ys[row, 0]
            bottom = ys[row, 1]
            for column in range(_GRID):
                left = xs[column, 0] * channels
                right = xs[column, 1] * channels
                inverse_area = np.float32(1) / np.float32((bottom - top) * (xs[column, 1] - xs[column, 0]))
                cell_offset = (box * CELLS + row * _GRID + column) * channels
                for channel in range(0, channels, LANES):
                    lower = _strip(integral, bottom * row_length + channel, left, right)
                    store(
                        means,
                        cell_offset + channel,
                        (lower - _strip(integral, top * row_length + channel, left, right)) * inverse_area,
                    )
