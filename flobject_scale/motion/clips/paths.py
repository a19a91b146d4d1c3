"""How far each thing goes in a clip, and how the camera keeps the cut edges of things out of view."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.motion.clips import FRAMES

# A cut-out has one pose and one side, and what it uncovers is invented. So a fast one is slowed down to these limits.
_MOST_TRAVEL = 0.12  # of the picture's long side,
_MOST_OWN_LENGTHS = 1.0  # and of the thing's own
_MOST_UNCOVERED = 0.06  # of the picture's area, that its box leaves
_MOST_LEAVING = 0.03  # of the picture's width or height, by which it passes the frame's edge
_MOST_GROWTH = 0.2  # of its sides
_MOST_LOST = 0.08  # of the picture's width or height, that the camera crops to hide a cut edge
_AT_EDGE = 0.008  # of the long side; a thing that comes this close to the frame's edge is taken to go on beyond it
_STEPS = 8  # at which a path is tried


class Path(NamedTuple):
    """A steady change of place and size. By its end, a point p has gone to `scale * p + shift`."""

    scale: float
    shift: np.ndarray  # (2,) x and y
    lost: np.ndarray  # (2, 2): the x and y pixels to crop at the top left and the bottom right, to hide its cut edges

    def at(self, progress: float) -> tuple[float, np.ndarray]:
        """Return the scale and the shift at that share of the way."""
        return 1 + progress * (self.scale - 1), progress * self.shift

    def always_covers(self, mask: np.ndarray) -> np.ndarray:
        """Return the pixels that a bool mask covers all along the path."""
        covered = mask.copy()
        for progress in np.linspace(0, 1, _STEPS + 1)[1:]:
            scale, shift = self.at(progress)
            matrix = np.column_stack([scale * np.eye(2), shift])
            covered &= cv2.warpAffine(mask.view(np.uint8), matrix, mask.shape[::-1], flags=cv2.INTER_NEAREST) > 0
        return covered


def path_of(mask: np.ndarray, velocity: np.ndarray, growth: float) -> Path:
    """Return the path of a bool mask's thing through a clip, from its (x, y) pixels and its growth in a frame."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    size = np.array(mask.shape[::-1])
    corners = np.array([[x, y], [x + width, y + height]])
    room = np.array([corners[0], size - corners[1]])  # between each side of its box and the frame's edge
    is_cut = room <= _AT_EDGE * size.max()

    travel = FRAMES * velocity
    enlargement = FRAMES * growth
    shift = travel - enlargement * (corners.mean(axis=0) - 0.5)
    # Where the frame's own edges go with the thing, measured inward.
    lost = is_cut * np.array([shift, -shift - enlargement * (size - 1)]).clip(0)
    outward = (shift + enlargement * corners) * [[-1], [1]]  # of each side of its box
    excess = max(
        np.hypot(*travel) / min(_MOST_TRAVEL * size.max(), _MOST_OWN_LENGTHS * max(width, height)),
        np.abs(travel) @ (height, width) / (_MOST_UNCOVERED * mask.size),
        (~is_cut * outward / (room + _MOST_LEAVING * size)).max(),
        abs(enlargement) / _MOST_GROWTH,
        (lost.sum(axis=0) / size).max() / _MOST_LOST,
        1,
    )
    return Path(1 + enlargement / excess, shift / excess, lost / excess)


def camera_path(paths: Sequence[Path], shape: tuple[int, ...]) -> Path:
    """Return the path of a whole picture of that shape: the least zoom that keeps all cut edges out of view."""
    size = np.maximum(np.array(shape[1::-1]) - 1, 1)
    near, far = np.max([np.zeros((2, 2)), *(path.lost for path in paths)], axis=0)
    shown = 1 - ((near + far) / size).max()  # the share of each side that stays in view
    corner = ((1 - shown) * size / 2).clip(near, (1 - shown) * size - far)
    return Path(1 / shown, -corner / shown, np.zeros((2, 2)))
