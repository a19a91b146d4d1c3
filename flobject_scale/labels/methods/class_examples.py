"""Labelled images as one class sees them, and what its box head learns from them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.box_learning import UNKNOWN, BoxExample
from flobject_scale.objects.box_network import Inputs
from flobject_scale.vision.boxes import centres
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

Encode = Callable[[Sequence[np.ndarray]], list[Tokens]]  # runs pictures through the transformer

_VIEWS_AN_IMAGE = 2
_MOST_VIEWS = 120
_VIEW_SIZES = (18, 300)  # pixels: the range of the root of the area that a view gives its object
_VIEW_ZOOMS = (0.35, 5)  # at least and at most
_VIEW_SIDES = (294, 252)  # the most width and height of a view
_LEAST_SIDE = 7  # pixels, of an object that a view teaches


class ClassExample(NamedTuple):
    """A labelled image, as one class sees it."""

    picture: Callable[[], np.ndarray]
    tokens: Callable[[], Tokens]
    mask: Callable[[], np.ndarray]  # bool
    boxes: np.ndarray  # (n, 4)
    is_typical: np.ndarray  # (n,) bool: clear, and not tiny
    is_clear: np.ndarray  # (n,) bool; a crowd, say, is neither a positive nor a negative


class _View(NamedTuple):
    picture: np.ndarray
    instances: np.ndarray
    boxes: np.ndarray


def box_examples(examples: Sequence[ClassExample], encode: Encode) -> list[BoxExample]:
    """Return the box head's examples: the images themselves, and views of their objects at other sizes.

    A thing's tokens change with its size, so a head that saw one size alone would miss the others.
    """
    random = np.random.default_rng(0)
    positives = [example for example in examples if example.is_clear.any()]
    views = [_view(example, random) for example in (positives * _VIEWS_AN_IMAGE)[:_MOST_VIEWS]]
    whole = [(example.tokens(), _instances(example), example.boxes) for example in examples]
    all_tokens = encode([view.picture for view in views])
    resized_ones = [(tokens, view.instances, view.boxes) for tokens, view in zip(all_tokens, views, strict=True)]
    return [BoxExample.of(Inputs.of(tokens, None), *objects) for tokens, *objects in whole + resized_ones]


def _view(example: ClassExample, random: np.random.Generator) -> _View:
    """Return a window around a random object, zoomed so that the object has a random size, and perhaps mirrored."""
    picture = example.picture()
    picture_size = np.array(picture.shape[1::-1])
    box = random.choice(example.boxes[example.is_clear])
    zoom = np.clip(np.exp(random.uniform(*np.log(_VIEW_SIZES))) / np.sqrt(box[2:].prod() + 1), *_VIEW_ZOOMS)
    size = np.minimum(np.divide(_VIEW_SIDES, zoom), picture_size).astype(int)
    corner = (centres(box) - random.uniform(0.25, 0.75, 2) * size).clip(0, picture_size - size).astype(int)
    window = np.s_[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]]
    width, height = np.ceil(zoom * size).astype(int)

    near = (zoom * (example.boxes[:, :2] - corner)).clip(0, (width, height))
    far = (zoom * (example.boxes[:, :2] + example.boxes[:, 2:] - corner)).clip(0, (width, height))
    boxes = np.hstack([near, far - near])
    instances = resized(_instances(example)[window], width, height, cv2.INTER_NEAREST_EXACT)
    is_tiny = np.append(False, boxes[:, 2:].min(axis=1) < _LEAST_SIDE)  # by number, from 0 for the background
    instances[is_tiny[instances.clip(0)]] = UNKNOWN
    picture = resized(picture[window], width, height)
    if random.random() < 0.5:
        return _View(picture, instances, boxes)
    boxes[:, 0] = width - far[:, 0]
    return _View(picture[:, ::-1].copy(), instances[:, ::-1], boxes)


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
