"""Crossings of a line, on paths that are written out."""

import numpy as np
import pytest

from flobject_scale.tracks.counting import crossings, whole_path

UPRIGHT = (100, 0, 100, 200)


def crossed(points, line=UPRIGHT):
    """The crossings of a box of 40 by 40 pixels whose centre is at these points, a second apart."""
    boxes = np.c_[np.array(points) - 20, np.full((len(points), 2), 40)]
    return list(crossings(np.arange(len(points), dtype=float), boxes, line))


def along(*xs, y=50):
    return [(x, y) for x in xs]


@pytest.mark.parametrize(
    ("points", "line", "direction"),
    [
        (along(60, 140), UPRIGHT, "left to right"),
        (along(140, 60), UPRIGHT, "right to left"),
        (along(60, 140), (100, 200, 100, 0), "left to right"),
        ([(50, 60), (50, 140)], (0, 100, 200, 100), "top to bottom"),
        ([(100, 140), (100, 60)], (200, 130, 0, 70), "bottom to top"),
    ],
)
def test_a_direction_does_not_depend_on_the_order_of_the_ends(points, line, direction):
    assert crossed(points, line) == [(pytest.approx(0.5), direction)]


@pytest.mark.parametrize(
    ("points", "directions"),
    [
        (along(60, 97, 103, 98, 104, 96, 102, 140), ["left to right"]),
        (along(60, 100, 100, 140), ["left to right"]),
        (along(60, 97, 103, 98, 60), []),
        (along(97, 103, 98, 104), []),
        (along(60, 140, 60), ["left to right", "right to left"]),
        (along(96, 120, 160), ["left to right"]),
        (along(40, 80, 104), ["left to right"]),
    ],
    ids=["jitter", "a stop on it", "a turn on it", "standing", "there and back", "a late start", "an early end"],
)
def test_only_real_crossings_count(points, directions):
    assert [crossing.direction for crossing in crossed(points)] == directions


@pytest.mark.parametrize(
    ("points", "count"),
    [
        (along(60, 140, y=201), 0),
        (along(60, 140, y=199), 1),
        ([(60, 150), (140, 290)], 0),
        ([(60, 190), (103, 190), (97, 190), (97, 230), (140, 230)], 0),
        ([(60, 230), (140, 230), (140, 50), (60, 50)], 1),
    ],
)
def test_a_line_counts_only_between_its_ends(points, count):
    assert len(crossed(points)) == count


@pytest.mark.parametrize(
    ("lefts", "x", "count"),
    [
        (range(-50, 100, 5), 3, 1),
        (range(100, 195, 5), 197, 1),
        ([10, 60, 110], 20, 1),
        ([100, 110, 120], 125, 0),
        ([50, 30, 10, -10, -20, -20, -20], 3, 0),
        ([-50, -45, -40, -45, -50], 15, 0),
    ],
    ids=["coming in", "going out", "first seen past it", "found in the middle", "stopping short", "peeping in"],
)
def test_a_thing_that_the_frame_cuts_off_crosses_when_its_true_centre_does(lefts, x, count):
    """A thing of 60 by 40 pixels moves in a frame of 200 by 200."""
    starts = np.clip(lefts, 0, 200)
    stops = np.clip(np.add(lefts, 60), 0, 200)
    boxes = np.array([(start, 80, stop - start, 40) for start, stop in zip(starts, stops, strict=True)])
    path = whole_path(np.arange(len(boxes)) / 6, boxes, np.array([200, 200]))
    assert len(list(crossings(*path, (x, 0, x, 200)))) == count
