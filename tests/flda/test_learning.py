import numpy as np
import pytest

from flobject_scale import Priors, fit_flda
from flobject_scale.flda import descriptors


def planted(images=60, seed=0):
    """Every image draws all 20 words alike, so co-occurrence says nothing. Words below 6 move."""
    random = np.random.default_rng(seed)
    words = random.integers(20, size=(images, 12, 16))
    heading = np.exp(2j * np.pi * random.random((images, 1, 1)))
    flow = random.normal(0, 0.3, (*words.shape, 2)) + 5 * (words < 6)[..., None] * np.stack(
        [heading.real, heading.imag], -1
    )
    return words, flow


def purity(model):
    """The most that one topic's mass on the moving words differs from another's."""
    return np.ptp(model.topics[:, :6].sum(axis=1))


def test_only_motion_separates_the_planted_topics():
    words, flow = planted()
    anchored, symmetric, lda = (
        fit_flda(words, flow, priors, sweeps=300)
        for priors in (Priors.anchored(1, 1), Priors.symmetric(), Priors.lda())
    )
    assert min(purity(anchored), purity(symmetric)) > 0.9
    assert purity(lda) < 0.3
    for model in (anchored, symmetric):
        assert model.objectness[:6].min() > 0.9 > 0.1 > model.objectness[6:].max()


def test_training_stops_when_the_chain_settles_and_records_perplexity():
    words, flow = planted()
    model = fit_flda(words, flow, Priors.anchored(1, 1), sweeps=500, tolerance=0.05, held_out=planted(9, seed=1)[0])
    assert 10 < len(model.log_joint) < 100
    assert model.log_joint[-1] > model.log_joint[0]
    assert len(model.perplexity) == -(-len(model.log_joint) // 5)
    assert model.perplexity[-1] == pytest.approx(20, abs=0.5)


def test_descriptors_have_the_papers_shapes_and_add_up():
    words, flow = planted(10)
    model = fit_flda(words, flow, Priors.anchored(1, 1), sweeps=20)
    for blocks, count in ((descriptors.topic_histograms(words, model), 3), (descriptors.spatial_pyramid(words, 20), 5)):
        assert blocks.shape == (10, count, 20)
        np.testing.assert_array_equal(blocks[3, 0], np.bincount(words[3].ravel()))
        np.testing.assert_allclose(blocks[:, 1:].sum(axis=1), blocks[:, 0], rtol=1e-5)
        for norm, order in (("l1", 1), ("l2", 2)):
            lengths = np.linalg.norm(descriptors.normalised(blocks, norm).reshape(blocks.shape), order, axis=2)
            np.testing.assert_allclose(lengths, 1, rtol=1e-5)


def test_each_window_goes_to_its_nearest_topic():
    model = fit_flda(*planted(10), Priors.anchored(1, 1), sweeps=20)
    grid = np.random.default_rng(0).integers(20, size=(12, 30))
    grid[:, :14] %= 6
    windows = [np.bincount(grid[y : y + 10, x : x + 10].ravel(), minlength=20) / 100 for y, x in np.ndindex(3, 21)]
    nearest = [np.linalg.norm(model.topics - window, axis=1).argmin() for window in windows]
    np.testing.assert_allclose(descriptors.window_topics([grid], model)[0, 0], np.bincount(nearest) / 63)
