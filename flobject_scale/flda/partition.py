"""A partition: some images, their tokens' assignments, and a random stream of their own."""

from collections.abc import Collection, Iterable
from itertools import pairwise

import numpy as np

from flobject_scale.flda import joint
from flobject_scale.flda.kernel import Tally, Tokens, Weights, sweep
from flobject_scale.flda.lanes import MOMENTS
from flobject_scale.flda.priors import Priors
from flobject_scale.simd import LANES

MAX_TOKENS = 2**24  # the kernel counts in float32
MAX_FLOW = 1e4  # keeps the Student-t's determinants within float32
_MAX_IMAGES = 256  # images of the largest working size then stay within MAX_TOKENS
_MOVING_SPEED = 1.5


def split(images: int, partitions: int, most: int = _MAX_IMAGES) -> list[range]:
    """Cut a run of images into about that many partitions, each a multiple of the kernel's eight lanes."""
    groups = -(-images // LANES)
    parts = min(max(partitions, -(-images // most)), groups)
    bounds = [min(groups * part // parts * LANES, images) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


class Partition:
    """The sampler's state for images of the given sizes, randomly assigned. `seed` and `number` fix every draw."""

    def __init__(self, sizes: np.ndarray, priors: Priors, *, seed: int, number: int) -> None:
        total = int(sizes.sum())
        if total > MAX_TOKENS:
            raise ValueError(f"a partition holds at most {MAX_TOKENS:,} tokens; use more partitions")
        self.priors, self.number = priors, number
        self._stream = (seed, number)
        self._bits = (priors.components - 1).bit_length()
        self._moving = np.zeros(0, np.int64)

        random, dtype = np.random.default_rng(self._stream), np.min_scalar_type((priors.topics << self._bits) - 1)
        state = random.integers(priors.topics, size=total, dtype=dtype) << self._bits
        state |= random.integers(priors.components, size=total, dtype=dtype)
        starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self.tokens = Tokens(starts, np.zeros(total, np.uint16), np.full((total, 2), np.nan, np.float32), state)

    def fill(self, image: int, words: np.ndarray, flow: np.ndarray | None) -> None:
        """Enter one image's words and flow. Call it once for each image, in any order."""
        span, words = slice(*self.tokens.starts[image : image + 2]), words.ravel()
        if flow is not None:
            flow = flow.reshape(-1, 2).astype(np.float32) + np.float32(0)  # -0 becomes 0
            speeds = np.hypot(*flow.T)
            moving = np.bincount(words[speeds > _MOVING_SPEED].astype(np.intp), minlength=len(self._moving))
            moving[: len(self._moving)] += self._moving
            self._moving = moving
            if self.priors.uses_flow:
                is_unknown = np.isnan(speeds)
                flow[is_unknown] = np.nan
                order = np.lexsort((is_unknown, speeds != 0))  # tokens of one flow share their densities in a sweep
                words, self.tokens.flow[span] = words[order], flow.take(order, axis=0)
        self.tokens.words[span] = words

    def moving_counts(self, vocabulary_size: int) -> np.ndarray:
        return np.pad(self._moving, (0, vocabulary_size - len(self._moving)))

    def word_counts(self, vocabulary_size: int) -> np.ndarray:
        """Return this partition's share of N_wt, (W, T) int64."""
        topics = self.priors.topics
        cells = self.tokens.words.astype(np.intp) * topics + (self.tokens.state >> self._bits)
        return np.bincount(cells, minlength=vocabulary_size * topics).reshape(vocabulary_size, topics)

    def new_tally(self, weights: Weights) -> Tally:
        images = len(self.tokens.starts) - 1
        return Tally(
            word_change=np.zeros_like(weights.words),
            counts=np.empty((images, self.priors.components + 2, len(weights.alpha)), np.float32),
            moments=np.empty((images, self.priors.components, MOMENTS)),
        )

    def sample(self, weights: Weights, sweeps: range) -> tuple[np.ndarray, float]:
        """Run the numbered sweeps. Returns the change to N_wt, and the images' terms of the log joint."""
        tally, topics = self.new_tally(weights), self.priors.topics
        for number in sweeps:
            seed = np.random.SeedSequence(self._stream, spawn_key=[number]).generate_state(1, np.uint64)[0]
            sweep(self.tokens, weights, tally, seed)
        by_component = tally.counts[:, :-2, :topics].swapaxes(1, 2)
        terms = joint.image_terms(tally.counts[:, -1, :topics], by_component, tally.moments, self.priors)
        return tally.word_change[:, :topics].astype(np.int64), terms


def first_counts(partitions: Collection[Partition], vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `word_counts` and `moving_counts` that a model starts from."""
    words = np.sum([partition.word_counts(vocabulary_size) for partition in partitions], axis=0)
    return words, np.sum([partition.moving_counts(vocabulary_size) for partition in partitions], axis=0)


def weights_for(word_counts: np.ndarray, priors: Priors) -> Weights:
    """Lay out the merged counts and the priors as the kernel reads them."""

    return Weights(
        words=_padded(word_counts, 0),
        totals=_padded(np.einsum("wt->t", word_counts), 0),
        beta=np.float32(priors.beta),
        empty_total=np.float32(len(word_counts) * priors.beta),
        alpha=_padded(priors.alpha, 0),
        gamma=_padded(np.vstack([priors.gamma.T, priors.gamma.sum(axis=1)]), 1),
        moments=joint.prior_moments(priors),
        nu_offset=tuple(map(float, priors.nu0 - priors.kappa0)),
        blocks=tuple(range(0, priors.topics, LANES)),
        topic_order=_topic_order(priors.topics),
        component_bits=(priors.components - 1).bit_length(),
    )


def _topic_order(topics: int) -> np.ndarray:
    """Return the order in which the kernel lays out the topics' odds.

    Rounding can put a draw on padding or past the end, so those places repeat the topic before them.
    """
    order = np.append(np.arange(topics + -topics % LANES).reshape(-1, LANES).T, topics)
    return order[np.maximum.accumulate(np.where(order < topics, np.arange(len(order)), 0))]


def _padded(values: np.ndarray, fill: float) -> np.ndarray:
    """Return a copy whose last axis is filled up to whole vectors."""
    length = values.shape[-1]
    result = np.empty((*values.shape[:-1], length + -length % LANES), np.float32)
    result[..., :length], result[..., length:] = values, fill
    return result


def sample_round(
    partitions: Iterable[Partition], word_counts: np.ndarray, priors: Priors, sweeps: range
) -> tuple[np.ndarray, list[float]]:
    """Start each partition from the same merged counts. Returns their summed change, and each one's image terms."""
    weights = weights_for(word_counts, priors)
    change, terms = np.zeros_like(word_counts), []
    for partition in partitions:
        own_change, own_terms = partition.sample(weights, sweeps)
        change += own_change
        terms.append(own_terms)
    return change, terms
