"""Histograms of oriented gradients: one 32 px patch of 4 x 4 cells around each point of the grid."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import checked, grey

ORIENTATIONS = 9
_SPAN = 4  # cells to a side of a patch
_SIZE = _SPAN * _SPAN * ORIENTATIONS
# OpenCV's polynomial for the arctangent, in bins. Stored vocabularies were learnt with its errors.
_ARCTAN = tuple(np.float32(term * ORIENTATIONS / np.pi) for term in (0.99978784, -0.3258084, 0.15557865, -0.04432656))
_NOISE = 2.0 * CELL * CELL  # a patch with less gradient than this stays short, and is not blown up to a unit vector


def hog(picture: np.ndarray, spare: int = 0) -> np.ndarray:
    """Return (height // 8, width // 8, 144) float32 descriptors of length 1 at most. The border is mirrored.

    Each is followed by `spare` values that the caller fills in.
    """
    luma = grey(checked(picture))
    rows = luma.shape[0] // CELL
    columns = luma.shape[1] // CELL
    margin = (_SPAN - 1) * CELL // 2  # centres each patch on its cell
    padded = cv2.copyMakeBorder(luma, margin, margin, margin, margin, cv2.BORDER_REFLECT_101)
    padded = padded[: rows * CELL + 2 * margin, : columns * CELL + 2 * margin]
    histograms = _cell_histograms(cv2.copyMakeBorder(padded, 1, 1, 1, 1, cv2.BORDER_REFLECT_101))
    descriptors = np.empty((rows, columns, _SIZE + spare), np.float32)
    if descriptors.size:
        _fill_patches(histograms, descriptors[..., :_SIZE])
    return descriptors


def _fill_patches(histograms: np.ndarray, patches: np.ndarray) -> None:
    """Fill (rows, columns, 144) `patches` with each 4 x 4 window of the (rows + 3, columns + 3, 9) cell histograms.

    A patch is L1-normalised and then square-rooted, so that Euclidean distance between patches is Hellinger's.
    """
    rows, columns, _ = patches.shape
    # The sums are taken in a fixed order, so that stored words do not depend on how numpy vectorises.
    cell_sums = np.zeros(histograms.shape[:2], np.float32)
    for orientation in range(ORIENTATIONS):
        cell_sums += histograms[..., orientation]
    patch_sums = np.zeros((rows, columns), np.float32)
    for y, x in np.ndindex(_SPAN, _SPAN):
        patch_sums += cell_sums[y : y + rows, x : x + columns]
    scales = (1 / np.sqrt(patch_sums.astype(np.float64) + _NOISE)).astype(np.float32)
    windows = sliding_window_view(np.sqrt(histograms), (_SPAN, _SPAN, ORIENTATIONS))
    np.multiply(windows, scales.reshape(rows, columns, 1, 1, 1, 1), out=patches.reshape(windows.shape, copy=False))


@inlined
def _direction(dx: np.float32, dy: np.float32) -> np.float32:
    """Return atan2(dy, dx) of a gradient in histogram bins: a whole turn runs from 0 to twice `ORIENTATIONS`."""
    half_turn = np.float32(ORIENTATIONS)
    quarter_turn = np.float32(ORIENTATIONS / 2)
    # The polynomial covers the first eighth of a turn, and reflections give the rest.
    ratio = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), np.float32(1))
    square = ratio * ratio
    angle = ratio * (_ARCTAN[0] + square * (_ARCTAN[1] + square * (_ARCTAN[2] + square * _ARCTAN[3])))
    angle = angle if abs(dx) >= abs(dy) else quarter_turn - angle
    angle = half_turn - angle if dx < 0 else angle
    return half_turn + half_turn - angle if dy < 0 else angle


@kernel
def _cell_histograms(luma: np.ndarray) -> np.ndarray:
    """Return a histogram of gradient orientations for each 8 px cell, (rows, columns, 9) float32.

    `luma` is uint8, with a margin of one pixel. A pixel splits its magnitude between the two nearest orientations.
    """
    rows = (luma.shape[0] - 2) // CELL
    columns = (luma.shape[1] - 2) // CELL
    histograms = np.zeros((rows, columns, ORIENTATIONS), np.float32)
    # For one line of pixels: the lower of each one's two bins, and what it adds to each of them.
    lower_bins = np.empty(columns * CELL, np.int32)
    shares = np.empty((2, columns * CELL), np.float32)
    # For one row of cells: bins over a whole turn, with two more so that none has to wrap.
    signed = np.empty((columns, 2 * ORIENTATIONS + 2), np.float32)
    for row in range(rows):
        signed.fill(0)
        for y in range(row * CELL, (row + 1) * CELL):
            above, line, below = luma[y], luma[y + 1], luma[y + 2]
            for x in range(len(lower_bins)):
                dx = np.float32(line[x + 2]) - np.float32(line[x])
                dy = np.float32(below[x + 1]) - np.float32(above[x + 1])
                magnitude = np.sqrt(dx * dx + dy * dy)
                position = _direction(dx, dy)
                upper_share = magnitude * (position - np.floor(position))
                lower_bins[x] = np.int32(position)
                shares[0, x] = magnitude - upper_share
                shares[1, x] = upper_share
            for offset in range(CELL):
                for column in range(columns):  # innermost, so that successive additions do not wait for each other
                    at = np.uintp(column * CELL + offset)  # an unsigned index needs no test for being negative
                    lower = np.uint32(lower_bins[at])
                    signed[column, lower] += shares[0, at]
                    signed[column, lower + np.uint32(1)] += shares[1, at]
        for column in range(columns):  # opposite directions are one orientation
            for direction in range(signed.shape[1]):
                histograms[row, column, direction % ORIENTATIONS] += signed[column, direction]
    return histograms
