"""From values on the grid to values at each pixel, with edges that follow the picture."""

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.vision import CELL

_BLUR_CELLS = 1.0
_REACH = 20.0  # pixels
_EDGE = 90.0  # a colour difference, summed over channels, that counts like the whole reach
_PASSES = 3


def along_edges(grid: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Upsample a grid along a picture's edges, by the recursive domain transform (Gastal and Oliveira, 2011)."""
    soft = cv2.GaussianBlur(grid.astype(np.float32), (0, 0), _BLUR_CELLS, borderType=cv2.BORDER_REFLECT)
    values = to_pixels(soft, picture.shape, cv2.INTER_LINEAR)
    guide = np.atleast_3d(cv2.GaussianBlur(picture, (0, 0), 1.0)).astype(np.float32)
    down, across = (
        1 + _REACH / _EDGE * 3 * np.abs(np.diff(plane, axis=0)).mean(axis=2) for plane in (guide, guide.swapaxes(0, 1))
    )
    for number in range(_PASSES):
        sigma = _REACH * 3**0.5 * 2 ** (_PASSES - number - 1) / (4**_PASSES - 1) ** 0.5
        for distances in (down, across):
            _smooth_columns(values, np.exp(distances * np.float32(-(2**0.5) / sigma), order="C"))
            values = np.ascontiguousarray(values.T)
    return values


def to_pixels(grid: np.ndarray, shape: tuple[int, ...], interpolation: int) -> np.ndarray:
    """Resize a grid to a picture's pixels. The last rows and columns, which no cell covers, repeat their neighbours."""
    covered = cv2.resize(grid, None, fx=CELL, fy=CELL, interpolation=interpolation)
    return np.pad(covered, ((0, shape[0] - covered.shape[0]), (0, shape[1] - covered.shape[1])), "edge")


@kernel
def _smooth_columns(values: np.ndarray, links: np.ndarray) -> None:
    """A running average down and then up, in place. `links[y]` is how much rows y and y + 1 share."""
    height, width = values.shape
    for y in range(1, height):
        for x in range(width):
            values[y, x] += links[y - 1, x] * (values[y - 1, x] - values[y, x])
    for y in range(height - 2, -1, -1):
        for x in range(width):
            values[y, x] += links[y, x] * (values[y + 1, x] - values[y, x])
