"""The loop of every batch stage: choose workers, run tasks, commit their results, and show progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from flobject_scale.cluster.pool import Result, Task
from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work


@dataclass(frozen=True)
class Stage:
    """What a stage is about to do, and what it needs for that."""

    name: str
    total: float  # in `unit`
    unit: str = "frames"
    core_seconds: float = 0  # an estimate, which decides whether workers are worth starting
    uses_gpus: bool = False  # if there are any
    memory: int = 0  # bytes for each worker, if the usual reservation is too little


@dataclass(frozen=True)
class Runner:
    """Runs the tasks of one stage."""

    work: Work
    advance: Advance

    def run(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], commit: Callable[[list[Result]], float]
    ) -> None:
        """Run tasks on the workers. `commit` gets the results that are ready together, and returns the amount done."""
        if queue := deque(tasks):
            for results in self.work.pool.waves(function, queue):
                self.advance(commit(results))


@contextmanager
def running(work: Work, stage: Stage) -> Iterator[Runner]:
    """Set the pool up for a stage, and show its progress, for as long as the block lasts."""
    work.pool.expect(stage.core_seconds)
    with ExitStack() as stack:
        if stage.uses_gpus:
            stack.enter_context(work.pool.on_gpus())
        if stage.memory:
            stack.enter_context(work.pool.reserving(stage.memory))
        advance = stack.enter_context(work.progress.task(stage.name, stage.total, stage.unit))
        yield Runner(work, advance)
