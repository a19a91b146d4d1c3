"""Sharing extraction out among workers, and putting together what they send back."""

import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from flobject_scale.ingest.extract_task import (
    MAX_TASK_BYTES,
    MAX_TASK_INPUTS,
    Job,
    Output,
    SourceResult,
    Task,
    extract_task,
)
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.digests import Digests, content_key, is_whole
from flobject_scale.store.entries import Receipt, Shard, Source

TASKS_A_WORKER = 4  # enough that the last tasks end close together
_MAX_TASK_PIECES = 8
_LONGEST_INTERVAL = 1800  # seconds between pauses
# Rough CPU costs, later stages included, to judge whether workers are worth starting.
_SECONDS_A_MEGABYTE = 0.3
_SECONDS_AN_INPUT = 0.05
_SECONDS_A_VIDEO_SECOND = 0.1
_MEMORY_STEP = 500_000_000  # inputs that need more than a worker reserves are grouped, as each group restarts workers


@dataclass
class Wave:
    """The combined output of tasks that finished together. None of it is committed yet."""

    shards: list[Shard] = field(default_factory=list)
    sources: dict[str, tuple[Job, Source]] = field(default_factory=dict)  # by id, with all receipts so far
    copies: list[Job] = field(default_factory=list)  # whose content turned out to be known
    unread: list[tuple[Job, str]] = field(default_factory=list)  # each with the reason

    def extend(self, later: "Wave") -> None:
        """Add a later wave to this one."""
        self.shards += later.shards
        self.sources |= later.sources
        self.copies += later.copies
        self.unread += later.unread


class Dispatcher:
    """Runs extraction jobs on the pool. It numbers the new shards, and joins the results of a video's pieces."""

    def __init__(self, work: Work, advance: Advance) -> None:
        self._work = work
        self._advance = advance
        self._next_serial = work.serial
        self._unfinished: dict[str, Source] = {}  # by id: sources of which more pieces may come
        self.digests: dict[str, list[dict[int, bytes]]] = {}  # of the sources whose keys are not whole yet, by id

    def waves(self, jobs: list[Job], on_pause: Callable[[Work], None] | None = None) -> Iterator[Wave]:
        """Extract the jobs, and yield the results as they come. Tasks that need the least memory run first.

        A worker hands back a long video or an input that needs more memory, and that is queued again as further tasks.
        With `on_pause`, extraction stops at doubling intervals: the running tasks finish, and `on_pause` may use the
        pool.
        """
        work = self._work
        work.pool.expect(_SECONDS_A_MEGABYTE * megabytes(jobs) + _SECONDS_AN_INPUT * len(jobs))
        task_maker = _TaskMaker(work)
        waiting = defaultdict[int, deque[Task]](deque)  # by the memory that a worker reserves
        waiting[task_maker.usual_memory].extend(task_maker.for_inputs(jobs))
        interval = work.settings.cluster.index_seconds if on_pause else math.inf
        pause_at = time.monotonic() + interval
        while waiting:
            memory = min(waiting)
            queue = waiting.pop(memory)
            with work.pool.reserving(memory):
                for outputs in work.pool.waves(extract_task, queue):
                    for task in task_maker.for_deferred(outputs):
                        if task.reserved == memory:
                            queue.append(task)
                        else:
                            waiting[task.reserved].append(task)
                    yield self._combine(outputs)
                    if queue and time.monotonic() > pause_at:
                        waiting[memory] += queue
                        queue.clear()  # the pool takes tasks from this queue, so now it only finishes the running ones
            if on_pause and waiting and time.monotonic() > pause_at:
                on_pause(work)
                if interval < _LONGEST_INTERVAL:
                    interval = min(2 * interval, _LONGEST_INTERVAL)
                pause_at = time.monotonic() + interval

    def _combine(self, outputs: list[Output]) -> Wave:
        """Join tasks' outputs into one wave, give each new shard its serial, and advance the progress bar."""
        wave = Wave()
        for output in outputs:
            first_serial = self._next_serial
            self._next_serial += len(output.shards)
            for serial, shard in enumerate(output.shards, first_serial):
                wave.shards.append(shard.numbered(serial, serial + 1))
            wave.copies += output.copies
            wave.unread += output.unread
            unread_jobs = [job for job, _ in output.unread]
            self._advance(megabytes(output.copies + unread_jobs))
            for result in output.results:
                source = self._updated_source(result, first_serial)
                if result.receipts:
                    wave.sources[source.source_id] = result.job, source
                    # Progress is in megabytes, of which each piece that this run extracts has an equal share.
                    due_pieces = max(source.pieces - len(result.job.settled_pieces), 1)
                    self._advance(megabytes([result.job]) * len(result.receipts) / due_pieces)
        return wave

    def _updated_source(self, result: SourceResult, first_serial: int) -> Source:
        """Return a source with a task's receipts and digests added to those of earlier tasks.

        `first_serial` is that of the task's first shard. The source is remembered if more tasks may report on it: that
        is, if it has several pieces, or was only surveyed and handed back.
        """
        source = self._unfinished.pop(result.source.source_id, result.source)
        source = self._with_digests(source, result.job, result.digests)
        source = source.with_receipts(_with_serial(receipt, first_serial) for receipt in result.receipts)
        if source.pieces > 1 or not result.receipts:
            self._unfinished[source.source_id] = source
        return source

    def _with_digests(self, source: Source, job: Job, new_digests: list[Digests]) -> Source:
        """Collect the digests of the blocks that a task read. Once all are in, return the source with its whole key."""
        if is_whole(source.content) or source.key_frames_only:
            return source
        digests = self.digests.setdefault(source.source_id, [{} for _ in new_digests])  # one entry for each file
        for known, new in zip(digests, new_digests, strict=True):
            known |= new
        if not all(0 in known for known in digests):  # a key needs the first block
            return source
        key = content_key([file.size for file in job.input.files], digests)
        if not is_whole(key):
            return source
        del self.digests[source.source_id]
        return source.model_copy(update={"content": key})


class _TaskMaker:
    """Divides jobs into tasks of a size that suits the pool."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._outbox = work.outbox
        self._task_count = work.pool.size * TASKS_A_WORKER
        self.usual_memory = work.pool.reservation

    def for_inputs(self, jobs: list[Job]) -> Iterator[Task]:
        """Yield the first tasks, whose inputs have not been surveyed yet."""
        for batch in batches(jobs, self._task_count):
            yield Task(self._outbox, self._work.settings, batch, self.usual_memory)

    def for_deferred(self, outputs: list[Output]) -> Iterator[Task]:
        """Yield tasks of a few pieces each for the jobs that workers handed back as too long or too large.

        It also tells the pool of the extra work, which may start more workers.
        """
        deferred = [job for output in outputs for job in output.deferred]
        for job in deferred:
            self._work.pool.expect(_SECONDS_A_VIDEO_SECOND * PIECE_SECONDS * (len(job.pieces) - 1))
            memory = self.usual_memory
            if job.memory > memory:  # round up, so that similar jobs share workers of one size
                memory = math.ceil(job.memory / _MEMORY_STEP) * _MEMORY_STEP
            pieces_a_task = min(max(len(job.pieces) // self._task_count, 1), _MAX_TASK_PIECES)
            for start in range(0, len(job.pieces), pieces_a_task):
                part = job._replace(pieces=job.pieces[start : start + pieces_a_task])
                yield Task(self._outbox, self._work.settings, [part], memory)


def _with_serial(receipt: Receipt, first_serial: int) -> Receipt:
    """Return a receipt whose `serial` is the store's, and no longer a position among its task's shards."""
    if not receipt.frames:
        return receipt
    return receipt.model_copy(update={"serial": first_serial + receipt.serial})


def megabytes(jobs: list[Job]) -> float:
    """Return the total size of the jobs' files, which is the unit of extraction's progress."""
    return sum(job.input.file.size for job in jobs) / 1e6


def batches(jobs: list[Job], task_count: int) -> list[list[Job]]:
    """Divide jobs into about `task_count` batches of equal bytes, or more if a batch would be too large.

    Neighbours by name share a batch. So do small files of equal size, so that one worker can see that they are copies.
    """
    total_bytes = sum(job.input.file.size for job in jobs)
    max_bytes = max(min(total_bytes / task_count, MAX_TASK_BYTES), 1)
    max_inputs = min(math.ceil(len(jobs) / task_count), MAX_TASK_INPUTS)
    least_bytes = max_bytes / max_inputs  # a smaller file counts as this much, so `max_inputs` of them fill a batch

    def weight(group: list[Job]) -> float:
        """Return the bytes that some jobs count as."""
        return sum(max(job.input.file.size, least_bytes) for job in group)

    groups = defaultdict[int | str, list[Job]](list)
    for job in sorted(jobs, key=lambda job: job.input.file.uri):
        groups[job.input.file.size if job.may_be_a_copy else job.input.file.uri].append(job)
    tasks = [list(chain.from_iterable(run)) for run in runs_of(groups.values(), weight, max_bytes)]
    random.Random(0).shuffle(tasks)  # the run's speed and failure rate are judged from the first ones
    # Files too large to share a task go first: they may be long films, whose pieces then fill the queue.
    return sorted(tasks, key=lambda task: task[0].input.file.size <= max_bytes)
