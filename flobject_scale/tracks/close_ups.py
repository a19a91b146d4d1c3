"""Choosing the parts of a frame to look at closely, and how far to enlarge each."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.objects.embedding import cover
from flobject_scale.vision.boxes import areas, hull
from flobject_scale.vision.picture import halved, resized
from flobject_scale.vision.tokens import PATCH

_PATCHES = 520  # for all close-ups of a frame together
_MOST_CLOSE_UPS = 16
_MOST_REGIONS = 64
_MOST_GROWTH = 1.0
MOST_ZOOM = 2.5
_LEAST_PATCHES_A_SIDE = 4
_MOST_LINEAR_SHRINK = 1.9  # beyond this, linear interpolation would leave out pixels
_MARGIN = 0.1  # of a region's long side
_MARGIN_OF_FRAME = 0.02  # and of the frame's short side, beside that
LEAST_SIDE = 1 / 80  # of the frame's short side: the root of the smallest thing's area


class CloseUp(NamedTuple):
    """A part of a frame, scaled to a whole number of patches."""

    box: np.ndarray  # (4,) integers, in the frame's pixels
    picture: np.ndarray

    @classmethod
    def of(cls, frame: np.ndarray, box: np.ndarray, zoom: float) -> Self:
        """Cut a box out of a frame, and scale it by about `zoom`."""
        x, y, width, height = box
        crop = frame[y : y + height, x : x + width]
        size = PATCH * np.maximum(np.rint(box[2:] * zoom / PATCH).astype(int), _LEAST_PATCHES_A_SIDE)
        while np.min(crop.shape[1::-1] / size) >= _MOST_LINEAR_SHRINK:  # averaging by area is slow for other factors
            crop = halved(crop)
        return cls(box, resized(crop, size[0], size[1], cv2.INTER_CUBIC if zoom > 1 else cv2.INTER_LINEAR))

    @property
    def window(self) -> tuple[slice, slice]:
        """Its rows and columns in the frame."""
        x, y, width, height = self.box
        return np.s_[y : y + height, x : x + width]

    def cuts(self, mask: np.ndarray, frame_shape: tuple[int, ...]) -> bool:
        """Tell whether a mask of its window reaches a side of it that is not the frame's."""
        rows, columns = self.window
        is_inner = rows.start > 0, rows.stop < frame_shape[0], columns.start > 0, columns.stop < frame_shape[1]
        is_reached = mask[0].any(), mask[-1].any(), mask[:, 0].any(), mask[:, -1].any()
        return bool(np.logical_and(is_inner, is_reached).any())

    def on_patches(self, plane: np.ndarray) -> np.ndarray:
        """Return the mean of a plane of the frame's size over each of its patches, as float32."""
        rows, columns = (side // PATCH for side in self.picture.shape[:2])
        return cover(plane[self.window], (rows, columns))

    def sampled(self, grid: np.ndarray, frame_shape: tuple[int, ...]) -> np.ndarray:
        """Return the value of a coarse grid at the middle of each of its patches. The grid covers the whole frame."""
        size = np.array(self.picture.shape[1::-1]) // PATCH
        cells_a_pixel = np.divide(grid.shape[::-1], frame_shape[1::-1])
        steps = self.box[2:] / size * cells_a_pixel
        transform = np.column_stack([np.diag(steps), self.box[:2] * cells_a_pixel + (steps - 1) / 2])
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        return cv2.warpAffine(grid, transform, size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def close_ups(picture: np.ndarray, is_wanted: np.ndarray) -> list[CloseUp]:
    """Return close-ups that cover a mask of a picture's pixels, smallest first. Those are enlarged most."""
    outlines, _ = cv2.findContours(is_wanted.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    regions = np.array([cv2.boundingRect(outline) for outline in outlines], int).reshape(-1, 4)
    regions = regions[areas(regions) >= (LEAST_SIDE * min(is_wanted.shape)) ** 2]
    regions = regions[np.argsort(-areas(regions), kind="stable")[:_MOST_REGIONS]]
    boxes = _merged(_with_margins(regions, is_wanted.shape))
    boxes = boxes[np.argsort(areas(boxes), kind="stable")[-_MOST_CLOSE_UPS:]]
    sides = np.sqrt(areas(boxes))
    zooms = np.minimum(PATCH * np.sqrt(_PATCHES * sides / sides.sum()) / sides, MOST_ZOOM)
    return [CloseUp.of(picture, box, zoom) for box, zoom in zip(boxes, zooms, strict=True)]


def _with_margins(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return (n, 4) boxes with room around them, within a frame of that shape."""
    margins = _MARGIN * boxes[:, 2:].max(axis=1, keepdims=True, initial=0) + _MARGIN_OF_FRAME * min(shape)
    near = (boxes[:, :2] - margins).clip(0).astype(int)
    far = np.minimum(boxes[:, :2] + boxes[:, 2:] + margins, shape[::-1]).astype(int)
    return np.hstack([near, far - near])


def _merged(boxes: np.ndarray) -> np.ndarray:
    """Replace two of (n, 4) boxes with the box around them, for as long as that costs no more pixels than they do."""
    while len(boxes) > 1:
        near = np.minimum(boxes[:, None, :2], boxes[:, :2])
        far = np.maximum((boxes[:, :2] + boxes[:, 2:])[:, None], boxes[:, :2] + boxes[:, 2:])
        growth = np.prod(far - near, axis=2) / np.add.outer(areas(boxes), areas(boxes))
        np.fill_diagonal(growth, np.inf)
        if growth.min() > _MOST_GROWTH:
            break
        pair = list(np.unravel_index(growth.argmin(), growth.shape))
        boxes = np.vstack([np.delete(boxes, pair, axis=0), hull(boxes[pair])])
    return boxes
