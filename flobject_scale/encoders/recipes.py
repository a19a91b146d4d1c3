"""From settings to the arrays that the methods take."""

from collections.abc import Iterable

import numpy as np

from flobject_scale.flda.priors import Priors
from flobject_scale.settings import Features, Train
from flobject_scale.vision.words import Vocabulary

_PATCHES_A_WORD = 60


def priors_of(settings: Train) -> Priors:
    alpha, beta = settings.alpha, settings.beta
    if settings.method == "lda":
        return Priors.lda(settings.topics, alpha=alpha, beta=beta)
    if settings.method == "symmetric":
        return Priors.symmetric(settings.topics, settings.components, alpha=alpha, beta=beta, gamma=settings.gamma)
    shape = settings.scene_topics, settings.object_topics, settings.components
    return Priors.anchored(*shape, alpha=alpha, beta=beta, scene_variance=settings.scene_variance)


def flow_column(settings: Train) -> str:
    """The column of the frames table that the sampler sees."""
    return "flow" if settings.motion == "raw" else "motion"


def vocabulary_of(pictures: Iterable[tuple[int, np.ndarray]], count: int, settings: Features) -> Vocabulary:
    """From `count` numbered grids of patch descriptors, which may come in any order."""
    each, patches = -(-settings.words * _PATCHES_A_WORD // count), {}
    for number, grid in pictures:
        descriptors = grid.reshape(-1, grid.shape[-1])
        patches[number] = descriptors[
            np.random.default_rng([settings.seed, number]).permutation(len(descriptors))[:each]
        ]
    sample = np.concatenate([patches.pop(number) for number in sorted(patches)])
    return Vocabulary.learn(sample, settings.words, seed=settings.seed)
