"""What every stage of a batch run works with."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from flobject_scale.cluster.pool import Pool
from flobject_scale.files.storage import Info
from flobject_scale.progress import Progress
from flobject_scale.settings import LARGE_SAMPLE, REMEMBERED, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.store.writer import Writer

Options = ParamSpec("Options")
Result = TypeVar("Result")
Item = TypeVar("Item")


@dataclass
class Work:
    """A batch command's open store, with its workers and settings."""

    writer: Writer
    pool: Pool
    settings: Settings
    progress: Progress
    new_indexes: frozenset[str] = frozenset()  # that the command asks for, beside those that the store has
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    stage: str = ""  # the one that is being timed
    some_inputs: list[Info] = field(default_factory=list)  # that a cluster's nodes must be able to read

    @property
    def folder(self) -> Folder:
        return self.writer.folder

    @property
    def outbox(self) -> Outbox:
        return self.writer.outbox

    @property
    def state(self) -> State:
        return self.writer.state

    @property
    def catalogue(self) -> Catalogue:
        return self.writer.catalogue

    @property
    def serial(self) -> int:
        """The serial that the next shard will get."""
        return self.state.serial or 0

    @property
    def indexes(self) -> list[str]:
        """The names of the encoders whose indexes are to be kept current, the default one first."""
        return list(dict.fromkeys([self.settings.features.scene_kind, *self.state.indexes, *self.new_indexes]))

    def commit(self, add: Iterable[File] = (), drop: Iterable[File] = (), **parts: Any) -> None:
        """Commit, and have the store remember its settings along with the first thing that is made under them."""
        if (settings := self.settings.flat(REMEMBERED)) != self.state.settings:
            parts["settings"] = settings
        self.writer.commit(add, drop, **parts)

    @property
    def corpus_digest(self) -> str:
        """Identifies the corpus as it now stands, in the recipe of what is learnt from it."""
        return f"{self.catalogue.total('checksum'):016x}"

    def has_outgrown(self, learnt_from: int, available: int) -> bool:
        """Tell whether a model or vocabulary should be learnt again, because the corpus has doubled since.

        `learnt_from` is the number of frames then, and `available` the number now. Once `learnt_from` has reached the
        size of a large training sample, more frames would not help, and the answer is always no.
        """
        max_pairs = self.settings.train.max_pairs
        cap = LARGE_SAMPLE if max_pairs is None else max_pairs
        return available >= 2 * learnt_from and (not cap or learnt_from < cap)


def timed(
    stage: str,
) -> Callable[[Callable[Concatenate[Work, Options], Result]], Callable[Concatenate[Work, Options], Result]]:
    """Return a decorator that adds a stage's running time to `work.seconds`, under the name `stage`.

    The time is added only if the call commits something. A stage that another one calls is not timed separately: its
    seconds are part of the caller's.
    """

    def decorate(
        function: Callable[Concatenate[Work, Options], Result],
    ) -> Callable[Concatenate[Work, Options], Result]:
        @wraps(function)
        def wrapper(work: Work, /, *arguments: Options.args, **options: Options.kwargs) -> Result:
            if work.stage:
                return function(work, *arguments, **options)
            work.stage = stage
            started = time.monotonic()
            commits = work.state.length
            try:
                return function(work, *arguments, **options)
            finally:
                work.stage = ""
                if work.state.length > commits:
                    work.seconds[stage] = round(work.seconds.get(stage, 0) + time.monotonic() - started, 3)

        return wrapper

    return decorate


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` of the items: the middle one of each of that many equal parts."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def runs_of(
    items: Iterable[Item],
    weight: Callable[[Item], float],
    limit: float,
    can_follow: Callable[[Item, Item], bool] = lambda *_: True,
) -> Iterator[list[Item]]:
    """Divide items, in order, into batches whose weights add up to `limit` at most. A heavier item is alone.

    A batch also ends where `can_follow(previous, item)` is false.
    """
    run: list[Item] = []
    total = 0.0
    for item in items:
        if run and (total + weight(item) > limit or not can_follow(run[-1], item)):
            yield run
            run = []
            total = 0
        run.append(item)
        total += weight(item)
    if run:
        yield run
