"""Learning visual words from a sample of the stored frames."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.batches import stored_batches
from flobject_scale.encoders.builtin import TEXTONS, SiftPyramid, current_vocabulary
from flobject_scale.encoders.descriptors import patches_of
from flobject_scale.encoders.encoding import stores_words
from flobject_scale.encoders.recipes import VocabularyRecipe
from flobject_scale.encoders.sample import Sample, spread_sample
from flobject_scale.encoders.token_cache import SAMPLED, TokenCache, cache_tokens, token_files
from flobject_scale.settings import Features, Settings
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox
from flobject_scale.vision.words import Vocabulary

_SAMPLE_FRAMES = 300
_PATCHES_A_WORD = 60


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    recipe: str
    sample: Sample
    corpus_frames: int
    tokens: list[File]


@timed("vocabulary")
def learn_vocabulary(work: Work, *, on_request: bool = False) -> None:
    """Learn the feature set's words. Unless asked, only when there are none or the corpus has outgrown them."""
    features = work.settings.features
    usable_frames = work.catalogue.total("usable")
    old = current_vocabulary(work.state, features)
    recipe = str(VocabularyRecipe.current(features, work.corpus_digest))
    if not usable_frames or (old and old.recipe == recipe):
        return
    if old and not on_request and not work.has_outgrown(old.counts["frames"], usable_frames):
        return
    sample = spread_sample(work, "usable", _SAMPLE_FRAMES)
    if features.feature_set.has_tokens:
        cache_tokens(work, SAMPLED, sample.frames())
    work.progress.note(f"vocabulary: learning {features.words:,} words from {len(sample.row):,} frames")
    cached_token_files = token_files(work.state, features, SAMPLED) if features.feature_set.has_tokens else []
    task = _Task(work.outbox, work.settings, "vocabulary", recipe, sample, usable_frames, cached_token_files)
    replaced = [file for file in work.state.of_kind("vocabulary") if file.notes["set"] == features.set]
    work.commit(list(work.pool.map(_learn, [task])), replaced)


def learn_stored_words(work: Work) -> None:
    """Learn the vocabulary if every frame gets its words. Otherwise only training needs it."""
    if stores_words(work):
        learn_vocabulary(work)


@timed("vocabulary")
def learn_textons(work: Work) -> None:
    """Learn the dense SIFT words of an index by `sift-pyramid`. They are kept until the corpus outgrows them."""
    usable_frames = work.catalogue.total("usable")
    old = work.state.newest(TEXTONS)
    if SiftPyramid.name not in work.indexes or not usable_frames:
        return
    if not old or work.has_outgrown(old.counts["frames"], usable_frames):
        from flobject_scale.vision.textons import WORDS

        sample = spread_sample(work, "usable", _SAMPLE_FRAMES)
        settings = Settings(features=Features(words=WORDS))
        work.progress.note(f"index: learning {WORDS} words of dense SIFT from {len(sample.row):,} frames")
        task = _Task(work.outbox, settings, TEXTONS, recipe="", sample=sample, corpus_frames=usable_frames, tokens=[])
        work.commit(list(work.pool.map(_learn, [task])), drop=work.state.of_kind(TEXTONS))


def vocabulary_of(numbered_grids: Iterable[tuple[int, np.ndarray]], count: int, settings: Features) -> Vocabulary:
    """Learn a vocabulary by clustering an equal random sample of each picture's patch descriptors.

    `numbered_grids` gives `count` pairs of a number and a (rows, columns, d) grid. Their order does not matter.
    """
    patches_a_picture = math.ceil(settings.words * _PATCHES_A_WORD / count)
    patches = {}
    for number, grid in numbered_grids:
        descriptors = grid.reshape(-1, grid.shape[-1])
        order = np.random.default_rng([settings.seed, number]).permutation(len(descriptors))
        patches[number] = descriptors[order[:patches_a_picture]]
    sample = np.concatenate([patches.pop(number) for number in sorted(patches)])
    return Vocabulary.learn(sample, settings.words, seed=settings.seed)


def _learn(task: _Task) -> File:
    """Describe the sample's frames, cluster the descriptors into words, and write the vocabulary."""
    from flobject_scale.vision.textons import texton_descriptors

    sample = task.sample
    settings = task.settings
    folder = task.outbox.folder
    cached = TokenCache(folder, task.tokens)

    def described() -> Iterator[tuple[int, np.ndarray]]:
        """Yield each sampled frame's position in the sample, and its grid of descriptors."""
        for number, positions in sample.by_shard():
            batches = stored_batches(folder, sample.shards[number], sample.row[positions])
            pictures = (picture for batch in batches for picture in batch.pictures)
            for position, picture in zip(positions, pictures, strict=True):
                if task.place == TEXTONS:
                    yield position, texton_descriptors(picture)
                else:
                    yield position, patches_of(picture, settings, cached.get(int(sample.content_hash[position])))

    vocabulary = vocabulary_of(described(), len(sample.row), settings.features)
    data = tables.packed(vars(vocabulary))
    counts = {"words": settings.features.words, "frames": task.corpus_frames, "sampled": len(sample.row)}
    notes = {"set": settings.features.set}
    return task.outbox.put(task.place, "npz", data, recipe=task.recipe, counts=counts, notes=notes)
