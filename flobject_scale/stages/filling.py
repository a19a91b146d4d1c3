"""Bringing a derived table up to date.

The driver plans by shard, from the catalogue alone. Workers choose each shard's frames, and compute their rows.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import NamedTuple, cast

from flobject_scale.errors import FlobjectError, LostTaskError
from flobject_scale.progress import Advance
from flobject_scale.stages import filling_task
from flobject_scale.stages.backlog import Backlog
from flobject_scale.stages.coverage import Coverage, Covered, DueShard, FilesBySerial, with_coverage
from flobject_scale.stages.filling_task import Done, Job, Output, Share, Task
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.table import Choice, Context, DerivedTable, ShardRequest, frame_ids_at
from flobject_scale.stages.table_files import merge_small_files, reopen, without_replaced_rows
from flobject_scale.stages.work import Work
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File

_NAMED_SOURCES = 5  # in an error
_SAMPLED_SHARDS = 8  # with no more than these, the count of due frames is exact
_FEW_SHARDS = 32  # with more, workers are sure to be needed, and make the estimate too
_UNKNOWN_SECONDS = 0.1  # a guess for a frame, if the sample has none to time
_WAITING_TASKS = 64  # at least, and two for each worker
_FILES_BETWEEN_MERGES = 256  # at least, and the next for each worker
_FILES_A_WORKER = 32

OnSkipped = Callable[[Mapping[str, str]], None]  # gets the reasons why a task left sources out, by their ids


class Filled(NamedTuple):
    frames: int  # that were due. In a dry run on a large store, it is estimated from a few shards
    core_seconds: float  # the estimate for them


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
    frames, seconds_a_frame = filling.estimate(may_use_workers=not dry_run)
    seconds = frames * seconds_a_frame
    if frames and table.seconds_a_frame is None:
        duration = timedelta(seconds=round(seconds))
        work.progress.note(f"{table.stage}: {frames:,} {table.unit}, about {duration} on one core")
    if dry_run:
        return Filled(frames, round(seconds, 1))

    if frames:
        stage = Stage(table.stage, frames, table.unit, seconds, table.uses_gpus, table.gpu_share, table.memory)
        with running(work, stage) as runner:
            filling.run(runner.advance, frames, seconds_a_frame)
    else:
        # The estimate saw only a sample of the shards, so others may have due frames. Look, with no progress bar.
        with work.pool.reserving(table.memory) if table.memory else nullcontext():
            filling.run(lambda _: None, frames, seconds_a_frame or _UNKNOWN_SECONDS)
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
        # A run for only some sources completes no shard.
        self._final_coverage = coverage if sources is None else Coverage.SOME
        self._ids_by_serial = None if sources is None else _ids_by_serial(sources)
        self._due = self._due_shards()
        if len(self._due) > _FEW_SHARDS:
            work.writer.condense()  # every worker gets the log's state
        self._context = Context(work.catalogue, work.settings)
        self._choices: dict[int, Choice] = {}  # that the estimate has made. A shard is known by its first serial
        self._shares_left = Counter[int]()  # by shard
        self._incomplete_shards = set[int]()
        self._unmerged_files = 0
        self._failures: list[FlobjectError] = []
        self.frames_done = 0
        self._look_at_files()

    def _due_shards(self) -> list[DueShard]:
        """Return the shards that are not known to be complete: all of them, or those of the chosen sources."""
        if self._ids_by_serial is None:
            return due_shards(self._work, self._table, self._coverage)
        covered = Covered(filter(self._table.is_current, self._table.files(self._work.state)), self._coverage)
        shards = self._work.catalogue.shards_at(self._ids_by_serial)
        return [DueShard(shard, shard.span) for shard in shards if shard.span not in covered]

    def _look_at_files(self) -> None:
        """Note the files that have earlier rows. That is needed again only after some of them have been replaced."""
        state = self._work.state
        self._earlier = FilesBySerial(file for file in self._table.files(state) if file.counts["rows"])
        self._replaceable = FilesBySerial(file for file in self._table.replaceable(state) if file.counts["rows"])

    def estimate(self, *, may_use_workers: bool) -> tuple[int, float]:
        """Return about how many frames are due, and one core's seconds for each.

        The count is scaled up from a few evenly spread shards, whose chosen frames are kept for `run` to use. If the
        table does not declare its time for a frame, the first due frames are computed to measure it.
        """
        table = self._table
        step = max(math.ceil(len(self._due) / (_SAMPLED_SHARDS * table.sample_factor)), 1)
        sample = [due.shard for due in self._due[::step]]
        with self._mapping(on_workers=may_use_workers and len(self._due) > _FEW_SHARDS) as mapped:
            self._choices = dict(mapped(partial(filling_task.choose, table, self._context), map(self._request, sample)))
            frames = sum(choice.frames for choice in self._choices.values())
            seconds_a_frame = sum(choice.core_seconds for choice in self._choices.values()) / max(frames, 1)
            if frames and not seconds_a_frame and table.seconds_a_frame is None:
                shard = next(shard for shard in sample if self._choices[shard.first].frames)
                trial = shard, self._choices[shard.first].groups[0]
                [seconds_a_frame] = mapped(partial(filling_task.time_a_frame, table, self._context), [trial])
        if frames and step > 1:
            frames = round(frames * self._stored_frames / sum(shard.frames for shard in sample))
        return frames, seconds_a_frame or table.seconds_a_frame or 0.0

    @property
    def _stored_frames(self) -> int:
        """How many frames the due shards have in all."""
        return sum(due.shard.frames for due in self._due)

    @contextmanager
    def _mapping(self, *, on_workers: bool) -> Iterator[Callable]:
        """Yield `map`, or the pool's. All of its workers start meanwhile, so as to be ready for what follows."""
        pool = self._work.pool
        with ExitStack() as stack:
            if on_workers:
                stack.enter_context(pool.reserving(self._table.memory))
                stack.enter_context(pool.keeping(pool.size, memory=0))
            yield pool.map if on_workers else map

    def run(self, advance: Advance, frames: int, seconds_a_frame: float) -> None:
        """Have the workers do the due shards, of which so many frames are expected to be due. Then tidy the files."""
        shares = [Share(shard, span, self._choices.get(shard.first)) for shard, span in self._due]
        if shares := list(filter(self._needs_a_task, shares)):
            self._shares_left.update(share.shard.first for share in shares)
            backlog = Backlog(shares, seconds_a_frame, due_share=frames / self._stored_frames)
            try:
                self._work_through(backlog, advance, seconds_a_frame)
            except LostTaskError as error:
                if not isinstance(error.task, Task):
                    raise
                names = self._source_names(error.task)
                raise FlobjectError(f"{self._table.stage}, on frames of {names}: {error}") from error
            if self._failures:
                raise self._failures[0]
            if not self._table.is_merged_by_its_stage:
                merge_small_files(self._work, self._table.place)
        outdated = [file for file in self._table.files(self._work.state) if not self._table.is_current(file)]
        if emptied := [file for file in outdated if not file.counts["rows"]]:
            self._work.commit(drop=emptied)

    def _needs_a_task(self, share: Share) -> bool:
        """Tell whether a shard may have frames to compute, or a coverage to record."""
        choice = share.choice
        return not choice or bool(choice.groups) or (choice.is_complete and self._final_coverage > Coverage.SOME)

    def _work_through(self, backlog: Backlog, advance: Advance, seconds_a_frame: float) -> None:
        """Keep the pool's queue filled, and commit the results. After a failure, only running tasks are finished."""
        job = Job(self._context, self._work.outbox, self._final_coverage, seconds_a_frame)
        queue = deque[Task]()
        self._add_tasks(queue, backlog)
        for outputs in self._work.pool.waves(partial(filling_task.run_task, self._table, job), queue):
            for output in outputs:
                self._note(output, backlog)
            self._add_tasks(queue, backlog)  # first, since a commit may run tasks of its own
            advance(self._commit([done for output in outputs for done in output.done]))
            if self._failures:
                queue.clear()
            else:
                self._merge_if_due()

    def _add_tasks(self, queue: deque[Task], backlog: Backlog) -> None:
        """Cut tasks from the backlog until enough are waiting. After a failure, none is left to wait."""
        if self._failures:
            queue.clear()
            return
        workers = self._work.pool.size
        while backlog and len(queue) < max(_WAITING_TASKS, 2 * workers):
            seconds = backlog.task_seconds(workers)
            tasks = backlog.take(seconds)
            self._shares_left[tasks[0][0].shard.first] += len(tasks) - 1
            for shares in tasks:
                requests = {share.shard.first: self._request(share.shard) for share in shares if not share.choice}
                queue.append(Task(shares, requests, seconds))

    def _note(self, output: Output, backlog: Backlog) -> None:
        """Record a task's time and failures, and put back the shards that it has not done."""
        backlog.note_time(output.seconds, output.expected_seconds)
        self._on_skipped(output.skipped)
        if output.failure:
            self._failures.append(output.failure)
        for share in reversed(output.too_long):
            backlog.put_back(share)
        for share, request, damage in output.unread:
            if all(file.path in self._work.state.files for file in (*request.current, *request.outdated)):
                self._failures.append(damage)
            else:
                backlog.put_back(share)

    def _commit(self, all_done: list[Done]) -> int:
        """Commit tasks' files in place of the rows that they replace, and return the number of frames."""
        work = self._work
        all_done = list(filter(self._is_accepted, all_done))
        files = [file for file in map(self._finish, all_done) if file]
        if not files:
            return 0
        new_by_old = defaultdict[File, list[File]](list)
        for done in all_done:
            for old in self._replaceable.covering_any(done.serials):
                new_by_old[old].append(cast(File, done.file))
        successors = without_replaced_rows(work, new_by_old, by_source=self._table.is_by_source)
        with work.writer.transaction():
            work.commit([*files, *filter(None, successors.values())], drop=successors)
            reopen(work, [file for file in successors if not self._table.is_current(file)])
            if with_frames := [done.file for done in all_done if done.file and done.frames]:
                self._table.supersede(work, with_frames)
        if successors:
            self._look_at_files()
        self._unmerged_files += len(files)
        frames = sum(done.frames for done in all_done)
        self.frames_done += frames
        return frames

    def _is_accepted(self, done: Done) -> bool:
        """Tell whether a task's file fits the table, or else record the failure."""
        try:
            if done.file and done.frames:
                self._table.accept(self._work.folder, done.file)
        except FlobjectError as error:
            self._failures.append(error)
            return False
        return True

    def _finish(self, done: Done) -> File | None:
        """Count some shares as done, and return their file. That of a divided shard's last share gets the coverage."""
        if not done.is_complete:
            self._incomplete_shards.update(done.shards)
        self._shares_left.subtract(done.shards)
        last = done.shards[-1]
        if done.file and not self._shares_left[last] and last not in self._incomplete_shards:
            return with_coverage(done.file, self._final_coverage, done.span)
        return done.file

    def _merge_if_due(self) -> None:
        """Once there are many new files, merge those before the first unfinished shard. The log then stays short."""
        if self._unmerged_files >= max(_FILES_BETWEEN_MERGES, _FILES_A_WORKER * self._work.pool.size):
            merge_small_files(self._work, self._table.place, before=min(+self._shares_left, default=None))
            self._unmerged_files = 0
            self._look_at_files()

    def _source_names(self, task: Task) -> str:
        """Name the first few sources that a task has frames of."""
        source_ids = set[str]()
        for shard, _, choice, _ in task.shares:
            rows = [row for group in choice.groups for row in group] if choice else range(shard.frames)
            source_ids.update(map(source_id_of, frame_ids_at(self._work.folder, shard, rows)))
        names = sorted(self._work.catalogue.current_names(source_ids).values())
        rest = f" and {len(names) - _NAMED_SOURCES:,} more" if len(names) > _NAMED_SOURCES else ""
        return ", ".join(names[:_NAMED_SOURCES]) + rest

    def _request(self, shard: Shard) -> ShardRequest:
        """Return the request for a shard's due frames, with the table's files that overlap it."""
        listed = self._work.state.files
        files = [file for file in self._earlier.overlapping(*shard.span) if file.path in listed]
        current = [file for file in files if self._table.is_current(file)]
        outdated = [file for file in files if not self._table.is_current(file)]
        return ShardRequest(shard, self._coverage, self._source_ids(shard), current, outdated)

    def _source_ids(self, shard: Shard) -> set[str] | None:
        """Return the chosen sources that have frames in a shard, or None if all are wanted."""
        if self._ids_by_serial is None:
            return None
        return {source_id for serial in range(*shard.span) for source_id in self._ids_by_serial.get(serial, ())}


def _ids_by_serial(sources: Collection[Source]) -> dict[int, list[str]]:
    """Return the sources' ids, by the serial of each shard that has frames of them."""
    ids = defaultdict[int, list[str]](list)
    for source in sources:
        for serial in source.serials:
            ids[serial].append(source.source_id)
    return dict(ids)
