"""A trained model on still pictures, where flow drops out and FLDA is plain LDA. Nothing here is random."""

from collections.abc import Sequence

import numpy as np

_ITERATIONS = 30


def histograms(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Count each image's words, as (images, W) float32."""
    counts = [np.bincount(image.ravel(), minlength=vocabulary_size) for image in words]
    return np.array(counts, np.float32).reshape(len(words), vocabulary_size)


def topic_mixtures(counts: np.ndarray, topics: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Infer each image's topic shares, (images, T): the fixed point of the sampler's P(t) ~ phi_tw (N_it + alpha)."""
    mixtures = np.full((len(counts), len(topics)), 1 / len(topics))
    for _ in range(_ITERATIONS):
        mixtures = mixtures * ((counts / (mixtures @ topics)) @ topics.T) + alpha
        mixtures /= mixtures.sum(axis=1, keepdims=True)
    return mixtures


def responsibilities(mixtures: np.ndarray, topics: np.ndarray) -> np.ndarray:
    """Return P(topic | word) under (..., T) mixtures, as (..., T, W)."""
    joint = mixtures[..., None] * topics
    return joint / joint.sum(axis=-2, keepdims=True)


def halves(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Count each image's even and odd tokens apart, as (2, images, W)."""
    return np.stack([histograms([image.ravel()[start::2] for image in words], vocabulary_size) for start in (0, 1)])


def perplexity(held_out: np.ndarray, topics: np.ndarray, alpha: np.ndarray) -> float:
    """Return the perplexity of one of the `halves`, under mixtures that were fitted to the other."""
    seen, unseen = held_out
    return float(np.exp(-np.sum(unseen * np.log(topic_mixtures(seen, topics, alpha) @ topics)) / unseen.sum()))
