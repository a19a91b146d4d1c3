"""A partition: some images, their tokens' assignments, and a random stream of their own."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from flobject_scale.flda import joint
from flobject_scale.flda.kernel import MOMENTS, Tally, Tokens, Weights, sweep
from flobject_scale.flda.priors import Priors
from flobject_scale.simd import LANES

MAX_TOKENS = 2**24  # the kernel counts in float32
MAX_FLOW = 1e4  # keeps the Student-t's determinants within float32
_MAX_IMAGES = 2048  # images of the largest working size still stay under MAX_TOKENS


def split(images: int, partitions: int) -> list[range]:
    """Cut a run of images into about that many partitions, each a whole number of the kernel's groups."""
    groups = -(-images // LANES)
    parts = min(max(partitions, -(-images // _MAX_IMAGES)), groups)
    bounds = [min(groups * part // parts * LANES, images) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


class Partition:
    """Starts from random assignments. `seed` and `number` fix every draw."""

    def __init__(
        self, words: Sequence[np.ndarray], flow: Sequence[np.ndarray], priors: Priors, *, seed: int, number: int
    ) -> None:
        sizes = np.array([image.size for image in words])
        if sizes.sum() > MAX_TOKENS:
            raise ValueError(f"a partition holds at most {MAX_TOKENS:,} tokens; use more partitions")
        self.priors, self.number = priors, number
        self._stream = (seed, number)
        self._bits = (priors.components - 1).bit_length()

        # Images of one size share a group, so that no lane idles.
        order = np.argsort(-sizes, kind="stable")
        vectors = np.concatenate([flow[image].reshape(-1, 2) for image in order], dtype=np.float32)
        vectors[np.isnan(vectors[:, 1]), 0] = np.nan
        random = np.random.default_rng(self._stream)
        state = random.integers(priors.topics, size=len(vectors)) << self._bits
        state |= random.integers(priors.components, size=len(vectors))
        self.tokens = Tokens(
            starts=np.concatenate([[0], np.cumsum(sizes[order])]),
            words=np.concatenate([words[image].ravel() for image in order], dtype=np.uint16, casting="unsafe"),
            flow=vectors,
            state=state.astype(np.min_scalar_type((priors.topics << self._bits) - 1)),
        )

    def word_counts(self, vocabulary_size: int) -> np.ndarray:
        """This partition's share of N_wt, (W, T) int64."""
        topics = self.priors.topics
        cells = self.tokens.words.astype(np.intp) * topics + (self.tokens.state >> self._bits)
        return np.bincount(cells, minlength=vocabulary_size * topics).reshape(vocabulary_size, topics)

    def new_tally(self, weights: Weights) -> Tally:
        images = len(self.tokens.starts) - 1
        return Tally(
            word_change=np.zeros_like(weights.words),
            topics=np.empty((images, *weights.alpha.shape), np.float32),
            components=np.empty((images, *weights.gamma.shape), np.float32),
            moments=np.empty((images, self.priors.components, MOMENTS)),
        )

    def sample(self, weights: Weights, sweeps: range) -> tuple[np.ndarray, float]:
        """Run the numbered sweeps. Returns the change to N_wt, and the images' terms of the log joint."""
        tally, topics = self.new_tally(weights), self.priors.topics
        for number in sweeps:
            seed = np.random.SeedSequence(self._stream, spawn_key=[number]).generate_state(1, np.uint64)[0]
            sweep(self.tokens, weights, tally, seed)
        by_component = tally.components[:, :-1, :topics].swapaxes(1, 2)
        terms = joint.image_terms(tally.topics[:, :topics], by_component, tally.moments, self.priors)
        return tally.word_change[:, :topics].astype(np.int64), terms


def weights_for(word_counts: np.ndarray, priors: Priors) -> Weights:
    """The merged counts and the priors, as the kernel reads them."""

    def padded(values: np.ndarray, fill: float) -> np.ndarray:
        result = np.full((*values.shape[:-1], priors.topics + -priors.topics % LANES), fill, np.float32)
        result[..., : priors.topics] = values
        return result

    words = word_counts + priors.beta
    return Weights(
        words=padded(words, 1),
        totals=padded(words.sum(axis=0), 1),
        alpha=padded(priors.alpha, 0),
        gamma=padded(np.vstack([priors.gamma.T, priors.gamma.sum(axis=1)]), 1),
        moments=joint.prior_moments(priors),
        nu_offset=(priors.nu0 - priors.kappa0).astype(float),
        component_bits=(priors.components - 1).bit_length(),
    )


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
