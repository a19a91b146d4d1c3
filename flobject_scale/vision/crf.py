"""A binary dense CRF (Krähenbühl and Koltun, 2011), whose messages pass through a coarse bilateral grid."""

import cv2
import numpy as np

from flobject_scale.vision import CELL

_COLOURS = 32  # the grid's third axis is the picture's own palette
_LAB_WEIGHTS = np.array([0.6, 1, 1], np.float32)
_COLOUR_SIGMA, _REACH_CELLS, _SMOOTHING_PIXELS = 4.7, 2.5, 1.5
_COLOUR_WEIGHT, _SMOOTHNESS = 12.0, 2.0
_STEPS = 4


def along_colours(log_odds: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Return each pixel's log odds after mean-field steps from those on any grid, so that zero falls on edges."""
    colours, palette = _quantised(picture)
    rows, columns = (-(-side // CELL) for side in colours.shape)
    cells = np.add.outer(np.arange(len(colours)) // CELL * columns, np.arange(colours.shape[1]) // CELL)
    bins = (cells * _COLOURS + colours).ravel()
    alike = _gaussian(np.linalg.norm(palette[:, None] - palette, axis=2), _COLOUR_SIGMA)
    down, across = (_gaussian(np.subtract.outer(*[np.arange(side)] * 2), _REACH_CELLS) for side in (rows, columns))

    def filtered(values: np.ndarray | None) -> np.ndarray:
        grid = np.bincount(bins, values, rows * columns * _COLOURS).astype(np.float32).reshape(-1, _COLOURS) @ alike
        return (across @ (down @ grid.reshape(rows, -1)).reshape(rows, columns, -1)).ravel()

    weights = _COLOUR_WEIGHT / (filtered(None) + np.float32(1e-6))
    result = unary = cv2.resize(log_odds.astype(np.float32), colours.shape[::-1], interpolation=cv2.INTER_CUBIC)
    for _ in range(_STEPS):
        belief = np.tanh(result / 2)
        messages = (filtered(belief.ravel()) * weights).take(bins).reshape(colours.shape) + _SMOOTHNESS * belief
        result = unary + cv2.GaussianBlur(messages, (0, 0), _SMOOTHING_PIXELS)
    return result


def _gaussian(distances: np.ndarray, sigma: float) -> np.ndarray:
    exponents = -0.5 * np.square(distances / sigma)
    return np.where(exponents > -15, np.exp(exponents), 0).astype(np.float32)  # subnormal products are slow


def _quantised(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's place in a palette that k-means++ finds, and that palette in Lab."""
    lab = cv2.cvtColor(picture, cv2.COLOR_RGB2Lab) * _LAB_WEIGHTS
    sample, random = lab[2::6, 2::6].reshape(-1, 3), np.random.default_rng(0)
    palette, distances = np.empty((_COLOURS, 3), np.float32), np.full(len(sample), 1e9)
    for number in range(_COLOURS):
        palette[number] = sample[np.searchsorted(np.cumsum(distances), random.random() * distances.sum())]
        distances = np.minimum(distances, np.square(sample - palette[number]) @ np.ones(3, np.float32))

    def nearest(points: np.ndarray) -> np.ndarray:
        scores = points @ palette.T
        scores -= np.square(palette).sum(axis=1) / 2
        return scores.argmax(axis=-1)

    for _ in range(3):
        members = nearest(sample) == np.arange(_COLOURS)[:, None]
        palette = ((members @ sample + palette) / (members.sum(axis=1, keepdims=True) + 1)).astype(np.float32)
    return np.concatenate([nearest(band) for band in np.array_split(lab, 16)]), palette  # bands stay in the cache
