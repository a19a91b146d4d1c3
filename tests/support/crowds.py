"""Made-up tokens of pictures with boxes in them, for the box head."""

import cv2
import numpy as np

from flobject_scale.objects.box_learning import BoxExample
from flobject_scale.objects.box_network import Inputs
from flobject_scale.vision.tokens import Tokens

PATCH = 14
SHAPE = (10 * PATCH, 14 * PATCH)
TOUCHING = np.array([(28, 28, 56, 84), (84, 42, 42, 70)], np.float32)


def crowd(boxes, seed=0):
    """Return the tokens and the map of instances of a picture with things in those boxes."""
    instances = np.zeros(SHAPE, np.int16)
    for number, (x, y, width, height) in enumerate(boxes.astype(int), 1):
        instances[y : y + height, x : x + width] = number
    return tokens_for(instances, seed), instances


def tokens_for(instances, seed):
    """All things share most of their token, as those of one kind do. A token also knows its place on its thing."""
    random = np.random.default_rng(seed)
    ground, kind = np.random.default_rng(1000).normal(size=(2, 24))
    looks = np.vstack([ground, kind + 0.8 * random.normal(size=(instances.max(), 24))])
    owners = instances[PATCH // 2 :: PATCH, PATCH // 2 :: PATCH]
    grid = looks[owners]
    for number in np.unique(owners[owners > 0]):
        x, y, width, height = np.divide(cv2.boundingRect(np.uint8(instances == number)), PATCH)
        rows, columns = np.nonzero(owners == number)
        grid[rows, columns, 0] = 6 * ((columns + 0.5 - x) / width - 0.5)
        grid[rows, columns, 1] = 6 * ((rows + 0.5 - y) / height - 0.5)
    grid += 0.2 * random.normal(size=grid.shape)
    return Tokens.of(grid.mean(axis=(0, 1)), grid, grid)


def pair_of_boxes(seed):
    """Two boxes side by side, which touch in every other picture."""
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.integers(0, 42, (2, 2)), random.integers((35, 50), (70, 98), (2, 2))])
    boxes[1, 0] = boxes[0, 0] + boxes[0, 2] + 16 * (seed % 2)
    return boxes.astype(np.float32)


def examples(count):
    for seed in range(count):
        boxes = pair_of_boxes(seed)
        tokens, instances = crowd(boxes, seed)
        yield BoxExample.of(Inputs.of(tokens, None), instances, boxes)
