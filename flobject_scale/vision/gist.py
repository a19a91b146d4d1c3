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
_COLOUR_ORIENTATIONS = (8, 8, 4)
# A filter is band-limited, so only a window of the spectrum around its peak is inverted. These are the windows'
# sides, by scale. Each is a multiple of 6, because a grid cell is a sixth of the padded picture.
_WINDOWS = (96, 60, 36, 24)


def gist(picture: np.ndarray, *, colour: bool = False) -> np.ndarray:
    """The gist of a picture of any shape, which is squeezed to 128 x 128.

    Args:
        picture: uint8, (height, width) or (height, width, 3) RGB.
        colour: in place of grey, take each of R, G and B at three scales, with 8, 8 and 4 orientations.

    Returns:
        (512,) float32, or (960,) in colour, ordered by channel, scale, orientation, grid row and grid column.
        A flat picture gives zeros.
    """
    picture = checked(picture)
    planes = np.atleast_3d(
        cv2.resize(picture if colour else grey(picture), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    )
    planes = np.broadcast_to(planes, (_SIDE, _SIDE, 3 if colour else 1)).astype(np.float32)
    orientations = _COLOUR_ORIENTATIONS if colour else (_ORIENTATIONS,) * len(_WINDOWS)
    spread = np.ptp(planes)
    if not spread:
        return np.zeros(planes.shape[2] * sum(orientations) * 16, np.float32)
    cells = []
    for plane in cv2.split((planes - planes.min()) * (255 / spread)):
        spectrum = np.pad(fft.fft2(_mirrored(_prefilter(plane), _MARGIN)), (0, _WINDOWS[0]), "wrap")
        for scale, count in enumerate(orientations):
            corners, filters, pool = _bank(scale, count)
            inside = slice(filters.shape[1] // 6, -filters.shape[1] // 6)  # the margins' energy is never used
            windows, side = np.empty_like(filters), filters.shape[1]
            for (y, x), gain, window in zip(corners, filters, windows, strict=True):
                np.multiply(spectrum[y : y + side, x : x + side], gain, out=window)
            rows = fft.ifft(windows, axis=1, overwrite_x=True)[:, inside]
            cells.append(pool @ np.abs(fft.ifft(rows, overwrite_x=True)[..., inside]) @ pool.T)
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
def _bank(scale: int, orientations: int) -> tuple[list[list[int]], np.ndarray, np.ndarray]:
    """Where a scale's windows start in the spectrum, the filters there, and the matrix that pools their output."""
    peak, window = 0.3 / 1.85**scale, _WINDOWS[scale if orientations == _ORIENTATIONS else scale - 1]
    turns = np.pi * np.arange(orientations)[:, None, None] / orientations
    offsets = np.arange(window) - window // 2
    x = (np.rint(peak * _PADDED * np.cos(turns)).astype(int) + offsets[None, :]) % _PADDED
    y = (np.rint(-peak * _PADDED * np.sin(turns)).astype(int) + offsets[:, None]) % _PADDED
    frequency = fft.fftfreq(_PADDED)[x] + 1j * fft.fftfreq(_PADDED)[y]
    angle = np.angle(frequency * np.exp(1j * turns)) * orientations / _ORIENTATIONS
    gain = np.exp(-3.5 * (np.abs(frequency) / peak - 1) ** 2 - 2 * np.pi * angle**2)
    gain[gain < 1e-6] = 0  # subnormal products are slow
    # A coarse sample stands for several pixels, so it is shifted to their middle.
    shift = np.exp(1j * np.pi * (_PADDED / window - 1) / _PADDED * np.add.outer(offsets, offsets))
    pool = np.repeat(np.eye(4, dtype=np.float32), window // 6, axis=1) * (6 / window)
    corners = np.column_stack([y[:, 0, 0], x[:, 0, 0]]).tolist()
    return corners, (gain * shift * (window / _PADDED) ** 2).astype(np.complex64), pool
