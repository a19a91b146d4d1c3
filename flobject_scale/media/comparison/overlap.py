"""The part of the picture that two files both show."""

from contextlib import suppress
from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, resized, working_size
from flobject_scale.vision.registration import from_box, mapped_box

_SAME_EDGE = 0.012  # of a frame; a view from stored frames is not known more exactly
_BLEED = 0.025  # of the common part, into which an added border may bleed
_FITTING_SIDE = 270
_MOST_CORRECTION = 0.1  # of a frame, by which a refit may move an edge
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-4)
_MOST_MISFIT_RATIO = 0.7  # times the misfit, which a refit must reach to be believed


class Overlap(NamedTuple):
    """Where the second picture lies in the first, and how it must be turned and mirrored to match."""

    is_transposed: bool
    is_flipped: tuple[bool, bool]  # across, and down
    box: Box  # the turned second picture, in fractions of the first. It may reach outside

    @classmethod
    def of(cls, view: np.ndarray) -> Self:
        """Build it from a 3 x 3 affine map from the second picture to the first, in fractions of their sides.

        Only quarter turns, mirroring, scale and shift are kept. Any slight tilt is dropped.
        """
        is_transposed = bool(abs(view[0, 1]) > abs(view[0, 0]))
        x_scale, y_scale = (view[0, 1], view[1, 0]) if is_transposed else (view[0, 0], view[1, 1])
        box = np.array(mapped_box(view, Box()))
        box = np.where(np.abs(box - Box()) < _SAME_EDGE, Box(), box)  # edges snap to those of the first
        return cls(is_transposed, (bool(x_scale < 0), bool(y_scale < 0)), Box(*box.tolist()))

    @property
    def boxes(self) -> tuple[Box, Box]:
        """The part of each picture that the other shows too."""
        common = Box(*np.clip(self.box, 0, 1).tolist())
        return common, Box(*np.clip(self.box.relative(common), 0, 1).tolist())

    @property
    def inner_boxes(self) -> tuple[Box, Box]:
        """`boxes`, less a small margin at each edge where the two pictures end differently: a border bleeds inward."""
        edges_differ = np.array(self.box) != Box()
        margins = edges_differ * np.array([_BLEED, _BLEED, -_BLEED, -_BLEED])
        inner = Box(*np.add(Box(), margins).tolist())
        return self.boxes[0].inner(inner), self.boxes[1].inner(inner)

    def upright(self, second: np.ndarray) -> np.ndarray:
        """Return the second picture turned as the first is."""
        if self.is_transposed:
            second = second.swapaxes(0, 1)
        across, down = (-1 if is_flipped else 1 for is_flipped in self.is_flipped)
        return np.ascontiguousarray(second[::down, ::across])

    def common_size(self, first: np.ndarray, second: np.ndarray, side: int) -> tuple[int, int]:
        """Return the (width, height) at which to compare two pictures' common part.

        Neither picture is enlarged, and the short side is at most `side`.
        """
        sizes = [box.of(picture).shape[1::-1] for picture, box in zip((first, second), self.inner_boxes, strict=True)]
        width, height = np.min(sizes, axis=0).clip(1).tolist()
        return working_size(width, height, min(width, height, side))

    def parts(self, first: np.ndarray, second: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the common part of the first and of the upright second, both at `size`: (width, height)."""
        boxes = self.inner_boxes
        return cut_out(first, boxes[0], size), cut_out(second, boxes[1], size)

    def refitted(self, first: np.ndarray, second: np.ndarray) -> Self:
        """Return the overlap with its `box` refined, by aligning two grey pictures of one moment with OpenCV's ECC.

        It stays as it is unless the new box correlates clearly better, and is close to the old one.
        """
        size = self.common_size(first, second, _FITTING_SIDE)
        first_part, second_part = (cv2.GaussianBlur(part, (5, 5), 1) for part in self.parts(first, second, size))
        with suppress(cv2.error):  # it does not converge on a plain picture
            old_misfit = 1 - cv2.computeECC(second_part, first_part)
            identity = np.eye(2, 3, dtype=np.float32)
            correlation, warp = cv2.findTransformECC(
                second_part, first_part, identity, cv2.MOTION_AFFINE, _ECC_CRITERIA, None, 1
            )
            # The warp is in the parts' pixels, and the box in fractions of the whole first picture.
            width, height = size
            part_to_pixels = np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
            to_pixels = part_to_pixels @ np.linalg.inv(from_box(self.inner_boxes[0]))
            correction = np.linalg.inv(to_pixels) @ np.vstack([warp, (0, 0, 1)]) @ to_pixels
            box = mapped_box(correction, self.box)
            fits_better = 1 - correlation < _MOST_MISFIT_RATIO * old_misfit
            is_close = np.abs(np.subtract(box, self.box)).max() < _MOST_CORRECTION
            if fits_better and is_close:
                return self._replace(box=box)
        return self


def cut_out(picture: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """Crop a box from a picture, with sub-pixel precision, and resize it to `size`, which is (width, height)."""
    width, height = size
    if box == Box():
        return resized(picture, width, height)
    # The whole picture is resized first, so that the warp only shifts it, and does not alias.
    whole = resized(picture, round(width / (box.right - box.left)), round(height / (box.bottom - box.top)))
    whole_height, whole_width = whole.shape[:2]

    # The warp needs the map from the result's pixels to those of `whole`. It goes by fractions of the box, and then by
    # fractions of the picture.
    result_to_box = np.diag([1 / width, 1 / height, 1])
    box_to_picture = from_box(box)
    picture_to_whole = np.diag([whole_width, whole_height, 1])
    result_to_whole = picture_to_whole @ box_to_picture @ result_to_box
    # That map counts from the corners of pixels, and OpenCV from their centres: add half a pixel before it, and take
    # half a pixel off after it.
    mapped_half_pixel = result_to_whole[:2, :2].sum(axis=1) / 2
    result_to_whole[:2, 2] += mapped_half_pixel - 0.5
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(whole, result_to_whole[:2], size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
