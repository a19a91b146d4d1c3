"""A pool that starts an embedded Ray only for work that repays the start."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import joblib

from flobject_scale.cluster.pool import LocalPool, Pool, Result, Task

_START_SECONDS = 5.0  # of Ray and its workers' libraries
_THREADED_SHARE = 0.9  # of the cores, that one task's threads make use of


class ThriftyPool(Pool):
    """Works in this process until a stage expects, or turns out to have, enough work. Then `workers` take over."""

    def __init__(self, workers: Pool) -> None:
        super().__init__()
        self._workers, self._cpus = self._resources.enter_context(workers), joblib.cpu_count()
        self._pool: Pool = LocalPool()
        self._is_settled, self._threads = False, 1.0

    def expect(self, seconds: float, threads: float = 1) -> None:
        self._threads = max(min(threads, _THREADED_SHARE * self._cpus), 1)
        if seconds * (1 / self._threads - 1 / self._cpus) > _START_SECONDS and not self._is_settled:
            self._pool = self._workers

    @property
    def peak(self) -> int:
        return self._pool.peak

    @property
    def size(self) -> int:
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
        return self._workers.reserving(memory)

    def on_gpus(self, share: float | None = None) -> AbstractContextManager[None]:
        return self._settled(self._pool.on_gpus(share))

    def keeping(self, count: int, memory: int) -> AbstractContextManager[None]:
        return self._settled(self._pool.keeping(count, memory))

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        times: list[float] = []
        while queue and self._pool is not self._workers:
            started = time.monotonic()
            [wave] = self._pool.waves(function, deque([queue.popleft()]))
            times.append(time.monotonic() - started)
            yield wave
            if len(times) > 1 and len(queue) > 1:  # the first task also loads libraries
                self.expect(self._threads * sum(times[1:]) / len(times[1:]) * len(queue), self._threads)
        if queue:
            yield from self._workers.waves(function, queue)

    @contextmanager
    def _settled(self, block: AbstractContextManager[None]) -> Iterator[None]:
        """Keep to the present pool in a block that sets it up."""
        before, self._is_settled = self._is_settled, True
        try:
            with block:
                yield
        finally:
            self._is_settled = before
