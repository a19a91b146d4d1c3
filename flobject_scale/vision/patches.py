"""Patch descriptors for visual words: HOG alone, as in the paper, or with cues to how a patch stands out.

HOG's shapes carry over poorly from one video to another. How a patch differs from the rest of its own picture
carries over well. No cue depends on where in the picture the patch is.
"""

from typing import Literal

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.simd import LANES, Vec, convert, load, splat, store, view, where
from flobject_scale.vision import CELL
from flobject_scale.vision.hog import hog
from flobject_scale.vision.picture import grey, halved

PatchKind = Literal["contrast", "hog"]

_LAB_WEIGHTS = np.array([1, 2.5, 2.5], np.float32)
_PEERS = 192  # cells that each cell is compared with, to judge its rarity
_GOLDEN_RATIO = 0.6180339887
_RARITY_AXES = 6  # colour, gradient and direction
_NOISE_ENERGY = 20  # squared gradient, below which a cell has no clear direction
_LEAST_DENSITY = 0.003  # bounds the rarity of a cell that is like no other
_GRADIENT_WEIGHT = 25  # in judging rarity, the levels of lightness that a unit of log gradient or of direction equals
_RARITY_BANDWIDTH = 20  # levels of lightness
# Each cue's weight beside a unit HOG vector, over its usual spread. Chosen by cross-validation over videos.
_CUE_WEIGHTS = np.array([0.43 / 0.63, 0.43 / 0.87, 0.33 / 0.72, 0.33 / 0.16, 0.33 / 14.3], np.float32)


def patch_descriptors(picture: np.ndarray, kind: PatchKind) -> np.ndarray:
    """Describe the patch around each grid point, as (height // 8, width // 8, d) float32."""
    if kind == "hog":
        return hog(picture)
    descriptors = hog(picture, spare=len(_CUE_WEIGHTS))
    descriptors[..., -len(_CUE_WEIGHTS) :] = _cues(picture) * _CUE_WEIGHTS
    return descriptors


def _cues(picture: np.ndarray) -> np.ndarray:
    """Return five cues to how each cell stands out, as (height // 8, width // 8, 5).

    They are corner strength, rarity, colour contrast with the surroundings, coarseness of texture, and greenness.
    """
    picture = picture[: picture.shape[0] // CELL * CELL, : picture.shape[1] // CELL * CELL]
    padded = cv2.copyMakeBorder(grey(picture), 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    magnitude, luma, squared_luma, *gradient_products = _cell_means(padded)
    # Each blur's sigma is in cells. What is added before a logarithm keeps the noise of a flat cell from counting.
    log_gradient = np.log(_blurred(magnitude, 0.8) + 2)
    log_deviation = np.log(_blurred(np.sqrt(np.abs(squared_luma - luma**2)), 0.8) + 1)
    coarseness = log_deviation - log_gradient

    # The structure tensor gives the main direction, at twice its angle, and in its lesser eigenvalue, corner strength.
    xx, xy, yy = (_blurred(product, 1.0) for product in gradient_products)
    energy = xx + yy + _NOISE_ENERGY
    direction = np.dstack([(xx - yy) / energy, 2 * xy / energy])
    corner = np.log(np.maximum(energy * (1 - _lengths(direction)), 1)) / 2

    lab = _cell_colours(picture)
    contrast = np.log(_lengths((_blurred(lab, 0.7) - _blurred(lab, 3.0)) * _LAB_WEIGHTS) + 3)
    greenness = lab[..., 2] - lab[..., 1]  # b - a, as foliage is yellowish green
    appearance = np.dstack([lab * _LAB_WEIGHTS, _GRADIENT_WEIGHT * log_gradient, _GRADIENT_WEIGHT * direction])
    rarity = _rarity(appearance / _RARITY_BANDWIDTH)
    return np.dstack([corner - corner.mean(), rarity, contrast, coarseness - coarseness.mean(), greenness])


def _cell_colours(picture: np.ndarray) -> np.ndarray:
    """Return each 8 px cell's mean colour in Lab, centred on zero, as (rows, columns, 3) float32."""
    colours = picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)
    for _ in range(CELL.bit_length() - 1):  # OpenCV vectorises halving, and no other factor
        colours = halved(colours)
    return cv2.cvtColor(colours, cv2.COLOR_RGB2Lab).astype(np.float32) - 128


@kernel
def _cell_means(padded: np.ndarray) -> np.ndarray:
    """Return six means over each 8 px cell of a grey picture that has a margin of one pixel, as (6, rows, columns).

    They are of the gradient's magnitude, the luma, its square, and the gradient's dx * dx, dx * dy and dy * dy.
    """
    width = padded.shape[1] - 2
    means = np.zeros((6, (len(padded) - 2) // CELL, width // CELL), np.float32)
    line_values = np.empty((3, width), np.float32)
    luma, dx, dy = line_values[0], line_values[1], line_values[2]
    column_sums = np.empty((6, width), np.float32)  # down one row of cells
    for row in range(means.shape[1]):
        column_sums.fill(0)
        for y in range(row * CELL, (row + 1) * CELL):
            above, line, below = padded[y], padded[y + 1], padded[y + 2]
            for x in range(width):
                luma[x] = line[x + 1]
                dx[x] = np.float32(line[x + 2]) - np.float32(line[x])
                dy[x] = np.float32(below[x + 1]) - np.float32(above[x + 1])
            for x in range(width):
                column_sums[0, x] += np.sqrt(dx[x] * dx[x] + dy[x] * dy[x])
                column_sums[1, x] += luma[x]
            for product, (first, second) in enumerate(((luma, luma), (dx, dx), (dx, dy), (dy, dy))):
                for x in range(width):
                    column_sums[2 + product, x] += first[x] * second[x]
        for quantity in range(6):
            for column in range(means.shape[2]):
                total = np.float32(0)
                for x in range(CELL):
                    total += column_sums[quantity, np.uintp(column * CELL + x)]
                means[quantity, row, column] = total / CELL**2
    return means


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the length of each of (rows, columns, d) vectors. Over a short axis, a product is faster than `sum`."""
    return np.sqrt(np.square(vectors) @ np.ones(vectors.shape[2], np.float32))


def _blurred(cells: np.ndarray, sigma: float) -> np.ndarray:
    """Blur a grid by a Gaussian, whose sigma is in cells."""
    return cv2.GaussianBlur(cells, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def _rarity(cells: np.ndarray) -> np.ndarray:
    """Return how unusual each of (rows, columns, 6) cells is in its picture: minus the log of its kernel density."""
    points = cells.reshape(-1, cells.shape[2])
    # The density is estimated from a sample of cells. Steps of the golden ratio spread it evenly over the picture.
    peers = points[(np.arange(_PEERS) * _GOLDEN_RATIO % 1 * len(points)).astype(int)]
    # The kernel takes the points transposed, and padded to whole SIMD vectors.
    by_axis = np.zeros((points.shape[1], len(points) + -len(points) % LANES), np.float32)
    by_axis[:, : len(points)] = points.T
    densities = _densities(by_axis, peers)[: len(points)]
    return -np.log(densities + _LEAST_DENSITY).reshape(cells.shape[:2])


@inlined
def _gaussian(squares: Vec) -> Vec:
    """Return exp(-squares / 2) in each lane, as a power of two times a Taylor series."""
    # exp(-s / 2) = 2 ** -halvings. The cap on s keeps subnormal numbers out, which are slow.
    halvings = where(squares < 40, squares, 40) * 0.7213475204444817  # 1 / (2 ln 2)
    whole_halvings = convert(halvings + 0.5, np.int32)
    rest = (convert(whole_halvings, np.float32) - halvings) * 0.6931471805599453  # ln 2
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120)))))
    return series * view((127 - whole_halvings) << 23, np.float32)  # the float32 that is 2 ** -whole_halvings


@kernel
def _densities(points: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """Estimate the density at each point: the mean, over the peers, of exp(-distance ** 2 / 2).

    `points` is (6, n), with n a multiple of eight, and `peers` is (m, 6). The result is (n,).
    """
    count = points.shape[1]
    densities = np.zeros(count, np.float32)
    for peer in peers:
        for at in range(0, count, LANES):
            squares = splat(np.float32(0))
            for axis in range(_RARITY_AXES):
                difference = load(points, axis * count + at) - peer[axis]
                squares = squares + difference * difference
            store(densities, at, load(densities, at) + _gaussian(squares))
    return densities / np.float32(len(peers))
