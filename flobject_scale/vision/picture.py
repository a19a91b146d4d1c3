"""The working picture. Stored frames and queries get the same treatment: bars off, then one size."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision import CELL

_MAX_ASPECT = 4  # a panorama is shrunk until its long side is this many times the working size
_BLANK_SPREAD = 6  # grey levels


class Box(NamedTuple):
    """A part of a picture, in fractions of its width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    @classmethod
    def from_pixels(cls, box: Sequence[float] | np.ndarray, width: float, height: float) -> "Box":
        """Convert an x, y, width and height in a picture of that size. It undoes `pixels`."""
        x, y, box_width, box_height = np.divide(box, (width, height, width, height)).tolist()
        return cls(x, y, x + box_width, y + box_height)

    @property
    def area(self) -> float:
        """Its share of the picture; 0 if its sides have crossed."""
        return max(self.right - self.left, 0) * max(self.bottom - self.top, 0)

    def slices(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return its rows and columns in a picture of that shape."""
        height, width = shape[:2]
        rows = slice(round(self.top * height), round(self.bottom * height))
        columns = slice(round(self.left * width), round(self.right * width))
        return rows, columns

    def inner(self, part: "Box") -> "Box":
        """Convert a box in fractions of this box to fractions of the whole picture. It undoes `relative`."""
        origin, size = self._origin_and_size()
        return Box(*(origin + np.array(part) * size).tolist())

    def relative(self, part: "Box") -> "Box":
        """Convert a box in fractions of the whole picture to fractions of this box. It undoes `inner`."""
        origin, size = self._origin_and_size()
        return Box(*((np.array(part) - origin) / size).tolist())

    def _origin_and_size(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (left, top) and (width, height), each twice over so that they line up with a box's four sides."""
        width = self.right - self.left
        height = self.bottom - self.top
        return np.array([self.left, self.top, self.left, self.top]), np.array([width, height, width, height])

    def turned(self, quarters: int) -> "Box":
        """Return where it lies once its picture is turned anticlockwise by so many quarter turns."""
        box = self
        for _ in range(quarters):
            box = Box(box.top, 1 - box.right, box.bottom, 1 - box.left)
        return box

    def pixels(self, width: float, height: float) -> tuple[float, float, float, float]:
        """Return its x, y, width and height in a picture of that size, to a tenth of a pixel."""
        left, top, right, bottom = np.multiply(self, (width, height, width, height)).tolist()
        return round(left, 1), round(top, 1), round(right - left, 1), round(bottom - top, 1)

    def of(self, picture: np.ndarray) -> np.ndarray:
        """Crop a picture to this box. The result is a view, not a copy."""
        return picture[self.slices(picture.shape)]


def grey(picture: np.ndarray) -> np.ndarray:
    """Return an RGB picture's (height, width) luma. A grey one is returned as it is."""
    return picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)


def checked(picture: np.ndarray) -> np.ndarray:
    """Return the argument as an array, or raise ValueError unless it is a grey or RGB picture in uint8."""
    picture = np.asarray(picture)
    if picture.dtype != np.uint8 or picture.ndim < 2 or picture.shape[2:] not in ((), (3,)) or not picture.size:
        raise ValueError(
            f"a picture is uint8, (height, width) or (height, width, 3); got {picture.dtype} {picture.shape}"
        )
    return picture


def working_size(width: float, height: float, size: int) -> tuple[int, int]:
    """Scale a (width, height) so that its short side is `size`, or less for a panorama. No side is under 16 px."""
    scale = min(size / min(width, height), _MAX_ASPECT * size / max(width, height))
    return max(round(width * scale), 2 * CELL), max(round(height * scale), 2 * CELL)


def resized(picture: np.ndarray, width: int, height: int, interpolation: int | None = None) -> np.ndarray:
    """Resize a picture: by default by area to shrink it, and bicubically to enlarge it. It may be returned itself."""
    if picture.shape[:2] == (height, width):
        return picture
    if interpolation is None:
        interpolation = cv2.INTER_AREA if width * height < picture.shape[0] * picture.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(picture, (width, height), interpolation=interpolation)


def scaled(picture: np.ndarray, scale: float) -> np.ndarray:
    """Resize a picture by a factor, to at least one pixel a side."""
    return resized(picture, max(round(picture.shape[1] * scale), 1), max(round(picture.shape[0] * scale), 1))


def within(picture: np.ndarray, long_side: int) -> np.ndarray:
    """Shrink a picture, if need be, until its long side has that many pixels."""
    return scaled(picture, min(long_side / max(picture.shape[:2]), 1))


def turned(picture: np.ndarray, quarters: int) -> np.ndarray:
    """Return a picture turned anticlockwise by so many quarter turns."""
    return np.ascontiguousarray(np.rot90(picture, quarters))


def to_pixels(grid: np.ndarray, shape: tuple[int, ...], interpolation: int) -> np.ndarray:
    """Enlarge a grid of 8 px cells to a picture of that shape. Pixels that no cell covers repeat their neighbours."""
    covered = cv2.resize(grid, None, fx=CELL, fy=CELL, interpolation=interpolation)
    missing_rows = shape[0] - covered.shape[0]
    missing_columns = shape[1] - covered.shape[1]
    return cv2.copyMakeBorder(covered, 0, missing_rows, 0, missing_columns, cv2.BORDER_REPLICATE)


def halved(plane: np.ndarray) -> np.ndarray:
    """Shrink a picture to half size by averaging 2 x 2 pixels. An odd last row or column is dropped."""
    even = plane[: plane.shape[0] // 2 * 2, : plane.shape[1] // 2 * 2]
    return cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def is_blank(picture: np.ndarray) -> bool:
    """Tell whether a picture is one flat colour, noise aside."""
    luma = grey(picture)
    half_height, half_width = (max(side // 2, 1) for side in luma.shape)
    halves = (luma[:half_height], luma[-half_height:])
    quarters = [half[:, :half_width] for half in halves] + [half[:, -half_width:] for half in halves]
    means = [cv2.mean(quarter)[0] for quarter in quarters]
    if max(means) - min(means) > 2 * _BLANK_SPREAD:  # true of most pictures, and far cheaper to see
        return False
    coarse = cv2.resize(luma, (32, 32), interpolation=cv2.INTER_AREA)
    return int(np.ptp(coarse)) <= _BLANK_SPREAD
