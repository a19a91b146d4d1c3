"""A trained model on still pictures, where flow drops out and FLDA is plain LDA. Nothing here is random."""

from collections.abc import Sequence

import numpy as np

_ITERATIONS = 30


def histograms(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Count each image's words, as (images, W) float32."""
    counts = [np.bincount(image.ravel(), minlength=vocabulary_size) for image in words]
    return np.array(counts, np.float32).reshape(len(words), vocabulary_size)


def topic_mixtures(counts: np.ndarray, topics: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Infer each image's topic shares, (images, T), by EM with the topics held fixed ("folding in").

    `counts` is (images, W), `topics` (T, W) and `alpha` (T,). The result is a fixed point of the sampler's own rule.
    """
    mixtures = np.full((len(counts), len(topics)), 1 / len(topics))
    for _ in range(_ITERATIONS):
        word_probabilities = mixtures @ topics
        expected_counts = mixtures * ((counts / word_probabilities) @ topics.T)
        mixtures = expected_counts + alpha
        mixtures /= mixtures.sum(axis=1, keepdims=True)
    return mixtures


def responsibilities(mixtures: np.ndarray, topics: np.ndarray) -> np.ndarray:
    """Return P(topic | word) for (..., T) mixtures of (T, W) topics, as (..., T, W)."""
    joint = mixtures[..., None] * topics
    return joint / joint.sum(axis=-2, keepdims=True)


def halves(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Count the words at each image's even and odd positions apart, as (2, images, W), for `perplexity`."""
    even = histograms([image.ravel()[0::2] for image in words], vocabulary_size)
    odd = histograms([image.ravel()[1::2] for image in words], vocabulary_size)
    return np.stack([even, odd])


def perplexity(held_out: np.ndarray, topics: np.ndarray, alpha: np.ndarray) -> float:
    """Return the perplexity by document completion: fit mixtures to one of the `halves`, and predict the other."""
    seen, unseen = held_out
    word_probabilities = topic_mixtures(seen, topics, alpha) @ topics
    return float(np.exp(-np.sum(unseen * np.log(word_probabilities)) / unseen.sum()))
