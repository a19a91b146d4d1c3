"""A short clip in which another picture's moving things move across a still."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.flow import NOMINAL_LINES
from flobject_scale.vision.picture import to_pixels

RATE = 25  # frames a second
_FRAMES = 40
_MOVING_SPEED = 1.0  # pixels a frame, in a picture of `NOMINAL_LINES`
_GRABCUT_ITERATIONS = 2
_FEATHER = 0.8  # pixels by which a sprite's edge is blurred
_MIN_AREA = 0.002  # of the picture
_MAX_TRAVEL = 0.4  # of the still's width, over the whole clip


class Sprite(NamedTuple):
    """A moving thing, cut out on its own picture's pixels."""

    alpha: np.ndarray  # (height, width) of that picture, from 0 to 1
    velocity: np.ndarray  # (x, y) pixels a frame

    @property
    def is_whole(self) -> bool:
        """Whether it is clear of the frame's edge, whose straight cut would show as it moves."""
        return not (self.alpha[[0, -1]].any() or self.alpha[:, [0, -1]].any())


def sprites_of(picture: np.ndarray, motion: np.ndarray) -> list[Sprite]:
    """Cut the moving things out of a stored picture, given its (rows, columns, 2) grid of independent motion.

    Things that touch the frame's edge are returned only if there are no others.
    """
    moving_cells = (np.hypot(motion[..., 0], motion[..., 1]) > _MOVING_SPEED).view(np.uint8)
    foreground = _segment_foreground(picture, moving_cells)
    if foreground is None:
        return []
    count, regions = cv2.connectedComponents(foreground.view(np.uint8))
    is_moving = to_pixels(moving_cells, picture.shape, cv2.INTER_NEAREST).view(bool)
    vectors = np.dstack([to_pixels(motion[..., axis], picture.shape, cv2.INTER_NEAREST) for axis in (0, 1)])
    sprites = []
    for region in range(1, count):
        mask = regions == region
        if (mask & is_moving).mean() >= _MIN_AREA:
            velocity = np.median(vectors[mask & is_moving], axis=0) * min(picture.shape[:2]) / NOMINAL_LINES
            sprites.append(Sprite(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), _FEATHER), velocity))
    return [sprite for sprite in sprites if sprite.is_whole] or sprites


def _segment_foreground(picture: np.ndarray, moving_cells: np.ndarray) -> np.ndarray | None:
    """Return a (height, width) mask of the moving things, by GrabCut seeded from the grid's moving cells.

    Return None if next to nothing moves, or if everything does.
    """
    kernel = np.ones((3, 3), np.uint8)
    # Only an object's textured cells show their motion, so closing fills the gaps between them. Opening then removes
    # thin streaks, such as road markings. The padding keeps both from sticking to the grid's edge.
    closed = cv2.morphologyEx(np.pad(moving_cells, 2), cv2.MORPH_CLOSE, kernel)
    solid = cv2.morphologyEx(closed, cv2.MORPH_OPEN, kernel)[2:-2, 2:-2]
    near = cv2.dilate(solid, kernel)
    if not solid.any() or near.all():
        return None
    cell_seeds = np.select([solid > 0, near > 0], [cv2.GC_PR_FGD, cv2.GC_PR_BGD], cv2.GC_BGD).astype(np.uint8)
    seeds = to_pixels(cell_seeds, picture.shape, cv2.INTER_NEAREST)
    cv2.setRNGSeed(0)
    labels, _, _ = cv2.grabCut(picture, seeds, None, None, None, _GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK)
    return labels == cv2.GC_PR_FGD


def animate(still: np.ndarray, picture: np.ndarray, sprites: list[Sprite], matches: np.ndarray) -> Iterator[np.ndarray]:
    """Yield frames in which each sprite, a thing cut out of `picture`, moves across the still in a straight line.

    Halfway through, it passes the place that it was aligned with. `matches` is (height, width, 2): for each pixel of
    the still, the (x, y) of its match in `picture`.
    """
    height, width = still.shape[:2]
    scale = min(width / picture.shape[1], height / picture.shape[0])
    layers = [np.dstack([picture * sprite.alpha[..., None], sprite.alpha]) for sprite in sprites]  # premultiplied RGBA
    paths = [_path_of(sprite, matches, scale) for sprite in sprites]
    for number in range(_FRAMES):
        frame = still.astype(np.float32)
        for layer, (halfway, step) in zip(layers, paths, strict=True):
            x, y = halfway + step * (number - _FRAMES / 2)
            moved = cv2.warpAffine(layer, np.array([[scale, 0, x], [0, scale, y]]), (width, height))
            frame = frame * (1 - moved[..., 3:]) + moved[..., :3]
        yield frame.clip(0, 255).astype(np.uint8)


def _path_of(sprite: Sprite, matches: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return how far a scaled sprite is shifted halfway through the clip, and its step a frame, in the still's pixels.

    Halfway, its centre is where the still's pixels that match it are. If none do, it keeps its place in the frame.
    """
    height, width = matches.shape[:2]
    centre = _points_in(sprite.alpha).mean(axis=0)
    matched = _points_in(cv2.remap(sprite.alpha, matches, None, cv2.INTER_NEAREST))
    target = np.median(matched, axis=0) if len(matched) else centre * (width, height) / sprite.alpha.shape[::-1]
    step = sprite.velocity * scale
    step /= max(np.hypot(*step) * _FRAMES / (_MAX_TRAVEL * width), 1)  # slow it down if it would go too far
    return target - centre * scale, step


def _points_in(alpha: np.ndarray) -> np.ndarray:
    """Return the (x, y) of each pixel that is mostly opaque, as (points, 2)."""
    return np.argwhere(alpha > 0.5)[:, ::-1]
