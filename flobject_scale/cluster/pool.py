"""What a stage may assume about its workers."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeVar

import psutil

from flobject_scale.cluster.gpu_access import allowing_gpu

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")


class Pool(ABC):
    """Runs module-level functions on small, picklable tasks. A task may run twice, so it must not mind that."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._resources.close()

    @property
    def peak(self) -> int:
        """The most workers that were ready at once."""
        return 1

    @property
    def has_repeated_tasks(self) -> bool:
        """Whether a worker was lost or ended during a task, and so may have left files that nothing lists."""
        return False

    @property
    @abstractmethod
    def size(self) -> int:
        """How many workers to cut a stage's tasks for. On a cluster, some of them may be yet to come."""

    @property
    @abstractmethod
    def ready(self) -> int:
        """How many workers are ready, once those that fit have started; one at least."""

    @property
    @abstractmethod
    def memory(self) -> int:
        """The bytes that the ready workers can use between them."""

    @property
    @abstractmethod
    def reservation(self) -> int:
        """The bytes that each worker reserves outside `reserving`. Asking starts no worker."""

    @abstractmethod
    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        """Yield results in lists of those that were ready together. The caller may add to the queue meanwhile.

        The first tasks go to the workers in a fixed order, so that what a worker cached last time is of use again.
        What is bound to the function travels once to each node, and not with each task.

        The caller may also run other tasks on the pool between two waves. Those go first, and any workers that they
        leave idle go on with this queue.
        """

    def expect(self, seconds: float, threads: float = 1) -> None:
        """Announce the coming work: about how many seconds it takes one core, and how many threads a task can use."""
        return

    def on_gpus(self, share: float | None = None) -> AbstractContextManager[None]:
        """Add workers that have a share of a GPU for the block, as soon as one is usable. Other workers see none.

        The share is `cluster.gpu_share`, and torch must be able to use the GPU. A user's code names its own `share`,
        and gets any GPU, since it may use another library. It runs on CPUs only while the cluster has no GPU.
        """
        return nullcontext()

    def reserving(self, memory: int) -> AbstractContextManager[None]:
        """Reserve this many bytes for each worker in the block, or a whole node if none is that large."""
        return nullcontext()

    def keeping(self, count: int, memory: int) -> AbstractContextManager[None]:
        """Hold the pool at this many workers for the block, for a stage that shares work among those that are ready.

        A cluster is first given time to grow until they have `memory` between them, which it may never do.
        """
        return nullcontext()

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Run a function on each task, and yield the results in any order."""
        for wave in self.waves(function, deque(tasks)):
            yield from wave


class LocalPool(Pool):
    """A pool that works in the calling process, without Ray."""

    size = ready = 1

    def __init__(self, *, may_use_gpu: bool = False) -> None:
        super().__init__()
        self._may_use_gpu = may_use_gpu

    def on_gpus(self, share: float | None = None) -> AbstractContextManager[None]:
        return allowing_gpu() if self._may_use_gpu else nullcontext()

    @property
    def memory(self) -> int:
        return psutil.virtual_memory().available

    @property
    def reservation(self) -> int:
        return self.memory

    def waves(self, function: Callable[[Task], Result], queue: deque[Task]) -> Iterator[list[Result]]:
        """Run the tasks one by one on a single thread, and yield each result as a list of its own."""
        while queue:
            with one_thread():
                result = function(queue.popleft())
            yield [result]


def one_thread() -> ExitStack:
    """Limit the numerical libraries to one thread, until the returned stack is closed.

    Workers are the parallelism, and sums must be reproducible.
    """
    import cv2
    import scipy.linalg  # noqa: F401  # it brings a BLAS of its own, and only a loaded library can be limited

    restore = ExitStack()
    restore.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(1)
    restore.enter_context(_thread_pools(len(sys.modules)).limit(limits=1))
    return restore


@lru_cache(maxsize=1)
def _thread_pools(module_count: int) -> "ThreadpoolController":
    """Find the loaded libraries that have threads, which takes longer than a small task.

    Only an import brings a new one, so the number of imported modules is the cache's key.
    """
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
