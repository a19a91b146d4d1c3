"""Histograms of oriented gradients: one 32 px patch of 4 x 4 cells around each point of the grid."""

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, load, store
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import checked, grey

ORIENTATIONS = 9
_SPAN = 4
# OpenCV's polynomial for the arctangent, in bins. Stored vocabularies were learnt with its errors.
_ARCTAN = tuple(np.float32(term * ORIENTATIONS / np.pi) for term in (0.99978784, -0.3258084, 0.15557865, -0.04432656))
_NOISE = 2.0 * CELL * CELL  # a patch with less gradient than this stays short, and is not blown up to a unit vector


def hog(picture: np.ndarray, spare: int = 0) -> np.ndarray:
    """Return (height // 8, width // 8, 144) float32 descriptors of length 1 at most. The border is mirrored.

    Each is followed by `spare` values that the caller fills in.
    """
    luma = grey(checked(picture))
    rows, columns = luma.shape[0] // CELL, luma.shape[1] // CELL
    margin = (_SPAN - 1) * CELL // 2
    padded = cv2.copyMakeBorder(luma, margin, margin, margin, margin, cv2.BORDER_REFLECT_101)
    padded = padded[: rows * CELL + 2 * margin, : columns * CELL + 2 * margin]
    return _patches(_cell_histograms(cv2.copyMakeBorder(padded, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)), spare)


@inlined
def _direction(dx: np.float32, dy: np.float32) -> np.float32:
    """Return a gradient's angle in bins, from 0 to twice `ORIENTATIONS`."""
    ratio = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), np.float32(1))
    square, half = ratio * ratio, np.float32(ORIENTATIONS)
    angle = ratio * (_ARCTAN[0] + square * (_ARCTAN[1] + square * (_ARCTAN[2] + square * _ARCTAN[3])))
    angle = angle if abs(dx) >= abs(dy) else np.float32(ORIENTATIONS / 2) - angle
    angle = half - angle if dx < 0 else angle
    return half + half - angle if dy < 0 else angle


@kernel
def _cell_histograms(luma: np.ndarray) -> np.ndarray:
    """Return each cell's histogram. A pixel splits its magnitude between the two nearest unsigned orientations.

    The luma has a margin of one.
    """
    rows, columns = (luma.shape[0] - 2) // CELL, (luma.shape[1] - 2) // CELL
    bins, shares = np.empty(columns * CELL, np.int32), np.empty((2, columns * CELL), np.float32)
    cells = np.zeros((rows, columns, ORIENTATIONS), np.float32)
    signed = np.empty((columns, 2 * ORIENTATIONS + 2), np.float32)
    for row in range(rows):
        signed.fill(0)
        for y in range(row * CELL, (row + 1) * CELL):
            above, line, below = luma[y], luma[y + 1], luma[y + 2]
            for x in range(len(bins)):
                dx = np.float32(line[x + 2]) - np.float32(line[x])
                dy = np.float32(below[x + 1]) - np.float32(above[x + 1])
                magnitude, position = np.sqrt(dx * dx + dy * dy), _direction(dx, dy)
                upper_share = magnitude * (position - np.floor(position))
                bins[x], shares[0, x], shares[1, x] = np.int32(position), magnitude - upper_share, upper_share
            for offset in range(CELL):
                for column in range(columns):  # innermost, so that successive additions do not wait for each other
                    at = np.uintp(column * CELL + offset)
                    lower = np.uint32(bins[at])
                    signed[column, lower] += shares[0, at]
                    signed[column, lower + np.uint32(1)] += shares[1, at]
        for column in range(columns):
            for direction in range(signed.shape[1]):
                cells[row, column, direction % ORIENTATIONS] += signed[column, direction]
    return cells


@kernel
def _patches(cells: np.ndarray, spare: int) -> np.ndarray:
    """Square roots of L1-normalised histograms, so that Euclidean distance is Hellinger's."""
    rows, columns, run = cells.shape[0] - _SPAN + 1, cells.shape[1] - _SPAN + 1, _SPAN * ORIENTATIONS
    mass, roots = cells.sum(axis=2), np.sqrt(cells).reshape(len(cells), -1)
    size = _SPAN * run + spare
    patches = np.empty((rows, columns, size), np.float32)
    for row, column in np.ndindex(rows, columns):
        total = np.float32(0)
        for line, item in np.ndindex(_SPAN, _SPAN):
            total += mass[row + line, column + item]
        scale = np.float32(1 / np.sqrt(total + _NOISE))
        for line in range(_SPAN):
            source, target = (row + line) * roots.shape[1] + column * ORIENTATIONS, (row * columns + column) * size
            for item in (0, LANES, 2 * LANES, 3 * LANES, run - LANES):
                store(patches, target + line * run + item, load(roots, source + item) * scale)
    return patches
