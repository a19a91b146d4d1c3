"""Sharing extraction out among workers, and putting together what they send back."""

import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, MAX_TASK_INPUTS, Job, Output, Task, extract_task
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.digests import content_key, is_whole
from flobject_scale.store.entries import Shard, Source

TASKS_A_WORKER = 4  # enough that the last tasks end close together
_MAX_TASK_PIECES = 8
_LONGEST_INTERVAL = 1800
# Roughly what one core takes over an input, to judge whether workers are worth starting. Later stages are included.
_SECONDS_A_MEGABYTE, _SECONDS_AN_INPUT, _SECONDS_A_SECOND = 0.3, 0.05, 0.1
_MEMORY_STEP = 500_000_000  # inputs that need more than a worker reserves are grouped, as each group restarts workers


@dataclass
class Wave:
    """What came back together. None of it is committed."""

    shards: list[Shard] = field(default_factory=list)
    sources: dict[str, tuple[Job, Source]] = field(default_factory=dict)  # by id, with all receipts so far
    copies: list[Job] = field(default_factory=list)
    unread: list[tuple[Job, str]] = field(default_factory=list)


class Dispatcher:
    def __init__(self, work: Work, advance: Advance) -> None:
        self._work, self._advance, self.serial = work, advance, work.serial
        self._unfinished: dict[str, Source] = {}
        self.digests: dict[str, list[dict[int, bytes]]] = {}  # of the sources whose keys are not whole yet, by id

    def waves(self, jobs: list[Job], interlude: Callable[[Work], None] | None = None) -> Iterator[Wave]:
        """Yield what comes back. Now and then the workers are left to finish their tasks, and `interlude` has them."""
        work, interval = self._work, self._work.settings.cluster.index_seconds if interlude else math.inf
        work.pool.expect(_SECONDS_A_MEGABYTE * megabytes(jobs) + _SECONDS_AN_INPUT * len(jobs))
        outbox, shares, usual = work.outbox, work.pool.size * TASKS_A_WORKER, work.pool.reservation
        queues = defaultdict(
            deque, {usual: deque(Task(outbox, work.settings, b, usual) for b in batches(jobs, shares))}
        )
        due = time.monotonic() + interval
        while queues:
            running = queues.pop(reserved := min(queues))
            with work.pool.reserving(reserved):
                for outputs in work.pool.waves(extract_task, running):
                    for job in (job for output in outputs for job in output.deferred):
                        work.pool.expect(_SECONDS_A_SECOND * PIECE_SECONDS * (len(job.pieces) - 1))
                        step = min(max(len(job.pieces) // shares, 1), _MAX_TASK_PIECES)
                        needed = usual if job.memory <= usual else math.ceil(job.memory / _MEMORY_STEP) * _MEMORY_STEP
                        for start in range(0, len(job.pieces), step):
                            part = job._replace(pieces=job.pieces[start : start + step])
                            queue = running if needed == reserved else queues[needed]
                            queue.append(Task(outbox, work.settings, [part], needed))
                    yield self._gathered(outputs)
                    if running and time.monotonic() > due:
                        queues[reserved] += running
                        running.clear()
            if interlude and queues and time.monotonic() > due:
                interlude(work)
                interval = max(min(2 * interval, _LONGEST_INTERVAL), interval)
                due = time.monotonic() + interval

    def _gathered(self, outputs: list[Output]) -> Wave:
        wave = Wave()
        for output in outputs:
            first, self.serial = self.serial, self.serial + len(output.shards)
            wave.shards += [shard.numbered(n, n + 1) for n, shard in enumerate(output.shards, first)]
            wave.copies += output.copies
            wave.unread += output.unread
            self._advance(megabytes([*output.copies, *(job for job, _ in output.unread)]))
            for job, source, receipts, digests in output.advances:
                source = self._with_digests(self._unfinished.pop(source.source_id, source), job, digests)
                source = source.with_receipts(
                    each.model_copy(update={"serial": first + each.serial}) if each.frames else each
                    for each in receipts
                )
                if source.pieces > 1 or not receipts:
                    self._unfinished[source.source_id] = source
                if receipts:
                    wave.sources[source.source_id] = job, source
                    self._advance(megabytes([job]) * len(receipts) / max(source.pieces - len(job.settled), 1))
        return wave

    def _with_digests(self, source: Source, job: Job, digests: list) -> Source:
        if is_whole(source.content) or source.key_frames_only:
            return source
        known = self.digests.setdefault(source.source_id, [{} for _ in digests])
        for blocks, more in zip(known, digests, strict=True):
            blocks |= more
        if all(0 in blocks for blocks in known) and is_whole(
            key := content_key([f.size for f in job.input.files], known)
        ):
            del self.digests[source.source_id]
            return source.model_copy(update={"content": key})
        return source


def megabytes(jobs: list[Job]) -> float:
    return sum(job.input.file.size for job in jobs) / 1e6


def batches(jobs: list[Job], shares: int) -> list[list[Job]]:
    """Return the jobs of each task. Neighbours in the listing share one, and so do files that may be copies."""
    max_bytes = max(min(sum(job.input.file.size for job in jobs) / shares, MAX_TASK_BYTES), 1)
    least = max_bytes / min(-(-len(jobs) // shares), MAX_TASK_INPUTS)  # so that no task has too many inputs
    groups = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.input.file.uri):
        groups[job.input.file.size if job.may_be_a_copy else job.input.file.uri].append(job)
    runs = runs_of(groups.values(), lambda group: sum(max(job.input.file.size, least) for job in group), max_bytes)
    tasks = [[job for group in run for job in group] for run in runs]
    random.Random(0).shuffle(tasks)  # to make the early ones a fair sample
    # Files too large to share a task go first: they may be long films, whose pieces then fill the queue.
    return sorted(tasks, key=lambda task: task[0].input.file.size <= max_bytes)
