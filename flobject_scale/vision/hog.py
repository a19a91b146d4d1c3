"""Histograms of oriented gradients: one 32 px patch of 4 x 4 cells around each point of the grid."""

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import checked, grey

ORIENTATIONS = 9
_SPAN = 4
_NOISE = 2.0 * CELL * CELL  # a patch with less gradient than this stays short, and is not blown up to a unit vector


def hog(picture: np.ndarray) -> np.ndarray:
    """Return (height // 8, width // 8, 144) float32 descriptors of length 1 at most. The border is mirrored."""
    luma = grey(checked(picture))
    rows, columns = luma.shape[0] // CELL, luma.shape[1] // CELL
    margin = (_SPAN - 1) * CELL // 2
    padded = cv2.copyMakeBorder(luma, margin, margin, margin, margin, cv2.BORDER_REFLECT_101)
    padded = padded[: rows * CELL + 2 * margin, : columns * CELL + 2 * margin]
    dx, dy = (cv2.Sobel(padded, cv2.CV_32F, *axis, ksize=1) for axis in ((1, 0), (0, 1)))
    return _patches(_cell_histograms(*cv2.cartToPolar(dx, dy)))


@kernel
def _cell_histograms(magnitude: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Return each cell's histogram. A pixel splits its magnitude between the two nearest unsigned orientations."""
    rows, columns = magnitude.shape[0] // CELL, magnitude.shape[1] // CELL
    cells = np.zeros((rows, columns, ORIENTATIONS), np.float32)
    signed = np.empty((columns, 2 * ORIENTATIONS + 2), np.float32)
    for row in range(rows):
        signed.fill(0)
        for y in range(row * CELL, (row + 1) * CELL):
            for offset in range(CELL):
                for column in range(columns):  # innermost, so that successive additions do not wait for each other
                    x = np.uintp(column * CELL + offset)
                    position = angle[y, x] * np.float32(ORIENTATIONS / np.pi)
                    lower = np.uint32(position)
                    upper_share = magnitude[y, x] * (position - np.float32(lower))
                    signed[column, lower] += magnitude[y, x] - upper_share
                    signed[column, lower + np.uint32(1)] += upper_share
        for column in range(columns):
            for direction in range(signed.shape[1]):
                cells[row, column, direction % ORIENTATIONS] += signed[column, direction]
    return cells


@kernel
def _patches(cells: np.ndarray) -> np.ndarray:
    """Square roots of L1-normalised histograms, so that Euclidean distance is Hellinger's."""
    rows, columns, run = cells.shape[0] - _SPAN + 1, cells.shape[1] - _SPAN + 1, _SPAN * ORIENTATIONS
    mass, roots = cells.sum(axis=2), np.sqrt(cells).reshape(len(cells), -1)
    patches = np.empty((rows, columns, _SPAN * run), np.float32)
    for row, column in np.ndindex(rows, columns):
        scale = np.float32(1 / np.sqrt(mass[row : row + _SPAN, column : column + _SPAN].sum() + _NOISE))
        for line in range(_SPAN):
            source, target = roots[row + line, column * ORIENTATIONS :], patches[row, column, line * run :]
            for item in range(run):
                target[item] = source[item] * scale
    return patches
