import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.media import jpeg
from flobject_scale.vision.bars import content_box
from flobject_scale.vision.picture import Box, is_blank
from tests.support.films import scenery


def barred(rows, columns, level=0):
    return np.pad(scenery(3), ((rows, rows), (columns, columns), (0, 0)), constant_values=level)


@given(st.sampled_from([0, 8, 21, 60]), st.sampled_from([0, 9, 40, 200]), st.sampled_from([0, 16]))
def test_bars_come_off(rows, columns, level):
    picture = jpeg.decode(jpeg.encode(barred(rows, columns, level), 75))
    np.testing.assert_allclose(content_box(picture).of(picture).shape[:2], (180, 320), atol=3)


def test_a_box_converts_from_pixels():
    assert Box.from_pixels((40, 10, 80, 50), 160, 100) == (0.25, 0.1, 0.75, 0.6)


def test_a_subtitle_does_not_save_a_bar():
    picture = cv2.putText(barred(40, 0), "and then she said", (70, 248), 0, 0.6, (255, 255, 255), 1)
    assert content_box(picture).of(picture).shape[0] == pytest.approx(180, abs=3)


def test_dark_pictures_are_left_whole():
    night, title = scenery(3), cv2.putText(np.zeros((180, 320, 3), np.uint8), "FIN", (90, 120), 0, 3, (255,) * 3, 6)
    night[:70] = 0
    assert content_box(night) == content_box(title) == content_box(np.zeros_like(title)) == Box()


def test_blank_means_flat_and_not_dark():
    assert is_blank(np.random.default_rng(0).integers(120, 130, (256, 455, 3), np.uint8))
    assert not is_blank(scenery(0) // 8)


def assert_finds(picture, left, top):
    found = content_box(jpeg.decode(jpeg.encode(picture, 85)))
    across, down = left / picture.shape[1], top / picture.shape[0]
    assert found == pytest.approx((across, down, 1 - across, 1 - down), abs=0.012)


@pytest.mark.parametrize("rows", [(250,), (236, 254), (226, 246)], ids=["a line", "two", "touching the picture"])
def test_a_wide_subtitle_is_in_its_bar(rows):
    picture = barred(40, 0)
    for row in rows:
        cv2.putText(picture, "We should have left before the river rose.", (4, row), 0, 0.48, (255,) * 3, 2)
    assert_finds(picture, 0, 40)


def test_a_logo_is_in_its_bar():
    assert_finds(cv2.rectangle(barred(40, 0), (250, 5), (310, 35), (255, 200, 0), -1), 0, 40)


def test_a_film_on_an_upright_screen():
    assert_finds(barred(400, 0), 0, 400)


@pytest.mark.parametrize("is_curved", [False, True])
@pytest.mark.parametrize("way", [1, -1], ids=["sky", "ground"])
def test_a_black_part_of_the_scene_is_no_bar(way, is_curved):
    picture, (y, x) = barred(40, 0), np.indices((260, 320))
    picture[y < 120 + is_curved * (x - 160) ** 2 / 400] = 0
    assert_finds(picture[::way], 0, 40)


@pytest.mark.parametrize("softness", [1, 30, 80])
@pytest.mark.parametrize("radius", [60, 85, 130])
def test_a_spotlight_has_no_bars(radius, softness):
    y, x = np.indices((180, 320))
    light = ((radius - np.hypot(x - 150, y - 90)) / softness).clip(0, 1)
    assert content_box((scenery(3) * light[..., None]).astype(np.uint8)) == Box()


def test_bars_that_are_off_centre():
    found = content_box(np.pad(scenery(3), ((15, 60), (0, 0), (0, 0))))
    assert found == pytest.approx((0, 15 / 255, 1, 195 / 255), abs=0.012)


def test_a_boxed_subtitle_is_in_its_bar():
    assert_finds(cv2.rectangle(barred(40, 0), (70, 220), (250, 242), (70, 70, 70), -1), 0, 40)
