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
from flobject_scale.vision.picture import grey
from flobject_scale.vision.tracking import halved

PatchKind = Literal["contrast", "hog"]

_LAB_WEIGHTS = np.array([1, 2.5, 2.5], np.float32)
_PEERS = 192  # cells that each cell is compared with, to judge its rarity
_RARITY_AXES = 6  # colour, gradient and direction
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
    """Corner strength, rarity, colour contrast with the surroundings, coarseness of texture, and greenness."""
    rows, columns = picture.shape[0] // CELL, picture.shape[1] // CELL
    picture = picture[: rows * CELL, : columns * CELL]
    means = _cell_means(cv2.copyMakeBorder(grey(picture), 1, 1, 1, 1, cv2.BORDER_REFLECT_101))
    gradient = np.log(_blurred(means[0], 0.8) + 2)
    spread = np.log(_blurred(np.sqrt(np.abs(means[2] - means[1] ** 2)), 0.8) + 1)
    xx, xy, yy = (_blurred(product, 1.0) for product in means[3:])
    energy = xx + yy + 20
    direction = np.dstack([(xx - yy) / energy, 2 * xy / energy])
    corner = np.log(np.maximum(energy * (1 - _lengths(direction)), 1)) / 2

    colours = picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)
    for _ in range(CELL.bit_length() - 1):  # OpenCV vectorises halving, and no other factor
        colours = halved(colours)
    lab = cv2.cvtColor(colours, cv2.COLOR_RGB2Lab).astype(np.float32) - 128
    contrast = np.log(_lengths((_blurred(lab, 0.7) - _blurred(lab, 3.0)) * _LAB_WEIGHTS) + 3)
    rarity = _rarity(np.dstack([lab * _LAB_WEIGHTS, 25 * gradient, 25 * direction]) / 20)
    coarseness = spread - gradient
    return np.dstack(
        [corner - corner.mean(), rarity, contrast, coarseness - coarseness.mean(), lab[..., 2] - lab[..., 1]]
    )


@kernel
def _cell_means(padded: np.ndarray) -> np.ndarray:
    """Return each cell's mean gradient, luma, squared luma, dx dx, dx dy and dy dy. The luma has a margin of one."""
    width = padded.shape[1] - 2
    means = np.zeros((6, (len(padded) - 2) // CELL, width // CELL), np.float32)
    values, sums = np.empty((3, width), np.float32), np.empty((6, width), np.float32)
    luma, dx, dy = values[0], values[1], values[2]
    for row in range(means.shape[1]):
        sums.fill(0)
        for y in range(row * CELL, (row + 1) * CELL):
            above, line, below = padded[y], padded[y + 1], padded[y + 2]
            for x in range(width):
                luma[x] = line[x + 1]
                dx[x] = np.float32(line[x + 2]) - np.float32(line[x])
                dy[x] = np.float32(below[x + 1]) - np.float32(above[x + 1])
            for x in range(width):
                sums[0, x] += np.sqrt(dx[x] * dx[x] + dy[x] * dy[x])
                sums[1, x] += luma[x]
            for kind, (one, other) in enumerate(((luma, luma), (dx, dx), (dx, dy), (dy, dy))):
                for x in range(width):
                    sums[kind + 2, x] += one[x] * other[x]
        for kind in range(6):
            for column in range(means.shape[2]):
                total = np.float32(0)
                for x in range(CELL):
                    total += sums[kind, np.uintp(column * CELL + x)]
                means[kind, row, column] = total / CELL**2
    return means


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors) @ np.ones(vectors.shape[2], np.float32))


def _blurred(cells: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(cells, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def _rarity(cells: np.ndarray) -> np.ndarray:
    """Minus the log of each cell's Gaussian kernel density among the picture's cells."""
    points = cells.reshape(-1, cells.shape[2])
    # Steps of the golden ratio cover the picture evenly, whatever its width.
    peers = points[(np.arange(_PEERS) * 0.6180339887 % 1 * len(points)).astype(int)]
    planes = np.zeros((points.shape[1], len(points) + -len(points) % LANES), np.float32)
    planes[:, : len(points)] = points.T
    return -np.log(_densities(planes, peers)[: len(points)] + 0.003).reshape(cells.shape[:2])


@inlined
def _gaussian(squares: Vec) -> Vec:
    """Return exp(-squares / 2), as a power of two times a Taylor series."""
    halvings = where(squares < 40, squares, 40) * 0.7213475204444817
    whole = convert(halvings + 0.5, np.int32)
    rest = (convert(whole, np.float32) - halvings) * 0.6931471805599453
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * (1 / 24 + rest * (1 / 120)))))
    return series * view((127 - whole) << 23, np.float32)


@kernel
def _densities(planes: np.ndarray, peers: np.ndarray) -> np.ndarray:
    count = planes.shape[1]
    densities = np.zeros(count, np.float32)
    for peer in peers:
        for at in range(0, count, LANES):
            squares = splat(np.float32(0))
            for axis in range(_RARITY_AXES):
                difference = load(planes, axis * count + at) - peer[axis]
                squares = squares + difference * difference
            store(densities, at, load(densities, at) + _gaussian(squares))
    return densities / np.float32(len(peers))
