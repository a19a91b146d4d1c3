"""Bringing a derived table up to date.

The driver plans by shard, from the catalogue alone. Workers choose each shard's frames, and then compute their rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import NamedTuple, cast

from flobject_scale.errors import FlobjectError, LostTaskError
from flobject_scale.stages.coverage import Coverage, Covered, DueShard, Span, joined_spans, with_coverage
from flobject_scale.stages.runner import Runner, Stage, running
from flobject_scale.stages.table import Choice, Context, DerivedTable, ShardRequest, frame_ids_at
from flobject_scale.stages.table_files import merge_small_files, put_rows
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Outbox

_NAMED_SOURCES = 5  # in an error
_SAMPLED_SHARDS = 8  # with no more than these, the count of due frames is exact
_SHARDS_A_ROUND = 256  # at least; small files are merged between rounds
_TASKS_A_WORKER = 4  # in a round, so that the workers end at about one time
_TASK_SECONDS = (2, 120)  # the least and the most; an interruption loses one task a worker

OnSkipped = Callable[[Mapping[str, str]], None]  # gets the reasons why a task left sources out, by their ids


class Filled(NamedTuple):
    frames: int  # that were due. In a dry run on a large store, it is estimated from a few shards
    core_seconds: float  # the estimate for them


class _Task(NamedTuple):
    shard: Shard
    rows: list[int]


class _Output(NamedTuple):
    shard: Shard
    frame_ids: list[str]
    file: File | None  # None if no frame is done
    is_complete: bool
    failure: FlobjectError | None
    skipped: Mapping[str, str]


def fill(
    work: Work,
    table: DerivedTable,
    *,
    coverage: Coverage = Coverage.EVERY_FRAME,
    sources: Collection[Source] | None = None,
    dry_run: bool = False,
    on_skipped: OnSkipped = lambda _: None,
) -> Filled:
    """Compute the rows that a table lacks, for some sources or for all, and replace the outdated ones.

    `coverage` says whether every frame needs rows, or one frame of each shot. Returns the number of frames that were
    done, and their estimated cost. A dry run only estimates both.
    """
    filling = _Filling(work, table, coverage, sources, on_skipped)
    frames, seconds_a_frame = filling.estimate()
    seconds = frames * seconds_a_frame
    if frames and seconds_a_frame != table.seconds_a_frame:
        duration = timedelta(seconds=round(seconds))
        work.progress.note(f"{table.stage}: {frames:,} {table.unit}, about {duration} on one core")
    if dry_run:
        return Filled(frames, round(seconds, 1))

    if frames:
        stage = Stage(table.stage, frames, table.unit, seconds, table.uses_gpus, table.gpu_share, table.memory)
        with running(work, stage) as runner:
            filling.run(runner, seconds_a_frame)
    else:
        # The estimate saw only a sample of the shards, so others may have due frames. Look, with no progress bar.
        with work.pool.reserving(table.memory) if table.memory else nullcontext():
            filling.run(Runner(work, advance=lambda _: None), seconds_a_frame)
    return Filled(filling.frames_done, round(seconds, 1))


def due_shards(work: Work, table: DerivedTable, coverage: Coverage) -> list[DueShard]:
    """Return the shards for which a table is not known to be complete."""
    current = filter(table.is_current, table.files(work.state))
    return list(Covered(current, coverage).due_shards(work.catalogue))


class _Filling:
    """One call of `fill`: the shards that are due, and how far they have come."""

    def __init__(
        self,
        work: Work,
        table: DerivedTable,
        coverage: Coverage,
        sources: Collection[Source] | None,
        on_skipped: OnSkipped,
    ) -> None:
        self._on_skipped = on_skipped
        self._work = work
        self._table = table
        self._coverage = coverage
        self._context = Context(work.catalogue, work.settings)
        self._ids_by_serial = None if sources is None else _ids_by_serial(sources)
        self._due = self._due_shards()
        self._choices: dict[str, Choice] = {}  # that the estimate has made, by the shard's key
        self._failures: list[FlobjectError] = []
        self.frames_done = 0

    def _due_shards(self) -> list[DueShard]:
        """Return the shards that are not known to be complete: all of them, or those of the chosen sources."""
        if self._ids_by_serial is None:
            return due_shards(self._work, self._table, self._coverage)
        covered = Covered(filter(self._table.is_current, self._table.files(self._work.state)), self._coverage)
        shards = self._work.catalogue.shards_at(self._ids_by_serial)
        return [DueShard(shard, shard.span) for shard in shards if shard.span not in covered]

    def estimate(self) -> tuple[int, float]:
        """Return about how many frames are due, and one core's seconds for each, without starting a worker.

        The count is scaled up from a few evenly spread shards, whose chosen frames are kept for `run` to use. If the
        table does not declare its time for a frame, the first due frames are computed here to measure it.
        """
        step = max(math.ceil(len(self._due) / (_SAMPLED_SHARDS * self._table.sample_factor)), 1)
        sample = [due.shard for due in self._due[::step]]
        self._choices = dict(_choose(self._table, self._context, request) for request in self._requests(sample))
        frames = sum(choice.frames for choice in self._choices.values())
        seconds_a_frame = sum(choice.core_seconds for choice in self._choices.values()) / max(frames, 1)
        if frames and step > 1:
            scale = sum(due.shard.frames for due in self._due) / sum(shard.frames for shard in sample)
            frames = round(frames * scale)
        if seconds_a_frame or self._table.seconds_a_frame is not None or not frames:
            return frames, seconds_a_frame or self._table.seconds_a_frame or 0.0
        shard = next(shard for shard in sample if self._choices[shard.key].frames)
        return frames, self._table.time_a_frame(self._context, shard, self._choices[shard.key].groups[0])

    def run(self, runner: Runner, seconds_a_frame: float) -> None:
        """Work through the due shards in rounds, and then drop the emptied files of other recipes."""
        round_size = _SHARDS_A_ROUND
        if len(self._due) > round_size:  # asking the pool for its size may start it
            round_size = max(round_size, _TASKS_A_WORKER * self._work.pool.size)
        for first in range(0, len(self._due), round_size):
            self._run_round(runner, self._due[first : first + round_size], seconds_a_frame)
            merge_small_files(self._work, self._table.place)
        outdated = [file for file in self._table.files(self._work.state) if not self._table.is_current(file)]
        if emptied := [file for file in outdated if not file.counts["rows"]]:
            self._work.commit(drop=emptied)

    def _run_round(self, runner: Runner, due: Sequence[DueShard], seconds_a_frame: float) -> None:
        """Have workers choose these shards' frames and compute their rows, and commit the files as they come.

        A shard's last file gets the note that the table is complete for the shard. After a failure no task starts, the
        running ones are committed, and the failure is raised.
        """
        shards = [shard for shard, _ in due]
        if requests := self._requests([shard for shard in shards if shard.key not in self._choices]):
            self._choices.update(self._work.pool.map(partial(_choose, self._table, self._context), requests))
        choices = {shard.key: self._choices.pop(shard.key) for shard in shards}

        # By shard, the span to mark as complete after its last task. A run for only some sources completes no shard.
        is_for_all = self._ids_by_serial is None
        spans_to_mark = {shard.key: span for shard, span in due if is_for_all and choices[shard.key].is_complete}
        self._mark_complete([span for key, span in spans_to_mark.items() if not choices[key].frames])
        tasks = list(self._tasks(shards, choices, seconds_a_frame))
        if not tasks:
            return
        tasks_left = Counter(task.shard.key for task in tasks)

        def commit(outputs: list[_Output]) -> int:
            """Commit tasks' files in place of their frames' outdated rows, and return the number of frames."""
            outputs = [output for output in outputs if self._is_accepted(output)]
            with self._work.writer.transaction():
                for output in outputs:
                    shard = output.shard
                    file = output.file
                    assert file
                    tasks_left[shard.key] -= 1
                    if not output.is_complete:
                        spans_to_mark.pop(shard.key, None)
                    if not tasks_left[shard.key] and shard.key in spans_to_mark:  # the shard is now complete
                        file = with_coverage(file, self._coverage, spans_to_mark[shard.key])
                    self._table.supersede(self._work, shard, output.frame_ids)
                    self._work.commit([file])
            frames = sum(len(output.frame_ids) for output in outputs)
            self.frames_done += frames
            return frames

        compute = partial(_compute, self._table, self._context, self._work.outbox)
        try:
            runner.run(compute, tasks, commit, should_stop=lambda: bool(self._failures))
        except LostTaskError as error:
            names = self._source_names(cast(_Task, error.task))
            raise FlobjectError(f"{self._table.stage}, on frames of {names}: {error}") from error
        if self._failures:
            raise self._failures[0]

    def _source_names(self, task: _Task) -> str:
        """Name the first few sources that a task has frames of."""
        frame_ids = frame_ids_at(self._work.folder, task.shard, task.rows)
        names = sorted(self._work.catalogue.current_names(set(map(source_id_of, frame_ids))).values())
        rest = f" and {len(names) - _NAMED_SOURCES:,} more" if len(names) > _NAMED_SOURCES else ""
        return ", ".join(names[:_NAMED_SOURCES]) + rest

    def _is_accepted(self, output: _Output) -> bool:
        """Tell whether a task's file is to be committed, and record any failure for the end of the round."""
        if output.failure:
            self._failures.append(output.failure)
        self._on_skipped(output.skipped)
        if not output.file:
            return False
        try:
            self._table.accept(output.file, output.frame_ids)
        except FlobjectError as error:
            self._failures.append(error)
            return False
        return True

    def _requests(self, shards: Sequence[Shard]) -> list[ShardRequest]:
        """Return a request for each of some shards, in order, with the table's files that overlap it."""
        if not shards:
            return []
        nearby = [
            file
            for file in self._table.files(self._work.state)
            if file.counts["rows"] and file.overlaps(shards[0].first, shards[-1].span[1])
        ]
        requests = []
        for shard in shards:
            files = [file for file in nearby if file.overlaps(*shard.span)]
            current = [file for file in files if self._table.is_current(file)]
            outdated = [file for file in files if not self._table.is_current(file)]
            requests.append(ShardRequest(shard, self._coverage, self._source_ids(shard), current, outdated))
        return requests

    def _source_ids(self, shard: Shard) -> set[str] | None:
        """Return the chosen sources that have frames in a shard, or None if all are wanted."""
        if self._ids_by_serial is None:
            return None
        return {source_id for serial in range(*shard.span) for source_id in self._ids_by_serial.get(serial, ())}

    def _tasks(self, shards: Sequence[Shard], choices: dict[str, Choice], seconds_a_frame: float) -> Iterator[_Task]:
        """Divide each shard's chosen frames into tasks: a few for each worker, within bounds on a task's seconds."""
        frames = sum(choice.frames for choice in choices.values())
        least_frames, most_frames = (seconds / max(seconds_a_frame, 1e-6) for seconds in _TASK_SECONDS)
        frames_a_task = least_frames
        if frames > least_frames:  # only then is it worth asking the pool for its size
            even_share = frames / (_TASKS_A_WORKER * self._work.pool.size)
            frames_a_task = min(max(even_share, least_frames), most_frames)
        for shard in shards:
            for groups in runs_of(choices[shard.key].groups, len, frames_a_task):
                yield _Task(shard, [row for group in groups for row in group])

    def _mark_complete(self, spans: list[Span]) -> None:
        """Record with empty files that nothing is due in these spans."""
        table = self._table
        files = []
        for span in joined_spans(spans):
            file = put_rows(self._work.outbox, table.place, table.schema.empty_table(), table.recipe, span)
            files.append(with_coverage(file, self._coverage, span))
        if files:
            self._work.commit(files)


def _ids_by_serial(sources: Collection[Source]) -> dict[int, list[str]]:
    """Return the sources' ids, by the serial of each shard that has frames of them."""
    ids = defaultdict[int, list[str]](list)
    for source in sources:
        for serial in source.serials:
            ids[serial].append(source.source_id)
    return dict(ids)


def _choose(table: DerivedTable, context: Context, request: ShardRequest) -> tuple[str, Choice]:
    return request.shard.key, table.choose(context, request)


def _compute(table: DerivedTable, context: Context, outbox: Outbox, task: _Task) -> _Output:
    """Compute a task's rows on a worker, and write them as a file. The driver adds any note of coverage later.

    If the computation fails part of the way, or skips a source, only the frames that got rows count as done.
    """
    result = table.compute(context, task.shard, task.rows)
    rows = result.rows
    is_partial = bool(result.failure or result.skipped)
    if is_partial:
        frame_ids = rows["frame_id"].unique().to_pylist()
    else:
        frame_ids = frame_ids_at(context.folder, task.shard, task.rows)
    file = None
    if frame_ids:
        file = put_rows(outbox, table.place, rows, table.recipe, task.shard.span, table.counts(rows), result.notes)
        file = with_coverage(file, Coverage.SOME, file.span)
    return _Output(task.shard, frame_ids, file, result.is_complete and not is_partial, result.failure, result.skipped)
