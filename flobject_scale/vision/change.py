"""Where two small grey pictures of one scene differ, once light and the camera's motion are allowed for."""

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.vision.fitting import camera_motion
from flobject_scale.vision.picture import halved
from flobject_scale.vision.tracking import grid_flow

CELL_SIDE = 4  # pixels. Both sides of a picture must be multiples of it
_LIGHT_WINDOW = (21, 21)  # pixels over which a change of light is about the same
_NEIGHBOURS = np.ones((3, 3), np.uint8)
# The share of the range of levels around a pixel by which it may change for no reason. 0.1 is about a fifth of a pixel.
_TREMOR = 0.1
_MISREGISTRATION = 0.15
_RIM = 2  # pixels, which smoothing has mixed with their mirror image
_MOST_CHANGED_EDGES = 0.2  # the share of them, beyond which the camera may have moved
# From the pixels of a halved picture to those of the picture without its rim, and back.
_FROM_HALF = np.array([[2, 0, 0.5 - _RIM], [0, 2, 0.5 - _RIM], [0, 0, 1]])
_TO_HALF = np.linalg.inv(_FROM_HALF)


def change_between(before: np.ndarray, after: np.ndarray, least: float, *, camera_moves: bool = False) -> np.ndarray:
    """Return the most that a pixel of each cell has changed, (rows, columns) uint8. Under `least` levels may give 0.

    If the `camera_moves`, or many edges have changed, the pictures are also compared after registering them. A pixel
    must then differ both ways, since a caption stays in place while the scene moves.
    """
    if cv2.norm(before, after, cv2.NORM_INF) < least:
        return np.zeros((len(after) // CELL_SIDE, after.shape[1] // CELL_SIDE), np.uint8)
    ranges = cv2.morphologyEx(after, cv2.MORPH_GRADIENT, _NEIGHBOURS)
    light = cv2.blur(after, _LIGHT_WINDOW)
    levels = _unexplained(before, after, cv2.blur(before, _LIGHT_WINDOW), light, ranges, _TREMOR)
    if camera_moves or _changed_share_of_edges(levels, ranges, round(2 * least)) > _MOST_CHANGED_EDGES:
        warped = _registered(before, after)
        left = _unexplained(warped, after, cv2.blur(warped, _LIGHT_WINDOW), light, ranges, _MISREGISTRATION)
        levels = cv2.min(levels, left)
    return block_maxima(levels, CELL_SIDE)


def _registered(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Warp the earlier picture onto the later. The rim, and what has just come into view, are the later one's."""
    flow = grid_flow(halved(after), halved(before))  # half the size costs less, and is exact enough
    camera = _FROM_HALF @ camera_motion(flow, stride=1) @ _TO_HALF
    inside = np.s_[_RIM:-_RIM, _RIM:-_RIM]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = after.copy()
    size = warped[inside].shape[::-1]
    cv2.warpPerspective(before[inside], camera, size, warped[inside], flags, cv2.BORDER_TRANSPARENT)
    return warped


def block_maxima(plane: np.ndarray, side: int) -> np.ndarray:
    """Return the largest value in each `side` x `side` block of a uint8 plane."""
    return cv2.dilate(plane, np.ones((side, side), np.uint8), anchor=(0, 0))[::side, ::side]


@kernel
def _unexplained(
    before: np.ndarray,
    after: np.ndarray,
    light_before: np.ndarray,
    light_after: np.ndarray,
    ranges: np.ndarray,
    tolerance: float,
) -> np.ndarray:
    """Return by how many levels each pixel has changed, beyond what light explains and a `tolerance` of its range.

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
            levels[y, x] = np.int32(max(least - np.float32(tolerance) * np.float32(ranges[y, x]), np.float32(0)))
    return levels


def _changed_share_of_edges(levels: np.ndarray, ranges: np.ndarray, least_range: int) -> float:
    """Return the share of the pixels with some contrast around them that have changed by over a sixteenth of that."""
    is_edge = ranges > least_range
    return np.count_nonzero(is_edge & (levels > ranges >> 4)) / (np.count_nonzero(is_edge) + 1)
