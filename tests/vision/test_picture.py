import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flobject_scale.media import jpeg
from flobject_scale.vision.picture import Box, content_box, is_blank
from tests.support.films import scenery


def barred(rows, columns, level=0):
    return np.pad(scenery(3), ((rows, rows), (columns, columns), (0, 0)), constant_values=level)


@given(st.sampled_from([0, 8, 21, 60]), st.sampled_from([0, 9, 40, 200]), st.sampled_from([0, 16]))
def test_bars_come_off(rows, columns, level):
    picture = jpeg.decode(jpeg.encode(barred(rows, columns, level), 75))
    np.testing.assert_allclose(content_box(picture).of(picture).shape[:2], (180, 320), atol=3)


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
