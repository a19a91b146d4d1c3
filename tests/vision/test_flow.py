import cv2
import numpy as np
import pytest

from flobject_scale.vision.fitting import camera_motion
from flobject_scale.vision.flow import grid_points, pixel_grid
from flobject_scale.vision.motion import _matching_errors, is_moving, pair_motion
from flobject_scale.vision.picture import grey
from flobject_scale.vision.tracking import grid_flow
from tests.support.films import scenery


def panning_pair(object_step):
    """The picture moves 3 px left and 1 px up."""
    world = scenery(1, 340, 260)
    first, second = world[10:250, 10:330].copy(), world[11:251, 13:333].copy()
    if object_step:
        first[80:160, 80:160] = second[79:159, 77 + object_step : 157 + object_step] = scenery(2, 80, 80)
    return first, second


def measured(first, second, gap=None):
    flow = grid_flow(grey(first), grey(second))
    camera, field, *_ = pair_motion(first, second, flow, gap)
    return flow, camera, field


def test_a_pan_is_the_cameras_motion_alone():
    flow, camera, motion = measured(*panning_pair(0))
    np.testing.assert_allclose(np.median(flow, axis=(0, 1)), [-3, -1], atol=0.05)
    np.testing.assert_allclose(camera, [[1, 0, -3], [0, 1, -1], [0, 0, 1]], atol=0.1)
    assert not is_moving(motion)


@pytest.mark.parametrize(("gap", "speed"), [(1 / 25, 4), (2 / 25, 2), (None, 4)])
def test_an_object_keeps_its_own_speed(gap, speed):
    *_, motion = measured(*panning_pair(4), gap)
    np.testing.assert_allclose(np.median(motion[12:18, 12:18], axis=(0, 1)), [speed, 0], atol=0.2)
    assert is_moving(motion)


def test_driving_down_a_street_moves_only_what_crosses_it():
    first = cv2.resize(np.random.default_rng(0).integers(256, size=(60, 80), dtype=np.uint8), (320, 240))
    offsets = pixel_grid(240, 320) - np.float32([160, 120])
    nearness = np.maximum(np.abs(offsets[..., :1]) / 160, offsets[..., 1:] / 120)  # two walls and a road
    second = cv2.remap(first, pixel_grid(240, 320) - 0.04 * nearness * offsets, None, cv2.INTER_CUBIC)
    second[160:200, 143:183] = first[160:200, 140:180]
    moving = np.linalg.norm(measured(first, second)[2], axis=2) > 1.5
    assert moving[21:24, 18:22].mean() > 0.8
    assert moving[:18].mean() < 0.02


@pytest.mark.parametrize("shape", [(16, 16), (17, 64), (250, 333)], ids=str)
def test_any_size_gives_the_grid_of_its_whole_cells(shape):
    picture = grey(scenery(1, *shape[::-1]))
    np.testing.assert_array_equal(grid_flow(picture, picture), np.zeros((shape[0] // 8, shape[1] // 8, 2)))


def test_a_large_shift_is_followed():
    world = grey(scenery(1, 400, 300))
    flow = grid_flow(world[20:276, 40:360], world[32:288, 15:335])
    np.testing.assert_allclose(np.median(flow, axis=(0, 1)), [25, -12], atol=0.05)


def test_the_camera_is_fitted_in_spite_of_an_object():
    truth, points = np.array([[1.02, 0.01, -3], [-0.01, 1.02, 2], [2e-5, 0, 1]]), grid_points((30, 40))
    flow = cv2.perspectiveTransform(points, truth) - points
    flow[5:20, 5:25] += 6
    np.testing.assert_allclose(camera_motion(flow), truth, atol=1e-3)


def test_flow_that_the_pictures_do_not_bear_out_is_no_motion_of_the_camera():
    picture = grey(scenery(1, 320, 240))
    camera = pair_motion(picture, picture, np.full((30, 40, 2), 4, np.float32), None).camera
    np.testing.assert_array_equal(camera, np.eye(3))


def test_things_that_fill_the_picture_keep_their_speed():
    """Three bands move apart, so the camera can explain only one. The others are 4 and 8 px from it, or 4 and 4."""
    first = grey(scenery(1, 320, 240))
    second = np.vstack([np.roll(band, step, axis=1) for band, step in zip(np.split(first, 3), (4, -4, 0), strict=True)])
    assert 1.5 < pair_motion(first, second, grid_flow(first, second), None).object_speed < 4.2


def test_matching_errors_equal_those_of_a_warp():
    before, after = (grey(scenery(seed, 40, 32)) for seed in (1, 2))
    flow = np.full((8, 10, 2), (1.5, 2.5), np.float32)
    warped = cv2.remap(after.astype(np.float32), pixel_grid(32, 40) + flow[0, 0] / 2, None, cv2.INTER_LINEAR)
    expected = np.abs(warped - before).reshape(8, 4, 10, 4).mean(axis=(1, 3))
    np.testing.assert_allclose(_matching_errors(before, after, flow)[:-1, :-1], expected[:-1, :-1], atol=0.01)
