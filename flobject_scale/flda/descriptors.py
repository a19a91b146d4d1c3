"""The paper's image descriptors, from grids of words. All but H-FLDA's are (images, blocks, W) until `normalised`."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.flda.model import Model
from flobject_scale.flda.stills import histograms, responsibilities, topic_mixtures

Norm = Literal["none", "l1", "l2"]

_WINDOW = 10  # words a side


def normalised(blocks: np.ndarray, norm: Norm) -> np.ndarray:
    """Normalise each block and join them as (images, d), so that a small object's topic counts as much as any."""
    if norm not in get_args(Norm):
        raise ValueError(f"norm is one of {get_args(Norm)}, not {norm!r}")
    if norm != "none":
        blocks = blocks / np.maximum(np.linalg.norm(blocks, {"l1": 1, "l2": 2}[norm], axis=2, keepdims=True), 1e-12)
    return np.ascontiguousarray(blocks.reshape(len(blocks), -1), np.float32)


def word_histogram(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Return the paper's "HOG" descriptor, which is one block: the histogram of words."""
    return histograms(words, vocabulary_size)[:, None]


def spatial_pyramid(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Return SPHOG: the word histograms of the whole picture and of its four quarters."""
    quarters = [part for grid in words for half in np.array_split(grid, 2) for part in np.array_split(half, 2, axis=1)]
    blocks = histograms(quarters, vocabulary_size).reshape(len(words), 4, vocabulary_size)
    return np.concatenate([blocks.sum(axis=1, keepdims=True), blocks], axis=1)


def topic_histograms(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return the FLDA or LDA descriptor: the picture's histogram, then the part of it that each topic explains."""
    topics = model.topics
    counts = histograms(words, topics.shape[1])
    shares = responsibilities(topic_mixtures(counts, topics, model.priors.alpha), topics)
    return np.concatenate([counts[:, None], counts[:, None] * shares], axis=1, dtype=np.float32)


def object_histograms(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return the picture's histogram, then its objects' part and its scene's, going by each word's objectness."""
    counts = histograms(words, len(model.word_counts))
    return np.stack([counts, counts * model.objectness, counts * (1 - model.objectness)], axis=1, dtype=np.float32)


def window_topics(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return H-FLDA or H-LDA, (images, 1, T): the share of 10 x 10 windows whose histogram is nearest each topic."""
    topics, shares = model.topics, []
    for grid in words:
        # |h - phi|^2 is least where h.phi - |phi|^2 / 2 is most, and h.phi is the window's mean of phi.
        scores = topics[:, grid]
        for axis in (1, 2):
            scores = sliding_window_view(scores, min(_WINDOW, scores.shape[axis]), axis).mean(axis=-1)
        nearest = np.argmax(scores - np.square(topics).sum(axis=1)[:, None, None] / 2, axis=0)
        shares.append(np.bincount(nearest.ravel(), minlength=len(topics)) / nearest.size)
    return np.array(shares, np.float32)[:, None]
