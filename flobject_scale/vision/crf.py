"""A binary dense CRF (Krähenbühl and Koltun, 2011), whose messages pass through a coarse bilateral grid."""

import cv2
import numpy as np

from flobject_scale.vision import CELL

_COLOURS = 32  # the grid's third axis is the picture's own palette
_LAB_WEIGHTS = np.array([0.6, 1, 1], np.float32)
_KMEANS_ITERATIONS = 3
_COLOUR_SIGMA = 4.7  # in weighted Lab
_REACH_CELLS = 2.5  # the bilateral filter's spatial sigma
_SMOOTHING_PIXELS = 1.5
_COLOUR_WEIGHT = 12.0
_SMOOTHNESS = 2.0
_STEPS = 4


def along_colours(log_odds: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Refine a coarse map of foreground log odds by mean-field inference, so that zero falls on colour edges.

    `log_odds` is on any grid that covers the RGB picture, and the result is (height, width) float32.
    """
    height, width = picture.shape[:2]
    grid = _BilateralGrid(picture)
    weights = _COLOUR_WEIGHT / (grid.blurred_sums(None) + np.float32(1e-6))
    unary = cv2.resize(log_odds.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    refined = unary
    for _ in range(_STEPS):
        belief = np.tanh(refined / 2)  # from -1 for background to 1 for foreground
        from_similar_colours = (grid.blurred_sums(belief.ravel()) * weights).take(grid.bins).reshape(height, width)
        messages = from_similar_colours + _SMOOTHNESS * belief
        refined = unary + cv2.GaussianBlur(messages, (0, 0), _SMOOTHING_PIXELS)
    return refined


class _BilateralGrid:
    """A bin for each 8 px cell and each colour of a picture's palette. `bins` has each pixel's, (pixels,)."""

    def __init__(self, picture: np.ndarray) -> None:
        colours, palette = _quantised(picture)
        height, width = colours.shape
        rows = -(-height // CELL)
        columns = -(-width // CELL)
        cells = np.add.outer(np.arange(height) // CELL * columns, np.arange(width) // CELL)
        self.bins = (cells * _COLOURS + colours).ravel()
        # The blur along each of the three axes is a matrix.
        self._colour_blur = _gaussian(np.linalg.norm(palette[:, None] - palette, axis=2), _COLOUR_SIGMA)
        self._row_blur = _gaussian(np.subtract.outer(np.arange(rows), np.arange(rows)), _REACH_CELLS)
        self._column_blur = _gaussian(np.subtract.outer(np.arange(columns), np.arange(columns)), _REACH_CELLS)

    def blurred_sums(self, values: np.ndarray | None) -> np.ndarray:
        """Sum (pixels,) values into their bins, blur over place and colour, and return (bins,). None counts pixels."""
        rows = len(self._row_blur)
        columns = len(self._column_blur)
        sums = np.bincount(self.bins, values, rows * columns * _COLOURS).astype(np.float32)
        sums = sums.reshape(-1, _COLOURS) @ self._colour_blur
        sums = self._row_blur @ sums.reshape(rows, -1)
        return (self._column_blur @ sums.reshape(rows, columns, -1)).ravel()


def _gaussian(distances: np.ndarray, sigma: float) -> np.ndarray:
    """Return Gaussian weights that peak at 1. Tiny ones become 0, since products of subnormal numbers are slow."""
    exponents = -0.5 * np.square(distances / sigma)
    return np.where(exponents > -15, np.exp(exponents), 0).astype(np.float32)


def _quantised(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce an RGB picture to 32 colours. Returns each pixel's index, (height, width), and the (32, 3) Lab palette."""
    lab = cv2.cvtColor(picture, cv2.COLOR_RGB2Lab) * _LAB_WEIGHTS
    palette = _palette(lab[2::6, 2::6].reshape(-1, 3))
    bands = np.array_split(lab.reshape(-1, 3), 16)  # a band stays in the cache
    colours = np.concatenate([_nearest_colours(band, palette) for band in bands])
    return colours.reshape(picture.shape[:2]), palette


def _palette(sample: np.ndarray) -> np.ndarray:
    """Cluster (n, 3) colours into a (32, 3) palette, by k-means from a k-means++ start."""
    random = np.random.default_rng(0)
    palette = np.empty((_COLOURS, 3), np.float32)
    distances = np.full(len(sample), 1e9)  # squared, to the nearest colour so far
    channels = np.ascontiguousarray(sample.T)
    for number in range(_COLOURS):
        palette[number] = sample[np.searchsorted(np.cumsum(distances), random.random() * distances.sum())]
        distances = np.minimum(distances, np.square(channels - palette[number, :, None]).sum(axis=0))
    for _ in range(_KMEANS_ITERATIONS):
        is_member = _nearest_colours(sample, palette) == np.arange(_COLOURS)[:, None]
        # The old centre counts as one more member, so no cluster is empty.
        palette = ((is_member @ sample + palette) / (is_member.sum(axis=1, keepdims=True) + 1)).astype(np.float32)
    return palette


def _nearest_colours(colours: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Return the index of the palette's nearest entry to each of (n, 3) colours."""
    scores = palette @ colours.T
    scores -= np.square(palette).sum(axis=1, keepdims=True) / 2
    is_best = scores == scores.max(axis=0)  # over so few entries, `argmax` takes twice as long as this
    return (is_best * np.arange(_COLOURS, dtype=np.uint8)[:, None]).max(axis=0)
