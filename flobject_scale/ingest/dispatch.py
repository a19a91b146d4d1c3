"""Sharing extraction out among workers, and putting together what they send back."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from flobject_scale.ingest.batching import Batch, batches, piece_batches, total_bytes
from flobject_scale.ingest.extract_task import Job, Output, SourceResult, Task, extract_task
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work
from flobject_scale.store.digests import Digests, content_key, is_whole
from flobject_scale.store.entries import Receipt, Shard, Source

_LONGEST_INTERVAL = 1800  # seconds between calls of `catch_up`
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
        self._unfinished: dict[str, tuple[Source, int]] = {}  # by id, each with the number of its pieces that are in
        self.digests: dict[str, list[dict[int, bytes]]] = {}  # of the sources whose keys are not whole yet, by id

    def waves(self, jobs: list[Job], catch_up: Callable[[Work], None] | None = None) -> Iterator[Wave]:
        """Extract the jobs, and yield the results as they come. Tasks that need the least memory run first.

        A worker hands back a long video or an input that needs more memory, and that is queued again as further tasks.
        `catch_up` is called at doubling intervals. It may use the pool, whose other workers go on extracting.
        """
        work = self._work
        work.pool.expect(_SECONDS_A_MEGABYTE * megabytes(jobs) + _SECONDS_AN_INPUT * len(jobs))
        queues = _Queues(work, jobs)
        interval = work.settings.cluster.index_seconds
        catch_up_at = time.monotonic() + interval
        while queues.by_memory:
            memory = min(queues.by_memory)
            with work.pool.reserving(memory):
                for outputs in work.pool.waves(extract_task, queues.by_memory[memory]):
                    queues.add_deferred(outputs)
                    yield self._combine(outputs)
                    if catch_up and any(queues.by_memory.values()) and time.monotonic() > catch_up_at:
                        catch_up(work)
                        interval = max(min(2 * interval, _LONGEST_INTERVAL), interval)
                        catch_up_at = time.monotonic() + interval
            del queues.by_memory[memory]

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
            bytes_done: float = total_bytes(output.copies + [job for job, _ in output.unread])
            for result in output.results:
                source = self._updated_source(result, first_serial)
                if result.receipts:
                    wave.sources[source.source_id] = result.job, source
                    # Progress is in megabytes, of which each piece that this run extracts has an equal share.
                    due_pieces = max(source.pieces - len(result.job.settled_pieces), 1)
                    bytes_done += result.job.input.file.size * len(result.receipts) / due_pieces
            self._advance(bytes_done / 1e6)
        return wave

    def _updated_source(self, result: SourceResult, first_serial: int) -> Source:
        """Return a source with a task's receipts and digests added to those of earlier tasks.

        `first_serial` is that of the task's first shard. The source is remembered while more tasks are to report on it.
        """
        job = result.job
        source, pieces_done = self._unfinished.pop(result.source.source_id, (result.source, len(job.settled_pieces)))
        source = self._with_digests(source, job, result.digests)
        source = source.with_receipts(_with_serial(receipt, first_serial) for receipt in result.receipts)
        pieces_done += len(result.receipts)
        if pieces_done < source.pieces:
            self._unfinished[source.source_id] = source, pieces_done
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


class _Queues:
    """The tasks that wait, by the memory that their workers reserve. Each queue has the highest rank first."""

    def __init__(self, work: Work, jobs: list[Job]) -> None:
        self._work = work
        self._outbox = work.outbox
        self._usual_memory = work.pool.reservation
        self._unsurveyed_bytes = total_bytes(jobs)
        self.by_memory = defaultdict[int, deque[Task]](deque)
        self._add(batches(jobs, work.pool.size), self._usual_memory)

    def add_deferred(self, outputs: list[Output]) -> None:
        """Queue tasks of a few pieces each for the jobs that workers handed back as too long or too large.

        It also tells the pool of the extra work, which may start more workers.
        """
        pool = self._work.pool
        self._unsurveyed_bytes -= sum(output.surveyed_bytes for output in outputs)
        deferred = [job for output in outputs for job in output.deferred]
        bytes_after = self._unsurveyed_bytes + total_bytes(deferred)
        batches_by_memory = defaultdict[int, list[Batch]](list)
        for job in deferred:
            pool.expect(_SECONDS_A_VIDEO_SECOND * PIECE_SECONDS * (len(job.pieces) - 1))
            memory = self._usual_memory
            if job.memory > memory:  # round up, so that similar jobs share workers of one size
                memory = math.ceil(job.memory / _MEMORY_STEP) * _MEMORY_STEP
            size = max(job.input.file.size, 1)
            bytes_after -= job.input.file.size
            pieces_after = bytes_after * len(job.pieces) / size  # if the other videos have this one's bit rate
            batches_by_memory[memory] += piece_batches(job, pieces_after, pool.size)
        for memory, new_batches in batches_by_memory.items():
            self._add(new_batches, memory)

    def _add(self, new_batches: list[Batch], memory: int) -> None:
        """Put tasks into a queue by rank. Only its end is sorted again, since each survey of a film adds a few."""
        queue = self.by_memory[memory]  # the pool takes its tasks from this very queue
        new = [Task(self._outbox, self._work.settings, batch.jobs, memory, batch.rank) for batch in new_batches]
        highest_rank = max((task.rank for task in new), default=0)
        outranked = deque[Task]()
        while queue and queue[-1].rank < highest_rank:
            outranked.appendleft(queue.pop())
        queue += sorted([*outranked, *new], key=attrgetter("rank"), reverse=True)


def _with_serial(receipt: Receipt, first_serial: int) -> Receipt:
    """Return a receipt whose `serial` is the store's, and no longer a position among its task's shards."""
    if not receipt.frames:
        return receipt
    return receipt.model_copy(update={"serial": first_serial + receipt.serial})


def megabytes(jobs: list[Job]) -> float:
    """Return the total size of the jobs' files, which is the unit of extraction's progress."""
    return total_bytes(jobs) / 1e6
