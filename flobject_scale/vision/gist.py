"""Gist (Oliva and Torralba, 2001): Gabor energy at 4 scales and 8 orientations, averaged over a 4 x 4 grid."""

from functools import cache
from typing import NamedTuple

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
_COLOUR_ORIENTATIONS = (8, 8, 4)
# A filter is band-limited, so only a window of the spectrum around its peak is inverted. These are the windows'
# sides, by scale. Each is a multiple of 6, because a grid cell is a sixth of the padded picture.
_WINDOWS = (96, 60, 36, 24)
# The constants of the authors' own code.
_FINEST_PEAK = 0.3  # cycles a pixel
_SCALE_RATIO = 1.85  # between the peaks of successive scales
_RADIAL_SHARPNESS = 3.5
_LEAST_CONTRAST = 0.2  # keeps a flat region's noise from being scaled up


class _FilterBank(NamedTuple):
    """One scale's Gabor filters, each on a square window of the spectrum."""

    corners: list[list[int]]  # the y and x at which each orientation's window starts
    gains: np.ndarray  # (orientations, side, side) complex64
    pooling: np.ndarray  # (4, side * 2 / 3): averages an axis of a response over the grid's four cells


def gist(picture: np.ndarray, *, colour: bool = False) -> np.ndarray:
    """Return the gist of a picture of any shape, which is squeezed to 128 x 128.

    Args:
        picture: uint8, (height, width) or (height, width, 3) RGB.
        colour: in place of grey, take each of R, G and B at three scales, with 8, 8 and 4 orientations.

    Returns:
        (512,) float32, or (960,) in colour, ordered by channel, scale, orientation, grid row and grid column.
        A flat picture gives zeros.
    """
    picture = checked(picture)
    square = cv2.resize(picture if colour else grey(picture), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    channels = 3 if colour else 1
    planes = np.broadcast_to(np.atleast_3d(square), (_SIDE, _SIDE, channels)).astype(np.float32)
    orientations = _COLOUR_ORIENTATIONS if colour else (_ORIENTATIONS,) * len(_WINDOWS)
    spread = np.ptp(planes)
    if not spread:
        return np.zeros(channels * sum(orientations) * 16, np.float32)
    cells = []
    for plane in cv2.split((planes - planes.min()) * (255 / spread)):
        spectrum = fft.fft2(_mirror_padded(_prefilter(plane), _MARGIN))
        spectrum = np.pad(spectrum, (0, _WINDOWS[0]), "wrap")  # so that every window is one slice
        for scale, count in enumerate(orientations):
            cells.append(_gabor_energy(spectrum, _filter_bank(scale, count)))
    return np.concatenate(cells, axis=None)


def _gabor_energy(spectrum: np.ndarray, bank: _FilterBank) -> np.ndarray:
    """Apply one scale's filters to a picture's spectrum, and return their mean magnitudes, (orientations, 4, 4).

    Each filter covers only a small window of the spectrum, so only that window goes through the inverse FFT.
    """
    side = bank.gains.shape[1]
    windows = np.empty_like(bank.gains)
    for (y, x), gain, window in zip(bank.corners, bank.gains, windows, strict=True):
        np.multiply(spectrum[y : y + side, x : x + side], gain, out=window)
    inside = slice(side // 6, -side // 6)  # a sixth at each end is the picture's padding
    rows = fft.ifft(windows, axis=1, overwrite_x=True)[:, inside]
    responses = fft.ifft(rows, overwrite_x=True)[..., inside]
    return bank.pooling @ np.abs(responses) @ bank.pooling.T


def scene_vectors(gists: np.ndarray) -> np.ndarray:
    """Turn (n, 512) gists into points whose Euclidean distance ranks scenes better than that of the gists themselves.

    Square roots keep strong edges from dominating. Taking off half the mean over orientations makes the direction of
    edges count for more than their amount. Blurring the 4 x 4 grid makes a small shift matter less.
    """
    roots = np.sqrt(gists, dtype=np.float32).reshape(-1, len(_WINDOWS), _ORIENTATIONS, 4, 4)
    roots -= 0.5 * roots.mean(axis=2, keepdims=True)
    for axis in (3, 4):  # smooth the grid by (1, 4, 1) / 6, down and across
        roots = (4 * roots + roots.take([0, 0, 1, 2], axis) + roots.take([1, 2, 3, 3], axis)) / 6
    return roots.reshape(-1, DIMENSIONS)


def _mirror_padded(plane: np.ndarray, margin: int) -> np.ndarray:
    return cv2.copyMakeBorder(plane, margin, margin, margin, margin, cv2.BORDER_REFLECT)


def _prefilter(intensity: np.ndarray) -> np.ndarray:
    """Take the log of a (128, 128) plane, and remove slow changes of brightness and then of contrast."""
    blur = _low_pass()
    detail = _mirror_padded(np.log1p(intensity), _PREFILTER_MARGIN)
    # Multiplying by the matrix on both sides blurs down and across.
    detail -= blur @ detail @ blur
    detail /= _LEAST_CONTRAST + np.sqrt(np.abs(blur @ np.square(detail) @ blur))
    return detail[_PREFILTER_MARGIN:-_PREFILTER_MARGIN, _PREFILTER_MARGIN:-_PREFILTER_MARGIN]


@cache
def _low_pass() -> np.ndarray:
    """Return a circulant matrix that blurs one axis, by a Gaussian whose gain is a half at 4 cycles a picture.

    At this size, two matrix products are faster than two FFTs.
    """
    side = _SIDE + 2 * _PREFILTER_MARGIN
    taps = fft.ifft(np.exp(-(fft.fftfreq(side, 1 / side) ** 2) * np.log(2) / 16)).real
    return taps[np.subtract.outer(np.arange(side), np.arange(side))].astype(np.float32)


@cache
def _filter_bank(scale: int, orientations: int) -> _FilterBank:
    """Build the Gabor filters of one scale, 0 being the finest, in the frequency domain.

    A filter passes only a narrow band, so it is kept as a small square window of the spectrum around its peak. The
    inverse FFT of that window is the filter's response on a coarser grid, of `side` samples a side.
    """
    peak = _FINEST_PEAK / _SCALE_RATIO**scale  # cycles a pixel
    side = _WINDOWS[scale if orientations == _ORIENTATIONS else scale - 1]  # fewer filters are each wider
    angles = np.pi * np.arange(orientations)[:, None, None] / orientations
    # The spectrum's indices in a window around each filter's peak.
    offsets = np.arange(side) - side // 2
    x = (np.rint(peak * _PADDED * np.cos(angles)).astype(int) + offsets[None, :]) % _PADDED
    y = (np.rint(-peak * _PADDED * np.sin(angles)).astype(int) + offsets[:, None]) % _PADDED
    corners = np.column_stack([y[:, 0, 0], x[:, 0, 0]]).tolist()

    # The gain is Gaussian in both the distance and the angle from the peak.
    frequency = fft.fftfreq(_PADDED)[x] + 1j * fft.fftfreq(_PADDED)[y]
    off_angle = np.angle(frequency * np.exp(1j * angles)) * orientations / _ORIENTATIONS
    gain = np.exp(-_RADIAL_SHARPNESS * (np.abs(frequency) / peak - 1) ** 2 - 2 * np.pi * off_angle**2)
    gain[gain < 1e-6] = 0  # subnormal products are slow
    # A coarse sample stands for several pixels, so it is shifted to their middle.
    shift = np.exp(1j * np.pi * (_PADDED / side - 1) / _PADDED * np.add.outer(offsets, offsets))
    # This averages an axis over the gist's four cells. Each is a sixth of the side, and the margins take the rest.
    pooling = np.repeat(np.eye(4, dtype=np.float32), side // 6, axis=1) * (6 / side)
    return _FilterBank(corners, (gain * shift * (side / _PADDED) ** 2).astype(np.complex64), pooling)
