"""The objects of a frame of each shot, across the corpus."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.cluster.pool import one_thread
from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.builtin import model_file
from flobject_scale.encoders.feature_sets import patches_of
from flobject_scale.frame_results import Frames, due_frames, forget_results, merge_results
from flobject_scale.media import jpeg
from flobject_scale.media.framing import Framing
from flobject_scale.objects.analyzer import Analyzer, Described, stored_analyzer
from flobject_scale.objects.groups import FRESH, Centres, update_groups
from flobject_scale.objects.indexing import start_index
from flobject_scale.search.indexing import drop_spans
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox, versioned
from flobject_scale.store.object_tables import OBJECTS, PLACE
from flobject_scale.vision.picture import Box, resized
from flobject_scale.vision.tokens import unit

_VERSION = 1
_MOVING_SPEED, _MOVING_SHARE = 0.75, 0.15  # an object has moved if that share of it has that speed
_EMBEDDING_STEP = 2**-11  # far below its noise, and it halves the stored size


@dataclass(frozen=True)
class Discovered:
    frames: int  # that were due
    core_seconds: float  # the estimate for them


class _Task(NamedTuple):
    outbox: Outbox
    model: File
    settings: Settings
    frames: Frames
    centres: Centres


@timed("discover")
def discover(
    work: Work, sources: Sequence[str] = (), *, every_frame: bool = False, dry_run: bool = False
) -> Discovered:
    """Find the objects of the frames that are due. Those that are done are kept, unless the model has changed since."""
    analyzer = stored_analyzer(work.catalogue, work.settings.flat())
    features = analyzer.settings.features
    model, wanted = model_file(work.state, work.settings.features), list(work.catalogue.chosen_sources(sources))
    assert model
    current = [file for file in work.state.of_kind("objects") if file.recipe == _recipe(model)]
    due = due_frames(work, wanted, current, every_frame=every_frame)
    count = sum(len(each.rows) for each in due)
    seconds = count * _seconds_a_frame(work, model, due) if count else 0.0
    if count:
        work.progress.note(f"discover: {count:,} frames, about {timedelta(seconds=round(seconds))} on one core")
    if features.is_learned and not dry_run:
        index = start_index(work, _recipe(model), features.weights, len(analyzer.vocabulary.projection))
        for start, stop in {each.shard.span for each in due}:
            drop_spans(work, [index.key], start, stop)
    if count and not dry_run:
        with work.writer.transaction():  # an earlier model's objects go only where they are about to be replaced
            forget_results(work, wanted, [file for file in work.state.of_kind("objects") if file not in current])
        work.pool.expect(seconds)
        centres = Centres.of(work.catalogue, features)
        queue = deque(
            _Task(work.outbox, model, work.settings, part, centres) for each in due for part in each.in_tasks()
        )
        with (
            work.pool.on_gpus() if features.is_learned else nullcontext(),
            work.progress.task("discover", count, "frames") as advance,
        ):
            for files in work.pool.waves(_discover, queue):
                work.commit(files)
                advance(sum(file.counts[FRESH] for file in files))
    if not dry_run and any(FRESH in file.counts for file in work.state.of_kind("objects")):
        update_groups(work, features, _recipe(model))
        merge_results(work, "objects")
    return Discovered(count, round(seconds, 1))


def _recipe(model: File) -> str:
    return versioned(model.sha256[:16], _VERSION)


def _seconds_a_frame(work: Work, model: File, due: list[Frames]) -> float:
    analyzer = _analyzer(work.folder, model, work.settings)
    with one_thread():
        for shard, rows in due[0], due[-1]:  # the first loads the model
            started = time.process_time()
            list(_rows(work.folder, analyzer, Frames(shard, rows[:1])))
    return time.process_time() - started


@lru_cache(maxsize=1)
def _analyzer(folder: Folder, model: File, settings: Settings) -> Analyzer:
    return Analyzer.from_bytes(folder.fetch(model), settings.flat())


def _discover(task: _Task) -> File:
    folder = task.outbox.folder
    rows = [
        row | {"group": task.centres.group_of(row["embedding"])} if "box" in row else row
        for row in _rows(folder, _analyzer(folder, task.model, task.settings), task.frames)
    ]
    data, counts = (
        tables.encoded(tables.table_of(rows, OBJECTS), row_group=None),
        {"rows": len(rows), FRESH: len(task.frames.rows)},
    )
    return task.outbox.put(
        "objects", "parquet", data, recipe=_recipe(task.model), span=task.frames.shard.span, counts=counts
    )


def _rows(folder: Folder, analyzer: Analyzer, frames: Frames) -> Iterator[dict[str, Any]]:
    columns = [*PLACE, "content_hash", "motion", "image"]
    for group in (each.to_pylist() for each in tables.read_rows(folder, frames.shard.file, columns, frames.rows)):
        pictures = Batch((jpeg.decode(row["image"]) for row in group), [row["content_hash"] for row in group])
        every = pictures.tokens(analyzer.settings) if analyzer.settings.features.is_learned else [None] * len(group)
        for row, picture, tokens in zip(group, pictures, every, strict=True):
            place = {name: row[name] for name in PLACE}
            yield from [
                place | each for each in _objects(analyzer, analyzer.describe(picture, tokens), row["motion"])
            ] or [place]


def _objects(analyzer: Analyzer, described: Described, motion: list[float] | None) -> Iterator[dict[str, Any]]:
    picture, words, tokens = described
    analysis = analyzer.interpret(described, Framing(picture.shape, Box()))
    descriptors = tokens.patches() if tokens else patches_of(picture, analyzer.settings)
    descriptors = descriptors if tokens else descriptors - descriptors.mean(axis=(0, 1))
    speeds = np.linalg.norm(np.reshape(motion, (*words.shape, 2)), axis=2) if motion else None
    for number, found in enumerate(analysis.objects, 1):
        mask = analysis.instances == number
        on_patches, on_cells = (_cover(mask, grid.shape) for grid in (descriptors, words))
        # Patches on the outline are partly of the ground, and so count for much less.
        embedding = unit(np.tensordot(on_patches**3 / on_patches.max() ** 3, descriptors))
        yield vars(found) | {
            "moved": None
            if speeds is None
            else bool(on_cells[speeds > _MOVING_SPEED].sum() >= _MOVING_SHARE * on_cells.sum()),
            "mask": rle.encode(np.asfortranarray(mask))["counts"].decode(),
            "embedding": np.rint(embedding / _EMBEDDING_STEP) * _EMBEDDING_STEP,
        }


def _cover(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return resized(mask.astype(np.float32), shape[1], shape[0], cv2.INTER_AREA)
