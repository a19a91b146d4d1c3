"""The part of the picture that two files both show."""

from contextlib import suppress
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, resized, working_shape
from flobject_scale.vision.registration import from_box, mapped_box

_SAME_EDGE = 0.012  # of a frame; a view from stored frames is not known more exactly
_BLEED = 0.025  # of the common part
_FITTING_SIDE = 270
_ECC = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-4)
_BETTER = 0.7  # times the misfit, which a refit must reach to be believed


class Overlap(NamedTuple):
    """How the second picture, once it is turned as the first is, lies in the first."""

    is_transposed: bool
    is_flipped: tuple[bool, bool]  # across, and down
    box: Box  # in fractions of the first. It may reach outside

    @classmethod
    def of(cls, view: np.ndarray) -> Self:
        """Return the nearest to a view from the second's fractions to the first's. Any slight tilt is dropped."""
        is_transposed = bool(abs(view[0, 1]) > abs(view[0, 0]))
        across, down = (view[0, 1], view[1, 0]) if is_transposed else (view[0, 0], view[1, 1])
        box = np.array(mapped_box(view, Box()))
        box = np.where(np.abs(box - Box()) < _SAME_EDGE, Box(), box)
        return cls(is_transposed, (bool(across < 0), bool(down < 0)), Box(*box.tolist()))

    @property
    def is_turned(self) -> bool:
        return self.is_transposed or any(self.is_flipped)

    @property
    def boxes(self) -> tuple[Box, Box]:
        """The part of each picture that the other shows too."""
        common = Box(*np.clip(self.box, 0, 1).tolist())
        return common, Box(*np.clip(self.box.relative(common), 0, 1).tolist())

    @property
    def inner_boxes(self) -> tuple[Box, Box]:
        """The same without a margin at each edge that one picture goes on beyond, since a border bleeds inward."""
        goes_on = np.array(self.box) != Box()
        inner = Box(*np.add(Box(), goes_on * np.array([_BLEED, _BLEED, -_BLEED, -_BLEED])).tolist())
        return self.boxes[0].inner(inner), self.boxes[1].inner(inner)

    def upright(self, second: np.ndarray) -> np.ndarray:
        """Return the second picture turned as the first is."""
        if self.is_transposed:
            second = second.swapaxes(0, 1)
        across, down = (-1 if is_flipped else 1 for is_flipped in self.is_flipped)
        return np.ascontiguousarray(second[::down, ::across])

    def shape(self, first: np.ndarray, second: np.ndarray, side: int) -> tuple[int, int]:
        """Return a width and height for the common part, no more than either has, and with that short side at most."""
        sizes = [box.of(picture).shape[1::-1] for picture, box in zip((first, second), self.inner_boxes, strict=True)]
        width, height = np.min(sizes, axis=0).clip(1).tolist()
        return working_shape(width, height, min(width, height, side))

    def parts(self, first: np.ndarray, second: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the common part of the first and of the upright second, at one width and height."""
        boxes = self.inner_boxes
        return cut_out(first, boxes[0], shape), cut_out(second, boxes[1], shape)

    def refitted(self, first: np.ndarray, second: np.ndarray) -> Self:
        """Return it fitted to two grey pictures of one moment, if that is clearly better."""
        shape = self.shape(first, second, _FITTING_SIDE)
        ours, theirs = (cv2.GaussianBlur(part, (5, 5), 1) for part in self.parts(first, second, shape))
        with suppress(cv2.error):  # it does not converge on a plain picture
            misfit = 1 - cv2.computeECC(theirs, ours)
            start = np.eye(2, 3, dtype=np.float32)
            fit, warp = cv2.findTransformECC(theirs, ours, start, cv2.MOTION_AFFINE, _ECC, None, 1)
            to_pixels = np.array([[shape[0], 0, -0.5], [0, shape[1], -0.5], [0, 0, 1]]) @ np.linalg.inv(
                from_box(self.inner_boxes[0])
            )
            correction = np.linalg.inv(to_pixels) @ np.vstack([warp, (0, 0, 1)]) @ to_pixels
            box = mapped_box(correction, self.box)
            if 1 - fit < _BETTER * misfit and np.abs(np.subtract(box, self.box)).max() < 0.1:
                return self._replace(box=box)
        return self


def cut_out(picture: np.ndarray, box: Box, shape: tuple[int, int]) -> np.ndarray:
    """Return a box of a picture at that width and height, to a fraction of a pixel."""
    if box == Box():
        return resized(picture, *shape)
    across = box.right - box.left
    down = box.bottom - box.top
    whole = resized(picture, round(shape[0] / across), round(shape[1] / down))
    matrix = np.diag([*whole.shape[1::-1], 1]) @ from_box(box) @ np.diag([1 / shape[0], 1 / shape[1], 1])
    matrix[:2, 2] += matrix[:2, :2].sum(axis=1) / 2 - 0.5  # between pixels' middles
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(whole, matrix[:2], shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
