"""What follows from the stored pictures: a vocabulary, and then each frame's words and gist."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.analysis.spaces import TEXTONS, feature_id, load_vocabulary
from flobject_scale.media import jpeg
from flobject_scale.settings import Features
from flobject_scale.stages.sample import Sample, spread_sample
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox

_SAMPLE_FRAMES = 300


class _Learn(NamedTuple):
    outbox: Outbox
    settings: Features
    sample: Sample
    corpus_frames: int
    recipe: str
    place: str = "vocabulary"


class _Describe(NamedTuple):
    outbox: Outbox
    settings: Features
    vocabulary: File
    frames: File


def learn_vocabulary(work: Work, *, on_request: bool = False) -> None:
    """Unless asked, only when there is none or the corpus has outgrown it: new words mean new features and models."""
    usable, old = work.state.total("frames", "usable"), work.state.newest("vocabulary")
    recipe = work.recipe(work.settings.features.fingerprint())
    if not usable or (old and old.recipe == recipe):
        return
    if old and not on_request and not work.has_outgrown(old.counts["frames"], usable):
        return
    sample = spread_sample(work, "usable", _SAMPLE_FRAMES)
    work.progress.note(f"vocabulary: learning {work.settings.features.words:,} words from {len(sample.row):,} frames")
    [new] = work.pool.map(_learn, [_Learn(work.writer.outbox, work.settings.features, sample, usable, recipe)])
    work.commit([new], work.state.of_kind("vocabulary"))


def compute_features(work: Work) -> None:
    vocabulary, existing = work.state.newest("vocabulary"), work.features_by_shard()
    if vocabulary is None:
        return
    current = {path for path, file in existing.items() if file.recipe == feature_id(vocabulary)}
    shards = {shard.path: shard for shard in work.state.of_kind("frames") if shard.path not in current}
    if not shards:
        return
    queue = deque(_Describe(work.writer.outbox, work.settings.features, vocabulary, shard) for shard in shards.values())
    with work.progress.task("features", sum(shard.counts["frames"] for shard in shards.values()), "frames") as advance:
        for files in work.pool.waves(_describe, queue):
            described = [file.inputs[0] for file in files]
            work.commit(files, [existing[path] for path in described if path in existing])
            advance(sum(shards[path].counts["frames"] for path in described))


def learn_textons(work: Work) -> None:
    """The dense SIFT words of `--by sift-pyramid`. They are kept until the corpus outgrows them."""
    from flobject_scale.vision.siftflow.textons import WORDS

    usable, old = work.state.total("frames", "usable"), work.state.newest(TEXTONS)
    if usable and (not old or work.has_outgrown(old.counts["frames"], usable)):
        sample = spread_sample(work, "usable", _SAMPLE_FRAMES)
        work.progress.note(f"index: learning {WORDS} words of dense SIFT from {len(sample.row):,} frames")
        task = _Learn(work.writer.outbox, Features(words=WORDS), sample, usable, recipe="", place=TEXTONS)
        work.commit(list(work.pool.map(_learn, [task])), work.state.of_kind(TEXTONS))


def _learn(task: _Learn) -> File:
    from flobject_scale.analysis.recipes import vocabulary_of
    from flobject_scale.vision.patches import patch_descriptors
    from flobject_scale.vision.siftflow.textons import texton_descriptors

    sample, settings = task.sample, task.settings
    describe = texton_descriptors if task.place == TEXTONS else partial(patch_descriptors, kind=settings.patches)

    def described() -> Iterator[tuple[int, np.ndarray]]:
        for number, positions in sample.by_shard():
            groups = tables.read_rows(task.outbox.folder, sample.shards[number], ["image"], sample.row[positions])
            pictures = (jpeg.decode(image) for group in groups for image in group["image"].to_pylist())
            yield from zip(positions, map(describe, pictures), strict=True)

    data = tables.packed(vars(vocabulary_of(described(), len(sample.row), settings)))
    counts = {"words": settings.words, "frames": task.corpus_frames, "sampled": len(sample.row)}
    return task.outbox.put(task.place, "npz", data, recipe=task.recipe, inputs=(), **counts)


def _describe(task: _Describe) -> File:
    from flobject_scale.vision.gist import gist
    from flobject_scale.vision.patches import patch_descriptors

    vocabulary = load_vocabulary(task.outbox.folder, task.vocabulary)
    rows = []
    for group in tables.read_rows(task.outbox.folder, task.frames, ["frame_id", "image"]):
        for row in group.to_pylist():
            picture = jpeg.decode(row["image"])
            words = vocabulary.words(patch_descriptors(picture, task.settings.patches))
            rows.append({"frame_id": row["frame_id"], "gist": gist(picture), "words": words})
    name, data = feature_id(task.vocabulary), tables.encoded(tables.table_of(rows, tables.FEATURES))
    return task.outbox.put(f"features/{name}", "parquet", data, recipe=name, inputs=[task.frames])
