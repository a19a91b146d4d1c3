import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import flobject_scale
from flobject_scale import dense_sift, sift_flow
from flobject_scale.alignment.propagation import best_labels, padded
from flobject_scale.vision.dense_sift import halved
from flobject_scale.vision.textons import pyramid_histogram
from tests.support.films import scenery


def test_dense_sift_matches_its_plain_twin():
    picture = scenery(1, 37, 21)
    dx, dy = (ndimage.correlate1d(picture / 255, [-0.5, 0, 0.5], axis, mode="nearest") for axis in (1, 0))
    gradients = dx + 1j * dy
    gradient = np.take_along_axis(gradients, np.abs(gradients).argmax(axis=2)[..., None], axis=2)
    planes = np.abs(gradient) * np.cos(np.angle(gradient) - np.arange(8) * np.pi / 4).clip(0) ** 9
    for axis in (0, 1):
        planes = ndimage.correlate1d(planes, [0.25, 1, 1, 1, 0.25], axis, mode="nearest")
    planes = np.pad(planes, ((4, 5), (4, 5), (0, 0)), "edge")
    cells = np.dstack([planes[y : y + 21, x : x + 37] for y, x in product(range(0, 12, 3), repeat=2)])
    plain = 255 * cells / (np.linalg.norm(cells, axis=2, keepdims=True) + 0.01)
    assert np.quantile(np.abs(dense_sift(picture) - plain), 0.99) < 1.1  # two channels can tie for the strongest
    np.testing.assert_array_equal(dense_sift(picture, step=4), dense_sift(picture)[2:20:4, 2:36:4])


def test_halving_filters_by_1_3_3_1():
    descriptors = np.random.default_rng(0).integers(256, size=(7, 10, 128), dtype=np.uint8)
    plain = descriptors.astype(float)
    for axis in (0, 1):
        plain = ndimage.correlate1d(plain, np.array([1, 3, 3, 1]) / 8, axis, mode="nearest", origin=-1)
    np.testing.assert_allclose(halved(descriptors), plain[::2, ::2], atol=2.5)


def energies(flows, costs, centres, smoothness, cap, displacement):
    """Of (n, height, width, 2) flows, where costs is (height, width, dy, dx)."""
    labels = flows - centres + costs.shape[2] // 2
    y, x = np.indices(centres.shape[:2])
    total = costs[y, x, labels[..., 1], labels[..., 0]].sum(axis=(1, 2)) + displacement * np.abs(flows).sum(
        axis=(1, 2, 3)
    )
    return total + sum(np.minimum(smoothness * np.abs(np.diff(flows, axis=a)), cap).sum(axis=(1, 2, 3)) for a in (1, 2))


def gap_to_brute_force(costs, random):
    height, width = costs.shape[:2]
    centres, weights = random.integers(-2, 3, (height, width, 2)), (300, 700, 20)
    table = np.zeros((padded(height), 9, padded(width)), np.uint16)
    table[:height, :, :width] = costs.reshape(height, width, 9).swapaxes(1, 2)
    everything = (
        centres + np.indices((3,) * centres.size, np.int8).reshape(centres.size, -1).T.reshape(-1, *centres.shape) - 1
    )
    found = best_labels(table, centres, *weights, rounds=8)
    return energies(found[None], costs, centres, *weights)[0] / energies(everything, costs, centres, *weights).min() - 1


@pytest.mark.parametrize("shape", [(1, 5), (5, 1)])
@pytest.mark.parametrize("seed", range(8))
def test_belief_propagation_is_exact_on_chains(shape, seed):
    """Costs that are a sum over dx and dy leave two chains. Any other cost ties them into a ladder, which has loops."""
    random = np.random.default_rng(seed)
    costs = random.integers(1000, size=(*shape, 3, 1)) + random.integers(1000, size=(*shape, 1, 3))
    assert gap_to_brute_force(costs, random) == 0


def test_on_tiny_grids_it_is_within_2_per_cent_on_average():
    random = np.random.default_rng(0)
    gaps = [
        gap_to_brute_force(random.integers(2000, size=(*shape, 3, 3)), random) for shape in [(2, 2)] * 30 + [(2, 3)] * 3
    ]
    assert np.mean(gaps) < 0.02
    assert np.mean(np.equal(gaps, 0)) > 0.8


@pytest.mark.parametrize(("dx", "dy", "share"), [(0, 0, 1), (20, -10, 0.99), (100, -50, 0.9)])
def test_a_shift_is_found(dx, dy, share):
    world = scenery(2, 400, 320)
    first, second = world[:256, 100:356], world[-dy : 256 - dy, 100 - dx : 356 - dx]
    alignment = sift_flow(first, second)
    assert np.all(alignment.flow[-dy:, : 256 - dx] == (dx, dy), axis=2).mean() >= share
    assert (alignment.warp(second) == first)[-dy:, : 256 - dx].mean() >= share


@pytest.mark.parametrize("shapes", [((1, 1), (1, 1)), ((3, 90), (70, 5)), ((130, 17), (2, 2)), ((33, 47), (160, 90))])
def test_any_two_shapes_work_and_the_energy_is_the_stated_one(shapes):
    first, second = (scenery(seed, 200, 200)[:height, :width] for seed, (height, width) in enumerate(shapes))
    alignment = sift_flow(first, second)
    x, y = np.moveaxis(alignment.flow.astype(int), 2, 0) + np.indices(shapes[0])[::-1]
    inside = (x >= 0) & (x < shapes[1][1]) & (y >= 0) & (y < shapes[1][0])
    distances = np.abs(dense_sift(first)[inside].astype(int) - dense_sift(second)[y[inside], x[inside]]).sum(axis=1)
    np.testing.assert_array_equal(alignment.residual[inside], distances)
    assert np.isnan(alignment.residual[~inside]).all()
    assert alignment.data >= distances.sum()


def test_without_continuity_each_pixel_takes_its_best_match():
    smooth, free = (sift_flow(scenery(3, 64, 64), scenery(4, 64, 64), smoothness=weight) for weight in (510, 0))
    assert free.smoothness == 0
    assert free.data < 0.9 * smooth.data


def test_a_pyramid_sees_where_words_are():
    words = np.arange(1024).reshape(32, 32) // 4
    assert pyramid_histogram(words).sum() == pytest.approx(1)
    assert np.minimum(pyramid_histogram(words), pyramid_histogram(words[::-1])).sum() == pytest.approx(0.25)


def test_kernels_are_cached_when_the_package_cannot_be_written_to(tmp_path):
    package = tmp_path / "flobject_scale"
    shutil.copytree(Path(flobject_scale.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "vision/__pycache__").touch()  # even root cannot write into that
    script = "import numpy, flobject_scale; flobject_scale.dense_sift(numpy.zeros((9, 9), 'u1'))"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    first, second = (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, check=True)
        for _ in "12"
    )
    assert first.stderr.count(b"compiling") == 1
    assert second.stderr == b""


def test_a_kernel_that_has_moved_does_not_load_its_old_cache(tmp_path):
    source = "import numpy\nfrom flobject_scale.jit import kernel\n@kernel\ndef ones():\n    return numpy.ones(2)\n"
    for package in ("before", "after"):
        (tmp_path / package / package).mkdir(parents=True)
        (tmp_path / package / package / "kernels.py").write_text(source)
        command = [sys.executable, "-c", f"import {package}.kernels as k; k.ones()"]
        subprocess.run(command, cwd=tmp_path / package, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
