"""A partition: some images, their tokens' assignments, and a random stream of their own.

There are W words and T topics, and N_wt counts the tokens of each word in each topic.
"""

import math
from collections.abc import Collection, Iterable
from itertools import pairwise

import numpy as np

from flobject_scale.flda import joint
from flobject_scale.flda.kernel import SweepConstants, Tally, Tokens, sweep
from flobject_scale.flda.lanes import MOMENTS
from flobject_scale.flda.priors import Priors
from flobject_scale.simd import LANES

MAX_TOKENS = 2**24  # the kernel counts in float32
MAX_FLOW = 1e4  # keeps the Student-t's determinants within float32
_MAX_IMAGES = 256  # images of the largest working size then stay within MAX_TOKENS
_MOVING_SPEED = 1.5  # pixels per 1/25 s at 240 lines


def split(images: int, partitions: int, most_images: int = _MAX_IMAGES) -> list[range]:
    """Divide so many images into about `partitions` ranges, or more if a range would otherwise exceed `most_images`.

    The kernel sweeps eight images at once, so every range but the last has a multiple of eight.
    """
    groups_of_eight = math.ceil(images / LANES)
    parts = min(max(partitions, math.ceil(images / most_images)), groups_of_eight)
    bounds = [min(groups_of_eight * part // parts * LANES, images) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


class Partition:
    """The sampler's state for images of the given sizes, randomly assigned. `seed` and `number` fix every draw."""

    def __init__(self, sizes: np.ndarray, priors: Priors, *, seed: int, number: int) -> None:
        """Make room for images of (images,) `sizes` tokens, and give each token a random topic and component."""
        total = int(sizes.sum())
        if total > MAX_TOKENS:
            raise ValueError(f"a partition holds at most {MAX_TOKENS:,} tokens; use more partitions")
        self.priors = priors
        self.number = number
        self._entropy = (seed, number)
        self._component_bits = (priors.components - 1).bit_length()
        self._moving_counts = np.zeros(0, np.int64)  # by word; it grows to the largest word that has moved

        random = np.random.default_rng(self._entropy)
        # A token's state packs its topic into the high bits, and its flow component into the low ones.
        dtype = np.min_scalar_type((priors.topics << self._component_bits) - 1)
        state = random.integers(priors.topics, size=total, dtype=dtype) << self._component_bits
        state |= random.integers(priors.components, size=total, dtype=dtype)
        starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        flow = np.full((total, 2), np.nan, np.float32)
        self.tokens = Tokens(starts, np.zeros(total, np.uint16), flow, state, np.zeros(len(sizes), np.int64))

    def fill(self, image: int, words: np.ndarray, flow: np.ndarray | None) -> None:
        """Enter one image's word ids, and its flow in their shape plus (2,). Call it once an image, in any order."""
        span = slice(self.tokens.starts[image], self.tokens.starts[image + 1])
        words = words.ravel()
        if flow is not None:
            flow = flow.reshape(-1, 2).astype(np.float32) + np.float32(0)  # -0 becomes 0, as the kernel compares bits
            speeds = np.hypot(*flow.T)
            self._count_moving(words[speeds > _MOVING_SPEED])
            if self.priors.uses_flow:
                is_unknown = np.isnan(speeds)
                flow[is_unknown] = np.nan
                # Still tokens go first and those without flow last, since a run of equal flow shares its densities.
                order = np.lexsort((is_unknown, speeds != 0))
                words = words[order]
                self.tokens.flow[span] = flow.take(order, axis=0)
        self.tokens.words[span] = words

    def _count_moving(self, words: np.ndarray) -> None:
        """Add the word ids of some moving tokens to `moving_counts`."""
        counts = np.bincount(words.astype(np.intp), minlength=len(self._moving_counts))
        counts[: len(self._moving_counts)] += self._moving_counts
        self._moving_counts = counts

    def moving_counts(self, vocabulary_size: int) -> np.ndarray:
        """Return how many of this partition's tokens of each word move, (W,) int64."""
        return np.pad(self._moving_counts, (0, vocabulary_size - len(self._moving_counts)))

    def word_counts(self, vocabulary_size: int) -> np.ndarray:
        """Return how many of this partition's tokens of each word are in each topic, (W, T) int64."""
        topics = self.priors.topics
        cells = self.tokens.words.astype(np.intp) * topics + (self.tokens.state >> self._component_bits)
        return np.bincount(cells, minlength=vocabulary_size * topics).reshape(vocabulary_size, topics)

    def new_tally(self, constants: SweepConstants) -> Tally:
        """Allocate the arrays that a sweep of this partition fills, with no change to the word counts yet."""
        images = len(self.tokens.starts) - 1
        return Tally(
            word_change=np.zeros_like(constants.words),
            counts=np.empty((images, self.priors.components + 2, len(constants.alpha)), np.float32),
            moments=np.empty((images, self.priors.components, MOMENTS)),
        )

    def sample(self, constants: SweepConstants, sweeps: range) -> tuple[np.ndarray, float]:
        """Run the numbered Gibbs sweeps. Returns the (W, T) change to N_wt, and its images' part of the log joint."""
        tally = self._sweep(constants, sweeps)
        topics = self.priors.topics  # the tally's topic axes are padded beyond these
        # An image's rows of counts are one for each flow component, then their sum, and then one for all tokens.
        topic_counts = tally.counts[:, -1, :topics]
        component_counts = tally.counts[:, :-2, :topics].swapaxes(1, 2)
        image_terms = joint.image_terms(topic_counts, component_counts, tally.moments, self.priors)
        return tally.word_change[:, :topics].astype(np.int64), image_terms

    def fold_in(self, word_counts: np.ndarray, keys: np.ndarray, sweeps: range) -> None:
        """Assign the tokens afresh, by the numbered sweeps against fixed (W, T) counts of other tokens.

        An image's draws follow from its item of the int64 `keys`, and not from its place. So it gets the same
        assignments whatever its neighbours are, in any partition of this seed and number.
        """
        starts = self.tokens.starts
        self.tokens.draw_offsets[:] = keys - starts[:-1]
        # Each image's tokens start out in all topics and components by turns.
        topics = np.arange(self.priors.topics) << self._component_bits
        states = np.add.outer(np.arange(self.priors.components), topics).ravel()
        first_states = np.resize(states, np.diff(starts).max())
        for start, stop in pairwise(starts):
            self.tokens.state[start:stop] = first_states[: stop - start]
        self._sweep(sweep_constants(word_counts, self.priors)._replace(own=np.float32(0)), sweeps)

    def _sweep(self, constants: SweepConstants, sweeps: range) -> Tally:
        tally = self.new_tally(constants)
        for number in sweeps:
            seed = np.random.SeedSequence(self._entropy, spawn_key=[number]).generate_state(1, np.uint64)[0]
            sweep(self.tokens, constants, tally, seed)
        return tally


def first_counts(partitions: Collection[Partition], vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Sum the partitions' (W, T) `word_counts` and (W,) `moving_counts`, which a model starts from."""
    word_counts = np.sum([partition.word_counts(vocabulary_size) for partition in partitions], axis=0)
    moving_counts = np.sum([partition.moving_counts(vocabulary_size) for partition in partitions], axis=0)
    return word_counts, moving_counts


def sweep_constants(word_counts: np.ndarray, priors: Priors) -> SweepConstants:
    """Lay out the merged (W, T) counts and the priors as the kernel reads them."""
    return SweepConstants(
        words=_padded(word_counts, 0),
        totals=_padded(np.einsum("wt->t", word_counts), 0),
        own=np.float32(1),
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
    """Return the topics in the order in which the kernel sums their odds.

    Topics lie in SIMD vectors of eight, and the sum takes lane 0 of every vector, then lane 1, and so on: 0, 8, 1, 9,
    ... for sixteen topics. Rounding can put a draw on padding or past the end, so those positions repeat the topic
    before them.
    """
    padded_topics = topics + -topics % LANES
    by_lane = np.arange(padded_topics).reshape(-1, LANES).T
    order = np.append(by_lane, topics)  # with one position past the end
    last_real_position = np.maximum.accumulate(np.where(order < topics, np.arange(len(order)), 0))
    return order[last_real_position]


def _padded(values: np.ndarray, fill: float) -> np.ndarray:
    """Return a float32 copy whose last axis is padded with `fill` to a multiple of eight."""
    length = values.shape[-1]
    padded = np.empty((*values.shape[:-1], length + -length % LANES), np.float32)
    padded[..., :length] = values
    padded[..., length:] = fill
    return padded


def sample_round(
    partitions: Iterable[Partition], word_counts: np.ndarray, priors: Priors, sweeps: range
) -> tuple[np.ndarray, list[float]]:
    """Run the numbered sweeps on each partition, all starting from the same merged (W, T) counts.

    Returns their summed change to those counts, and each partition's part of the log joint.
    """
    constants = sweep_constants(word_counts, priors)
    total_change = np.zeros_like(word_counts)
    image_terms = []
    for partition in partitions:
        change, terms = partition.sample(constants, sweeps)
        total_change += change
        image_terms.append(terms)
    return total_change, image_terms
