from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, gammaln, softmax

from flobject_scale.labels.methods import boxes
from flobject_scale.labels.methods.scenes import Scene, cluster_scenes, log_densities
from flobject_scale.labels.methods.svm import calibration
from flobject_scale.labels.methods.transfer import smoothest_labels
from flobject_scale.vision.perceptron import Perceptron
from tests.support.films import scenery

SCENES = [
    Scene(np.array([0, 1]), np.array([[0.2, 0.7, 0.3, 0.3], [0.5, 0.4, 0.4, 0.5]])),
    Scene(np.array([0]), np.array([[0.3, 0.6, 0.35, 0.3]])),
    Scene(np.array([1, 1]), np.array([[0.6, 0.45, 0.5, 0.4], [0.9, 0.5, 0.4, 0.45]])),
    Scene(np.array([], int), np.empty((0, 4))),
]
SCALES = np.array([0.1, 0.01, 0.01, 0.01])


def log_marginal(scenes):
    """In closed form: Dirichlet-multinomial classes, and each class's coordinates jointly Student-t."""
    classes, places = (np.concatenate(parts) for parts in zip(*scenes, strict=True))
    counts = np.bincount(classes, minlength=2)
    total = gammaln(0.2) - gammaln(0.2 + counts.sum()) + (gammaln(0.1 + counts) - gammaln(0.1)).sum()
    for k, axis in product(np.flatnonzero(counts), range(4)):
        shape = SCALES[axis] * (np.eye(counts[k]) + 1 / 0.1)
        total += stats.multivariate_t.logpdf(places[classes == k, axis], np.full(counts[k], 0.5), shape, 3)
    return total


def canonical(assignment):
    return tuple(list(dict.fromkeys(assignment)).index(cluster) for cluster in assignment)


def test_the_dirichlet_process_visits_partitions_as_often_as_it_should():
    partitions, alpha = sorted({canonical(each) for each in product(range(4), repeat=4)}), 2.0
    groups = [[[s for s, own in zip(SCENES, each, strict=True) if own == k] for k in set(each)] for each in partitions]
    exact = softmax(
        [sum(np.log(alpha) + gammaln(len(group)) + log_marginal(group) for group in each) for each in groups]
    )
    visits = list(map(canonical, cluster_scenes(SCENES, 2, alpha=alpha, sweeps=40_000).tolist()))
    assert len(partitions) == 15
    assert exact.max() < 0.6
    np.testing.assert_allclose([visits.count(each) / len(visits) for each in partitions], exact, atol=0.01)


def test_a_class_density_is_whole_and_knows_that_near_things_are_large():
    rows = np.linspace(0.4, 0.9, 30)
    scenes = [Scene(np.array([0]), np.array([[0.5, row, row**3 / 2, row**3 / 2]])) for row in rows]
    points = np.random.default_rng(0).uniform((-1, 0, -7, -7), (2, 1.3, 2, 2), (2_000_000, 4))
    densities = np.exp(log_densities(scenes, 1, np.column_stack([points[:, :2], np.exp(points[:, 2:])])))
    assert densities.mean() * 3 * 1.3 * 9 * 9 == pytest.approx(1, abs=0.07)
    [near], [far] = log_densities(scenes, 1, np.array([[0.5, 0.85, 0.3, 0.3], [0.5, 0.45, 0.3, 0.3]]))
    assert near > far + 3


@pytest.mark.parametrize("shape", [(1, 7), (7, 1)])
def test_the_random_field_is_exact_on_a_chain(shape):
    costs = np.random.default_rng(1).random((*shape, 3)).astype(np.float32)
    every = np.array(list(product(range(3), repeat=7)))
    energies = costs.reshape(7, 3)[np.arange(7), every].sum(axis=1) + 0.3 * (np.diff(every) != 0).sum(axis=1)
    found = smoothest_labels(costs, np.zeros((*shape, 3), np.uint8), 0.3).ravel()
    np.testing.assert_array_equal(found, every[energies.argmin()])
    assert (found != costs.argmin(axis=2).ravel()).any()


def test_box_features_are_cell_means_of_the_one_map():
    picture, further = scenery(0, 120, 100), np.random.default_rng(0).random((50, 60, 8), np.float32)
    cells = np.dstack([boxes._gradients_and_colour(picture), further])
    plain = cells[12:33, 11:39].reshape(7, 3, 7, 4, -1).mean(axis=(1, 3))
    features = boxes.FeatureMap(picture, further).of(np.array([[30, 30, 40, 30]]))
    np.testing.assert_allclose(features[0] ** 2, plain.ravel(), atol=1e-3)


def test_mirrored_features_are_those_of_the_mirror_image():
    picture = scenery(0, 120, 100)
    plain, mirror = boxes.FeatureMap(picture), boxes.FeatureMap(picture[:, ::-1].copy())
    turned = plain.mirrored(plain.of(np.array([[30, 30, 40, 30]])))
    np.testing.assert_allclose(turned**2, mirror.of(np.array([[50, 30, 40, 30]])) ** 2, atol=2e-3)


def test_most_boxes_have_a_candidate_and_suppression_keeps_one_each():
    random = np.random.default_rng(0)
    truth = np.column_stack([random.uniform(0, 150, (100, 2)), random.uniform(16, 60, (100, 2))])
    candidates = boxes.candidates(256, 256)
    overlap = boxes.overlaps(candidates, truth)
    assert overlap.max(axis=0).min() > 0.5
    [(best, _), (second, _)] = boxes.nms(candidates, 10 * overlap[:, 0], 2)
    assert boxes.overlaps(np.array([best, second]), truth[:1]).ravel().tolist() == [
        pytest.approx(1, abs=0.2),
        pytest.approx(0.2, abs=0.2),
    ]


def test_adjacent_candidates_overlap_their_box_and_reach_every_other():
    candidates, adjacent = boxes.candidates(96, 170), boxes.adjacent(96, 170)
    for number in range(0, len(candidates), 37):
        assert boxes.overlaps(candidates[[number]], candidates[adjacent[number]]).min() > 0.3
    reached = np.array([0])
    while len(reached) < len(wider := np.union1d(reached, adjacent[reached])):
        reached = wider
    assert len(reached) > 0.99 * len(candidates)


@pytest.mark.parametrize("true_mean", [-1.5, 0.5])
def test_calibrated_scores_add_up_to_the_true_detections(true_mean):
    """Also where the SVM has learnt nothing, and objects score below its false alarms."""
    random = np.random.default_rng(0)
    true, false = random.normal(true_mean, 0.3, 60), random.normal(-0.5, 0.3, 400)
    slope, offset = calibration(true, false, expected_objects=10)
    assert expit(slope * false + offset).sum() < 5
    assert (np.median(expit(slope * true + offset)) > 0.3) == (true_mean > 0)


def test_a_perceptron_learns_what_no_plane_can_and_takes_raw_inputs():
    random = np.random.default_rng(0)
    points = random.normal(size=(2000, 2)).astype(np.float32)
    truth = (points.prod(axis=1, keepdims=True) > 0).astype(np.float32)
    network = Perceptron.learn(points, lambda rows, odds: expit(odds) - truth[rows], (16, 1), 2000, random, dropout=0)
    assert ((network.for_raw_inputs(5, 3)(3 * points + 5) > 0) == truth).mean() > 0.95
