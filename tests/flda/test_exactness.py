"""The sampler against a case small enough to enumerate."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from flobject_scale import Priors
from flobject_scale.flda import joint
from flobject_scale.flda.kernel import sweep
from flobject_scale.flda.partition import sweep_constants
from tests.support.flda import conditional, partition_of

PRIORS = Priors.symmetric(
    2, 2, alpha=0.7, beta=0.4, gamma=0.3, mu0=(0.1, -0.2), kappa0=0.5, nu0=4, lambda0=[[1, 0.2], [0.2, 0.8]]
)
NINE_TOPICS = replace(
    PRIORS,
    alpha=np.array([0.7, 0.4, *[0.02] * 6, 0.9]),
    gamma=np.linspace(0.2, 1, 18).reshape(9, 2),
    is_object=np.zeros(9, bool),
)
IMAGES, WORDS = np.array([0, 0, 0, 1, 1]), np.array([0, 1, 0, 2, 1])
FLOW = np.array([(1, 0.5), (1.2, 0.3), (-0.8, 0.1), (0, -1), (0.3, 0.9)])
STATES = np.array(list(product(range(4), repeat=5)))  # topic * 2 + component, for each token
SWEEPS = 600_000
TOLERANCE = 0.035  # in total variation; sampling noise alone is about 0.015


def log_joint(z, c, images=IMAGES, words=WORDS, flow=FLOW, priors=PRIORS):
    word_counts, counts, topic_counts = np.zeros((3, priors.topics)), *np.zeros((2, 2, priors.topics, 2))
    has_flow = ~np.isnan(flow[:, 0])
    np.add.at(word_counts, (words, z), 1)
    np.add.at(topic_counts, (images, z, c), 1)
    np.add.at(counts, (images, z, c), has_flow)
    moments, (x, y) = np.tile(joint.prior_moments(priors), (2, 1, 1)), flow[has_flow].T
    np.add.at(moments, (images[has_flow], c[has_flow]), np.column_stack([x**0, x, y, x * x, x * y, y * y]))
    return joint.word_term(word_counts, priors) + joint.image_terms(topic_counts.sum(axis=2), counts, moments, priors)


def visited_states(partition, priors):
    """The tokens' states after each sweep."""
    weights = sweep_constants(partition.word_counts(3), priors)
    tally, visits = partition.new_tally(weights), np.empty((SWEEPS, len(partition.tokens.state)), int)
    for visit, seed in zip(visits, np.random.default_rng(0).integers(2**64, size=SWEEPS, dtype=np.uint64), strict=True):
        sweep(partition.tokens, weights, tally, seed)
        visit[:] = partition.tokens.state
    return visits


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
    visits = visited_states(partition_of(np.split(WORDS, [3]), np.split(FLOW, [3]), PRIORS), PRIORS)
    assert distance(np.bincount(visits @ 4 ** np.arange(4, -1, -1), minlength=4**5) / SWEEPS, log_joints) < TOLERANCE
    z, c = visits.T // 2, visits.T % 2
    agreements = [np.mean(a == b) for a, b in ((z[0], z[1]), (z[0], z[3]), (c[0], c[1]), (c[0], c[2]))]
    np.testing.assert_allclose(agreements, [0.65456346, 0.34006421, 0.86925380, 0.55498295], atol=0.005)


@pytest.mark.parametrize(
    ("priors", "words", "flow"),
    [
        (PRIORS, [[0, 0, 1], [0, 2]], [[(0, 0)] * 3, [(0, 0)] * 2]),
        (PRIORS, [[0, 0, 1], [1, 0]], [[(0, 0), (0, 0), (1, 0.5)], [(np.nan, np.nan)] * 2]),
        (NINE_TOPICS, [[0, 1], [0]], [[(0, 0)] * 2, [(1, 0.5)]]),
    ],
    ids=["runs of one flow", "tokens without flow", "two vectors of topics"],
)
def test_every_path_samples_the_posterior(priors, words, flow):
    partition = partition_of(list(map(np.array, words)), list(map(np.array, flow)), priors)
    tokens = partition.tokens
    images, has_flow = np.repeat([0, 1], np.diff(tokens.starts)), ~np.isnan(tokens.flow[:, 0])
    shape = np.where(has_flow, 2 * priors.topics, priors.topics)  # a token without flow has no component
    states = (np.divmod(state, 1 + has_flow) for state in np.ndindex(*shape))
    log_joints = [log_joint(z, c, images, tokens.words, tokens.flow.astype(float), priors) for z, c in states]

    numbers = np.ravel_multi_index((visited_states(partition, priors) >> ~has_flow).T, shape)
    assert distance(np.bincount(numbers, minlength=shape.prod()) / SWEEPS, log_joints) < TOLERANCE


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
