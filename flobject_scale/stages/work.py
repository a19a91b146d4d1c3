"""What every stage of a batch run works with."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from flobject_scale.cluster.pool import Pool
from flobject_scale.feature_sets import CLASSIC
from flobject_scale.files.storage import Info
from flobject_scale.progress import Progress
from flobject_scale.settings import REMEMBERED, Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.store.writer import Writer

Options = ParamSpec("Options")
Result = TypeVar("Result")
Item = TypeVar("Item")


@dataclass
class Work:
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
        """The next shard's."""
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
        """Tell whether to learn again. A pilot's model should not last for ever, nor should each video replace it."""
        cap = self.settings.train.most_pairs(CLASSIC)  # a smaller sample is no reason to stop following the corpus
        return available >= 2 * learnt_from and (not cap or learnt_from < cap)


def timed(
    stage: str,
) -> Callable[[Callable[Concatenate[Work, Options], Result]], Callable[Concatenate[Work, Options], Result]]:
    """Time a stage. It counts only if it commits something, and one inside another counts toward the outer."""

    def decorate(
        function: Callable[Concatenate[Work, Options], Result],
    ) -> Callable[Concatenate[Work, Options], Result]:
        @wraps(function)
        def wrapper(work: Work, /, *arguments: Options.args, **options: Options.kwargs) -> Result:
            if work.stage:
                return function(work, *arguments, **options)
            work.stage, started, commits = stage, time.monotonic(), work.state.length
            try:
                return function(work, *arguments, **options)
            finally:
                work.stage = ""
                if work.state.length > commits:
                    work.seconds[stage] = round(work.seconds.get(stage, 0) + time.monotonic() - started, 3)

        return wrapper

    return decorate


def runs_of(
    items: Iterable[Item],
    weight: Callable[[Item], float],
    limit: float,
    can_follow: Callable[[Item, Item], bool] = lambda *_: True,
) -> Iterator[list[Item]]:
    """Yield runs of neighbours whose weights add up to the limit at most, or else single items."""
    run: list[Item] = []
    total = 0.0
    for item in items:
        if run and (total + weight(item) > limit or not can_follow(run[-1], item)):
            yield run
            run, total = [], 0
        run.append(item)
        total += weight(item)
    if run:
        yield run
