"""The working picture. Stored frames and queries get the same treatment: bars off, then one size."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision import CELL

_MAX_ASPECT = 4  # a panorama is shrunk until its long side is this many times the working size
_BLANK_SPREAD = 6


class Box(NamedTuple):
    """A part of a picture, in fractions of its width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    @property
    def area(self) -> float:
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    def slices(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return its rows and columns in a picture of that shape."""
        height, width = shape[:2]
        return slice(round(self.top * height), round(self.bottom * height)), slice(
            round(self.left * width), round(self.right * width)
        )

    def inner(self, part: "Box") -> "Box":
        """Return a part of this box as a part of the whole."""
        across, down = self.right - self.left, self.bottom - self.top
        return Box(*np.add((self.left, self.top) * 2, np.multiply(part, (across, down) * 2)).tolist())

    def relative(self, part: "Box") -> "Box":
        """Return a part of the whole as a part of this box."""
        across, down = self.right - self.left, self.bottom - self.top
        return Box(*np.divide(np.subtract(part, (self.left, self.top) * 2), (across, down) * 2).tolist())

    def turned(self, quarters: int) -> "Box":
        """Return where it lies once its picture is turned anticlockwise."""
        box = self
        for _ in range(quarters):
            box = Box(box.top, 1 - box.right, box.bottom, 1 - box.left)
        return box

    def pixels(self, width: float, height: float) -> tuple[float, float, float, float]:
        """Return its x, y, width and height in a picture of that size."""
        left, top, right, bottom = np.multiply(self, (width, height) * 2).tolist()
        return round(left, 1), round(top, 1), round(right - left, 1), round(bottom - top, 1)

    def of(self, picture: np.ndarray) -> np.ndarray:
        return picture[self.slices(picture.shape)]


def grey(picture: np.ndarray) -> np.ndarray:
    return picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)


def checked(picture: np.ndarray) -> np.ndarray:
    """Return an array that is a picture, and refuse any other."""
    picture = np.asarray(picture)
    if picture.dtype != np.uint8 or picture.ndim < 2 or picture.shape[2:] not in ((), (3,)) or not picture.size:
        raise ValueError(
            f"a picture is uint8, (height, width) or (height, width, 3); got {picture.dtype} {picture.shape}"
        )
    return picture


def working_shape(width: float, height: float, size: int) -> tuple[int, int]:
    """Return the (width, height) of that aspect ratio whose short side is `size`."""
    scale = min(size / min(width, height), _MAX_ASPECT * size / max(width, height))
    return max(round(width * scale), 2 * CELL), max(round(height * scale), 2 * CELL)


def resized(picture: np.ndarray, width: int, height: int, interpolation: int | None = None) -> np.ndarray:
    if picture.shape[:2] == (height, width):
        return picture
    if interpolation is None:
        interpolation = cv2.INTER_AREA if width * height < picture.shape[0] * picture.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(picture, (width, height), interpolation=interpolation)


def scaled(picture: np.ndarray, scale: float) -> np.ndarray:
    return resized(picture, max(round(picture.shape[1] * scale), 1), max(round(picture.shape[0] * scale), 1))


def turned(picture: np.ndarray, quarters: int) -> np.ndarray:
    """Return a picture turned anticlockwise."""
    return np.ascontiguousarray(np.rot90(picture, quarters))


def to_pixels(grid: np.ndarray, shape: tuple[int, ...], interpolation: int) -> np.ndarray:
    """Resize a grid to a picture's pixels. The last rows and columns, which no cell covers, repeat their neighbours."""
    covered = cv2.resize(grid, None, fx=CELL, fy=CELL, interpolation=interpolation)
    return cv2.copyMakeBorder(covered, 0, shape[0] - len(covered), 0, shape[1] - covered.shape[1], cv2.BORDER_REPLICATE)


def is_blank(picture: np.ndarray) -> bool:
    """Whether a picture is one flat colour, noise aside."""
    luma = grey(picture)
    across, down = max(luma.shape[1] // 2, 1), max(luma.shape[0] // 2, 1)
    quarters = [cv2.mean(luma[y:, x:][:down, :across])[0] for y in (0, -down) for x in (0, -across)]
    if max(quarters) - min(quarters) > 2 * _BLANK_SPREAD:  # true of most pictures, and far cheaper to see
        return False
    coarse = cv2.resize(luma, (32, 32), interpolation=cv2.INTER_AREA)
    return int(np.ptp(coarse)) <= _BLANK_SPREAD
