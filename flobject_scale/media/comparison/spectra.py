"""How much detail each of two aligned pictures has, by spatial frequency, whatever their sizes in pixels."""

import cv2
import numpy as np
from scipy.fft import dctn, idctn

from flobject_scale.media.comparison.measures import Spectra
from flobject_scale.vision.picture import Box

_BLOCK = 8
_MOST_ROWS, _MOST_COLUMNS = 1088, 1920  # of the smaller picture; beyond that, only its middle is measured
_FREQUENCIES = np.maximum(*np.mgrid[:_BLOCK, :_BLOCK]).ravel()
_BANDS = np.array([(low <= _FREQUENCIES) & (high > _FREQUENCIES) for low, high in ((1, 3), (3, 6), (6, 8))], np.float32)
_VISIBLE = 4.0  # the coefficient that counts as one bit


def spectra_of(pictures: tuple[np.ndarray, np.ndarray], boxes: tuple[Box, Box], is_left_out: np.ndarray) -> Spectra:
    """Measure two grey pictures inside the box of each that shows the same. `is_left_out` is a coarse mask of that."""
    areas = [picture.size * box.area for picture, box in zip(pictures, boxes, strict=True)]
    smaller = int(areas[1] < areas[0])
    window = _window(pictures[smaller].shape, boxes[smaller])
    parts = [box.inner(window).of(picture) for picture, box in zip(pictures, boxes, strict=True)]
    shape = min(len(part) for part in parts), min(part.shape[1] for part in parts)
    (first, first_beyond), (second, second_beyond) = (_low_passed(part, shape) for part in parts)

    blocks = np.stack([_block_transforms(first), _block_transforms(second)])
    grid = shape[1] // _BLOCK, shape[0] // _BLOCK
    if is_left_out.any() and 0 not in grid:
        mask = cv2.resize(is_left_out.astype(np.float32), (8 * is_left_out.shape[1], 8 * len(is_left_out)))
        blocks = blocks[:, cv2.resize(window.of(mask), grid, interpolation=cv2.INTER_AREA).ravel() == 0]
    squares = np.square(blocks)
    return Spectra(
        energy=squares.sum(axis=1, dtype=float) @ _BANDS.T,
        bits=np.log2(1 + squares / _VISIBLE**2).sum(axis=1, dtype=float) @ _BANDS.T,
        product=(blocks[0] * blocks[1]).sum(axis=0, dtype=float) @ _BANDS.T,
        beyond=np.array([first_beyond, second_beyond]),
        errors=_errors(blocks, squares),
    )


def _window(shape: tuple[int, ...], box: Box) -> Box:
    """Return the part of a picture's box to measure. It starts on the grid of the picture's own blocks."""
    bounds = []
    for span, most in zip(box.slices(shape), (_MOST_ROWS, _MOST_COLUMNS), strict=True):
        length = span.stop - span.start
        start = span.start + max(length - most, 0) // 2
        start += -start % _BLOCK if length > 4 * _BLOCK else 0
        bounds.append(((start - span.start) / length, (min(start + most, span.stop) - span.start) / length))
    (top, bottom), (left, right) = bounds
    return Box(left, top, right, bottom)


def _low_passed(picture: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, float]:
    """Return a picture at a size no larger, by an ideal filter, and the energy that this takes away."""
    values = picture.astype(np.float32)
    if np.subtract(picture.shape, shape).max() <= 1:
        return values[: shape[0], : shape[1]], 0.0
    spectrum = dctn(values, norm="ortho", overwrite_x=True) * np.float32(np.sqrt(shape[0] * shape[1] / picture.size))
    finer = np.square(spectrum[shape[0] :]).sum() + np.square(spectrum[: shape[0], shape[1] :]).sum()
    return idctn(spectrum[: shape[0], : shape[1]], norm="ortho"), float(finer)


def _block_transforms(picture: np.ndarray) -> np.ndarray:
    """Return the (blocks, 64) cosine transforms, row by row."""
    rows, columns = (side // _BLOCK for side in picture.shape)
    blocks = picture[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK).swapaxes(1, 2)
    return dctn(blocks, axes=(2, 3), norm="ortho").reshape(-1, _BLOCK**2)


def _errors(blocks: np.ndarray, squares: np.ndarray) -> np.ndarray:
    quarter = blocks.shape[1] // 4
    if not quarter:
        return np.zeros(2)
    errors = np.sqrt(np.square(blocks[0] - blocks[1])[:, _FREQUENCIES >= 2].mean(axis=1))
    order = np.argsort(squares.min(axis=0)[:, 1:].sum(axis=1))
    plain = order[quarter // 2 :][:quarter]  # the very plainest are bars, or clipped
    return np.array([np.median(errors[plain]), np.median(errors[order[-quarter:]])])
