"""What counts as moving on its own, in a run of small pictures."""

import cv2
import numpy as np
import pytest

from flobject_scale.vision.activity import _in_chains, activity_in, small_size, smoothed
from flobject_scale.vision.change import _unexplained
from flobject_scale.vision.picture import grey, resized
from tests.support.films import scenery

RATE = 10
SCENE = grey(scenery(1, 320, 192))


def rain(picture, time, random):
    starts = random.uniform(0, (320, 192), (20, 2))
    return cv2.polylines(picture, np.stack([starts, starts + np.array([2, 14])], 1).astype(np.int32), False, 240)


def shake(picture, time, random):
    move = np.column_stack([np.eye(2), random.normal(0, 2, 2)])
    return cv2.warpAffine(picture, move, (320, 192), borderMode=cv2.BORDER_REFLECT)


def barred_rain(picture, time, random):
    return cv2.copyMakeBorder(rain(picture, time, random)[:, 100:220], 0, 0, 100, 100, cv2.BORDER_CONSTANT)


NUISANCES = {
    "none": lambda picture, time, random: picture,
    "noise": lambda picture, time, random: cv2.add(picture, random.normal(0, 12, picture.shape), dtype=cv2.CV_8U),
    "rain": rain,
    "rain between bars": barred_rain,
    "shake": shake,
    "clouds": lambda picture, time, random: (picture * (0.8 + 0.2 * np.sin(np.arange(320) / 90 + time))).astype("u1"),
    "a lamp": lambda picture, time, random: picture // 2 if time < 1.5 else picture,
    "seconds": lambda picture, time, random: cv2.putText(picture, f"12:00:{time:02.0f}", (8, 100), 0, 0.6, 255, 2),
    "hundredths": lambda picture, time, random: cv2.putText(picture, f"{1.03 * time:05.2f}", (8, 20), 0, 0.6, 255, 2),
    "dimness": lambda picture, time, random: picture // 10 + 16,
}


def active_cells(nuisance, side=24, speed=16):
    """Of 10 s, in which a plain square moves from the fourth to the seventh."""
    random = np.random.default_rng(0)
    pictures = []
    for time in np.arange(10 * RATE) / RATE:
        picture = SCENE.copy()
        left = 120 + round(speed * np.clip(time - 4, 0, 3))
        picture[120 : 120 + side, left : left + side] = 0
        pictures.append(smoothed(resized(nuisance(picture, time, random), *small_size(320, 192))))
    return activity_in(pictures, 1 / RATE).cells


def active_span(cells):
    return np.flatnonzero(cells.any(axis=(1, 2)))[[0, -1]] / RATE


@pytest.mark.parametrize("nuisance", NUISANCES)
def test_only_the_thing_is_active_and_only_while_it_moves(nuisance):
    assert active_span(active_cells(NUISANCES[nuisance])) == pytest.approx([4, 7], abs=0.7)


@pytest.mark.parametrize(("side", "speed"), [(3, 16), (24, 3)], ids=["small", "slow"])
def test_a_slight_movement_is_seen(side, speed):
    assert active_span(active_cells(NUISANCES["none"], side, speed)) == pytest.approx([4, 7], abs=1)


def test_the_active_cells_are_on_the_things_path():
    rows, columns = np.nonzero(active_cells(NUISANCES["none"]).any(axis=0))
    corners = 8 * np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert corners == pytest.approx([120, 120, 192, 144], abs=8)


def test_a_chain_keeps_a_path_and_drops_a_speck():
    path = np.zeros((4, 5, 9), bool)
    path[range(4), 1, range(4)] = True
    cells = path.copy()
    cells[1:3, 4, 8] = True
    np.testing.assert_array_equal(_in_chains(cells, links=2, reach=1), path)


def test_the_kernel_of_change_equals_its_plain_version():
    planes = np.random.default_rng(0).integers(256, size=(5, 16, 24), dtype=np.uint8)
    before, after, light_before, light_after, ranges = planes.astype(float)
    added = light_after - light_before
    errors = np.abs([after - before - light for light in (0, added, added * before / (light_before + 1))])
    np.testing.assert_allclose(_unexplained(*planes, 0.1), (errors.min(axis=0) - 0.1 * ranges).clip(0), atol=1.001)
