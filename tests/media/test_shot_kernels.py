"""The kernels of shot detection against plain NumPy."""

import av
import numpy as np
import pytest

from flobject_scale.media.shot_detection.gradual_kernels import (
    RESIDUAL_SCALE,
    compared,
    mean_products,
    motion_residuals,
)
from flobject_scale.media.shot_detection.mismatch import mismatch, most_gained
from flobject_scale.media.shot_detection.thumbnails import thumbnail_of
from tests.support.films import scenery, shot

ROWS = np.random.default_rng(0).integers(-200, 200, (3, 50), np.int16)


def test_a_thumbnail_has_points_of_the_luma_and_their_means():
    planes = np.random.default_rng(0).integers(256, size=(216, 256), dtype=np.uint8)
    thumbnail = thumbnail_of(av.VideoFrame.from_ndarray(planes, "yuv420p"))
    np.testing.assert_array_equal(thumbnail.fine, planes[:144:2, ::2])
    np.testing.assert_array_equal(thumbnail.coarse, np.rint(thumbnail.fine.reshape(18, 4, 32, 4).mean(axis=(1, 3))))


def test_mean_products():
    first, second = np.array([[0, 1], [2, 1]])
    np.testing.assert_allclose(
        mean_products(ROWS, first, ROWS, second), (1.0 * ROWS[first] * ROWS[second]).mean(1), 1e-6
    )


def test_comparing_a_trio():
    first, middle, last = ROWS.astype(float)
    move_in = middle - first
    move_out = last - middle
    distances = [abs(last - first), abs(move_in) + abs(move_out), np.minimum(abs(move_in), abs(move_out))]
    expected = [*distances, first * last, abs(last - first) > 90, move_in**2, move_out**2, move_in * move_out]
    means = compared(ROWS, *np.arange(3)[:, None], np.int32([90]))
    np.testing.assert_allclose(means[:, 0], np.mean(expected, axis=1), 1e-6)


def test_motion_residuals_are_those_of_ridge_regression():
    pictures = np.random.default_rng(0).integers(256, size=(2, 6, 8), dtype=np.uint8)  # one block
    down, across = (2 * slope[1:-1, 1:-1].ravel() for slope in np.gradient(pictures.sum(axis=0, dtype=float)))
    change = np.diff(pictures.astype(float), axis=0)[0, 1:-1, 1:-1].ravel()
    gradients = np.array([across, down])
    shift = np.linalg.solve(gradients @ gradients.T + 30 * np.eye(2), gradients @ change)
    _, residuals = motion_residuals(pictures, np.array([0]), np.array([1]))
    expected = RESIDUAL_SCALE * (change - shift @ gradients)
    np.testing.assert_allclose(residuals.reshape(6, 8)[1:-1, 1:-1].ravel(), expected, atol=1.01)


@pytest.mark.parametrize(
    ("second", "least", "most"), [(scenery(1), 0, 0.02), (next(shot(1, 1)), 0.02, 0.3), (scenery(2), 0.5, 1)]
)
def test_the_share_of_lost_blocks_and_its_bound(second, least, most):
    thumbnails = [thumbnail_of(av.VideoFrame.from_ndarray(picture, "rgb24")) for picture in (scenery(1), second)]
    assert least <= mismatch(*thumbnails).gained <= most_gained(*thumbnails) <= most
