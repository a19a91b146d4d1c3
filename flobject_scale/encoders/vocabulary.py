"""Learning visual words from a sample of the stored frames."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.builtin import TEXTONS, SiftPyramid, current_vocabulary
from flobject_scale.encoders.descriptors import learned_patches, patches_of
from flobject_scale.encoders.encoding import stores_words
from flobject_scale.encoders.recipes import VocabularyRecipe
from flobject_scale.encoders.sample import Sample, SampleRequest, spread_sample
from flobject_scale.encoders.token_cache import SAMPLED, cache_sampled, read_tokens, token_files
from flobject_scale.media import jpeg
from flobject_scale.settings import Features, Settings
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.vision.tokens import Tokens
from flobject_scale.vision.words import Vocabulary

VOCABULARY_FRAMES = SampleRequest("usable", 300)
_PATCHES_A_WORD = 60


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    recipe: str
    sample: Sample
    corpus_frames: int
    tokens: list[File]


def is_vocabulary_due(work: Work, *, on_request: bool = False) -> bool:
    """Tell whether to learn words: if there are none or the corpus has outgrown them, or on request if it changed."""
    features = work.settings.features
    usable_frames = work.catalogue.total("usable")
    old = current_vocabulary(work.state, features)
    if not usable_frames or (old and old.recipe == str(VocabularyRecipe.current(features, work.corpus_digest))):
        return False
    return not old or on_request or work.has_outgrown(old.counts["frames"], usable_frames)


@timed("vocabulary")
def learn_vocabulary(work: Work, sample: Sample | None = None, *, on_request: bool = False) -> None:
    """Learn the feature set's words if that is due. A given `sample` of `VOCABULARY_FRAMES` has its tokens cached."""
    if not is_vocabulary_due(work, on_request=on_request):
        return
    features = work.settings.features
    usable_frames = work.catalogue.total("usable")
    recipe = str(VocabularyRecipe.current(features, work.corpus_digest))
    if sample is None:
        sample = spread_sample(work, *VOCABULARY_FRAMES)
        cache_sampled(work, sample.frames())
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

        sample = spread_sample(work, *VOCABULARY_FRAMES)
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


def cached_tokens(
    folder: Folder, sample: Sample, files: list[File], only_positions: np.ndarray | None = None
) -> Iterator[tuple[int, Tokens, int, int]]:
    """Yield each frame's position in a sample, its cached tokens, and its height and width, in store order."""
    all_tokens = read_tokens(folder, files, sample.subset(sample.in_store_order(only_positions)).frames())
    shapes = sample.read(folder, ["height", "width"], only_positions)
    for (position, (height, width)), tokens in zip(shapes, all_tokens, strict=True):
        yield position, tokens, height.as_py(), width.as_py()


def _described(task: _Task) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each sampled frame's position in the sample, and its grid of descriptors."""
    from flobject_scale.vision.textons import texton_descriptors

    folder = task.outbox.folder
    if task.tokens:
        for position, tokens, height, width in cached_tokens(folder, task.sample, task.tokens):
            yield position, learned_patches(tokens, height, width)
        return
    for position, [image] in task.sample.read(folder, ["image"]):
        picture = jpeg.decode(image.as_py())
        yield position, texton_descriptors(picture) if task.place == TEXTONS else patches_of(picture, task.settings)


def _learn(task: _Task) -> File:
    """Describe the sample's frames, cluster the descriptors into words, and write the vocabulary."""
    sample = task.sample
    settings = task.settings
    vocabulary = vocabulary_of(_described(task), len(sample.row), settings.features)
    data = tables.packed(vars(vocabulary))
    counts = {"words": settings.features.words, "frames": task.corpus_frames, "sampled": len(sample.row)}
    notes = {"set": settings.features.set}
    return task.outbox.put(task.place, "npz", data, recipe=task.recipe, counts=counts, notes=notes)
