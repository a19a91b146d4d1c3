"""A short clip in which another picture's moving things move across a still."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.picture import to_pixels

RATE = 25
_FRAMES = 40
_MOVING_SPEED = 1.0
_MIN_AREA = 0.002  # of the picture
_MAX_TRAVEL = 0.4  # of the still's width, over the whole clip


class Sprite(NamedTuple):
    """A moving thing, cut out on its own picture's pixels."""

    alpha: np.ndarray
    velocity: np.ndarray  # pixels a frame

    @property
    def is_whole(self) -> bool:
        """Whether it is clear of the frame's edge, whose straight cut would show as it moves."""
        return not (self.alpha[[0, -1]].any() or self.alpha[:, [0, -1]].any())


def sprites_of(picture: np.ndarray, motion: np.ndarray) -> list[Sprite]:
    """Cut the moving things out of a working picture, by GrabCut seeded from its grid of independent motion."""
    moving = (np.hypot(motion[..., 0], motion[..., 1]) > _MOVING_SPEED).view(np.uint8)
    # Only an object's textured cells show their motion, so gaps are closed. Thin streaks are road markings and noise.
    closed = cv2.morphologyEx(np.pad(moving, 2), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    solid = cv2.morphologyEx(closed, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))[2:-2, 2:-2]
    near = cv2.dilate(solid, np.ones((3, 3), np.uint8))
    if not solid.any() or near.all():
        return []
    seeds = np.select([solid > 0, near > 0], [cv2.GC_PR_FGD, cv2.GC_PR_BGD], cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)
    labels = cv2.grabCut(
        picture, to_pixels(seeds, picture.shape, cv2.INTER_NEAREST), None, None, None, 2, cv2.GC_INIT_WITH_MASK
    )[0]
    count, regions = cv2.connectedComponents((labels == cv2.GC_PR_FGD).view(np.uint8))
    is_moving = to_pixels(moving, picture.shape, cv2.INTER_NEAREST).view(bool)
    vectors = np.dstack([to_pixels(motion[..., axis], picture.shape, cv2.INTER_NEAREST) for axis in (0, 1)])
    sprites = []
    for mask in (regions == region for region in range(1, count)):
        if (mask & is_moving).mean() >= _MIN_AREA:
            velocity = np.median(vectors[mask & is_moving], axis=0) * min(picture.shape[:2]) / 240
            sprites.append(Sprite(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.8), velocity))
    return [sprite for sprite in sprites if sprite.is_whole] or sprites


def animate(still: np.ndarray, picture: np.ndarray, sprites: list[Sprite], matches: np.ndarray) -> Iterator[np.ndarray]:
    """Yield frames in which each sprite moves rigidly, and halfway through passes the place it was aligned with.

    `matches` is (height, width, 2): for each pixel of the still, the (x, y) of its match in the sprites' picture.
    """
    height, width = still.shape[:2]
    scale = min(width / picture.shape[1], height / picture.shape[0])
    paths = []
    for sprite in sprites:
        middle = np.argwhere(sprite.alpha > 0.5)[:, ::-1].mean(axis=0)
        matched = np.argwhere(cv2.remap(sprite.alpha, matches, None, cv2.INTER_NEAREST) > 0.5)[:, ::-1]
        place = np.median(matched, axis=0) if len(matched) else middle * (width, height) / picture.shape[1::-1]
        step = sprite.velocity * scale
        step /= max(np.hypot(*step) * _FRAMES / (_MAX_TRAVEL * width), 1)
        paths.append((np.dstack([picture * sprite.alpha[..., None], sprite.alpha]), place - middle * scale, step))
    for number in range(_FRAMES):
        frame = still.astype(np.float32)
        for layer, offset, step in paths:
            x, y = offset + step * (number - _FRAMES / 2)
            moved = cv2.warpAffine(layer, np.array([[scale, 0, x], [0, scale, y]]), (width, height))
            frame = frame * (1 - moved[..., 3:]) + moved[..., :3]
        yield frame.clip(0, 255).astype(np.uint8)
