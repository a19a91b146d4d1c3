"""Gist (Oliva and Torralba, 2001): Gabor energy at 4 scales and 8 orientations, averaged over a 4 x 4 grid."""

from functools import cache

import cv2
import numpy as np
from scipy import fft

from flobject_scale.vision.picture import checked, grey

DIMENSIONS = 512

_SIDE = 128
_MARGIN = 32
_PADDED = _SIDE + 2 * _MARGIN
_PREFILTER_MARGIN = 5
_ORIENTATIONS = 8
# A filter is band-limited, so only a window of the spectrum around its peak is inverted. These are the windows'
# sides, by scale. Each is a multiple of 6, because a grid cell is a sixth of the padded picture.
_WINDOWS = (96, 60, 36, 24)


def gist(picture: np.ndarray) -> np.ndarray:
    """The 512-d gist of a picture of any shape.

    Args:
        picture: uint8, (height, width) or (height, width, 3) RGB. It is squeezed to 128 x 128 in grey.

    Returns:
        (512,) float32, ordered by scale, orientation, grid row and grid column. A flat picture gives zeros.
    """
    small = cv2.resize(grey(checked(picture)), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    spread = np.ptp(small)
    if not spread:
        return np.zeros(DIMENSIONS, np.float32)
    whitened = _prefilter((small - small.min()) * (255 / spread))
    spectrum = fft.fft2(_mirrored(whitened, _MARGIN)).ravel()
    cells = []
    for indices, filters, pool in _bank():
        energy = np.abs(fft.ifft2(spectrum.take(indices) * filters, overwrite_x=True))
        cells.append(pool @ energy @ pool.T)
    return np.concatenate(cells, axis=None)


def scene_vectors(gists: np.ndarray) -> np.ndarray:
    """(n, 512) gists as points whose Euclidean distance ranks scenes better than that of the gists themselves.

    Roots tame strong edges, taking off half the mean over orientations favours structure over plain busyness, and
    neighbouring cells share a little, so that a small shift matters less.
    """
    roots = np.sqrt(gists, dtype=np.float32).reshape(-1, len(_WINDOWS), _ORIENTATIONS, 4, 4)
    roots -= 0.5 * roots.mean(axis=2, keepdims=True)
    for axis in (3, 4):
        roots = (4 * roots + roots.take([0, 0, 1, 2], axis) + roots.take([1, 2, 3, 3], axis)) / 6
    return roots.reshape(-1, DIMENSIONS)


def _mirrored(plane: np.ndarray, margin: int) -> np.ndarray:
    return cv2.copyMakeBorder(plane, margin, margin, margin, margin, cv2.BORDER_REFLECT)


def _prefilter(intensity: np.ndarray) -> np.ndarray:
    """Take out slow changes of brightness and of contrast."""
    blur = _low_pass()
    detail = _mirrored(np.log1p(intensity), _PREFILTER_MARGIN)
    detail -= blur @ detail @ blur
    detail /= 0.2 + np.sqrt(np.abs(blur @ np.square(detail) @ blur))
    return detail[_PREFILTER_MARGIN:-_PREFILTER_MARGIN, _PREFILTER_MARGIN:-_PREFILTER_MARGIN]


@cache
def _low_pass() -> np.ndarray:
    """A Gaussian that halves 4 cycles a picture, as a matrix: at this size two products beat two FFTs."""
    side = _SIDE + 2 * _PREFILTER_MARGIN
    taps = fft.ifft(np.exp(-(fft.fftfreq(side, 1 / side) ** 2) * np.log(2) / 16)).real
    return taps[np.subtract.outer(np.arange(side), np.arange(side))].astype(np.float32)


@cache
def _bank() -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each scale: where its windows lie in the flat spectrum, the filters there, and the matrix that pools."""
    bank = []
    turns = np.pi * np.arange(_ORIENTATIONS)[:, None, None] / _ORIENTATIONS
    for scale, window in enumerate(_WINDOWS):
        peak = 0.3 / 1.85**scale
        offsets = np.arange(window) - window // 2
        x = (np.rint(peak * _PADDED * np.cos(turns)).astype(int) + offsets[None, :] + _PADDED // 2) % _PADDED
        y = (np.rint(-peak * _PADDED * np.sin(turns)).astype(int) + offsets[:, None] + _PADDED // 2) % _PADDED
        x, y = x - _PADDED // 2, y - _PADDED // 2
        frequency = (x + 1j * y) / _PADDED
        angle = np.angle(frequency * np.exp(1j * turns))
        gain = np.exp(-3.5 * (np.abs(frequency) / peak - 1) ** 2 - 2 * np.pi * angle**2)
        gain[gain < 1e-6] = 0  # subnormal products are slow
        # A coarse sample stands for several pixels, so it is shifted to their middle.
        shift = np.exp(1j * np.pi * (_PADDED / window - 1) / _PADDED * np.add.outer(offsets, offsets))
        filters = (gain * shift * (window / _PADDED) ** 2).astype(np.complex64)
        pool = np.repeat(np.eye(6, dtype=np.float32)[1:5], window // 6, axis=1) * (6 / window)
        bank.append((y % _PADDED * _PADDED + x % _PADDED, filters, pool))
    return bank
