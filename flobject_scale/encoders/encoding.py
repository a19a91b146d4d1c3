"""What follows from the stored pictures: a vocabulary, and then each frame's words and scene descriptors."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.feature_sets import patches_of
from flobject_scale.encoders.sample import Sample, spread_sample
from flobject_scale.encoders.spaces import TEXTONS, current_vocabulary, feature_id, load_vocabulary
from flobject_scale.encoders.stored_pictures import stored_pictures
from flobject_scale.encoders.token_files import SAMPLED
from flobject_scale.labels.labelled_tokens import drop_unneeded_tokens, shelve, shelved
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox

_SAMPLE_FRAMES = 300


class _Learn(NamedTuple):
    outbox: Outbox
    settings: Settings
    sample: Sample
    corpus_frames: int
    recipe: str
    tokens: list[File]
    place: str = "vocabulary"


class _Describe(NamedTuple):
    outbox: Outbox
    settings: Settings
    vocabulary: File
    frames: File
    tokens: list[File]


@timed("vocabulary")
def learn_vocabulary(work: Work, *, on_request: bool = False) -> None:
    """Unless asked, only when there is none or the corpus has outgrown it: new words mean new features and models."""
    features, usable = work.settings.features, work.state.total("frames", "usable")
    old, recipe = current_vocabulary(work.state, features), work.recipe(features.fingerprint())
    if not usable or (old and old.recipe == recipe):
        return
    if old and not on_request and not work.has_outgrown(old.counts["frames"], usable):
        return
    sample = spread_sample(work, "usable", _SAMPLE_FRAMES)
    if features.is_learned:
        shelve(work, SAMPLED, sample.shards, set(sample.content_hash.tolist()))
    work.progress.note(f"vocabulary: learning {features.words:,} words from {len(sample.row):,} frames")
    [new] = work.pool.map(_learn, [_Learn(work.writer.outbox, work.settings, sample, usable, recipe, shelved(work))])
    work.commit([new.model_copy(update={"notes": {"set": features.set}})], work.state.of_kind("vocabulary"))


@timed("features")
def compute_features(work: Work) -> None:
    vocabulary, existing = current_vocabulary(work.state, work.settings.features), work.features_by_shard()
    if vocabulary is None:
        return
    current = {path for path, file in existing.items() if file.recipe == feature_id(vocabulary)}
    if shards := {shard.path: shard for shard in work.state.of_kind("frames") if shard.path not in current}:
        outbox, tokens = work.writer.outbox, shelved(work)
        queue = deque(_Describe(outbox, work.settings, vocabulary, shard, tokens) for shard in shards.values())
        frames = sum(shard.counts["frames"] for shard in shards.values())
        with work.for_the_model(), work.progress.task("features", frames, "frames") as advance:
            for files in work.pool.waves(_describe, queue):
                described = [file.inputs[0] for file in files]
                work.commit(files, [existing[path] for path in described if path in existing])
                advance(sum(shards[path].counts["frames"] for path in described))
    if shards or work.state.newest(SAMPLED):
        drop_unneeded_tokens(work)


@timed("index")
def learn_textons(work: Work) -> None:
    """The dense SIFT words of `--by sift-pyramid`. They are kept until the corpus outgrows them."""
    from flobject_scale.vision.siftflow.textons import WORDS

    usable, old = work.state.total("frames", "usable"), work.state.newest(TEXTONS)
    if usable and (not old or work.has_outgrown(old.counts["frames"], usable)):
        sample, settings = spread_sample(work, "usable", _SAMPLE_FRAMES), Settings(features=Features(words=WORDS))
        work.progress.note(f"index: learning {WORDS} words of dense SIFT from {len(sample.row):,} frames")
        task = _Learn(work.writer.outbox, settings, sample, usable, recipe="", tokens=[], place=TEXTONS)
        work.commit(list(work.pool.map(_learn, [task])), work.state.of_kind(TEXTONS))


def _learn(task: _Learn) -> File:
    from flobject_scale.encoders.recipes import vocabulary_of
    from flobject_scale.vision.siftflow.textons import texton_descriptors

    sample, settings, folder = task.sample, task.settings, task.outbox.folder

    def described() -> Iterator[tuple[int, np.ndarray]]:
        for number, positions in sample.by_shard():
            pictures = stored_pictures(folder, sample.shards[number], settings, sample.row[positions], task.tokens)
            for position, (_, _, picture, tokens) in zip(positions, pictures, strict=True):
                is_texton = task.place == TEXTONS
                yield position, texton_descriptors(picture) if is_texton else patches_of(picture, settings, tokens)

    data = tables.packed(vars(vocabulary_of(described(), len(sample.row), settings.features)))
    counts = {"words": settings.features.words, "frames": task.corpus_frames, "sampled": len(sample.row)}
    return task.outbox.put(task.place, "npz", data, recipe=task.recipe, inputs=(), **counts)


def _describe(task: _Describe) -> File:
    from flobject_scale.vision.gist import gist

    folder, settings = task.outbox.folder, task.settings
    vocabulary = load_vocabulary(folder, task.vocabulary)
    rows = [
        {
            "frame_id": frame_id,
            "gist": gist(picture),
            "learned": tokens.scene() if tokens else None,
            "words": vocabulary.words(patches_of(picture, settings, tokens)),
        }
        for frame_id, _, picture, tokens in stored_pictures(folder, task.frames, settings, shelved=task.tokens)
    ]
    name, data = feature_id(task.vocabulary), tables.encoded(tables.table_of(rows, tables.FEATURES))
    return task.outbox.put(f"features/{name}", "parquet", data, recipe=name, inputs=[task.frames])
