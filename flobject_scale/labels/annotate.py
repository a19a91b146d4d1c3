"""`parse` or `detect` over the corpus."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from flobject_scale.cluster.pool import one_thread
from flobject_scale.cluster.work import Work, timed
from flobject_scale.errors import UsageError
from flobject_scale.frame_results import due_frames, forget_results, merge_results
from flobject_scale.labels import answers
from flobject_scale.labels.label_rows import labels_recipe
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.media import jpeg
from flobject_scale.media.framing import Framing
from flobject_scale.names import LIKELY_SCORE, TASKS
from flobject_scale.progress import Progress
from flobject_scale.search.searcher import Searcher, searcher_for_tasks
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.label_tables import ANNOTATIONS
from flobject_scale.vision.picture import Box

MIN_SHARE = 0.01  # of a frame, for `parse` to say that a class is there
_KEPT_SCORE = 0.05
_PLACE = ANNOTATIONS.names[:5]


@dataclass(frozen=True)
class Annotated:
    frames: int  # that were due
    core_seconds: float  # the estimate for them
    task: str


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    task: str
    recipe: str
    shard: Shard
    rows: list[int]


@timed("annotate")
def annotate(
    work: Work, task: str | None, sources: Sequence[str] = (), *, every_frame: bool = False, dry_run: bool = False
) -> Annotated:
    """Annotate the frames that are due. Those that are done are kept, unless by other labels or the other task."""
    if task not in (*TASKS, None):
        raise UsageError(f"cannot annotate by {task!r}; choose from {', '.join(TASKS)}")
    labelled = LabelledImages(Searcher(work.catalogue, work.settings.flat(), Progress(quiet=True)))
    task = task or labelled.task
    place, recipe = f"annotations/{task}", labels_recipe(work.state, work.settings.features)
    known = set(labelled.table["source_id"].to_pylist())
    wanted = [source for source in work.catalogue.chosen_sources(sources) if source.source_id not in known]
    current = [file for file in work.state.of_kind(place) if file.recipe == recipe]
    due = due_frames(work, wanted, current, every_frame=every_frame)
    frames = sum(len(rows) for _, rows in due)
    if not frames:
        _forget(work, [] if dry_run else wanted, but=current)
        return Annotated(0, 0.0, task)

    with one_thread():
        for _ in range(2):  # the first time loads kernels and labels
            started = time.process_time()
            _annotated(labelled, task, due[0][0], due[0][1][:1])
    seconds = frames * (time.process_time() - started)
    work.progress.note(f"annotate: {task} on {frames:,} frames, about {timedelta(seconds=round(seconds))} on one core")
    if not dry_run:
        _forget(work, wanted, but=current)  # earlier results go only where they are about to be replaced
        queue = deque(
            _Task(work.outbox, work.settings, task, recipe, *part) for each in due for part in each.in_tasks()
        )
        work.pool.expect(seconds)
        gpus = work.pool.on_gpus() if work.settings.features.is_learned else nullcontext()
        with gpus, work.progress.task("annotate", frames, "frames") as advance:
            for files in work.pool.waves(_annotate, queue):
                work.commit(files)
                advance(sum(file.counts["rows"] for file in files))
        merge_results(work, "annotations")
    return Annotated(frames, round(seconds, 1), task)


def drop_annotations(work: Work, sources: Sequence[str]) -> int:
    """Delete the results of some sources, or all, and return how many frames had some."""

    def total() -> int:
        return sum(file.counts["rows"] for file in work.state.of_kind("annotations"))

    before = total()
    _forget(work, list(work.catalogue.chosen_sources(sources)))
    return before - total()


def _forget(work: Work, sources: Sequence[Source], but: Sequence[File] = ()) -> None:
    if sources and (files := [file for file in work.state.of_kind("annotations") if file not in but]):
        with work.writer.transaction():
            forget_results(work, sources, files)


@lru_cache(maxsize=1)
def _labelled(folder: Folder, claim: int, settings: Settings) -> LabelledImages:
    return LabelledImages(searcher_for_tasks(folder, claim, settings))


def _annotate(task: _Task) -> File:
    rows = _annotated(_labelled(task.outbox.folder, task.outbox.claim, task.settings), task.task, task.shard, task.rows)
    data = tables.encoded(pa.Table.from_pylist(rows, ANNOTATIONS))
    place, counts = f"annotations/{task.task}", {"rows": len(rows)}
    return task.outbox.put(place, "parquet", data, recipe=task.recipe, span=task.shard.span, counts=counts)


def _annotated(labelled: LabelledImages, task: str, shard: Shard, rows: list[int]) -> list[dict[str, Any]]:
    results = []
    for group in tables.read_rows(labelled.searcher.folder, shard.file, [*_PLACE, "image"], rows):
        for row in group.to_pylist():
            picture = jpeg.decode(row.pop("image"))
            framing = Framing(picture.shape, Box())
            found: list[dict[str, Any]]
            if task == "parse":
                found = [
                    {"label": name, "score": share}
                    for name, share in answers.parse(labelled, picture, framing).shares().items()
                ]
            else:
                found = [
                    vars(each) for each in answers.detect(labelled, picture, framing)[0] if each.score >= _KEPT_SCORE
                ]
            least = MIN_SHARE if task == "parse" else LIKELY_SCORE
            results.append(
                row | {"labels": sorted({each["label"] for each in found if each["score"] >= least}), "found": found}
            )
    return results
