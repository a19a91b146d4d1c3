"""Drawn streets with their class masks."""

from unittest.mock import patch

import numpy as np
from PIL import Image


def street(seed, has_car=True):
    """Sky over a road, with a chequered car on it. Returns the picture, its mask and the car's box."""
    random = np.random.default_rng(seed)
    horizon, x = random.integers(30, 45), random.integers(5, 90)
    mask = np.where(np.arange(96)[:, None] < horizon, 0, 7).repeat(128, axis=1).astype(np.uint8)
    picture = np.where(mask[..., None], (90, 90, 80), (130, 170, 240)) + random.normal(
        0, 2 * mask[..., None], (96, 128, 3)
    )
    box = (x, horizon + 10, 32, 24)
    if has_car:
        mask[box[1] : box[1] + 24, x : x + 32] = 3
        picture[box[1] : box[1] + 24, x : x + 32] = (np.indices((24, 32)) // 8).sum(axis=0)[..., None] % 2 * 150 + (
            100,
            20,
            20,
        )
    return picture.clip(0, 255).astype(np.uint8), mask, box


def write_streets(folder):
    for number in range(30):
        for kind, array in zip(("images", "masks"), street(number, number % 3 > 0), strict=False):
            (folder / kind).mkdir(exist_ok=True)
            Image.fromarray(array).save(folder / kind / f"{number}.png")
    (folder / "classes.txt").write_text("0 Sky\n3 car\n7 road\n")
    for name, numbers in (("train", range(24)), ("test", range(24, 30))):
        (folder / f"{name}.txt").write_text("\n".join(map(str, numbers)))
    return folder


def imported(store, folder):
    return store.import_labels(
        folder / "masks", folder / "images", classes=folder / "classes.txt", only=folder / "train.txt"
    )


def few_negatives():
    """Make classic detectors learn from few random boxes in the block, for tests that do not judge their quality."""
    return patch("flobject_scale.labels.methods.appearance._RANDOM_NEGATIVES", 300)
