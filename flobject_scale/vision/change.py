"""Where two small grey pictures of one scene differ, once light and the camera's motion are allowed for."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.vision.fitting import camera_motion
from flobject_scale.vision.tracking import grid_flow

CELL_SIDE = 4  # pixels. Both sides of a picture must be multiples of it
_LIGHT_WINDOW = (21, 21)  # pixels over which a change of light is about the same
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_EDGE_SHARE = np.float32(0.1)  # of the range of levels around a pixel, which a tremor of the camera can change it by
_MOST_CHANGED_EDGES = 0.2  # the share of them, beyond which the camera may have moved


class Change(NamedTuple):
    """The difference of two pictures."""

    levels: np.ndarray  # (rows, columns) uint8: the most that a pixel of each cell has changed
    camera: np.ndarray | None  # the homography from the later picture to the earlier, if the camera may have moved


def change_between(before: np.ndarray, after: np.ndarray, least: float) -> Change:
    """Compare two pictures. A change of `least` grey levels is the smallest that matters.

    If many edges have changed, the pictures are also compared after registering them. A pixel must then differ both
    ways, since a caption stays in place while the scene moves.
    """
    if cv2.norm(before, after, cv2.NORM_INF) < least:
        return Change(np.zeros((len(after) // CELL_SIDE, after.shape[1] // CELL_SIDE), np.uint8), None)
    ranges = cv2.morphologyEx(after, cv2.MORPH_GRADIENT, _NEIGHBOURS)
    light = cv2.blur(after, _LIGHT_WINDOW)
    levels = _unexplained(before, after, cv2.blur(before, _LIGHT_WINDOW), light, ranges)
    camera = None
    if _changed_share_of_edges(levels, ranges, round(2 * least)) > _MOST_CHANGED_EDGES:
        camera = camera_motion(grid_flow(after, before))
        # What has only just come into view keeps the later picture's pixels, and so is no change.
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpPerspective(before, camera, after.shape[::-1], after.copy(), flags, cv2.BORDER_TRANSPARENT)
        levels = cv2.min(levels, _unexplained(warped, after, cv2.blur(warped, _LIGHT_WINDOW), light, ranges))
    return Change(block_maxima(levels, CELL_SIDE), camera)


def block_maxima(plane: np.ndarray, side: int) -> np.ndarray:
    """Return the largest value in each `side` x `side` block of a uint8 plane."""
    return cv2.dilate(plane, np.ones((side, side), np.uint8), anchor=(0, 0))[::side, ::side]


@kernel
def _unexplained(
    before: np.ndarray, after: np.ndarray, light_before: np.ndarray, light_after: np.ndarray, ranges: np.ndarray
) -> np.ndarray:
    """Return by how many levels each pixel has changed, beyond what light or a tremor explains.

    All arrays are (height, width) uint8. The lights are the pictures' local means, and `ranges` is the range of levels
    around each pixel. Light may stay as it is, be added, or be scaled, whichever explains most.
    """
    levels = np.empty_like(after)
    for y in range(after.shape[0]):
        for x in range(after.shape[1]):
            old = np.float32(before[y, x])
            old_light = np.float32(light_before[y, x])
            change = np.float32(after[y, x]) - old
            added = np.float32(light_after[y, x]) - old_light
            scaled = added * old / (old_light + np.float32(1))
            least = min(abs(change), abs(change - added), abs(change - scaled))
            levels[y, x] = np.int32(max(least - _EDGE_SHARE * np.float32(ranges[y, x]), np.float32(0)))
    return levels


def _changed_share_of_edges(levels: np.ndarray, ranges: np.ndarray, least_range: int) -> float:
    """Return the share of the pixels with some contrast around them that have changed by over a sixteenth of that."""
    is_edge = ranges > least_range
    return np.count_nonzero(is_edge & (levels > ranges >> 4)) / (np.count_nonzero(is_edge) + 1)
