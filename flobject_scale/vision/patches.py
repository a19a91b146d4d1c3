"""Patch descriptors for visual words: HOG alone, as in the paper, or with cues to how a patch stands out.

HOG's shapes carry over poorly from one video to another. How a patch differs from the rest of its own picture
carries over well. No cue depends on where in the picture the patch is.
"""

from typing import Literal

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.hog import hog
from flobject_scale.vision.picture import grey

PatchKind = Literal["contrast", "hog"]

_LAB_WEIGHTS = np.array([1, 2.5, 2.5], np.float32)
_PEERS = 192  # cells that each cell is compared with, to judge its rarity
# Each cue's weight beside a unit HOG vector, over its usual spread. Chosen by cross-validation over videos.
_CUE_WEIGHTS = np.array([0.43 / 0.63, 0.43 / 0.87, 0.33 / 0.72, 0.33 / 0.16, 0.33 / 14.3], np.float32)


def patch_descriptors(picture: np.ndarray, kind: PatchKind) -> np.ndarray:
    """Describe the patch around each grid point, as (height // 8, width // 8, d) float32."""
    shapes = hog(picture)
    return shapes if kind == "hog" else np.dstack([shapes, _cues(picture) * _CUE_WEIGHTS])


def _cues(picture: np.ndarray) -> np.ndarray:
    """Corner strength, rarity, colour contrast with the surroundings, coarseness of texture, and greenness."""
    rows, columns = picture.shape[0] // CELL, picture.shape[1] // CELL
    picture = picture[: rows * CELL, : columns * CELL]

    def by_cell(plane: np.ndarray) -> np.ndarray:
        for _ in range(CELL.bit_length() - 1):  # OpenCV vectorises halving, and no other factor
            plane = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return plane

    luma = grey(picture).astype(np.float32)
    dx, dy = (cv2.Sobel(luma, cv2.CV_32F, *axis, ksize=1) for axis in ((1, 0), (0, 1)))
    products = dx * dx, dx * dy, dy * dy
    # Not cv2.magnitude, whose last bit depends on where its buffers lie, and would make runs differ.
    gradient = np.log(_blurred(by_cell(np.sqrt(products[0] + products[2])), 0.8) + 2)
    spread = np.log(_blurred(np.sqrt(np.abs(by_cell(luma * luma) - by_cell(luma) ** 2)), 0.8) + 1)
    xx, xy, yy = (_blurred(by_cell(product), 1.0) for product in products)
    energy = xx + yy + 20
    direction = np.dstack([(xx - yy) / energy, 2 * xy / energy])
    corner = np.log(np.maximum(energy * (1 - np.linalg.norm(direction, axis=2)), 1)) / 2

    colours = by_cell(picture if picture.ndim == 3 else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB))
    lab = cv2.cvtColor(colours, cv2.COLOR_RGB2Lab).astype(np.float32) - 128
    contrast = np.log(np.linalg.norm((_blurred(lab, 0.7) - _blurred(lab, 3.0)) * _LAB_WEIGHTS, axis=2) + 3)
    rarity = _rarity(np.dstack([lab * _LAB_WEIGHTS, 25 * gradient, 25 * direction]) / 20)
    coarseness = spread - gradient
    return np.dstack(
        [corner - corner.mean(), rarity, contrast, coarseness - coarseness.mean(), lab[..., 2] - lab[..., 1]]
    )


def _blurred(cells: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(cells, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def _rarity(cells: np.ndarray) -> np.ndarray:
    """Minus the log of each cell's Gaussian kernel density among the picture's cells."""
    points = cells.reshape(-1, cells.shape[2])
    # Steps of the golden ratio cover the picture evenly, whatever its width.
    peers = points[(np.arange(_PEERS) * 0.6180339887 % 1 * len(points)).astype(int)]
    # Minus half the squared distance is p.q - |p|^2 / 2 - |q|^2 / 2. Two more columns put all of it into one product.
    ours, theirs = (np.einsum("nd,nd->n", each, each) / -2 for each in (points, peers))
    closeness = np.column_stack([points, ours, np.ones_like(ours)]) @ np.vstack([peers.T, np.ones_like(theirs), theirs])
    densities = np.exp(np.maximum(closeness, -20, out=closeness), out=closeness) @ np.full(
        _PEERS, 1 / _PEERS, np.float32
    )
    return -np.log(densities + 0.003).reshape(cells.shape[:2])
