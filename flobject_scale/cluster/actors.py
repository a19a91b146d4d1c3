"""A pool of Ray actors that follows the cluster's size. A lost or stuck actor costs only the task that it had."""

import math
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from flobject_scale import metrics
from flobject_scale.cluster.connection import Connection, Reply
from flobject_scale.cluster.fleet import LEAST_HEADROOM, Check, Fleet, Worker
from flobject_scale.cluster.nodes import Needs
from flobject_scale.cluster.pool import Pool, Result, Task
from flobject_scale.errors import FlobjectError, LostTaskError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

_ATTEMPTS = 5  # workers that one task may cost
_STARTING_SECONDS = 20  # how long the first actor waits for the others before a stage is shared out
_WAITING_SECONDS = 60  # between notes that there is no worker
# Results are gathered for this long for each worker, up to a limit, since a commit costs a round trip however small.
_GATHERING_SECONDS = 0.002
_MOST_GATHERING_SECONDS = 2.0
_UNYIELDED_SECONDS = 300  # of work for each worker, after which an outer stream waits for its results to be taken
_UNYIELDED_BYTES = 2**28
_WAVE_BYTES = 2**22
_STRAGGLING = 2  # times the median of recent tasks
_PATIENT_WORKERS = 100  # with more, waiting costs more, and a task gets its backup that much sooner
_RECENT_TASKS = 1000
_JUDGING_SECONDS = 1.0  # between looks for stragglers


class _Wishes(NamedTuple):
    """What the blocks around a call of `waves` ask of its workers."""

    memory: int = 0  # at least
    gpu_share: float = 0
    insists_on_gpus: bool = False  # once there are any
    kept_workers: int = 0


@dataclass(eq=False)
class _Stream:
    """One call of `waves`."""

    function: Any  # as it is shared with the workers
    queue: deque
    wishes: _Wishes
    unyielded_seconds: float = 0  # that `results` took, for each worker
    retries: deque["_Assignment"] = field(default_factory=deque)
    running: dict["_Assignment", None] = field(default_factory=dict)  # oldest first
    results: deque[bytes] = field(default_factory=deque)  # pickled, in which form they take a tenth of the memory
    result_bytes: int = 0
    error: BaseException | None = None
    recent_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_TASKS))
    stragglers: list["_Assignment"] = field(default_factory=list)  # that wait for a backup
    judged_at: float = -math.inf

    @property
    def waiting(self) -> int:
        """How many tasks want a worker."""
        is_far_ahead = self.unyielded_seconds >= _UNYIELDED_SECONDS or self.result_bytes >= _UNYIELDED_BYTES
        return 0 if self.error or is_far_ahead else len(self.retries) + len(self.queue)

    def next_wave(self) -> list[Any]:
        """Take out the oldest results, up to a few megabytes of them."""
        wave = []
        bytes_after = self.result_bytes - _WAVE_BYTES
        while self.results and self.result_bytes > bytes_after:
            self.result_bytes -= len(self.results[0])
            wave.append(pickle.loads(self.results.popleft()))
        self.unyielded_seconds = 0
        return wave

    def next_assignment(self) -> "_Assignment":
        return self.retries.popleft() if self.retries else _Assignment(self, self.queue.popleft())


@dataclass(eq=False)
class _Assignment:
    """A task that has left its queue."""

    stream: _Stream
    task: Any
    workers: list[Worker] = field(default_factory=list)  # two, if it has a backup
    losses: int = 0  # how many workers it has outlived
    first_number: int | None = None  # of its first worker


class RayPool(Pool):
    """Runs tasks on Ray actors, one task to an actor at a time. The cost of a task does not grow with the pool."""

    def __init__(
        self,
        workers: int | None,
        address: str | None,
        settings: Settings,
        progress: Progress,
        make_check: Callable[[], Check],
    ) -> None:
        """`make_check` returns the health check that each worker of a cluster must pass before its first task."""
        super().__init__()
        self._connection = Connection(address, workers)
        self._most_workers = workers
        self._settings = settings
        self._progress = progress
        self._make_check = make_check
        self._wishes = _Wishes()
        self._streams: list[_Stream] = []  # the innermost last
        self._assignments: dict[Worker, _Assignment] = {}  # oldest first
        self._has_started = False
        self._has_repeated_tasks = False

    @property
    def peak(self) -> int:
        return max(self._fleet.peak, 1) if self._has_started else 1

    @property
    def has_repeated_tasks(self) -> bool:
        return self._has_repeated_tasks

    @property
    def size(self) -> int:
        """The workers that fit, but on a cluster at least a few: an autoscaler adds nodes only for tasks that wait."""
        fleet = self._fleet
        least = min(LEAST_HEADROOM, fleet.most_workers) if fleet.can_grow else 1
        return int(max(fleet.capacity(self._cpu_needs(self._wishes)), least))

    @property
    def ready(self) -> int:
        """The number of workers that have started, after starting all that fit and waiting a while for them."""
        fleet = self._fleet
        needs = self._cpu_needs(self._wishes)
        if not self._wishes.kept_workers:
            deadline = time.monotonic() + _STARTING_SECONDS
            with self._wishing(kept_workers=fleet.capacity(needs)):
                while fleet.ready(needs) < fleet.capacity(needs) and time.monotonic() < deadline:
                    self._dispatch()
                    self._collect(timeout=1)
        return max(fleet.ready(needs), 1)

    @property
    def memory(self) -> int:
        return self._fleet.memory(self._cpu_needs(self._wishes))

    @property
    def reservation(self) -> int:
        """The bytes that each worker reserves: `cluster.worker_gb`, or the feature set's default."""
        return int((self._settings.cluster.worker_gb or self._settings.features.feature_set.worker_gb) * 1e9)

    def reserving(self, memory: int) -> AbstractContextManager[None]:
        return self._wishing(memory=max(memory, self._wishes.memory))

    def on_gpus(self, share: float | None = None) -> AbstractContextManager[None]:
        usual_share = self._settings.cluster.gpu_share
        return self._wishing(gpu_share=usual_share and (share or usual_share), insists_on_gpus=bool(share))

    @contextmanager
    def keeping(self, count: int, memory: int) -> Iterator[None]:
        """Keep up to `count` workers in the block, after waiting for them to have `memory` bytes between them.

        On a cluster that can grow, each also reserves its share of those bytes, so that large enough nodes are added.
        """
        count = int(min(count, self._fleet.most_workers))
        share = math.ceil(memory / count) if self._fleet.can_grow else 0
        with self.reserving(share), self._wishing(kept_workers=count):
            self._wait_for_memory(memory)
            yield

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        """Hand tasks to idle workers, and yield results until none is left. A lost worker's task runs again first."""
        if not queue:
            return
        self._fleet.wake_resting()
        stream = _Stream(self._connection.share(function), queue, self._wishes)
        self._streams.append(stream)
        try:
            yield from self._waves_of(stream)
        finally:
            self._streams.remove(stream)
            for assignment in list(stream.running):
                self._abandon(assignment)

    def _waves_of(self, stream: _Stream) -> Iterator[list[Any]]:
        """Serve all streams until this one is done, and yield its results. Workers get new tasks before each yield."""
        wave_due_at = time.monotonic() + self._gathering_seconds
        note_due_at = time.monotonic() + _WAITING_SECONDS
        while True:
            self._dispatch()
            now = time.monotonic()
            if stream.results and (now >= wave_due_at or stream.error or not stream.running):
                yield stream.next_wave()
                wave_due_at = time.monotonic() + (0 if stream.results else self._gathering_seconds)
                self._collect(timeout=0)
            elif stream.error:
                raise stream.error
            elif not (stream.running or stream.waiting):
                return
            else:
                if self._assignments:
                    note_due_at = now + _WAITING_SECONDS
                elif now > note_due_at:
                    note_due_at = now + _WAITING_SECONDS
                    self._report_waiting(stream.wishes)
                self._collect(timeout=wave_due_at - now if stream.results else 1)

    @property
    def _gathering_seconds(self) -> float:
        return min(_GATHERING_SECONDS * len(self._assignments), _MOST_GATHERING_SECONDS)

    @cached_property
    def _fleet(self) -> Fleet:
        """The workers. The first use starts or joins Ray."""
        self._progress.note("starting workers")
        fleet = Fleet(
            self._connection,
            self._progress,
            self._make_check,
            can_grow=self._resources.enter_context(self._connection.opened()),
            most_workers=self._most_workers,
            idle_seconds=self._settings.cluster.idle_seconds,
        )
        self._resources.callback(self._stop)
        self._has_started = True
        return fleet

    def _stop(self) -> None:
        """End all workers. A stream that an error has left open then has nothing to ask of Ray when it is closed."""
        for assignment in set(self._assignments.values()):
            self._abandon(assignment)
        self._fleet.end_all()
        for gauge in (metrics.TASKS_WAITING, metrics.WORKERS_READY, metrics.WORKERS_BUSY):
            gauge.set(0)

    @contextmanager
    def _wishing(self, **changes: Any) -> Iterator[None]:
        """Change some of the wishes for the block."""
        before = self._wishes
        self._wishes = before._replace(**changes)
        try:
            yield
        finally:
            self._wishes = before
            if self._has_started:
                self._fleet.withdraw_requests()

    def _cpu_needs(self, wishes: _Wishes) -> Needs:
        """Return what a CPU worker is to reserve, cut down to what the present nodes can offer."""
        return Needs(self._fleet.nodes.offered_memory(max(self.reservation, wishes.memory)) or self.reservation)

    def _needs(self, wishes: _Wishes) -> list[Needs]:
        """Return the kinds of worker that may take a stream's tasks, the fastest first."""
        nodes = self._fleet.nodes
        on_gpus = Needs(gpu=wishes.gpu_share, is_tested=not wishes.insists_on_gpus)
        if not wishes.gpu_share or (on_gpus.is_tested and nodes.are_all_gpus_unusable):
            return [self._cpu_needs(wishes)]
        if wishes.insists_on_gpus and nodes.capacity(on_gpus):
            return [on_gpus]
        return [on_gpus, self._cpu_needs(wishes)]

    def _demand(self) -> Counter[Needs]:
        """Return how many workers of each kind there is work for: any kept ones first, then the innermost stream's.

        While the work wants more memory than any node has, one such actor is asked for. Ray does not say whether an
        autoscaler can add a node for it, so work goes on meanwhile on the present ones.
        """
        wanted = [(stream.wishes, stream.waiting + len(stream.running)) for stream in reversed(self._streams)]
        demand = Counter[Needs]()
        for wishes, tasks in wanted:
            if tasks:
                demand.update(dict.fromkeys(self._needs(wishes), tasks))
        if kept := self._wishes.kept_workers:
            demand = Counter({self._cpu_needs(self._wishes): kept}) | demand
        memory = max(self.reservation, self._wishes.memory)
        if demand and self._fleet.can_grow and self._cpu_needs(self._wishes).memory < memory:
            demand[Needs(memory)] = 1
        return demand

    def _dispatch(self) -> None:
        """Match the workers to the demand, and give each idle one a task. Inner streams and lost tasks go first."""
        self._fleet.follow(self._demand())
        for stream in reversed(self._streams):
            for worker in self._idle_workers(stream, stream.waiting):
                self._assign(stream.next_assignment(), worker)
            if stream is self._streams[-1]:
                self._back_up_stragglers(stream)
        metrics.TASKS_WAITING.set(sum(stream.waiting for stream in self._streams))
        metrics.WORKERS_READY.set(self._fleet.ready())
        metrics.WORKERS_BUSY.set(len(self._assignments))

    def _idle_workers(self, stream: _Stream, count: int) -> Iterator[Worker]:
        """Yield up to `count` idle workers that suit a stream. The caller must give each a task."""
        if not count:
            return
        fleet = self._fleet
        places = fleet.nodes.places(self._cpu_needs(stream.wishes))
        count = int(min(count, fleet.most_workers - len(self._assignments)))
        for needs in self._needs(stream.wishes):
            while count > 0 and (worker := fleet.take(needs, places)):
                count -= 1
                yield worker

    def _assign(self, assignment: _Assignment, worker: Worker) -> None:
        if assignment.first_number is None:
            assignment.first_number = worker.number
        assignment.workers.append(worker)
        assignment.stream.running[assignment] = None
        self._assignments[worker] = assignment
        self._connection.call(worker.actor, assignment.stream.function, assignment.task, worker)

    def _back_up_stragglers(self, stream: _Stream) -> None:
        """Have a cluster's idle workers also run the tasks that are taking long. The first copy to finish counts."""
        least_seconds = self._settings.faults.backup_seconds * min(_PATIENT_WORKERS / self.peak, 1)
        may_back_up = self._fleet.can_grow and least_seconds
        if not may_back_up or stream.waiting or stream.error or not stream.recent_seconds:
            return
        now = time.monotonic()
        if now > stream.judged_at + _JUDGING_SECONDS:
            stream.judged_at = now
            started_before = now - max(least_seconds, _STRAGGLING * median(stream.recent_seconds))
            without_backups = (assignment for assignment in stream.running if len(assignment.workers) == 1)
            stream.stragglers = [one for one in without_backups if one.workers[0].active_at < started_before]
        stragglers = deque(assignment for assignment in stream.stragglers if assignment in stream.running)
        for worker in self._backup_workers(stream, len(stragglers)):
            self._assign(stragglers.popleft(), worker)
        stream.stragglers = list(stragglers)

    def _backup_workers(self, stream: _Stream, count: int) -> Iterator[Worker]:
        """Yield up to `count` idle workers for backups. Kept workers hold state for their own tasks, and get none."""
        if not (kept := stream.wishes.kept_workers):
            yield from self._idle_workers(stream, count)
            return
        for _ in range(int(min(count, self._fleet.most_workers - len(self._assignments)))):
            if not (worker := self._fleet.take_spare(self._cpu_needs(stream.wishes), kept)):
                return
            yield worker

    def _collect(self, timeout: float) -> None:
        """Take in the replies of workers, after waiting up to `timeout` seconds for one. An overdue worker is lost."""
        lost = []
        for reply in self._connection.replies(timeout):
            worker = reply.token
            if self._fleet.is_starting(worker):
                self._fleet.finish_start(reply)
            elif worker in self._assignments:  # or else it has been ended
                if reply.loss:
                    lost.append(worker)
                else:
                    self._finish_task(reply)
        overdue_before = time.monotonic() - self._settings.faults.task_seconds
        for worker in self._assignments:
            if worker.active_at >= overdue_before:
                break
            lost.append(worker)
        if lost := [worker for worker in dict.fromkeys(lost) if worker in self._assignments]:
            self._retry_tasks_of(lost)

    def _finish_task(self, reply: Reply) -> None:
        """Keep a task's result or error for its stream, and end any other worker that is running the task."""
        worker = reply.token
        assignment = self._assignments.pop(worker)
        stream = assignment.stream
        seconds = time.monotonic() - worker.active_at
        stream.recent_seconds.append(seconds)
        if stream is not self._streams[-1]:
            stream.unyielded_seconds += seconds / self._fleet.peak
        assignment.workers.remove(worker)
        if stream.wishes.kept_workers and assignment.first_number is not None:
            worker.number = assignment.first_number  # a substitute takes that place, so that no other task moves
        self._fleet.give_back(worker)
        self._abandon(assignment)
        if error := reply.error or (reply.value if isinstance(reply.value, FlobjectError) else None):
            stream.error = stream.error or error
        else:
            stream.results.append(reply.value)
            stream.result_bytes += len(reply.value)

    def _abandon(self, assignment: _Assignment) -> None:
        """Count a task as no longer running, and end the workers that still are running it."""
        del assignment.stream.running[assignment]
        self._end_workers(assignment.workers)

    def _end_workers(self, workers: list[Worker]) -> None:
        """End busy workers. What they have written by then is garbage."""
        for worker in list(workers):
            self._assignments.pop(worker).workers.remove(worker)
            self._fleet.end([worker])
            self._has_repeated_tasks = True

    def _retry_tasks_of(self, lost: list[Worker]) -> None:
        """Queue lost workers' tasks again, unless they have a backup. One that has cost too many stops its stream."""
        assignments = dict.fromkeys(self._assignments[worker] for worker in lost)
        # Ray lists a dead node for some seconds more, in which its idle workers would use up a task's attempts.
        doubtful_nodes = {worker.node for worker in lost if self._assignments[worker].losses}
        self._end_workers(lost)
        self._fleet.look_at_nodes(at_once=True)
        if doubtful_nodes and self._fleet.can_grow:
            self._fleet.end_idle_where(lambda node: node in doubtful_nodes)
        for assignment in assignments:
            assignment.losses += 1
            stream = assignment.stream
            if assignment.losses >= _ATTEMPTS:
                stream.error = stream.error or _lost_task_error(assignment.task)
            if not assignment.workers:
                del stream.running[assignment]
                stream.retries.appendleft(assignment)
        metrics.WORKERS_LOST.add(len(lost))
        if len(lost) == 1:
            self._progress.warn("a worker was lost; its task will run again")
        else:
            self._progress.warn(f"{len(lost):,} workers were lost; their tasks will run again")

    def _report_waiting(self, wishes: _Wishes) -> None:
        """Say what resources the first worker is waiting for."""
        needs = self._needs(wishes)[-1]
        wanted = "share of a GPU" if needs.gpu else f"CPU and {needs.memory / 1e9:.2g} GB"
        self._progress.note(f"waiting for a node with a free {wanted}")

    def _wait_for_memory(self, memory: int) -> None:
        """Wait until the workers have `memory` bytes between them, or the cluster has stopped growing for a while.

        There is no limit on the wait for the first worker.
        """
        can_grow = self._fleet.can_grow
        most_so_far = 0
        grew_at = time.monotonic()
        noted_at = -math.inf if memory else grew_at
        patience_seconds = self._settings.cluster.growth_seconds if can_grow else 0
        while True:
            available = self.memory
            now = time.monotonic()
            if available > most_so_far or not available:
                most_so_far = available
                grew_at = now
            if available and (available >= memory or now >= grew_at + patience_seconds):
                return
            if can_grow and now > noted_at + _WAITING_SECONDS:
                noted_at = now
                self._progress.note(f"waiting for nodes: workers have {available / 1e9:.3g} of {memory / 1e9:.3g} GB")
            self._dispatch()
            self._collect(timeout=1)


def _lost_task_error(task: Any) -> LostTaskError:
    error = LostTaskError(
        f"{_ATTEMPTS} workers were lost on one task, from a crash in its code or for want of memory; "
        "run the same command again, with a larger cluster.worker_gb or fewer --workers if it recurs"
    )
    error.task = task
    return error
