"""How much detail each of two aligned pictures has, by spatial frequency, whatever their sizes in pixels."""

import cv2
import numpy as np
from scipy.fft import dctn, idctn

from flobject_scale.media.comparison.measures import Spectra
from flobject_scale.vision.picture import Box

_BLOCK = 8
# If the smaller picture is larger than this, only its middle is measured.
_MOST_ROWS = 1088
_MOST_COLUMNS = 1920
_MASK_ZOOM = 8
_LEAST_FINE_FREQUENCY = 2  # of a block's 0 to 7
# For each of a block's 64 coefficients, the higher of its two frequencies; and a (3, 64) mask of the bands.
_FREQUENCIES = np.maximum(*np.mgrid[:_BLOCK, :_BLOCK]).ravel()
_BANDS = np.array([(low <= _FREQUENCIES) & (high > _FREQUENCIES) for low, high in ((1, 3), (3, 6), (6, 8))], np.float32)
_VISIBLE = 4.0  # the coefficient that counts as one bit


def spectra_of(pictures: tuple[np.ndarray, np.ndarray], boxes: tuple[Box, Box], is_left_out: np.ndarray) -> Spectra:
    """Measure the detail of two grey pictures in three frequency bands, by cosine transforms of 8 x 8 blocks.

    `boxes` are the part of each that both show. `is_left_out` is a coarse mask over that part, of places to ignore.
    The larger picture is first brought down to the size of the smaller.
    """
    areas = [picture.size * box.area for picture, box in zip(pictures, boxes, strict=True)]
    smaller = int(areas[1] < areas[0])
    window = _window(pictures[smaller].shape, boxes[smaller])
    crops = [box.inner(window).of(picture) for picture, box in zip(pictures, boxes, strict=True)]
    height = min(crop.shape[0] for crop in crops)
    width = min(crop.shape[1] for crop in crops)
    first, first_beyond = _low_passed(crops[0], (height, width))
    second, second_beyond = _low_passed(crops[1], (height, width))

    blocks = np.stack([_block_transforms(first), _block_transforms(second)])
    grid = width // _BLOCK, height // _BLOCK
    if is_left_out.any() and 0 not in grid:
        # The mask is enlarged first, so that the window can be cut from it finely.
        mask_size = _MASK_ZOOM * is_left_out.shape[1], _MASK_ZOOM * len(is_left_out)
        mask = cv2.resize(is_left_out.astype(np.float32), mask_size)
        is_measured = cv2.resize(window.of(mask), grid, interpolation=cv2.INTER_AREA).ravel() == 0
        blocks = blocks[:, is_measured]
    squares = np.square(blocks)
    return Spectra(
        energy=squares.sum(axis=1, dtype=float) @ _BANDS.T,
        bits=np.log2(1 + squares / _VISIBLE**2).sum(axis=1, dtype=float) @ _BANDS.T,
        product=(blocks[0] * blocks[1]).sum(axis=0, dtype=float) @ _BANDS.T,
        beyond=np.array([first_beyond, second_beyond]),
        errors=_plain_and_busy_errors(blocks, squares),
    )


def _window(shape: tuple[int, ...], box: Box) -> Box:
    """Return the part of `box` to measure in a picture of that shape, as fractions of the box.

    It is the middle, at most about 1080p in size, and starts on the picture's 8-pixel grid, as a codec's blocks do.
    """
    rows, columns = box.slices(shape)
    top, bottom = _middle_on_grid(rows, _MOST_ROWS)
    left, right = _middle_on_grid(columns, _MOST_COLUMNS)
    return Box(left, top, right, bottom)


def _middle_on_grid(span: slice, most: int) -> tuple[float, float]:
    """Return the start and stop of the middle `most` pixels of a span, as fractions of it, starting on a block."""
    length = span.stop - span.start
    start = span.start + max(length - most, 0) // 2
    if length > 4 * _BLOCK:  # a shorter span has no pixels to spare
        start += -start % _BLOCK  # up to the next multiple
    stop = min(start + most, span.stop)
    return (start - span.start) / length, (stop - span.start) / length


def _low_passed(picture: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, float]:
    """Shrink a picture to (height, width) by cutting off its cosine spectrum. Return it, and the energy cut off."""
    values = picture.astype(np.float32)
    if np.subtract(picture.shape, shape).max() <= 1:  # the sizes differ only by rounding
        return values[: shape[0], : shape[1]], 0.0
    # The factor keeps the brightness the same at the smaller size.
    spectrum = dctn(values, norm="ortho", overwrite_x=True) * np.float32(np.sqrt(shape[0] * shape[1] / picture.size))
    finer = np.square(spectrum[shape[0] :]).sum() + np.square(spectrum[: shape[0], shape[1] :]).sum()
    return idctn(spectrum[: shape[0], : shape[1]], norm="ortho"), float(finer)


def _block_transforms(picture: np.ndarray) -> np.ndarray:
    """Return the cosine transform of each whole 8 x 8 block, row by row, as (blocks, 64)."""
    rows, columns = (side // _BLOCK for side in picture.shape)
    blocks = picture[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK).swapaxes(1, 2)
    return dctn(blocks, axes=(2, 3), norm="ortho").reshape(-1, _BLOCK**2)


def _plain_and_busy_errors(blocks: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the median RMS difference of two pictures' fine detail in their plain blocks, and in their busy ones.

    `blocks` is (2, blocks, 64) cosine coefficients, and `squares` their squares. Added noise makes the two results
    alike, while compression errs more in busy blocks.
    """
    quarter = blocks.shape[1] // 4
    if not quarter:
        return np.zeros(2)
    errors = np.sqrt(np.square(blocks[0] - blocks[1])[:, _FREQUENCIES >= _LEAST_FINE_FREQUENCY].mean(axis=1))
    by_detail = np.argsort(squares.min(axis=0)[:, 1:].sum(axis=1))
    plain = by_detail[quarter // 2 :][:quarter]  # without the plainest eighth, which may be black bars or clipped
    busy = by_detail[-quarter:]
    return np.array([np.median(errors[plain]), np.median(errors[busy])])
