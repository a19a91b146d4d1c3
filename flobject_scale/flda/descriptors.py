"""The paper's image descriptors, from a (rows, columns) grid of word ids for each image.

A descriptor is a few blocks, each a histogram over the W words, until `normalised` joins them. T counts the topics.
"""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.flda.model import Model
from flobject_scale.flda.stills import histograms, responsibilities, topic_mixtures

Norm = Literal["none", "l1", "l2"]

_WINDOW = 10  # words a side


def normalised(blocks: np.ndarray, norm: Norm) -> np.ndarray:
    """Normalise each block of (images, blocks, W) descriptors, and join the blocks as (images, d) float32.

    A small object's topic then counts as much as any other.
    """
    if norm not in get_args(Norm):
        raise ValueError(f"norm is one of {get_args(Norm)}, not {norm!r}")
    if norm != "none":
        lengths = np.linalg.norm(blocks, ord=1 if norm == "l1" else 2, axis=2, keepdims=True)
        blocks = blocks / np.maximum(lengths, 1e-12)
    return np.ascontiguousarray(blocks.reshape(len(blocks), -1), np.float32)


def word_histogram(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Return the paper's "HOG" descriptor, (images, 1, W): the histogram of words."""
    return histograms(words, vocabulary_size)[:, None]


def spatial_pyramid(words: Sequence[np.ndarray], vocabulary_size: int) -> np.ndarray:
    """Return SPHOG, (images, 5, W): the word histograms of the whole picture and of its four quarters."""
    quarters = []
    for grid in words:
        for half in np.array_split(grid, 2, axis=0):
            quarters += np.array_split(half, 2, axis=1)
    blocks = histograms(quarters, vocabulary_size).reshape(len(words), 4, vocabulary_size)
    return np.concatenate([blocks.sum(axis=1, keepdims=True), blocks], axis=1)


def topic_histograms(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return the FLDA or LDA descriptor, (images, 1 + T, W): the histogram, then the part that each topic explains."""
    topics = model.topics
    counts = histograms(words, topics.shape[1])
    shares = responsibilities(topic_mixtures(counts, topics, model.priors.alpha), topics)
    return np.concatenate([counts[:, None], counts[:, None] * shares], axis=1, dtype=np.float32)


def object_histograms(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return (images, 3, W): the histogram, then its objects' part and its scene's, by each word's objectness."""
    counts = histograms(words, len(model.word_counts))
    return np.stack([counts, counts * model.objectness, counts * (1 - model.objectness)], axis=1, dtype=np.float32)


def window_topics(words: Sequence[np.ndarray], model: Model) -> np.ndarray:
    """Return H-FLDA or H-LDA, (images, 1, T): the share of 10 x 10 windows whose histogram is nearest each topic."""
    topics = model.topics
    shares = []
    for grid in words:
        # For a histogram h and a topic phi, |h - phi|^2 is least where h.phi - |phi|^2 / 2 is most.
        # h.phi is the mean of phi over the window's words.
        scores = topics[:, grid]  # (T, rows, columns)
        for axis in (1, 2):
            scores = sliding_window_view(scores, min(_WINDOW, scores.shape[axis]), axis).mean(axis=-1)
        nearest = np.argmax(scores - np.square(topics).sum(axis=1)[:, None, None] / 2, axis=0)
        shares.append(np.bincount(nearest.ravel(), minlength=len(topics)) / nearest.size)
    return np.array(shares, np.float32)[:, None]
