"""Dense SIFT: 128 bytes at every pixel, from 4 x 4 cells of 3 px and 8 directions."""

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, average, convert, load, splat, store, where
from flobject_scale.vision.picture import checked

SIZE = 128
_CELL = 3
_BEFORE, _AFTER = 4, 5  # cells are centred at -4, -1, 2 and 5
_DERIVATIVE = np.array([-1, 0, 1], np.float32) / (2 * 255)
_POOL = np.array([0.25, 1, 1, 1, 0.25], np.float32)
_TURNS = np.arange(LANES) * np.pi / 4
_DIRECTIONS = np.array([np.cos(_TURNS), np.sin(_TURNS)], np.float32)


def dense_sift(picture: np.ndarray, *, step: int = 1) -> np.ndarray:
    """Compute (height, width, 128) uint8 SIFT descriptors of length 255, or shorter where the picture is flat.

    Args:
        picture: uint8, (height, width) or (height, width, 3). Each pixel's gradient is that of its strongest channel.
        step: keep only the middle pixel of each square of this side.
    """
    picture, one = np.ascontiguousarray(checked(picture)), np.ones(1, np.float32)
    dx, dy = (
        np.atleast_3d(cv2.sepFilter2D(picture, cv2.CV_32F, *taps, borderType=cv2.BORDER_REPLICATE))
        for taps in ((_DERIVATIVE, one), (one, _DERIVATIVE))
    )
    cells = cv2.sepFilter2D(_directions(dx, dy, _DIRECTIONS), -1, _POOL, _POOL, borderType=cv2.BORDER_REPLICATE)
    cells = cv2.copyMakeBorder(cells, _BEFORE, _AFTER, _BEFORE, _AFTER, cv2.BORDER_REPLICATE)
    descriptors = np.empty((picture.shape[0] // step, picture.shape[1] // step, SIZE), np.uint8)
    _assemble(cells, step, descriptors)
    return descriptors


def halved(descriptors: np.ndarray) -> np.ndarray:
    """The next level of a pyramid of descriptor images, filtered by (1, 3, 3, 1) each way."""
    height, width, _ = descriptors.shape
    result = np.empty(((height + 1) // 2, (width + 1) // 2, SIZE), np.uint8)
    _halve(descriptors, np.empty((width, SIZE), np.uint8), result)
    return result


@kernel
def _directions(dx: np.ndarray, dy: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Eight planes of magnitude * max(cos(angle - direction), 0) ** 9."""
    height, width, channels = dx.shape
    planes = np.empty((height, width, LANES), np.float32)
    cosines, sines = load(directions, 0), load(directions, LANES)
    for pixel in range(height * width):
        best = x = y = np.float32(0.0)
        for at in range(pixel * channels, (pixel + 1) * channels):
            square = dx.flat[at] * dx.flat[at] + dy.flat[at] * dy.flat[at]
            x, y, best = (dx.flat[at] if square > best else x), (dy.flat[at] if square > best else y), max(square, best)
        along = cosines * x + sines * y
        along = where(along > 1e-6, along, 0.0)  # the floor keeps subnormal numbers out
        square_cosine = along * along * (np.float32(1.0) / (best + np.float32(1e-12)))
        fourth = where(square_cosine > 1e-3, square_cosine * square_cosine, 0.0)
        store(planes, pixel * LANES, along * (fourth * fourth))
    return planes


@kernel
def _assemble(cells: np.ndarray, step: int, descriptors: np.ndarray) -> None:
    height, width, _ = cells.shape
    energy, rows = np.empty(height * width + LANES, np.float32), np.empty(width + LANES, np.float32)
    for pixel in range(height * width):
        total = np.float32(0.0)
        for at in range(pixel * LANES, (pixel + 1) * LANES):
            total += cells.flat[at] * cells.flat[at]
        energy[pixel] = total
    for row in range(descriptors.shape[0]):
        top = (row * step + step // 2) * width
        for x in range(0, width, LANES):
            sums = splat(np.float32(0.0))
            for cell in range(4):
                sums = sums + load(energy, top + cell * _CELL * width + x)
            store(rows, x, sums)
        for column in range(descriptors.shape[1]):
            x = column * step + step // 2
            length = np.sqrt(rows.flat[x] + rows.flat[x + _CELL] + rows.flat[x + 2 * _CELL] + rows.flat[x + 3 * _CELL])
            scale, at = np.float32(255.0) / (length + np.float32(0.01)), (row * descriptors.shape[1] + column) * SIZE
            for cell in range(16):
                values = load(cells, (top + cell // 4 * _CELL * width + x + cell % 4 * _CELL) * LANES)
                store(descriptors, at + cell * LANES, convert(values * scale, np.uint8))


@inlined
def _filtered(source: np.ndarray, at: int, stride: int, middle: int, last: int) -> Vec:
    """Return the (1, 3, 3, 1) mean of the four lines around 2 * middle + 1/2."""
    inner = average(load(source, at + 2 * middle * stride), load(source, at + min(2 * middle + 1, last) * stride))
    outer = average(
        load(source, at + max(2 * middle - 1, 0) * stride), load(source, at + min(2 * middle + 2, last) * stride)
    )
    return average(inner, average(inner, outer))


@kernel
def _halve(source: np.ndarray, line: np.ndarray, result: np.ndarray) -> None:
    height, width, _ = source.shape
    for y in range(result.shape[0]):
        for at in range(0, width * SIZE, 32):
            store(line, at, _filtered(source, at, width * SIZE, y, height - 1))
        for x in range(result.shape[1]):
            for at in range(0, SIZE, 32):
                store(result, (y * result.shape[1] + x) * SIZE + at, _filtered(line, at, SIZE, x, width - 1))
