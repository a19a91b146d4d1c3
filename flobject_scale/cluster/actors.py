"""A pool of Ray actors. A lost or stuck actor is replaced, and costs only the task that it had."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flobject_scale.cluster.pool import Pool, Result, Task, one_thread
from flobject_scale.cluster.session import session
from flobject_scale.errors import FlobjectError
from flobject_scale.progress import Progress

_ATTEMPTS = 5
_STRAGGLER_SECONDS = 20  # how long the first actor waits for the others before work starts


class _Worker:
    def __init__(self) -> None:
        self._limits = one_thread()

    def call(self, function: Callable[[Any], Any], task: Any) -> Any:
        try:
            return function(task)
        except FlobjectError as error:
            return error  # raised here, it would reach the user wrapped in a traceback


@dataclass
class _Slot:
    actor: Any
    starting: Any  # a reference that resolves once the actor runs; None after that
    running: Any = None
    task: Any = None
    deadline: float = 0.0


class RayPool(Pool):
    def __init__(self, workers: int | None, address: str | None, task_seconds: float, progress: Progress) -> None:
        super().__init__()
        self._workers, self._address, self._task_seconds, self._progress = workers, address, task_seconds, progress
        self._failed_starts = 0

    @property
    def size(self) -> int:
        return max(sum(slot.starting is None for slot in self._slots), 1)

    @property
    def memory(self) -> int:
        workers = self.size
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        return int(sum(sorted((node.get("memory", 0) for node in nodes), reverse=True)[:workers]))

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        losses: Counter[int] = Counter()
        busy = False
        while queue or busy:
            self._dispatch(function, queue)
            results, lost = self._collect()
            for task in lost:
                losses[id(task)] += 1
                if losses[id(task)] == _ATTEMPTS:
                    raise FlobjectError(
                        f"{_ATTEMPTS} workers were lost on one task, perhaps for want of memory; "
                        "run the same command again, with fewer --workers if it recurs"
                    )
                self._progress.note("a worker was lost; its task will run again")
                queue.appendleft(task)
            if results:
                yield results
            busy = any(slot.running for slot in self._slots)

    @cached_property
    def _slots(self) -> list[_Slot]:
        self._progress.note("starting workers")
        self._resources.enter_context(session(self._address, self._workers))
        import ray

        slots = [_new_slot() for _ in range(self._workers or max(int(ray.cluster_resources().get("CPU", 0)), 1))]
        self._resources.callback(lambda: [ray.kill(slot.actor) for slot in slots])
        starting = [slot.starting for slot in slots]
        while not ray.wait(starting, timeout=60)[0]:
            self._progress.note("waiting for a free CPU in the Ray cluster")
        ready, _ = ray.wait(starting, num_returns=len(slots), timeout=_STRAGGLER_SECONDS)
        for slot in slots:
            if slot.starting in ready:
                self._settle(slot)
        return slots

    def _dispatch(self, function: Callable[[Task], Result], queue: deque[Task]) -> None:
        for slot in self._slots:
            if queue and not (slot.starting or slot.running):
                slot.task, slot.deadline = queue.popleft(), time.monotonic() + self._task_seconds
                slot.running = slot.actor.call.remote(function, slot.task)

    def _collect(self) -> tuple[list[Any], list[Any]]:
        """Wait for news. Returns the results, and the tasks whose workers were lost."""
        import ray

        awaited = {slot.starting or slot.running: slot for slot in self._slots if slot.starting or slot.running}
        ray.wait(list(awaited), timeout=1)
        ready = set(ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0])
        results, lost = [], []
        for reference, slot in awaited.items():
            if slot.starting:
                if reference in ready:
                    self._settle(slot)
            elif reference in ready or time.monotonic() > slot.deadline:
                try:
                    result, slot.running = ray.get(reference, timeout=0 if reference not in ready else None), None
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError:
                    lost.append(slot.task)
                    _replace(slot)
                    continue
                if isinstance(result, FlobjectError):
                    raise result
                results.append(result)
        return results, lost

    def _settle(self, slot: _Slot) -> None:
        import ray

        try:
            ray.get(slot.starting)
            slot.starting, self._failed_starts = None, 0
        except ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts > _ATTEMPTS + (self._workers or 0):
                reason = str(error).strip().rpartition("\n")[2]
                raise FlobjectError(f"workers do not start: {reason}; check the installation on every node") from None
            _replace(slot)


def _new_slot() -> _Slot:
    import ray

    actor: Any = ray.remote(num_cpus=1)(_Worker).remote()
    return _Slot(actor, actor.__ray_ready__.remote())


def _replace(slot: _Slot) -> None:
    import ray

    ray.kill(slot.actor)
    vars(slot).update(vars(_new_slot()))
