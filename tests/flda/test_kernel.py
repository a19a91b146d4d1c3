from dataclasses import replace

import numpy as np
import pytest

from flobject_scale import Priors, fit_flda
from flobject_scale.flda.kernel import sweep
from flobject_scale.flda.partition import split, sweep_constants
from tests.support.flda import conditional, partition_of, scan_order, uniform


def random_corpus(random, images, vocabulary_size):
    words = [random.integers(vocabulary_size, size=size) for size in random.integers(0, 14, images)]
    flow = [random.normal(size=(len(image), 2)) * random.choice([0.4, 6], (len(image), 1)) for image in words]
    for vectors in flow:
        vectors[random.random(len(vectors)) < 0.2] = 1.5
        vectors[random.random(len(vectors)) < random.choice([0, 0.7])] = 0
        vectors[random.random(len(vectors)) < random.choice([0.1, 0.6])] = np.nan
    return words, flow


def uneven(topics, components):
    """Priors under which no two topics are alike."""
    random = np.random.default_rng(0)
    alpha, gamma = random.uniform(0.1, 2, topics), random.uniform(0.1, 2, (topics, components))
    return replace(Priors.symmetric(topics, components, mu0=(0.3, -0.1), kappa0=1), alpha=alpha, gamma=gamma)


def redrawn(table, old, own, for_move, for_component):
    """A draw from P(topic, component), in the kernel's order: other topics, other components, and staying last."""
    moves = table.copy()
    moves[old, own] = 0
    if for_move >= moves.sum():
        return old, own
    topics = sorted(range(len(table)), key=lambda topic: (topic == old, topic % 8))
    topic = topics[np.searchsorted(np.cumsum(moves[topics].sum(axis=1)), for_move)]
    return topic, np.searchsorted(np.cumsum(moves[topic]), for_component * moves[topic].sum())


@pytest.mark.parametrize(
    "priors",
    [Priors.anchored(), Priors.anchored(50, 17), Priors.lda(3), Priors.symmetric(1, 4), uneven(3, 9), uneven(20, 2)],
    ids=lambda priors: f"{priors.topics}x{priors.components}",
)
@pytest.mark.parametrize("earlier_sweeps", [0, 20])
def test_the_kernel_draws_what_the_equations_do(priors, earlier_sweeps):
    partition = partition_of(*random_corpus(np.random.default_rng(priors.topics), 13, 5), priors)
    tokens, before = partition.tokens, partition.word_counts(5)
    weights = sweep_constants(before, priors)
    tally = partition.new_tally(weights)
    for seed in range(earlier_sweeps):
        sweep(tokens, weights, tally, np.uint64(100 + seed))
    images, has_flow = np.repeat(np.arange(13), np.diff(tokens.starts)), ~np.isnan(tokens.flow[:, 0])
    z, c = np.divmod(tokens.state.astype(int), 2**weights.component_bits)
    for token in scan_order(tokens):
        table = conditional(token, z, c, images, tokens.words, tokens.flow.astype(float), priors, 5)
        table, own = (table, c[token]) if has_flow[token] else (table.sum(axis=1, keepdims=True), 0)
        z[token], c[token] = redrawn(table, z[token], own, uniform(7, 2 * token), uniform(7, 2 * token + 1))
    counts = np.zeros((13, priors.components + 2, priors.topics))
    np.add.at(counts, (images, c, z), has_flow)
    np.add.at(counts, (images, -2, z), has_flow)
    np.add.at(counts, (images, -1, z), 1)

    sweep(tokens, weights, tally, np.uint64(7))
    topics, components = np.divmod(tokens.state, 2**weights.component_bits)
    np.testing.assert_array_equal(topics, z)
    np.testing.assert_array_equal(components[has_flow], c[has_flow])
    np.testing.assert_array_equal(tally.counts[..., : priors.topics], counts)
    np.testing.assert_array_equal(tally.moments[..., 0].round(6), (counts[:, :-2].sum(axis=2) + priors.kappa0).round(6))
    np.testing.assert_array_equal(before + tally.word_change[:, : priors.topics], partition.word_counts(5))


@pytest.mark.parametrize("topics", [1, 5, 8, 9, 20])
def test_no_draw_can_land_on_padding(topics):
    order = sweep_constants(np.zeros((1, topics), int), Priors.lda(topics)).topic_order
    assert set(order) == set(range(topics))


def test_an_image_keeps_each_word_with_its_flow_and_puts_the_still_ones_first():
    flow = np.array([(1, 2), (np.nan, 0), (0, 0), (3, 4), (-0.0, 0)])
    tokens = partition_of([np.arange(5)], [flow], Priors.anchored()).tokens
    np.testing.assert_array_equal(tokens.words, [2, 4, 0, 3, 1])
    np.testing.assert_array_equal(tokens.flow, [(0, 0), (0, 0), (1, 2), (3, 4), (np.nan, np.nan)])


def test_a_seed_fixes_the_model_and_no_token_is_lost():
    words, flow = random_corpus(np.random.default_rng(0), 40, 9)
    first, again, other = (fit_flda(words, flow, sweeps=5, partitions=3, sync_every=2, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first.word_counts, again.word_counts)
    assert not np.array_equal(first.word_counts, other.word_counts)
    np.testing.assert_array_equal(first.word_counts.sum(axis=1), np.bincount(np.concatenate(words)))
    np.testing.assert_allclose(first.topics.sum(axis=1), 1)
    assert len(first.log_joint) == 3


@pytest.mark.parametrize("images", [1, 8, 9, 1000, 200_000])
def test_partitions_cover_every_image_once(images):
    runs = split(images, 64)
    assert [image for run in runs for image in run] == list(range(images))
    assert 0 < min(map(len, runs)) <= max(map(len, runs)) <= 256


@pytest.mark.parametrize(
    ("words", "flow", "message"),
    [
        ([], None, "no words"),
        ([[0, -1]], None, "integers from 0"),
        ([[0.5]], None, "integers from 0"),
        ([[70_000]], None, "integers from 0"),
        ([[0, 1]], [np.zeros((3, 2))], "flow has shape"),
        ([[0]], [[[np.inf, 0]]], "mark unknown flow with NaN"),
        ([[0]], [], "flow for 0"),
    ],
)
def test_arrays_that_would_harm_the_kernel_are_refused(words, flow, message):
    with pytest.raises(ValueError, match=message):
        fit_flda(words, flow)


def folded_states(words, flow, images, counts, sweeps):
    partition = partition_of([words[i] for i in images], [flow[i] for i in images], Priors.anchored())
    partition.fold_in(counts, np.array(images) * 2**57 - 2**62, range(sweeps))
    return dict(zip(images, map(list, np.split(partition.tokens.state, partition.tokens.starts[1:-1])), strict=True))


def test_a_folded_in_image_does_not_depend_on_its_neighbours():
    random = np.random.default_rng(0)
    words, flow = random_corpus(random, 30, 9)
    counts = random.integers(3, size=(9, 8))
    together = folded_states(words, flow, range(30), counts, 5)
    apart = folded_states(words, flow, range(29, 2, -1), counts, 5) | folded_states(words, flow, range(3), counts, 5)
    assert together == apart


def test_folding_in_draws_topics_from_the_fixed_counts():
    counts = np.array([[1, 3], [9, 2]])
    partition = partition_of([np.array([0])] * 4000, [np.zeros((1, 2))] * 4000, Priors.lda(2))
    partition.fold_in(counts, np.arange(4000), range(3))
    odds = (counts[0] + 0.1) / (counts.sum(axis=0) + 0.2)
    np.testing.assert_allclose(partition.word_counts(2)[0] / 4000, odds / odds.sum(), atol=0.02)
