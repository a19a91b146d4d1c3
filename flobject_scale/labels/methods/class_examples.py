"""Labelled images as one class sees them, and what its box head learns from them."""

from collections.abc import Callable, Sequence
from itertools import cycle, product
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.encoders.descriptors import zoomed
from flobject_scale.labels.methods.close_ups import close_up_of
from flobject_scale.objects.box_learning import UNKNOWN, BoxExample
from flobject_scale.objects.box_network import Inputs
from flobject_scale.vision.boxes import centres
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

Encode = Callable[[Sequence[np.ndarray]], list[Tokens]]  # runs pictures through the transformer

_MOST_MOSAICS = 32
_TILES_A_SIDE = (3, 1, 2, 4)  # of the mosaics, in turn
_MOST_TILE_ZOOM = 1.8  # beyond what fills the tile
_MOSAIC_COPIES = 2  # among the examples, as a mosaic holds more objects than an image
_MOST_CLOSE_UPS = 60
_ROUGH_SCALES = (0.9, 2.0)  # of a first box, beside the true one
_LEAST_SIDE = 8  # pixels, of an object that a mosaic teaches


class ClassExample(NamedTuple):
    """A labelled image, as one class sees it."""

    picture: Callable[[], np.ndarray]
    tokens: Callable[[], Tokens]
    mask: Callable[[], np.ndarray]  # bool
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool: clear, and not tiny
    is_clear: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


class _Tile(NamedTuple):
    picture: np.ndarray
    instances: np.ndarray
    boxes: np.ndarray


def box_examples(examples: Sequence[ClassExample], encode: Encode) -> list[BoxExample]:
    """Return the box head's examples: the images, and mosaics and close-ups that show their objects at other sizes.

    A token tells more of a thing's size beside its picture than of its size in patches. A head that saw one size alone
    would give that to everything, and shrinking whole pictures would not cure it.
    """
    random = np.random.default_rng(0)
    whole = [BoxExample.of(Inputs.of(image.tokens(), None), _instances(image), image.boxes) for image in examples]
    positives = [example for example in examples if example.is_clear.any()]
    mosaics = [
        _mosaic(positives, zoomed(example.picture()).shape, tiles_a_side, random)
        for example, tiles_a_side in zip(positives[:_MOST_MOSAICS], cycle(_TILES_A_SIDE))
    ]
    close_ups = [_close_up(example, random) for example in positives[:_MOST_CLOSE_UPS]]
    return whole + _encoded(mosaics, encode) * _MOSAIC_COPIES + _encoded(close_ups, encode)


def _encoded(tiles: list[_Tile], encode: Encode) -> list[BoxExample]:
    all_tokens = encode([np.ascontiguousarray(tile.picture) for tile in tiles])
    return [
        BoxExample.of(Inputs.of(tokens, None), tile.instances, tile.boxes)
        for tile, tokens in zip(tiles, all_tokens, strict=True)
    ]


def _close_up(example: ClassExample, random: np.random.Generator) -> _Tile:
    """Return the close-up that `detect` might take of one of an image's objects, from a rough box of it."""
    box = random.choice(example.boxes[example.is_clear])
    sides = box[2:] * random.uniform(*_ROUGH_SCALES)
    corner = centres(box) - sides * random.uniform(0.4, 0.6, 2)
    window, zoom = close_up_of(np.concatenate([corner, sides]), example.picture().shape)
    return _cropped(example, window[:2], window[2:], np.ceil(zoom * window[2:]).astype(int), random)


def _mosaic(
    examples: Sequence[ClassExample], shape: tuple[int, ...], tiles_a_side: int, random: np.random.Generator
) -> _Tile:
    """Tile a picture of about that shape with parts of random images (Bochkovskiy et al., 2020)."""
    height = shape[0] // tiles_a_side
    width = shape[1] // tiles_a_side
    picture = np.zeros((tiles_a_side * height, tiles_a_side * width, 3), np.uint8)
    instances = np.zeros(picture.shape[:2], np.int16)
    boxes = np.zeros((0, 4))
    for y, x in product(range(0, picture.shape[0], height), range(0, picture.shape[1], width)):
        tile = _tile(examples[int(random.integers(len(examples)))], width, height, random)
        window = np.s_[y : y + height, x : x + width]
        picture[window] = tile.picture
        instances[window] = np.where(tile.instances > 0, tile.instances + len(boxes), tile.instances)
        boxes = np.vstack([boxes, np.add(tile.boxes, (x, y, 0, 0))])
    return _Tile(picture, instances, boxes)


def _tile(example: ClassExample, width: int, height: int, random: np.random.Generator) -> _Tile:
    """Return a random window around one of an image's objects, resized to that size."""
    picture_size = np.array(example.picture().shape[1::-1])
    tile_size = np.array([width, height])
    size = np.ceil(tile_size / (tile_size / picture_size).max() / random.uniform(1, _MOST_TILE_ZOOM)).astype(int)
    middle = centres(random.choice(example.boxes[example.is_clear]))
    corner = (middle - random.uniform(0.25, 0.75, 2) * size).clip(0, picture_size - size).astype(int)
    return _cropped(example, corner, size, tile_size, random)


def _cropped(
    example: ClassExample, corner: np.ndarray, size: np.ndarray, tile_size: np.ndarray, random: np.random.Generator
) -> _Tile:
    """Resize the window of an image with that corner and size to `tile_size`, and perhaps mirror it."""
    window = np.s_[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]]
    width, height = tile_size
    zoom = tile_size / size
    near = (zoom * (example.boxes[:, :2] - corner)).clip(0, tile_size)
    far = (zoom * (example.boxes[:, :2] + example.boxes[:, 2:] - corner)).clip(0, tile_size)
    boxes = np.hstack([near, far - near])
    instances = resized(_instances(example)[window], width, height, cv2.INTER_NEAREST_EXACT)
    is_tiny = np.append(False, boxes[:, 2:].min(axis=1) < _LEAST_SIDE)  # by number, from 0 for the background
    instances[is_tiny[instances.clip(0)]] = UNKNOWN
    picture = resized(example.picture()[window], width, height)
    if random.random() < 0.5:
        return _Tile(picture, instances, boxes)
    boxes[:, 0] = width - far[:, 0]
    return _Tile(picture[:, ::-1], instances[:, ::-1], boxes)


def _instances(example: ClassExample) -> np.ndarray:
    """Return an image's (height, width) map of instances. A pixel in several boxes goes to the nearest middle.

    Labels keep one mask for each class, and so do not say which of its objects a pixel is of.
    """
    mask = example.mask()
    ys, xs = np.nonzero(mask)
    points = np.column_stack([xs, ys]) + 0.5
    nearest = np.full(len(points), np.inf)
    owners = np.full(len(points), UNKNOWN)
    for number, (box, is_clear) in enumerate(zip(example.boxes, example.is_clear, strict=True), 1):
        across, down = (np.abs(points - centres(box)) / (box[2:] / 2 + 0.5)).T  # 1 on its sides
        distances = np.where(np.maximum(across, down) <= 1, across**2 + down**2, np.inf)
        owners[distances < nearest] = number if is_clear else UNKNOWN
        nearest = np.minimum(nearest, distances)
    instances = np.zeros(mask.shape, np.int16)
    instances[ys, xs] = owners
    return instances
