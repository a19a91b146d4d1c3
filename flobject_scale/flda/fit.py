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
    ids = [np.asarray(image) for image in words]
    unseen = [np.asarray(image) for image in held_out]
    if not any(image.size for image in ids):
        raise ValueError("there are no words to learn from")
    if flow is not None and len(flow) != len(ids):
        raise ValueError(f"there are words for {len(ids)} images and flow for {len(flow)}")
    if min(sweeps, partitions, sync_every) < 1:
        raise ValueError("sweeps, partitions and sync_every must be 1 or more")
    size = vocabulary_size or max(int(image.max()) for image in ids + unseen if image.size) + 1
    vectors = [
        _checked(number, image, None if flow is None else flow[number], size) for number, image in enumerate(ids)
    ]

    for number, image in enumerate(unseen, len(ids)):
        _checked(number, image, None, size)

    sizes, parts = np.array([image.size for image in ids]), []
    for number, run in enumerate(split(len(ids), partitions, max(MAX_TOKENS // sizes.max() - LANES, 1))):
        parts.append(Partition(sizes[run], priors, seed=seed, number=number))
        for position in run:
            parts[-1].fill(position - run.start, ids[position], vectors[position])
    word_counts, moving_counts = first_counts(parts, size)
    model, test = Model(word_counts, priors, moving_counts), halves(unseen, size)
    for numbers in sweep_rounds(sweeps, sync_every):
        model = model.merged(*sample_round(parts, model.word_counts, priors, numbers))
        if numbers.stop == sweeps or model.has_settled(tolerance):
            break
        model = model.scored(test, is_last=False)
    return model.scored(test, is_last=True)


def _checked(number: int, words: np.ndarray, flow: ArrayLike | None, vocabulary_size: int) -> np.ndarray | None:
    """Return an image's flow, after checking that its arrays are safe for a kernel that checks no bounds."""
    limit = min(vocabulary_size, 2**16)
    if words.size and (words.dtype.kind not in "iu" or words.min() < 0 or words.max() >= limit):
        raise ValueError(f"image {number}: words must be integers from 0 to {limit - 1}")
    if flow is None:
        return None
    vectors = np.asarray(flow)
    if vectors.shape != (*words.shape, 2):
        raise ValueError(f"image {number}: flow has shape {vectors.shape}, and its words call for {(*words.shape, 2)}")
    if (np.abs(vectors) > MAX_FLOW).any():
        raise ValueError(f"image {number}: flow exceeds {MAX_FLOW:g}; mark unknown flow with NaN")
    return vectors
