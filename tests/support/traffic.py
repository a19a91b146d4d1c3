"""A small film of a road, with things whose paths are known, and a store in which it has been tracked."""

from typing import NamedTuple

import numpy as np

from tests.support.films import scenery, write_video
from tests.support.stores import quick_store

WIDTH = 256
HEIGHT = 144
RATE = 10
SIDE = 32


class Thing(NamedTuple):
    """A textured square that crosses the picture at an even speed, and is whole in every frame that shows it."""

    start: float
    end: float
    first_x: int
    last_x: int
    y: int

    def box_at(self, time):
        """Its x, y, width and height, or None while it is not there."""
        if not self.start <= time < self.end:
            return None
        return round(np.interp(time, (self.start, self.end), (self.first_x, self.last_x))), self.y, SIDE, SIDE


THINGS = (Thing(1, 5, 0, WIDTH - SIDE, 20), Thing(2, 6, WIDTH - SIDE, 0, 90))


def road(things=THINGS, seconds=7, seed=0, times=None):
    """Yield the pictures of a fixed camera, at those `times` or else `RATE` a second."""
    background = scenery(seed, WIDTH, HEIGHT)
    textures = [scenery(900 + number, SIDE, SIDE) // 4 + np.uint8(190 * (number % 2)) for number in range(len(things))]
    for time in times or np.arange(seconds * RATE) / RATE:
        picture = background.copy()
        for thing, texture in zip(things, textures, strict=True):
            if box := thing.box_at(time):
                picture[box[1] : box[1] + SIDE, box[0] : box[0] + SIDE] = texture
        yield picture


def write_road(path, things=THINGS, seconds=7, seed=0, **options):
    return write_video(path, road(things, seconds, seed), rate=RATE, **options)


def tracked_store(folder):
    """Return the store `folder/store`, in which `folder/films/road.mp4`, a film of `THINGS`, has been tracked."""
    store = quick_store(folder / "store")
    store.run(write_road(folder / "films/road.mp4"))
    store.track()
    return store
