"""Choosing the parts of a frame to look at closely, and how far to enlarge each."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.boxes import areas, hull, intersections
from flobject_scale.vision.picture import resized

PATCH = 14  # pixels along the side of a transformer's patch
_PATCHES = 560  # for all close-ups of a frame together
_MOST_CLOSE_UPS = 12
_MOST_ZOOM = 2.5
_LEAST_PATCHES_A_SIDE = 4
_MARGIN = 0.1  # of a region's long side
_MARGIN_OF_FRAME = 0.02  # and of the frame's short side, beside that
_LEAST_SIDE = 1 / 120  # of the frame's short side: the root of the smallest region's area


class CloseUp(NamedTuple):
    """A part of a frame, scaled to a whole number of patches."""

    box: np.ndarray  # (4,) integers, in the frame's pixels
    picture: np.ndarray

    @property
    def window(self) -> tuple[slice, slice]:
        """Its rows and columns in the frame."""
        x, y, width, height = self.box
        return np.s_[y : y + height, x : x + width]

    def on_patches(self, plane: np.ndarray) -> np.ndarray:
        """Return the mean of a plane of the frame's size over each of its patches, as float32."""
        rows, columns = (side // PATCH for side in self.picture.shape[:2])
        return resized(plane[self.window].astype(np.float32), columns, rows, cv2.INTER_AREA)


def close_ups(picture: np.ndarray, is_wanted: np.ndarray) -> list[CloseUp]:
    """Return close-ups that cover a mask of a picture's pixels, and do not overlap. Small ones are enlarged most."""
    height, width = is_wanted.shape
    _, _, statistics, _ = cv2.connectedComponentsWithStats(is_wanted.view(np.uint8))
    regions = statistics[1:][statistics[1:, cv2.CC_STAT_AREA] >= (_LEAST_SIDE * min(height, width)) ** 2]
    margins = _MARGIN * regions[:, 2:4].max(axis=1, keepdims=True, initial=0) + _MARGIN_OF_FRAME * min(height, width)
    near = (regions[:, :2] - margins).clip(0).astype(int)
    far = np.minimum(regions[:, :2] + regions[:, 2:4] + margins, (width, height)).astype(int)
    boxes = _merged(np.hstack([near, far - near]))
    boxes = boxes[np.argsort(-areas(boxes), kind="stable")[:_MOST_CLOSE_UPS]]

    sides = np.sqrt(areas(boxes))
    zooms = np.minimum(PATCH * np.sqrt(_PATCHES * sides / sides.sum()) / sides, _MOST_ZOOM)
    result = []
    for box, zoom in zip(boxes, zooms, strict=True):
        columns, rows = np.maximum(np.rint(box[2:] * zoom / PATCH).astype(int), _LEAST_PATCHES_A_SIDE)
        x, y, box_width, box_height = box
        result.append(
            CloseUp(box, resized(picture[y : y + box_height, x : x + box_width], PATCH * columns, PATCH * rows))
        )
    return result


def _merged(boxes: np.ndarray) -> np.ndarray:
    """Replace (n, 4) boxes that overlap with the box around them, until none do."""
    from scipy.sparse.csgraph import connected_components

    while len(boxes) > 1:
        count, cluster_of = connected_components(intersections(boxes, boxes) > 0, directed=False)
        if count == len(boxes):
            break
        boxes = np.array([hull(boxes[cluster_of == cluster]) for cluster in range(count)])
    return boxes
