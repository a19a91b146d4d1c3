"""Where two aligned grey pictures show different things, as against one thing more or less well."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, resized, working_size

CELL = 6  # pixels a side
SOME_TEXTURE = 0.003  # the share of a frame that shows that it has footage outside a box

_TEXTURE_SIDE = 256
_TEXTURE = 4  # grey levels off the local mean
_MARGIN = 0.012  # of a picture; a box is not known more exactly
_QUANTILES = np.linspace(0.002, 0.998, 64)
_SAME_TONE = 3  # grey levels
_FAINT = 8.0  # grey levels of contrast, which even a plain cell is taken to have
_UNRELATED = 0.9  # the ratio of error to contrast that unrelated cells exceed


class Tolerance(NamedTuple):
    """What a cell's error must exceed to be a difference."""

    error: float  # grey levels
    ratio: float  # to the cell's contrast
    outlier: float  # times the ratio that is usual in the picture
    contrast: float = 0  # the share of the cell's contrast that the other picture must have, or else it is just blurred
    noise: float = 0  # times the error that is usual in the picture


def matched_tones(first: np.ndarray, second: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Match the histograms of two grey pictures.

    Returns a (256,) uint8 look-up table for each, and the median distance of their quantiles in grey levels.
    The picture that has more of its pixels at one level is left as it is, since clipping cannot be undone.
    """
    levels = np.arange(256)
    quantiles = [_quantiles(first), _quantiles(second)]
    gaps = np.abs(quantiles[0] - quantiles[1])
    curves = [levels, levels]
    if np.quantile(gaps, 0.75) > _SAME_TONE:  # unless a quarter of the quantiles differ, neither picture is changed
        adjusted = 1 if _entropy(quantiles[1]) > _entropy(quantiles[0]) else 0
        reference = 1 - adjusted
        curves[adjusted] = levels + np.interp(levels, quantiles[adjusted], quantiles[reference] - quantiles[adjusted])
    return [np.rint(curve).clip(0, 255).astype(np.uint8) for curve in curves], float(np.median(gaps))


def _quantiles(pictures: np.ndarray) -> np.ndarray:
    """Return the grey level at each of the 64 `_QUANTILES` of uint8 pixels, interpolated between whole levels."""
    cumulative = np.cumsum(np.bincount(pictures.ravel(), minlength=256) + 1e-6)
    return np.interp(_QUANTILES, cumulative / cumulative[-1], np.arange(256) + 0.5)


def _entropy(quantiles: np.ndarray) -> float:
    """Estimate a histogram's entropy, up to a scale and an offset, from the spacing of its quantiles."""
    return np.log(np.diff(quantiles) + 1e-3).sum()


def shrunk(luma: np.ndarray, side: int) -> np.ndarray:
    """Shrink a grey picture, if need be, so that its short side is at most `side` pixels."""
    height, width = luma.shape
    return resized(luma, *working_size(width, height, min(width, height, side)))


def cell_means(values: np.ndarray) -> np.ndarray:
    """Average a plane over cells of about 6 px, to (height // 6, width // 6)."""
    rows, columns = (max(side // CELL, 1) for side in values.shape)
    return cv2.resize(values, (columns, rows), interpolation=cv2.INTER_AREA)


def differing_cells(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return a (height // 6, width // 6) mask of the cells in which two aligned grey pictures show different things.

    Those are the cells whose error, for their contrast, is an outlier in the picture. Compression and scaling err
    everywhere, and more where there is contrast. A thing that only one picture has errs in one place.
    """
    first, second = (cv2.GaussianBlur(picture.astype(np.float32), (3, 3), 0.8) for picture in (first, second))
    errors = np.sqrt(cell_means(np.square(first - second)))
    lesser_contrasts, greater_contrasts = np.sort([_cell_contrasts(first), _cell_contrasts(second)], axis=0)
    ratios = errors / (greater_contrasts + _FAINT)

    # The usual ratio is taken from the cells with at least half of the contrast-weighted mean contrast.
    is_textured = greater_contrasts >= np.average(greater_contrasts, weights=greater_contrasts + 1e-6) / 2 - 1e-6
    usual_ratio = float(np.median(ratios[is_textured]))
    least_ratio = max(tolerance.ratio, min(tolerance.outlier * usual_ratio, _UNRELATED))
    least_error = max(tolerance.error, tolerance.noise * float(np.median(errors)))
    both_have_contrast = lesser_contrasts >= tolerance.contrast * greater_contrasts  # or else one is just more blurred
    return (errors > least_error) & (ratios > least_ratio) & both_have_contrast


def _cell_contrasts(luma: np.ndarray) -> np.ndarray:
    """Return the standard deviation of a float32 plane within each cell."""
    variances = cell_means(np.square(luma)) - np.square(cell_means(luma))
    return np.sqrt(variances.clip(0))


def outside(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Return a (height, width) mask of the pixels that lie outside a box by more than a small margin."""
    is_outside = np.ones(shape[:2], bool)
    wider = np.add(box, (-_MARGIN, -_MARGIN, _MARGIN, _MARGIN)).clip(0, 1)
    is_outside[Box(*wider).slices(shape)] = False
    return is_outside


def textured_share_outside(luma: np.ndarray, box: Box) -> float:
    """Return the share of a picture that lies outside a box and has fine texture, which borders and blur lack."""
    small = shrunk(luma, _TEXTURE_SIDE)
    is_textured = cv2.absdiff(small, cv2.blur(small, (3, 3))) >= _TEXTURE
    return float(np.mean(is_textured & outside(box, small.shape)))
