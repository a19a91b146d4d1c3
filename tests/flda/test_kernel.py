import numpy as np
import pytest

from flobject_scale import Priors, fit_flda
from flobject_scale.flda.kernel import sweep
from flobject_scale.flda.partition import split, weights_for
from tests.support.flda import conditional, partition_of, random_bits, uniforms


def random_corpus(random, images, vocabulary_size):
    words = [random.integers(vocabulary_size, size=size) for size in random.integers(0, 14, images)]
    flow = [random.normal(size=(len(image), 2)) * random.choice([0.4, 6], (len(image), 1)) for image in words]
    for vectors in flow:
        vectors[random.random(len(vectors)) < 0.2] = np.nan
    return words, flow


@pytest.mark.parametrize("priors", [Priors.anchored(), Priors.symmetric(3, 3), Priors.anchored(14, 6, 2)])
def test_the_kernel_draws_what_the_equations_do(priors):
    partition = partition_of(*random_corpus(np.random.default_rng(priors.topics), 11, 5), priors)
    tokens, weights = partition.tokens, weights_for(partition.word_counts(5), priors)
    images = np.repeat(np.arange(11), np.diff(tokens.starts))
    z, c = np.divmod(tokens.state.astype(int), 2**weights.component_bits)
    steps = np.arange(len(z)) - tokens.starts[images]

    def draw(odds, uniform):
        return np.searchsorted(np.cumsum(odds), uniform * odds.sum())

    for token in np.lexsort((images, steps, images // 8)):
        lane, step = int(images[token] % 8), int(steps[token])
        seed, totals = random_bits(7, int(images[token]) - lane), np.bincount(z, minlength=priors.topics)
        if not lane:
            bounds = np.maximum(totals - 8, 0) + 5 * priors.beta
        totals[z[token]] -= 1
        acceptance = bounds / (totals + 5 * priors.beta)
        table = conditional(token, z, c, images, tokens.words, tokens.flow.astype(float), priors, 5)
        for_topic, for_acceptance, for_component = uniforms(random_bits(seed, step * 8 + lane))
        z[token] = draw(table.sum(axis=1) / acceptance, for_topic)
        if for_acceptance > acceptance[z[token]]:
            z[token] = draw(table.sum(axis=1), uniforms(random_bits(random_bits(seed ^ 2**64 - 1, step), lane))[0])
        c[token] = 0 if np.isnan(tokens.flow[token, 0]) else draw(table[z[token]], for_component)

    before, tally = partition.word_counts(5), partition.new_tally(weights)
    sweep(tokens, weights, tally, np.uint64(7))
    np.testing.assert_array_equal(tokens.state, z * 2**weights.component_bits + c)
    np.testing.assert_array_equal(before + tally.word_change[:, : priors.topics], partition.word_counts(5))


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
