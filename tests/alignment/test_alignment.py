"""The commands that are built on SIFT Flow."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from flobject_scale.alignment.pictures import align_pictures
from flobject_scale.settings import Settings
from tests.support.films import difference, scenery
from tests.support.stores import flobject


def test_align_writes_flow_in_the_first_pictures_pixels(tmp_path):
    world = scenery(1, 300, 200)
    Image.fromarray(world[30:150, 40:200]).save(tmp_path / "a.png")
    Image.fromarray(world).save(tmp_path / "b.png")
    result = json.loads(flobject("align", "a.png", "b.png", "--out", "x/f.flo", "--json", cwd=tmp_path).stdout)
    flow = cv2.readOpticalFlow(str(tmp_path / "x/f.flo"))
    assert flow.shape == (120, 160, 2)
    assert np.all(flow == (40, 30), axis=2).mean() > 0.99
    assert difference(np.asarray(Image.open(tmp_path / "x/f.warped.png")), world[30:150, 40:200]) < 1
    assert result["energy"] == pytest.approx(result["data"] + result["displacement"] + result["smoothness"])


def test_large_and_resized_pictures_keep_their_own_coordinates():
    world = scenery(1, 700, 500)
    shrunk = align_pictures(world[:400, :600], world[20:420, 40:640], Settings.of({"align.long_side": 300}))
    np.testing.assert_allclose(np.median(shrunk.flow, axis=(0, 1)), (-40, -20), atol=0.01)
    resized = align_pictures(world, cv2.resize(world, (350, 250), interpolation=cv2.INTER_AREA), Settings())
    np.testing.assert_allclose(resized.flow[300, 400], (-200.25, -150.25), atol=0.01)


def test_a_small_crop_is_found_both_ways():
    world = scenery(1, 480, 360)
    crop = world[140:240, 350:450]
    assert np.all(align_pictures(crop, world, Settings()).flow == (350, 140), axis=2).mean() > 0.98
    assert np.all(align_pictures(world, crop, Settings()).flow == (-350, -140), axis=2).mean() > 0.98
