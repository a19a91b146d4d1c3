"""The kernels of the patch descriptors against plain numpy and OpenCV, which stored vocabularies were learnt with."""

import cv2
import numpy as np

from flobject_scale.vision import hog, patches
from flobject_scale.vision.picture import grey
from tests.support.films import scenery

LUMA = grey(scenery(1, 96, 64))
BORDERED = cv2.copyMakeBorder(LUMA, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
DX, DY = (cv2.Sobel(LUMA, cv2.CV_32F, *axis, ksize=1) for axis in ((1, 0), (0, 1)))


def cell_sums(plane):
    return plane.reshape(8, 8, 12, 8).sum(axis=(1, 3))


def test_histograms_share_each_gradient_between_two_orientations():
    magnitude, angle = cv2.cartToPolar(DX, DY)
    distances = (np.abs((angle * 9 / np.pi - number + 4.5) % 9 - 4.5) for number in range(9))
    plain = np.dstack([cell_sums(magnitude * (1 - distance).clip(0)) for distance in distances])
    np.testing.assert_allclose(hog._cell_histograms(BORDERED), plain, atol=0.01)


def test_cell_means_are_those_of_whole_planes():
    luma = LUMA.astype(float)
    planes = np.hypot(DX, DY), luma, luma * luma, DX * DX, DX * DY, DY * DY
    np.testing.assert_allclose(patches._cell_means(BORDERED), [cell_sums(plane) / 64 for plane in planes], atol=1e-3)


def test_densities_are_gaussian():
    points = np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
    plain = np.exp(-np.square(points[:, None] - points[:10]).sum(axis=2) / 2).mean(axis=1)
    np.testing.assert_allclose(patches._densities(points.T.copy(), points[:10]), plain, atol=1e-6)
