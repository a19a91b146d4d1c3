"""The sampler against a case small enough to enumerate."""

from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from flobject_scale import Priors
from flobject_scale.flda import joint
from flobject_scale.flda.kernel import sweep
from flobject_scale.flda.partition import weights_for
from tests.support.flda import conditional, partition_of

PRIORS = Priors.symmetric(
    2, 2, alpha=0.7, beta=0.4, gamma=0.3, mu0=(0.1, -0.2), kappa0=0.5, nu0=4, lambda0=[[1, 0.2], [0.2, 0.8]]
)
IMAGES, WORDS = np.array([0, 0, 0, 1, 1]), np.array([0, 1, 0, 2, 1])
FLOW = np.array([(1, 0.5), (1.2, 0.3), (-0.8, 0.1), (0, -1), (0.3, 0.9)])
STATES = np.array(list(product(range(4), repeat=5)))  # topic * 2 + component, for each token
SWEEPS = 600_000
TOLERANCE = 0.035  # in total variation; sampling noise alone is about 0.015


def log_joint(z, c):
    word_counts, counts = np.zeros((3, 2)), np.zeros((2, 2, 2))
    np.add.at(word_counts, (WORDS, z), 1)
    np.add.at(counts, (IMAGES, z, c), 1)
    moments, (x, y) = np.tile(joint.prior_moments(PRIORS), (2, 1, 1)), FLOW.T
    np.add.at(moments, (IMAGES, c), np.column_stack([x**0, x, y, x * x, x * y, y * y]))
    return joint.word_term(word_counts, PRIORS) + joint.image_terms(counts.sum(axis=2), counts, moments, PRIORS)


@pytest.fixture(scope="module")
def log_joints():
    return np.array([log_joint(state // 2, state % 2) for state in STATES])


def distance(distribution, log_joints):
    return np.abs(distribution - softmax(log_joints)).sum() / 2


def test_the_joint_has_the_known_values(log_joints):
    z, c = np.array([0, 0, 1, 1, 0]), np.array([0, 0, 1, 0, 1])
    assert logsumexp(log_joints) == pytest.approx(-19.7488844683, abs=1e-9)
    assert log_joint(z, c) == pytest.approx(-25.3473072105, abs=1e-9)
    known = [[0.4351029947, 0.0132041854], [0.3514293419, 0.2002634780]]
    np.testing.assert_allclose(conditional(0, z, c, IMAGES, WORDS, FLOW, PRIORS, 3), known, atol=1e-9)


def test_the_kernel_samples_the_posterior(log_joints):
    partition = partition_of(np.split(WORDS, [3]), np.split(FLOW, [3]), PRIORS)
    weights = weights_for(partition.word_counts(3), PRIORS)
    tally, visits = partition.new_tally(weights), np.empty((SWEEPS, 5), int)
    for visit, seed in zip(visits, np.random.default_rng(0).integers(2**64, size=SWEEPS, dtype=np.uint64), strict=True):
        sweep(partition.tokens, weights, tally, seed)
        visit[:] = partition.tokens.state

    assert distance(np.bincount(visits @ 4 ** np.arange(4, -1, -1), minlength=4**5) / SWEEPS, log_joints) < TOLERANCE
    z, c = visits.T // 2, visits.T % 2
    agreements = [np.mean(a == b) for a, b in ((z[0], z[1]), (z[0], z[3]), (c[0], c[1]), (c[0], c[2]))]
    np.testing.assert_allclose(agreements, [0.65456346, 0.34006421, 0.86925380, 0.55498295], atol=0.005)


@pytest.mark.parametrize(
    "mistake", [None, "equation 10 as printed", "nu degrees of freedom", "token left in its Gaussian"]
)
def test_that_tolerance_would_catch_each_likely_mistake(mistake, log_joints):
    """Finds the distribution that a sampler with the mistake settles on, by iterating its sweep exactly."""
    numbers, steps = np.arange(len(STATES)), []
    for token in range(5):
        table = [conditional(token, s // 2, s % 2, IMAGES, WORDS, FLOW, PRIORS, 3, mistake).ravel() for s in STATES]
        targets = numbers[:, None] + (np.arange(4) - STATES[:, [token]]) * 4 ** (4 - token)
        steps.append((targets.ravel(), np.array(table)))
    distribution = np.full(len(STATES), 1 / len(STATES))
    for targets, table in steps * 200:
        distribution = np.bincount(targets, (distribution[:, None] * table).ravel())
    error = distance(distribution, log_joints)
    assert error > 2 * TOLERANCE if mistake else error < 1e-9
