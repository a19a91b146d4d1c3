"""The loop of every batch stage: choose workers, run tasks, commit their results, and show progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from flobject_scale.cluster.pool import Result, Task
from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work

_MANY_WORKERS = 32


@dataclass(frozen=True)
class Stage:
    """What a stage is about to do, and what it needs for that."""

    name: str
    total: float  # in `unit`
    unit: str = "frames"
    core_seconds: float = 0  # an estimate, which decides whether workers are worth starting
    uses_gpus: bool = False  # if there are any
    gpu_share: float | None = None  # see `Pool.on_gpus`
    memory: int = 0  # bytes for each worker, if the usual reservation is too little


@dataclass(frozen=True)
class Runner:
    """Runs the tasks of one stage."""

    work: Work
    advance: Advance

    def run(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        commit: Callable[[list[Result]], float],
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run tasks on the workers. `commit` gets the results that are ready together, and returns the amount done.

        Once `should_stop` is true no task starts, but those that are running are still committed.
        """
        if queue := deque(tasks):
            for results in self.work.pool.waves(function, queue):
                self.advance(commit(results))
                if should_stop():
                    queue.clear()


@contextmanager
def running(work: Work, stage: Stage) -> Iterator[Runner]:
    """Set the pool up for a stage, and show its progress, for as long as the block lasts."""
    work.pool.expect(stage.core_seconds)
    if work.pool.peak >= _MANY_WORKERS:
        work.writer.condense()
    with ExitStack() as stack:
        if stage.uses_gpus:
            stack.enter_context(work.pool.on_gpus(stage.gpu_share))
        if stage.memory:
            stack.enter_context(work.pool.reserving(stage.memory))
        advance = stack.enter_context(work.progress.task(stage.name, stage.total, stage.unit))
        yield Runner(work, advance)
