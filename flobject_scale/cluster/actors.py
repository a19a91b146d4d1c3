"""A pool of Ray actors that follows the cluster's size. A lost or stuck actor costs only the task that it had."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flobject_scale.cluster.pool import Pool, Result, Task
from flobject_scale.cluster.session import session
from flobject_scale.cluster.worker import UnusableGpuError, start_worker
from flobject_scale.errors import FlobjectError, LostTaskError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

_ATTEMPTS = 5  # workers that one task may cost
_STRAGGLER_SECONDS = 20  # how long the first actor waits for the others before a stage is shared out
_LOOK_SECONDS = 2.0  # between looks at the cluster's nodes
_WAITING_SECONDS = 60  # between notes that there is no worker
_LEAST_HEADROOM = 8  # actors that are requested beyond those that fit, so that an autoscaler sees the demand
_WHOLE_NODE = 0.9  # nodes of one type report slightly different amounts of memory


@dataclass(eq=False)
class _Slot:
    """The driver's record of one actor."""

    actor: Any
    needs: dict[str, float]  # the Ray resources that it reserves
    pending_check: Any  # a reference that resolves once it has run its health check; None after that
    node: str = ""
    pending_result: Any = None  # a reference to the result of its task, while it has one
    task: Any = None
    losses: int = 0  # how many workers that task has outlived
    last_active_at: float = field(default_factory=time.monotonic)  # when its last task began or ended


class RayPool(Pool):
    """Runs tasks on Ray actors, one task to an actor at a time. It starts and ends actors to match the work."""

    def __init__(
        self,
        workers: int | None,
        address: str | None,
        settings: Settings,
        progress: Progress,
        make_check: Callable[[], Callable[[], None]],
    ) -> None:
        """`make_check` returns the health check that each worker of a cluster must pass before its first task."""
        super().__init__()
        self._max_workers = workers
        self._address = address
        self._settings = settings
        self._progress = progress
        self._make_check = make_check
        self._slots: list[_Slot] = []
        self._gpu_tester: _Slot | None = None  # finds out whether the GPUs are of use
        self._placeholders: dict[str, Any] = {}  # actors that ask for a kind of node, by the resource that is lacking
        self._wants_gpu = False
        self._user_share: float | None = None  # of a GPU, while a user's code asks for one
        self._gpus_work: bool | None = None  # for our own models
        self._workers_to_keep = 0  # inside `keeping`
        self._least_worker_bytes = 0  # inside `reserving`
        self._failed_starts = 0  # in a row
        self._peak = 0
        self._known_nodes: dict[str, dict[str, float]] = {}
        self._nodes_read_at = -math.inf

    @property
    def peak(self) -> int:
        return max(self._peak, 1)

    @property
    def size(self) -> int:
        """The ready workers, but on a cluster at least a few: an autoscaler adds nodes only for tasks that wait."""
        ready = self.ready
        if not self._can_grow:
            return ready
        return max(ready, min(_LEAST_HEADROOM, self._max_workers or _LEAST_HEADROOM))

    @property
    def ready(self) -> int:
        """The number of workers that have started, after starting all that fit and waiting a while for them."""
        self._drop_mismatched()
        if not self._workers_to_keep and len(self._slots) < self._capacity():
            self._grow_to(self._capacity())
            self._collect(timeout=_STRAGGLER_SECONDS, until_all=True)
        return max(sum(slot.pending_check is None for slot in self._slots), 1)

    @property
    def memory(self) -> int:
        """The bytes that the workers can use. Work is shared out evenly, so the most crowded node sets the limit."""
        nodes = self._nodes()
        workers_by_node = Counter(slot.node for slot in self._slots if slot.node in nodes)
        shares = [nodes[node].get("memory", 0) / workers for node, workers in workers_by_node.items()]
        return int(min(shares, default=0) * workers_by_node.total())

    @property
    def reservation(self) -> int:
        """The bytes that each worker reserves: `cluster.worker_gb`, or the feature set's default."""
        return int((self._settings.cluster.worker_gb or self._settings.features.feature_set.worker_gb) * 1e9)

    @contextmanager
    def reserving(self, memory: int) -> Iterator[None]:
        """Have workers reserve at least this many bytes in the block. Idle ones with less are replaced."""
        before = self._least_worker_bytes
        self._least_worker_bytes = max(memory, before)
        try:
            yield
        finally:
            self._least_worker_bytes = before
            self._end_helpers()

    @contextmanager
    def on_gpus(self, share: float | None = None) -> Iterator[None]:
        """Have workers take a share of a GPU in the block, once one has passed its test, unless `gpu_share` is 0."""
        self._wants_gpu = self._settings.cluster.gpu_share > 0
        self._user_share = share
        try:
            self._test_gpus(timeout=_STRAGGLER_SECONDS)
            yield
        finally:
            self._wants_gpu = False
            self._user_share = None
            self._end_helpers()

    @contextmanager
    def keeping(self, count: int, memory: int) -> Iterator[None]:
        """Keep up to `count` workers in the block, after waiting for them to have `memory` bytes between them.

        On a cluster that can grow, each also reserves its share of those bytes, so that large enough nodes are added.
        """
        self._workers_to_keep = min(count, self._max_workers or count)
        try:
            with self.reserving(math.ceil(memory / self._workers_to_keep) if self._can_grow else 0):
                self._wait_for_memory(memory)
                yield
        finally:
            self._workers_to_keep = 0

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        """Hand tasks to idle workers, and yield results until none is left. A lost worker's task runs again first."""
        retries: deque[_Slot] = deque()  # lost workers, with their tasks
        waiting_since = time.monotonic()  # without any worker
        while queue or retries or any(slot.pending_result for slot in self._slots):
            self._test_gpus()
            self._drop_mismatched()
            self._dispatch(function, queue, retries)
            self._follow_demand(len(queue) + len(retries))
            results, lost = self._collect()
            for slot in lost:
                self._report_loss(slot)
                retries.appendleft(slot)
            if results:
                yield results
            has_ready_worker = any(not slot.pending_check for slot in self._slots)
            if lost or has_ready_worker:
                waiting_since = time.monotonic()
            elif time.monotonic() > waiting_since + _WAITING_SECONDS:
                waiting_since = time.monotonic()
                self._report_waiting()

    def _report_loss(self, slot: _Slot) -> None:
        """Say that a worker was lost, or raise if its task has now cost too many."""
        if slot.losses + 1 == _ATTEMPTS:
            error = LostTaskError(
                f"{_ATTEMPTS} workers were lost on one task, from a crash in its code or for want of memory; "
                "run the same command again, with a larger cluster.worker_gb or fewer --workers if it recurs"
            )
            error.task = slot.task
            raise error
        self._progress.note("a worker was lost; its task will run again")

    def _report_waiting(self) -> None:
        """Say what resources the first worker is waiting for."""
        needs = self._needs()
        gpu = " and a share of a GPU" if "GPU" in needs else ""
        self._progress.note(f"waiting for a node with a free CPU and {needs['memory'] / 1e9:.2g} GB{gpu}")

    def _wait_for_memory(self, memory: int) -> None:
        """Wait until the workers have `memory` bytes between them, or the cluster has stopped growing for a while.

        There is no limit on the wait for the first worker.
        """
        most_so_far = 0
        grew_at = time.monotonic()
        noted_at = -math.inf
        patience_seconds = self._settings.cluster.growth_seconds if self._can_grow else 0
        while True:
            self._drop_mismatched()
            available = self.memory
            now = time.monotonic()
            if available > most_so_far or not available:
                most_so_far = available
                grew_at = now
            if available and (available >= memory or now >= grew_at + patience_seconds):
                return
            if self._can_grow and now > noted_at + _WAITING_SECONDS:
                noted_at = now
                self._progress.note(f"waiting for nodes: workers have {available / 1e9:.3g} of {memory / 1e9:.3g} GB")
            self._follow_demand(waiting_tasks=0)
            self._collect()

    @cached_property
    def _can_grow(self) -> bool:
        """Whether more nodes may join, which is so unless Ray is embedded. The first use starts or joins Ray."""
        self._progress.note("starting workers")
        is_embedded = self._resources.enter_context(session(self._address, self._max_workers))
        self._resources.callback(lambda: self._drop(*self._slots))
        self._resources.callback(self._end_helpers)
        return not is_embedded

    @property
    def _wanted_memory(self) -> int:
        """The bytes that each worker should reserve now, if any node is that large."""
        return max(self.reservation, self._least_worker_bytes)

    @property
    def _gpu_share(self) -> float:
        """The share of a GPU that each worker takes: what a user's code asks for, or else the setting."""
        return self._user_share or self._settings.cluster.gpu_share

    @property
    def _can_use_gpus(self) -> bool | None:
        """Whether workers can use the GPUs, or None until one has been tested. A user's code needs no test."""
        return True if self._user_share else self._gpus_work

    def _nodes(self) -> dict[str, dict[str, float]]:
        """Return the resources of each live node that has a CPU, by its id. The list may be a few seconds old."""
        _ = self._can_grow  # connects to Ray
        if time.monotonic() > self._nodes_read_at + _LOOK_SECONDS:
            import ray

            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            self._known_nodes = {node["NodeID"]: node["Resources"] for node in nodes}
            self._nodes_read_at = time.monotonic()
        return self._known_nodes

    def _gpu_nodes(self) -> list[dict[str, float]]:
        return [node for node in self._nodes().values() if node.get("GPU")]

    def _needs(self) -> dict[str, float]:
        """Return the resources that a new worker is to reserve, cut down to what the present nodes can offer."""
        gpu_nodes = self._gpu_nodes() if self._wants_gpu and self._can_use_gpus else []
        sizes = [node.get("memory", 0) for node in gpu_nodes or self._nodes().values()]
        if not sizes:
            memory = self.reservation
        elif max(sizes) < self._wanted_memory:
            memory = int(max(sizes) * _WHOLE_NODE)
        else:
            memory = self._wanted_memory
        return {"CPU": 1, "memory": memory} | ({"GPU": self._gpu_share} if gpu_nodes else {})

    def _capacity(self) -> int:
        """Return how many workers fit on the present nodes, up to `--workers`."""
        needs = {name: amount for name, amount in self._needs().items() if amount}
        total = 0
        for node in self._nodes().values():
            fitting = min(node.get(name, 0) / amount for name, amount in needs.items())
            total += int(fitting + 1e-6)  # a fraction such as 1 / 3 must not round down
        return min(total, self._max_workers or total)

    def _follow_demand(self, waiting_tasks: int) -> None:
        """Start and end actors to match the work.

        On a cluster, more actors are requested than fit, since pending ones make an autoscaler add nodes. Surplus
        actors that have been idle for a while are ended, so that it can remove nodes again.
        """
        busy = sum(bool(slot.pending_result) for slot in self._slots)
        demand = max(waiting_tasks + busy, self._workers_to_keep)
        capacity = self._capacity()
        headroom = max(capacity, _LEAST_HEADROOM) if self._can_grow else 0
        self._grow_to(min(demand, max(capacity + headroom, 1), self._max_workers or demand))
        if self._can_grow:
            idle_before = time.monotonic() - self._settings.cluster.idle_seconds
            idle = [
                slot for slot in reversed(self._slots) if not slot.pending_result and slot.last_active_at < idle_before
            ]
            surplus = max(len(self._slots) - demand, 0)
            self._drop(*idle[:surplus])
            self._ask_for_better_nodes()

    def _ask_for_better_nodes(self) -> None:
        """Keep a placeholder actor pending while the work wants a larger node, or a GPU, and the cluster has none.

        That asks an autoscaler for such a node. Ray does not say whether one can be added, so work goes on meanwhile on
        the present nodes. A placeholder is ended once its resource is no longer lacking.
        """
        import ray

        lacking: dict[str, float] = {}
        if self._needs()["memory"] < self._wanted_memory:
            lacking["memory"] = self._wanted_memory
        if self._wants_gpu and self._can_use_gpus is not False and not self._gpu_nodes():
            lacking["GPU"] = self._gpu_share
        for name in self._placeholders.keys() - lacking.keys():
            ray.kill(self._placeholders.pop(name))
        for name in lacking.keys() - self._placeholders.keys():
            self._placeholders[name] = start_worker({"CPU": 1, name: lacking[name]})

    def _test_gpus(self, timeout: float = 0) -> None:
        """If GPUs are wanted and untested, run the health check on one, and wait up to `timeout` seconds for it.

        The result goes in `self._gpus_work`. If it is not ready, a later call picks it up. Testing comes first, so that
        no worker is ended in order to move to a GPU that turns out to be unusable.
        """
        if not (self._wants_gpu and self._can_use_gpus is None and self._gpu_nodes()):
            return
        import ray

        if self._gpu_tester is None:
            # It takes no CPU, because workers may hold them all.
            self._gpu_tester = self._start({"GPU": self._settings.cluster.gpu_share}, self._make_check())
        finished, _ = ray.wait([self._gpu_tester.pending_check], timeout=timeout)
        if finished:
            with suppress(ray.exceptions.RayActorError):  # its node has gone, and the next one is tried
                _, verdict = ray.get(self._gpu_tester.pending_check)
                self._gpus_work = self._passed_check(verdict)
            self._end_helpers()

    def _passed_check(self, verdict: Any) -> bool:
        """Tell whether a worker passed its health check, given the check's result or the error that it returned.

        An unusable GPU gives False, and a note unless the user's own code asked for the GPU. Other errors are raised.
        """
        if isinstance(verdict, UnusableGpuError):
            if not self._user_share:
                self._progress.note(str(verdict))
            return False
        if isinstance(verdict, FlobjectError):
            raise verdict
        return True

    def _end_helpers(self) -> None:
        """End the actors that are not workers: the placeholders, and the one that tests a GPU."""
        helpers = list(self._placeholders.values())
        if self._gpu_tester:
            helpers.append(self._gpu_tester.actor)
        for actor in helpers:
            import ray  # only here, since a pool that never started has none

            ray.kill(actor)
        self._placeholders = {}
        self._gpu_tester = None

    def _grow_to(self, count: int) -> None:
        """Request workers until there are `count`. Those of an embedded Ray are on this machine, and need no check."""
        missing = count - len(self._slots)
        check = self._make_check() if self._can_grow and missing > 0 else _no_check
        self._slots += [self._start(self._needs(), check) for _ in range(missing)]

    @staticmethod
    def _start(needs: dict[str, float], check: Callable[[], Any]) -> _Slot:
        """Request an actor, with the health check as its first call."""
        actor = start_worker(needs)
        return _Slot(actor, needs, actor.check.remote(check))

    def _drop_mismatched(self) -> None:
        """End the idle workers that reserve other resources than are now needed."""
        self._drop(*[slot for slot in self._slots if not slot.pending_result and slot.needs != self._needs()])

    def _drop(self, *slots: _Slot) -> None:
        """Kill workers, and forget them."""
        for slot in slots:
            import ray

            ray.kill(slot.actor)
            self._slots.remove(slot)

    def _dispatch(self, function: Callable[[Task], Result], queue: deque[Task], retries: deque[_Slot]) -> None:
        """Give each idle worker a task. Those of lost workers go first."""
        for slot in self._slots:
            if slot.pending_check or slot.pending_result:
                continue
            if retries:
                lost = retries.popleft()
                slot.task = lost.task
                slot.losses = lost.losses + 1
            elif queue:
                slot.task = queue.popleft()
                slot.losses = 0
            else:
                return
            slot.last_active_at = time.monotonic()
            slot.pending_result = slot.actor.call.remote(function, slot.task)

    def _collect(self, timeout: float = 1, *, until_all: bool = False) -> tuple[list[Any], list[_Slot]]:
        """Wait for a task to end or a worker to start, or for all of them, for `timeout` seconds at most.

        Returns the tasks' results, and the workers that were lost with their tasks. One that is overdue counts as lost.
        """
        import ray

        awaited = {
            slot.pending_check or slot.pending_result: slot
            for slot in self._slots
            if slot.pending_check or slot.pending_result
        }
        if not awaited:
            time.sleep(timeout)
        ray.wait(list(awaited), num_returns=len(awaited) if until_all else 1, timeout=timeout)
        # A second call, which does not wait, finds all that have finished by now.
        ready = set(ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0])
        now = time.monotonic()
        results = []
        lost = []
        for reference, slot in awaited.items():
            if slot.pending_check:
                if reference in ready:
                    self._finish_start(slot)
            elif reference in ready or now > slot.last_active_at + self._settings.faults.task_seconds:
                try:
                    result = ray.get(reference, timeout=None if reference in ready else 0)
                except ray.exceptions.RayTaskError:  # the task itself raised, and would again
                    raise
                except ray.exceptions.RayError:  # the worker died, or the task is overdue
                    lost.append(slot)
                    self._drop(slot)
                    continue
                if isinstance(result, FlobjectError):
                    raise result
                slot.pending_result = None
                slot.last_active_at = now
                results.append(result)
        return results, lost

    def _finish_start(self, slot: _Slot) -> None:
        """Mark a worker whose health check has returned as ready. Drop one that died, and raise if many do in a row."""
        import ray

        try:
            slot.node, verdict = ray.get(slot.pending_check)
        except ray.exceptions.RayError as error:
            self._failed_starts += 1
            # Losing a node fails all of its starting workers at once, so the limit grows with the pool.
            if self._failed_starts > _ATTEMPTS + 2 * len(self._slots):
                reason = str(error).strip().rpartition("\n")[2]
                raise FlobjectError(f"workers do not start: {reason}; check the installation on every node") from None
            self._drop(slot)
            return
        self._passed_check(verdict)  # raises if the node is unfit
        if slot.node not in self._known_nodes:
            self._nodes_read_at = -math.inf  # a new node may change what a worker should reserve
        slot.pending_check = None
        slot.last_active_at = time.monotonic()
        self._failed_starts = 0
        self._peak = max(self._peak, sum(not other.pending_check for other in self._slots))


def _no_check() -> None:
    """A health check that always passes."""
