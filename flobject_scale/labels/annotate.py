"""`parse` or `detect` over the corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from flobject_scale.errors import UsageError
from flobject_scale.labels import answers
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.labels.recipes import LabelsRecipe
from flobject_scale.media import jpeg
from flobject_scale.media.framing import Framing
from flobject_scale.names import LIKELY_SCORE, TASKS
from flobject_scale.search.searcher import searcher_for
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling import fill
from flobject_scale.stages.frame_table import FrameTable
from flobject_scale.stages.table import Context, Row
from flobject_scale.stages.table_files import delete_source_rows
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.folder import File
from flobject_scale.store.label_tables import ANNOTATIONS
from flobject_scale.store.log import State
from flobject_scale.vision.picture import Box

MIN_SHARE = 0.01  # of a frame, for `parse` to say that a class is there
_KEPT_SCORE = 0.05  # weaker detections are not stored
_PLACE = ANNOTATIONS.names[:5]


@dataclass(frozen=True)
class Annotated:
    frames: int  # that were due
    core_seconds: float  # the estimate for them
    task: str


class Annotations(FrameTable):
    """The derived table of the classes that `parse` or `detect` finds in each frame."""

    stage = "annotate"
    schema = ANNOTATIONS
    reads = (*_PLACE, "image")

    def __init__(self, work: Work, task: str) -> None:
        self._task = task
        self.place = f"annotations/{task}"
        self.recipe = LabelsRecipe.of(work.state, work.settings.features).key
        self.uses_gpus = work.settings.features.feature_set.uses_gpus

    def files(self, state: State) -> list[File]:
        """Return the files of both tasks, since one task's results replace the other's."""
        return state.of_kind("annotations")

    def left_out(self, context: Context) -> set[str]:
        """Return the ids of the labelled images, which need no annotation."""
        return set(_labelled(context).table["source_id"].to_pylist())

    def rows_for(self, context: Context, frames: pa.Table) -> Iterator[Row]:
        """Yield a row for each frame, with all that was `found`, and the `labels` that score enough to filter by."""
        least_score = MIN_SHARE if self._task == "parse" else LIKELY_SCORE
        for row in frames.to_pylist():
            findings = self._findings(_labelled(context), jpeg.decode(row.pop("image")))
            labels = sorted({finding["label"] for finding in findings if finding["score"] >= least_score})
            yield row | {"labels": labels, "found": findings}

    def _findings(self, labelled: LabelledImages, picture: np.ndarray) -> list[dict[str, Any]]:
        """Return a picture's detections or, for `parse`, each class with its share of the pixels as the score."""
        framing = Framing(picture.shape, Box())
        if self._task == "parse":
            shares = answers.parse(labelled, picture, framing).shares()
            return [{"label": name, "score": share} for name, share in shares.items()]
        detections, _ = answers.detect(labelled, picture, framing)
        return [vars(detection) for detection in detections if detection.score >= _KEPT_SCORE]


@timed("annotate")
def annotate(
    work: Work, task: str | None, sources: Sequence[str] = (), *, every_frame: bool = False, dry_run: bool = False
) -> Annotated:
    """Run `parse` or `detect` on the stored frames that lack results, in some sources or all.

    Results from earlier labels, or from the other task, are replaced. Without a `task`, the labels decide.
    """
    if task not in (*TASKS, None):
        raise UsageError(f"cannot annotate by {task!r}; choose from {', '.join(TASKS)}")
    labelled = _labelled(Context(work.catalogue, work.settings))  # it refuses a store without labels
    task = task or labelled.task
    wanted = list(work.catalogue.chosen_sources(sources)) if sources else None
    coverage = Coverage.EVERY_FRAME if every_frame else Coverage.EVERY_SHOT
    filled = fill(work, Annotations(work, task), coverage=coverage, sources=wanted, dry_run=dry_run)
    return Annotated(*filled, task)


def drop_annotations(work: Work, sources: Sequence[str]) -> int:
    """Delete the annotations of some sources, or of all if none is named. Return how many frames lost theirs."""

    def annotated_frames() -> int:
        return sum(file.counts["rows"] for file in work.state.of_kind("annotations"))

    before = annotated_frames()
    wanted = list(work.catalogue.chosen_sources(sources)) if sources else None
    if not before:
        return 0
    if wanted is None:
        work.commit(drop=work.state.of_kind("annotations"))
    elif wanted:
        with work.writer.transaction():
            delete_source_rows(work, wanted, place="annotations", due_again=True)
    return before - annotated_frames()


@lru_cache(maxsize=1)
def _labelled(context: Context) -> LabelledImages:
    """Open the store's labelled images, once in each process."""
    return LabelledImages(searcher_for(context))
