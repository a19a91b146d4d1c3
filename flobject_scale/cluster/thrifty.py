"""A pool that starts an embedded Ray only for work that repays the start."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean

import joblib

from flobject_scale.cluster.pool import LocalPool, Pool, Result, Task

_START_SECONDS = 5.0  # of Ray and its workers' libraries
_THREADED_SHARE = 0.9  # of the cores, that one task's threads make use of


class ThriftyPool(Pool):
    """Works in this process until a stage expects, or turns out to have, enough work. Then `workers` take over."""

    def __init__(self, workers: Pool, *, may_use_gpu: bool = False) -> None:
        super().__init__()
        self._workers = self._resources.enter_context(workers)
        self._pool: Pool = LocalPool(may_use_gpu=may_use_gpu)  # the one in use
        self._cpus = joblib.cpu_count()
        self._threads = 1.0  # the cores that one task keeps busy in this process
        self._may_switch = True

    def expect(self, seconds: float, threads: float = 1) -> None:
        """Switch to the workers if they would save more time on the coming work than they take to start.

        `seconds` is the work's time on one core, and `threads` how many cores one task keeps busy in this process.
        """
        self._threads = max(min(threads, _THREADED_SHARE * self._cpus), 1)
        seconds_saved = seconds / self._threads - seconds / self._cpus
        if seconds_saved > _START_SECONDS and self._may_switch:
            self._pool = self._workers

    @property
    def peak(self) -> int:
        return self._pool.peak

    @property
    def has_repeated_tasks(self) -> bool:
        return self._workers.has_repeated_tasks

    @property
    def size(self) -> int:
        """The workers' number. Before they start it is the number of cores, so that tasks suit them if they do."""
        return self._workers.size if self._pool is self._workers else self._cpus

    @property
    def ready(self) -> int:
        return self._pool.ready

    @property
    def memory(self) -> int:
        return self._pool.memory

    @property
    def reservation(self) -> int:
        return self._workers.reservation

    def reserving(self, memory: int) -> AbstractContextManager[None]:
        """Set the workers' reservation for the block, in case they take over. That starts none of them."""
        return self._workers.reserving(memory)

    def on_gpus(self, share: float | None = None) -> AbstractContextManager[None]:
        """Use GPUs if the pool that is now in use has any, and keep to that pool in the block."""
        return self._without_switching(self._pool.on_gpus(share))

    def keeping(self, count: int, memory: int) -> AbstractContextManager[None]:
        """Hold the pool that is now in use at that size, and keep to that pool in the block."""
        return self._without_switching(self._pool.keeping(count, memory))

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        """Run and time tasks in this process, and hand the rest to the workers once that looks worth while."""
        times: list[float] = []
        while queue and self._pool is not self._workers:
            started = time.monotonic()
            [wave] = self._pool.waves(function, deque([queue.popleft()]))
            times.append(time.monotonic() - started)
            yield wave
            if len(times) > 1 and len(queue) > 1:
                seconds_a_task = fmean(times[1:])  # the first task also loads libraries
                core_seconds_left = self._threads * seconds_a_task * len(queue)
                self.expect(core_seconds_left, self._threads)  # this may switch to the workers
        if queue:
            yield from self._workers.waves(function, queue)

    @contextmanager
    def _without_switching(self, block: AbstractContextManager[None]) -> Iterator[None]:
        """Enter a block that sets the present pool up, and do not switch pools inside it."""
        before = self._may_switch
        self._may_switch = False
        try:
            with block:
                yield
        finally:
            self._may_switch = before
