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
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

_ATTEMPTS = 5
_STRAGGLER_SECONDS = 20  # how long the first actor waits for the others before a stage is shared out
_LOOK_SECONDS = 2.0  # between looks at the cluster's nodes
_WAITING_SECONDS = 60  # between notes that there is no worker
_LEAST_HEADROOM = 8
_WHOLE_NODE = 0.9  # nodes of one type report slightly different amounts of memory


@dataclass(eq=False)
class _Slot:
    actor: Any
    needs: dict[str, float]
    starting: Any  # a reference that resolves once the actor runs; None after that
    node: str = ""
    running: Any = None
    task: Any = None
    losses: int = 0  # how many workers that task has outlived
    since: float = field(default_factory=time.monotonic)  # its last task began or ended


class RayPool(Pool):
    def __init__(
        self,
        workers: int | None,
        address: str | None,
        settings: Settings,
        progress: Progress,
        probe: Callable[[], Callable[[], None]],
    ) -> None:
        """`probe` makes the health check that each worker of a cluster must pass before its first task."""
        super().__init__()
        self._probe = probe
        self._most, self._address, self._settings, self._progress = workers, address, settings, progress
        self._slots: list[_Slot] = []
        self._scout: _Slot | None = None  # finds out whether the GPUs are of use
        self._placeholders: dict[str, Any] = {}  # actors that ask for a kind of node, by the resource that is lacking
        self._wants_gpu = False
        self._user_share: float | None = None  # of a GPU, while a user's code asks for one
        self._gpus_work: bool | None = None  # for our own models
        self._kept = self._least_memory = self._failed_starts = self._peak = 0
        self._looked, self._seen = -math.inf, dict[str, dict[str, float]]()

    @property
    def peak(self) -> int:
        return max(self._peak, 1)

    @property
    def size(self) -> int:
        # An autoscaler adds nodes only for tasks that wait, so there must be more of them than the present nodes need.
        return max(self.ready, min(_LEAST_HEADROOM, self._most or _LEAST_HEADROOM) if self._can_grow else 1)

    @property
    def ready(self) -> int:
        self._retire()
        if not self._kept and len(self._slots) < self._capacity():
            self._grow(self._capacity())
            self._collect(timeout=_STRAGGLER_SECONDS, until_all=True)
        return max(sum(slot.starting is None for slot in self._slots), 1)

    @property
    def memory(self) -> int:
        """The bytes that the workers can use. Work is shared out evenly, so the most crowded node sets the limit."""
        nodes = self._nodes()
        crowds = Counter(slot.node for slot in self._slots if slot.node in nodes)
        least = min((nodes[node].get("memory", 0) / workers for node, workers in crowds.items()), default=0)
        return int(least * crowds.total())

    @property
    def reservation(self) -> int:
        return int((self._settings.cluster.worker_gb or self._settings.features.feature_set.worker_gb) * 1e9)

    @contextmanager
    def reserving(self, memory: int) -> Iterator[None]:
        before, self._least_memory = self._least_memory, max(memory, self._least_memory)
        try:
            yield
        finally:
            self._least_memory = before
            self._withdraw()

    @contextmanager
    def on_gpus(self, share: float | None = None) -> Iterator[None]:
        self._wants_gpu = self._settings.cluster.gpu_share > 0
        self._user_share = share
        try:
            self._try_gpus(timeout=_STRAGGLER_SECONDS)
            yield
        finally:
            self._wants_gpu = False
            self._user_share = None
            self._withdraw()

    @contextmanager
    def keeping(self, count: int, memory: int) -> Iterator[None]:
        self._kept = min(count, self._most or count)
        try:
            with self.reserving(math.ceil(memory / self._kept) if self._can_grow else 0):
                self._wait_for(memory)
                yield
        finally:
            self._kept = 0

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        again: deque[_Slot] = deque()  # lost workers, whose tasks go first
        last_worker = time.monotonic()
        while queue or again or any(slot.running for slot in self._slots):
            self._try_gpus()
            self._retire()
            self._dispatch(function, queue, again)
            self._follow_demand(len(queue) + len(again))
            results, lost = self._collect()
            for slot in lost:
                if slot.losses + 1 == _ATTEMPTS:
                    raise FlobjectError(
                        f"{_ATTEMPTS} workers were lost on one task, perhaps for want of memory; "
                        "run the same command again, with a larger cluster.worker_gb or fewer --workers if it recurs"
                    )
                self._progress.note("a worker was lost; its task will run again")
                again.appendleft(slot)
            if results:
                yield results
            if lost or not all(slot.starting for slot in self._slots):
                last_worker = time.monotonic()
            elif time.monotonic() > last_worker + _WAITING_SECONDS:
                last_worker, needs = time.monotonic(), self._needs()
                gpu = " and a share of a GPU" * ("GPU" in needs)
                self._progress.note(f"waiting for a node with a free CPU and {needs['memory'] / 1e9:.2g} GB{gpu}")

    def _wait_for(self, memory: int) -> None:
        """Wait until the workers have this much memory, or the cluster stops growing. The first may take any time."""
        most, grown, noted = 0, time.monotonic(), -math.inf
        patience = self._settings.cluster.growth_seconds if self._can_grow else 0
        while True:
            self._retire()
            found, now = self.memory, time.monotonic()
            if found > most or not found:
                most, grown = found, now
            if found and (found >= memory or now >= grown + patience):
                return
            if self._can_grow and now > noted + _WAITING_SECONDS:
                noted = now
                self._progress.note(f"waiting for nodes: workers have {found / 1e9:.3g} of {memory / 1e9:.3g} GB")
            self._follow_demand(0)
            self._collect()

    @cached_property
    def _can_grow(self) -> bool:
        """Whether more nodes may join. Asking starts or joins Ray."""
        self._progress.note("starting workers")
        is_embedded = self._resources.enter_context(session(self._address, self._most))
        self._resources.callback(lambda: self._drop(*self._slots))
        self._resources.callback(self._withdraw)
        return not is_embedded

    @property
    def _wanted_memory(self) -> int:
        return max(self.reservation, self._least_memory)

    @property
    def _gpu_share(self) -> float:
        return self._user_share or self._settings.cluster.gpu_share

    @property
    def _can_use_gpus(self) -> bool | None:
        """None until one has been tried."""
        return True if self._user_share else self._gpus_work

    def _nodes(self) -> dict[str, dict[str, float]]:
        """Return the resources of each node that can work, by its id."""
        _ = self._can_grow
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            import ray

            working = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
            self._looked, self._seen = time.monotonic(), {node["NodeID"]: node["Resources"] for node in working}
        return self._seen

    def _gpu_nodes(self) -> list[dict[str, float]]:
        return [node for node in self._nodes().values() if node.get("GPU")]

    def _needs(self) -> dict[str, float]:
        """Return the resources that a worker reserves now, without waiting for a kind of node that may never come."""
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
        needs, nodes = {name: amount for name, amount in self._needs().items() if amount}, self._nodes().values()
        fits = sum(int(min(node.get(name, 0) / need + 1e-6 for name, need in needs.items())) for node in nodes)
        return min(fits, self._most or fits)

    def _follow_demand(self, waiting: int) -> None:
        """Start and end actors to match the work. Pending ones make an autoscaler add nodes; idle ones keep them."""
        demand, capacity = max(waiting + sum(bool(slot.running) for slot in self._slots), self._kept), self._capacity()
        headroom = max(capacity, _LEAST_HEADROOM) if self._can_grow else 0
        self._grow(min(demand, max(capacity + headroom, 1), self._most or demand))
        if self._can_grow:
            stale = time.monotonic() - self._settings.cluster.idle_seconds
            idle = [slot for slot in reversed(self._slots) if not slot.running and slot.since < stale]
            self._drop(*idle[: max(len(self._slots) - demand, 0)])
            self._ask_for_better_nodes()

    def _ask_for_better_nodes(self) -> None:
        """Request a larger node or a GPU while work goes on, since Ray does not say what an autoscaler can add."""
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

    def _try_gpus(self, timeout: float = 0) -> None:
        """Probe one GPU before any worker is given up for it."""
        if not (self._wants_gpu and self._can_use_gpus is None and self._gpu_nodes()):
            return
        import ray

        if self._scout is None:
            # It takes no CPU, because workers may hold them all.
            self._scout = self._start({"GPU": self._settings.cluster.gpu_share}, self._probe())
        if ray.wait([self._scout.starting], timeout=timeout)[0]:
            with suppress(ray.exceptions.RayActorError):  # its node has gone, and the next one is tried
                self._gpus_work = self._passes(ray.get(self._scout.starting)[1])
            self._withdraw()

    def _passes(self, verdict: Any) -> bool:
        """Whether a worker passed its health check. A failure is raised, unless it only rules out the GPU."""
        if isinstance(verdict, UnusableGpuError):
            if not self._user_share:
                self._progress.note(str(verdict))
            return False
        if isinstance(verdict, FlobjectError):
            raise verdict
        return True

    def _withdraw(self) -> None:
        """End the actors that are not workers."""
        for actor in [*self._placeholders.values(), *([self._scout.actor] if self._scout else [])]:
            import ray

            ray.kill(actor)
        self._placeholders, self._scout = {}, None

    def _grow(self, count: int) -> None:
        check = self._probe() if self._can_grow and count > len(self._slots) else bool
        self._slots += [self._start(self._needs(), check) for _ in range(count - len(self._slots))]

    @staticmethod
    def _start(needs: dict[str, float], check: Callable[[], Any]) -> _Slot:
        actor = start_worker(needs)
        return _Slot(actor, needs, actor.check.remote(check))

    def _retire(self) -> None:
        """Let go of the workers that reserve something other than what is now needed, once they are free."""
        self._drop(*[slot for slot in self._slots if not slot.running and slot.needs != self._needs()])

    def _drop(self, *slots: _Slot) -> None:
        for slot in slots:
            import ray

            ray.kill(slot.actor)
            self._slots.remove(slot)

    def _dispatch(self, function: Callable[[Task], Result], queue: deque[Task], again: deque[_Slot]) -> None:
        for slot in self._slots:
            if (queue or again) and not (slot.starting or slot.running):
                lost = again.popleft() if again else None
                slot.task, slot.losses = (lost.task, lost.losses + 1) if lost else (queue.popleft(), 0)
                slot.since = time.monotonic()
                slot.running = slot.actor.call.remote(function, slot.task)

    def _collect(self, timeout: float = 1, *, until_all: bool = False) -> tuple[list[Any], list[_Slot]]:
        """Wait for tasks to end, and return the results and the workers that were lost with their tasks."""
        import ray

        awaited = {slot.starting or slot.running: slot for slot in self._slots if slot.starting or slot.running}
        if not awaited:
            time.sleep(timeout)
        ray.wait(list(awaited), num_returns=len(awaited) if until_all else 1, timeout=timeout)
        ready = set(ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0])
        results, lost, now = [], [], time.monotonic()
        for reference, slot in awaited.items():
            if slot.starting:
                if reference in ready:
                    self._settle(slot)
            elif reference in ready or now > slot.since + self._settings.faults.task_seconds:
                try:
                    result = ray.get(reference, timeout=0 if reference not in ready else None)
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError:
                    lost.append(slot)
                    self._drop(slot)
                    continue
                if isinstance(result, FlobjectError):
                    raise result
                slot.running, slot.since = None, now
                results.append(result)
        return results, lost

    def _settle(self, slot: _Slot) -> None:
        import ray

        try:
            slot.node, verdict = ray.get(slot.starting)
            self._passes(verdict)
            if slot.node not in self._seen:
                self._looked = -math.inf  # a new node may change what a worker should reserve
            slot.starting, slot.since, self._failed_starts = None, time.monotonic(), 0
            self._peak = max(self._peak, sum(not each.starting for each in self._slots))
        except ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts > _ATTEMPTS + 2 * len(self._slots):
                reason = str(error).strip().rpartition("\n")[2]
                raise FlobjectError(f"workers do not start: {reason}; check the installation on every node") from None
            self._drop(slot)
