"""Dense SIFT: 128 bytes at every pixel, from 4 x 4 cells of 3 px and 8 directions."""

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, average, convert, load, splat, store, where
from flobject_scale.vision.picture import checked

SIZE = 128
_CELL = 3  # pixels a side
_BEFORE, _AFTER = 4, 5  # cells are centred at -4, -1, 2 and 5
_DERIVATIVE = np.array([-1, 0, 1], np.float32) / (2 * 255)
_POOL = np.array([0.25, 1, 1, 1, 0.25], np.float32)
_ANGLES = np.arange(LANES) * np.pi / 4
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)], np.float32)
_VECTOR_BYTES = 32


def dense_sift(picture: np.ndarray, *, step: int = 1) -> np.ndarray:
    """Compute (height, width, 128) uint8 SIFT descriptors of length 255, or shorter where the picture is flat.

    Args:
        picture: uint8, (height, width) or (height, width, 3). Each pixel's gradient is that of its strongest channel.
        step: keep only the middle pixel of each square of this side.
    """
    picture = np.ascontiguousarray(checked(picture))
    identity = np.ones(1, np.float32)
    dx = cv2.sepFilter2D(picture, cv2.CV_32F, _DERIVATIVE, identity, borderType=cv2.BORDER_REPLICATE)
    dy = cv2.sepFilter2D(picture, cv2.CV_32F, identity, _DERIVATIVE, borderType=cv2.BORDER_REPLICATE)
    planes = _direction_planes(np.atleast_3d(dx), np.atleast_3d(dy), _DIRECTIONS)
    cells = cv2.sepFilter2D(planes, -1, _POOL, _POOL, borderType=cv2.BORDER_REPLICATE)  # one around each pixel
    cells = cv2.copyMakeBorder(cells, _BEFORE, _AFTER, _BEFORE, _AFTER, cv2.BORDER_REPLICATE)
    descriptors = np.empty((picture.shape[0] // step, picture.shape[1] // step, SIZE), np.uint8)
    _assemble(cells, step, descriptors)
    return descriptors


def halved(descriptors: np.ndarray) -> np.ndarray:
    """Shrink (height, width, 128) descriptors to half size, rounded up, after filtering by (1, 3, 3, 1) each way."""
    height, width, _ = descriptors.shape
    result = np.empty(((height + 1) // 2, (width + 1) // 2, SIZE), np.uint8)
    _halve(descriptors, np.empty((width, SIZE), np.uint8), result)
    return result


@kernel
def _direction_planes(dx: np.ndarray, dy: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Spread each pixel's gradient over eight directions, as (height, width, 8) float32.

    A direction gets magnitude * max(cos(angle between them), 0) ** 9. `dx` and `dy` are (height, width, channels), and
    the strongest channel counts. `directions` is (2, 8): their cosines and sines.
    """
    height, width, channels = dx.shape
    planes = np.empty((height, width, LANES), np.float32)
    cosines, sines = load(directions, 0), load(directions, LANES)
    for pixel in range(height * width):
        x = y = strongest = np.float32(0.0)  # the gradient, and its squared magnitude
        for at in range(pixel * channels, (pixel + 1) * channels):
            square = dx.flat[at] * dx.flat[at] + dy.flat[at] * dy.flat[at]
            x = dx.flat[at] if square > strongest else x
            y = dy.flat[at] if square > strongest else y
            strongest = max(square, strongest)
        along = cosines * x + sines * y  # magnitude * cosine
        along = where(along > 1e-6, along, 0.0)  # the floors keep subnormal numbers out
        cosine_2 = along * along * (np.float32(1.0) / (strongest + np.float32(1e-12)))
        cosine_4 = where(cosine_2 > 1e-3, cosine_2 * cosine_2, 0.0)
        store(planes, pixel * LANES, along * (cosine_4 * cosine_4))
    return planes


@kernel
def _assemble(cells: np.ndarray, step: int, descriptors: np.ndarray) -> None:
    """Fill (rows, columns, 128) uint8 `descriptors`: join 4 x 4 histograms, 3 px apart, and scale them to length 255.

    `cells` is (height + 9, width + 9, 8) float32, the histogram around each pixel of the padded picture.
    One descriptor is made for the middle of each square of `step` pixels.
    """
    height, width, _ = cells.shape
    # A descriptor's squared length is the sum of its cells' own: first down four cells, and then across four.
    squares = np.empty(height * width + LANES, np.float32)
    column_sums = np.empty(width + LANES, np.float32)
    for pixel in range(height * width):
        total = np.float32(0.0)
        for at in range(pixel * LANES, (pixel + 1) * LANES):
            total += cells.flat[at] * cells.flat[at]
        squares[pixel] = total
    for row in range(descriptors.shape[0]):
        line_start = (row * step + step // 2) * width
        for x in range(0, width, LANES):
            sums = splat(np.float32(0.0))
            for down in range(4):
                sums = sums + load(squares, line_start + down * _CELL * width + x)
            store(column_sums, x, sums)
        for column in range(descriptors.shape[1]):
            x = column * step + step // 2
            square = column_sums.flat[x]
            for across in range(1, 4):
                square += column_sums.flat[x + across * _CELL]
            scale = np.float32(255.0) / (np.sqrt(square) + np.float32(0.01))
            at = (row * descriptors.shape[1] + column) * SIZE
            for cell in range(16):
                pixel = line_start + cell // 4 * _CELL * width + x + cell % 4 * _CELL
                store(descriptors, at + cell * LANES, convert(load(cells, pixel * LANES) * scale, np.uint8))


@inlined
def _filtered(source: np.ndarray, at: int, stride: int, index: int, last: int) -> Vec:
    """Return 32 bytes of line `index` of a halved array: the (1, 3, 3, 1) / 8 mean of four lines of the source.

    The source's lines start `stride` bytes apart, from the flat offset `at`. Beyond line 0 and `last`, those repeat.
    """
    first = load(source, at + max(2 * index - 1, 0) * stride)
    second = load(source, at + 2 * index * stride)
    third = load(source, at + min(2 * index + 1, last) * stride)
    fourth = load(source, at + min(2 * index + 2, last) * stride)
    inner = average(second, third)
    return average(inner, average(inner, average(first, fourth)))


@kernel
def _halve(source: np.ndarray, line: np.ndarray, result: np.ndarray) -> None:
    """Fill `result` with (height, width, 128) descriptors at half size. `line` is (width, 128) of working space."""
    height, width, _ = source.shape
    for y in range(result.shape[0]):
        for at in range(0, width * SIZE, _VECTOR_BYTES):  # filter down the columns
            store(line, at, _filtered(source, at, width * SIZE, y, height - 1))
        for x in range(result.shape[1]):  # and then along that line
            for at in range(0, SIZE, _VECTOR_BYTES):
                store(result, (y * result.shape[1] + x) * SIZE + at, _filtered(line, at, SIZE, x, width - 1))
