"""FLDA in one process."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from flobject_scale.flda.model import Model, sweep_rounds
from flobject_scale.flda.partition import MAX_FLOW, MAX_TOKENS, Partition, first_counts, sample_round, split
from flobject_scale.flda.priors import Priors
from flobject_scale.flda.stills import halves
from flobject_scale.simd import LANES


def fit_flda(
    words: Sequence[ArrayLike],
    flow: Sequence[ArrayLike | None] | None,
    priors: Priors | None = None,
    *,
    vocabulary_size: int | None = None,
    sweeps: int = 100,
    tolerance: float = 0.0,
    held_out: Sequence[ArrayLike] = (),
    partitions: int = 1,
    sync_every: int = 1,
    seed: int = 0,
) -> Model:
    """Learn topics from visual words and their motion, by collapsed Gibbs sampling.

    Args:
        words: for each image, integer word ids below 65,536, in any shape.
        flow: for each image, (x, y) vectors in that shape plus (2,). NaN marks a token without flow and None an
            image without it. With None for all of them, the default priors are plain LDA's.
        priors: `Priors.anchored()` by default, which expects flow without the camera's motion, in pixels per 1/25 s
            at 240 lines.
        vocabulary_size: the paper's W; by default the largest id plus one.
        sweeps: how often each token is redrawn, at most.
        tolerance: stop once ten merges move the log joint by less than this many nats a token.
        held_out: the words of further images, on which the model records its perplexity.
        partitions: with one, the sampler is exact. With more, each works from the counts of the last merge, as the
            partitions of a cluster do.
        sync_every: sweeps between merges.
        seed: fixes every draw.
    """
    priors = priors or (Priors.lda() if flow is None else Priors.anchored())
    images = [np.asarray(image) for image in words]
    held_out_images = [np.asarray(image) for image in held_out]
    if not any(image.size for image in images):
        raise ValueError("there are no words to learn from")
    if flow is not None and len(flow) != len(images):
        raise ValueError(f"there are words for {len(images)} images and flow for {len(flow)}")
    if min(sweeps, partitions, sync_every) < 1:
        raise ValueError("sweeps, partitions and sync_every must be 1 or more")
    if not vocabulary_size:
        vocabulary_size = max(int(image.max()) for image in images + held_out_images if image.size) + 1

    # The kernel checks no bounds, so every array is checked here.
    flows = []
    for number, image in enumerate(images):
        _check_words(number, image, vocabulary_size)
        flows.append(_checked_flow(number, image, None if flow is None else flow[number]))
    for number, image in enumerate(held_out_images, len(images)):
        _check_words(number, image, vocabulary_size)

    parts = _filled_partitions(images, flows, priors, partitions, seed)
    word_counts, moving_counts = first_counts(parts, vocabulary_size)
    model = Model(word_counts, priors, moving_counts)
    held_out_halves = halves(held_out_images, vocabulary_size)
    for round_sweeps in sweep_rounds(sweeps, sync_every):
        change, image_terms = sample_round(parts, model.word_counts, priors, round_sweeps)
        model = model.merged(change, image_terms)
        if round_sweeps.stop == sweeps or model.has_settled(tolerance):
            break
        model = model.scored(held_out_halves, is_last=False)
    return model.scored(held_out_halves, is_last=True)


def _filled_partitions(
    words: list[np.ndarray], flows: list[np.ndarray | None], priors: Priors, count: int, seed: int
) -> list[Partition]:
    """Divide the images into about `count` partitions of consecutive ones, and enter their words and flow."""
    sizes = np.array([image.size for image in words])
    most_images = max(MAX_TOKENS // sizes.max() - LANES, 1)  # `split` may round up to a multiple of the lanes
    partitions = []
    for number, images in enumerate(split(len(words), count, most_images)):
        partition = Partition(sizes[images], priors, seed=seed, number=number)
        for image in images:
            partition.fill(image - images.start, words[image], flows[image])
        partitions.append(partition)
    return partitions


def _check_words(number: int, words: np.ndarray, vocabulary_size: int) -> None:
    """Raise ValueError unless the numbered image's words are integers that fit both the vocabulary and 16 bits."""
    limit = min(vocabulary_size, 2**16)
    if words.size and (words.dtype.kind not in "iu" or words.min() < 0 or words.max() >= limit):
        raise ValueError(f"image {number}: words must be integers from 0 to {limit - 1}")


def _checked_flow(number: int, words: np.ndarray, flow: ArrayLike | None) -> np.ndarray | None:
    """Return the numbered image's flow as an array. Raises ValueError unless it has one sane vector for each word."""
    if flow is None:
        return None
    vectors = np.asarray(flow)
    if vectors.shape != (*words.shape, 2):
        raise ValueError(f"image {number}: flow has shape {vectors.shape}, and its words call for {(*words.shape, 2)}")
    if (np.abs(vectors) > MAX_FLOW).any():
        raise ValueError(f"image {number}: flow exceeds {MAX_FLOW:g}; mark unknown flow with NaN")
    return vectors
