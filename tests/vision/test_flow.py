import numpy as np
import pytest

from flobject_scale.vision.flow import camera_motion, dense_flow, independent_motion, is_moving, on_grid
from tests.support.films import scenery


def panning_pair(object_step):
    """The picture moves 3 px left and 1 px up."""
    world = scenery(1, 340, 260)
    first, second = world[10:250, 10:330].copy(), world[11:251, 13:333].copy()
    if object_step:
        first[80:160, 80:160] = second[79:159, 77 + object_step : 157 + object_step] = scenery(2, 80, 80)
    flow = on_grid(dense_flow(first, second))
    return flow, camera_motion(flow)


def test_a_pan_is_the_cameras_motion_alone():
    flow, camera = panning_pair(0)
    np.testing.assert_allclose(np.median(flow, axis=(0, 1)), [-3, -1], atol=0.05)
    np.testing.assert_allclose(camera, [[1, 0, -3], [0, 1, -1], [0, 0, 1]], atol=0.1)
    assert not is_moving(independent_motion(flow, camera, 1 / 25))


@pytest.mark.parametrize(("gap", "speed"), [(1 / 25, 4), (2 / 25, 2), (None, 4)])
def test_an_object_keeps_its_own_speed(gap, speed):
    motion = independent_motion(*panning_pair(4), gap)
    np.testing.assert_allclose(motion[12:18, 12:18].mean(axis=(0, 1)), [speed, 0], atol=0.2)
    assert is_moving(motion)
