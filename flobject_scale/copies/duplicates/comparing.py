"""The batch stage that decodes likely whole copies side by side, to learn what deleting either would lose.

Each batch of linked sources is reviewed, has its due pairs compared, and is reviewed again, until nothing is due. All
batches share one queue, so none waits for another.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates import measuring, reviewing
from flobject_scale.copies.duplicates.batches import Batch
from flobject_scale.copies.duplicates.evidence import Comparison, Row
from flobject_scale.copies.duplicates.losses import Verdict
from flobject_scale.copies.duplicates.measuring import Job
from flobject_scale.copies.duplicates.reviewing import Review
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.media.comparison.alignment import FileAlignment
from flobject_scale.media.comparison.measures import Interval, Overview, SpanMeasures
from flobject_scale.progress import Advance
from flobject_scale.stages.table import Context
from flobject_scale.stages.table_files import merge_small_files
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import COMPARISONS, RECIPE

_FEW_BATCHES = 4  # the driver reviews so many itself, so that a run with nothing to compare starts no worker
_TASK_SECONDS = (2, 60)
_DRIVER_SECONDS = 0.005  # for each task. With shorter tasks than this for each worker, they would wait for the driver
_PAIRS_PER_COMMIT = 256
_SECONDS_PER_COMMIT = 120  # of one core's work
_SAME_SPEED = 0.005  # by which a speed may differ from 1
_MIN_UPRIGHT_SCALE = 0.1


class _Short(NamedTuple):
    """A task of whole comparisons."""

    jobs: list[Job]


class _Long(NamedTuple):
    """A task for two long videos: their overview or, given that, some of their spans."""

    job: Job
    overview: Overview | None = None
    spans: Sequence[Interval] = ()


class _Step(NamedTuple):
    """What a task has found of one pair."""

    pair: Pair
    result: Verdict | Overview | dict[Interval, SpanMeasures | str] | str


@dataclass
class _OpenJob:
    job: Job
    overview: Overview | None = None
    span_count: int = 0
    measures: dict[Interval, SpanMeasures | str] = field(default_factory=dict)


def compare_copies(work: Work, batches: Sequence[Batch]) -> tuple[pa.Table, bool]:
    """Make and store the comparisons that groups of whole copies need.

    Returns the table of pairs that follows, and whether all the files could be read and compared.
    """
    comparing = _Comparing(work, batches)
    comparing.run()
    failed = {pair: reason for batch in batches for pair, reason in batch.failed.items()}
    if failed:
        pair, reason = min(failed.items())
        names = work.catalogue.current_names(pair)
        example = f"{names[pair[0]]} and {names[pair[1]]}: {reason}"
        work.progress.note(f"pairs that could not be compared: {len(failed):,}, such as {example}")
    reviews = comparing.last_reviews
    pairs = reviewing.joined_pairs(review.pairs for review in reviews)
    return pairs, not failed and all(review.are_files_readable for review in reviews)


class _Comparing:
    """One call of `compare_copies`: its queue, and how far each batch and pair has come."""

    def __init__(self, work: Work, batches: Sequence[Batch]) -> None:
        self._work = work
        self._batches = batches
        self._context = Context(work.catalogue, work.settings)
        self._queue = deque[Batch | _Short | _Long]()
        self._open_jobs: dict[Pair, _OpenJob] = {}
        self._jobs_left = Counter[int]()  # by batch, like the next
        self._pairs_to_show = [batch.linked_pairs for batch in batches]  # as progress. Not all need a comparison
        self._advance: Advance = lambda _: None
        self._open_seconds = 0.0
        self._uncommitted: list[Row] = []
        self._uncommitted_seconds = 0.0
        self.last_reviews: list[Review] = []

    def run(self) -> None:
        work = self._work
        for batch in self._batches:
            self._ask_for_review(batch)
        if not self._queue:
            return
        with work.progress.task("comparing copies", sum(self._pairs_to_show), "pairs") as self._advance:
            for wave in work.pool.waves(partial(_run_task, self._context), self._queue):
                for output in wave:
                    if isinstance(output, Review):
                        self._take_review(self._confirmed(output))
                    else:
                        for step in output:
                            self._take_step(step)
                if len(self._uncommitted) >= _PAIRS_PER_COMMIT or self._uncommitted_seconds >= _SECONDS_PER_COMMIT:
                    self._commit()
        self._commit()
        merge_small_files(work, "comparisons")

    def _ask_for_review(self, batch: Batch) -> None:
        if len(self._batches) <= _FEW_BATCHES:
            self._take_review(reviewing.review(self._context, batch))
        else:
            self._queue.appendleft(batch)

    def _confirmed(self, review: Review) -> Review:
        """Return a worker's review, or the driver's own if the worker missed a file on a disk that is there.

        A node may lack a mount, and a worse copy would then be the one to keep.
        """
        work = self._work
        on_disks = (source for source in review.gone if not all(map(is_in_bucket, source.names)))
        if all(work.catalogue.is_gone(source, work.settings.source) for source in on_disks):
            return review
        return reviewing.review(self._context, self._batches[review.batch])

    def _take_review(self, review: Review) -> None:
        """Queue a batch's due comparisons, or else keep its pairs. Long pairs go first, as all workers share them."""
        if not review.due:
            self.last_reviews.append(review)
            self._show_progress(review.batch, self._pairs_to_show[review.batch])
            return
        self._jobs_left[review.batch] = len(review.due)
        self._open_jobs |= {job.pair: _OpenJob(job) for job in review.due}
        self._open_seconds += sum(job.core_seconds for job in review.due)
        self._work.pool.expect(self._open_seconds)
        seconds = self._task_seconds()
        for jobs in runs_of(review.due, lambda job: job.core_seconds, seconds):
            if jobs[0].core_seconds > seconds and len(jobs[0].spans) > 1:
                self._queue.appendleft(_Long(jobs[0]))
            else:
                self._queue.append(_Short(jobs))

    def _task_seconds(self) -> float:
        least, most = _TASK_SECONDS
        return min(max(_DRIVER_SECONDS * self._work.pool.size, least), most)

    def _take_step(self, step: _Step) -> None:
        """Queue the spans that follow an overview, keep their measures, or finish a pair."""
        open_job = self._open_jobs[step.pair]
        job = open_job.job
        if isinstance(step.result, Overview):
            spans = job.spans
            open_job.overview = step.result
            open_job.span_count = len(spans)
            runs = list(runs_of(spans, lambda _: job.core_seconds / len(spans), self._task_seconds()))
            self._queue.extendleft(_Long(job, step.result, run) for run in reversed(runs))
        elif isinstance(step.result, dict):
            assert open_job.overview
            open_job.measures |= step.result
            if len(open_job.measures) == open_job.span_count:
                self._finish(job, measuring.combine_spans(open_job.measures, open_job.overview))
        else:
            self._finish(job, step.result)

    def _finish(self, job: Job, outcome: Verdict | str) -> None:
        """Record a pair's verdict, or why it has none. After its batch's last pair, that is reviewed again."""
        batch = self._batches[job.batch]
        del self._open_jobs[job.pair]
        self._open_seconds -= job.core_seconds
        if isinstance(outcome, str):
            batch.failed[job.pair] = outcome
        else:
            is_altered = outcome.is_altered or _is_turned_or_retimed(job.alignment)
            row = Comparison(job.alignment, outcome._replace(is_altered=is_altered)).as_row(job.pair)
            batch.comparisons.append(row)
            self._uncommitted.append(row)
            self._uncommitted_seconds += job.core_seconds
        self._show_progress(job.batch, 1)
        self._jobs_left[job.batch] -= 1
        if not self._jobs_left[job.batch]:
            self._ask_for_review(batch)

    def _show_progress(self, batch: int, pairs: int) -> None:
        pairs = min(pairs, self._pairs_to_show[batch])
        self._pairs_to_show[batch] -= pairs
        self._advance(pairs)

    def _commit(self) -> None:
        """Write the finished comparisons to the store."""
        if rows := self._uncommitted:
            work = self._work
            data = tables.encoded(pa.Table.from_pylist(rows, COMPARISONS), row_group=None)
            work.commit([work.outbox.put("comparisons", "parquet", data, recipe=RECIPE, counts={"rows": len(rows)})])
        self._uncommitted = []
        self._uncommitted_seconds = 0


def _run_task(context: Context, task: Batch | _Short | _Long) -> Review | list[_Step]:
    settings = context.settings
    if isinstance(task, Batch):
        return reviewing.review(context, task)
    if isinstance(task, _Short):
        return [_Step(job.pair, measuring.compare(settings, job)) for job in task.jobs]
    job, overview, spans = task
    if overview is None:
        return [_Step(job.pair, measuring.take_overview(settings, job))]
    return [_Step(job.pair, {span: measuring.measure_span(settings, job, overview, span) for span in spans})]


def _is_turned_or_retimed(alignment: FileAlignment) -> bool:
    """Tell whether one file is the other mirrored, rotated, or played at another speed."""
    # On the transform's diagonal, mirroring makes a scale negative, and a quarter turn makes both scales 0.
    is_turned = bool(min(np.diag(alignment.view)) < _MIN_UPRIGHT_SCALE)
    return is_turned or abs(alignment.clock.speed - 1) > _SAME_SPEED
