"""A pool of Ray actors that follows the cluster's size. A lost or stuck actor costs only the task that it had."""

import operator
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flobject_scale.cluster.pool import Pool, Result, Task, one_thread
from flobject_scale.cluster.session import session
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

_ATTEMPTS = 5
_STRAGGLER_SECONDS = 20  # how long the first actor waits for the others before a stage is shared out
_LOOK_SECONDS = 2.0  # between looks at the cluster's nodes
_WAITING_SECONDS = 60  # between notes that there is no worker
_LEAST_HEADROOM = 8
_WORKER_GB = {"classic": 0.7, "learned": 1.2}


class _Worker:
    def __init__(self) -> None:
        self._limits = one_thread()

    def call(self, function: Callable[[Any], Any], task: Any) -> Any:
        try:
            return function(task)
        except FlobjectError as error:
            return error  # raised here, it would reach the user wrapped in a traceback


@dataclass(eq=False)
class _Slot:
    actor: Any
    needs: dict[str, float]
    starting: Any  # a reference that resolves once the actor runs; None after that
    running: Any = None
    task: Any = None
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
        """`probe` makes the check that each worker of a cluster must pass before its first task."""
        super().__init__()
        self._probe = probe
        self._most, self._address, self._settings, self._progress = workers, address, settings, progress
        self._slots: list[_Slot] = []
        self._wants_gpu = False
        self._kept = self._least_memory = 0
        self._failed_starts, self._looked = 0, (-_LOOK_SECONDS, list[dict[str, float]]())

    @property
    def size(self) -> int:
        self._retire()
        if not self._kept and len(self._slots) < max(self._capacity(), 1):
            self._grow(max(self._capacity(), 1))
            self._collect(timeout=_STRAGGLER_SECONDS, until_all=True)
        return max(sum(slot.starting is None for slot in self._slots), 1)

    @property
    def memory(self) -> int:
        return int(sum(sorted((node.get("memory", 0) for node in self._nodes()), reverse=True)[: self.size]))

    @property
    def reservation(self) -> int:
        return int((self._settings.cluster.worker_gb or _WORKER_GB[self._settings.features.set]) * 1e9)

    @contextmanager
    def reserving(self, memory: int) -> Iterator[None]:
        before, self._least_memory = self._least_memory, max(memory, self._least_memory)
        try:
            yield
        finally:
            self._least_memory = before

    @contextmanager
    def on_gpus(self) -> Iterator[None]:
        self._wants_gpu = self._settings.cluster.gpu_share > 0 and any(node.get("GPU") for node in self._nodes())
        try:
            yield
        finally:
            self._wants_gpu = False

    @contextmanager
    def keeping(self, count: int) -> Iterator[None]:
        self._kept = count
        try:
            yield
        finally:
            self._kept = 0

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        losses: Counter[int] = Counter()
        last_worker = time.monotonic()
        while queue or any(slot.running for slot in self._slots):
            self._retire()
            self._dispatch(function, queue)
            self._follow_demand(len(queue))
            results, lost = self._collect()
            for task in lost:
                losses[id(task)] += 1
                if losses[id(task)] == _ATTEMPTS:
                    raise FlobjectError(
                        f"{_ATTEMPTS} workers were lost on one task, perhaps for want of memory; "
                        "run the same command again, with a larger cluster.worker_gb or fewer --workers if it recurs"
                    )
                self._progress.note("a worker was lost; its task will run again")
                queue.appendleft(task)
            if results:
                yield results
            if lost or not all(slot.starting for slot in self._slots):
                last_worker = time.monotonic()
            elif time.monotonic() > last_worker + _WAITING_SECONDS:
                last_worker = time.monotonic()
                self._progress.note(
                    f"waiting for a node with a free CPU and {self._needs()['memory'] / 1e9:.2g} GB"
                    + " and a share of a GPU" * self._wants_gpu
                )

    @cached_property
    def _can_grow(self) -> bool:
        """Starts or joins Ray."""
        self._progress.note("starting workers")
        is_embedded = self._resources.enter_context(session(self._address, self._most))
        self._resources.callback(lambda: self._drop(*self._slots))
        return not is_embedded

    def _nodes(self) -> list[dict[str, float]]:
        """The resources of each one that can work."""
        _ = self._can_grow
        if time.monotonic() > self._looked[0] + _LOOK_SECONDS:
            import ray

            alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
            self._looked = time.monotonic(), [resources for resources in alive if resources.get("CPU")]
        return self._looked[1]

    def _needs(self) -> dict[str, float]:
        """A reservation that no node could meet would wait for ever."""
        cluster = self._settings.cluster
        largest = max((node.get("memory", 0) for node in self._nodes()), default=float("inf"))
        memory = int(min(max(self.reservation, self._least_memory), largest))
        return {"CPU": 1, "memory": memory} | ({"GPU": cluster.gpu_share} if self._wants_gpu else {})

    def _capacity(self) -> int:
        needs = {name: amount for name, amount in self._needs().items() if amount}
        fits = sum(int(min(node.get(name, 0) / need + 1e-6 for name, need in needs.items())) for node in self._nodes())
        return min(fits, self._most or fits)

    def _follow_demand(self, waiting: int) -> None:
        """Actors that do not fit yet are what an autoscaler adds nodes for, and idle ones what it keeps nodes for."""
        demand, capacity = max(waiting + sum(bool(slot.running) for slot in self._slots), self._kept), self._capacity()
        headroom = max(capacity, _LEAST_HEADROOM) if self._can_grow else 0
        self._grow(min(demand, max(capacity + headroom, 1), self._most or demand))
        if self._can_grow:
            stale = time.monotonic() - self._settings.cluster.idle_seconds
            idle = [slot for slot in reversed(self._slots) if not slot.running and slot.since < stale]
            self._drop(*idle[: max(len(self._slots) - demand, 0)])

    def _grow(self, count: int) -> None:
        import ray

        check = self._probe() if self._can_grow and count > len(self._slots) else bool
        for _ in range(count - len(self._slots)):
            needs = self._needs()
            kind = ray.remote(num_cpus=1, memory=needs["memory"], num_gpus=needs.get("GPU", 0))(_Worker)
            actor: Any = kind.remote()
            self._slots.append(_Slot(actor, needs, actor.call.remote(operator.call, check)))

    def _retire(self) -> None:
        """Let go of the workers that reserve something other than what is now needed, once they are free."""
        self._drop(*[slot for slot in self._slots if not slot.running and slot.needs != self._needs()])

    def _drop(self, *slots: _Slot) -> None:
        for slot in slots:
            import ray

            ray.kill(slot.actor)
            self._slots.remove(slot)

    def _dispatch(self, function: Callable[[Task], Result], queue: deque[Task]) -> None:
        for slot in self._slots:
            if queue and not (slot.starting or slot.running):
                slot.task, slot.since = queue.popleft(), time.monotonic()
                slot.running = slot.actor.call.remote(function, slot.task)

    def _collect(self, timeout: float = 1, *, until_all: bool = False) -> tuple[list[Any], list[Any]]:
        """Wait for news. Returns the results, and the tasks whose workers were lost."""
        import ray

        awaited = {slot.starting or slot.running: slot for slot in self._slots if slot.starting or slot.running}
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
                    lost.append(slot.task)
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
            if isinstance(verdict := ray.get(slot.starting), FlobjectError):
                raise verdict
            slot.starting, slot.since, self._failed_starts = None, time.monotonic(), 0
            self.peak = max(self.peak, sum(not each.starting for each in self._slots))
        except ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts > _ATTEMPTS + 2 * len(self._slots):
                reason = str(error).strip().rpartition("\n")[2]
                raise FlobjectError(f"workers do not start: {reason}; check the installation on every node") from None
            self._drop(slot)
