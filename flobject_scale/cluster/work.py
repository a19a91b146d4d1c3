"""What every stage works with."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from flobject_scale.cluster.pool import Pool
from flobject_scale.files.storage import Info
from flobject_scale.progress import Progress
from flobject_scale.settings import REMEMBERED, Settings
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.ledger import Ledger, put_receipts
from flobject_scale.store.log import State
from flobject_scale.store.writer import Writer

Options = ParamSpec("Options")
Result = TypeVar("Result")


@dataclass
class Work:
    writer: Writer
    pool: Pool
    settings: Settings
    progress: Progress
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    stage: str = ""  # the one that is being timed
    some_inputs: list[Info] = field(default_factory=list)  # that a cluster's nodes must be able to read

    @property
    def folder(self) -> Folder:
        return self.writer.folder

    @property
    def state(self) -> State:
        return self.writer.state

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.load(self.folder, self.state)

    def commit(self, add: Iterable[File] = (), drop: Iterable[File] = (), **parts: Any) -> None:
        """The store remembers its settings along with the first thing that is made under them."""
        if (settings := self.settings.flat(REMEMBERED)) != self.state.settings:
            parts["settings"] = settings
        self.writer.commit(add, drop, **parts)

    def for_the_model(self) -> AbstractContextManager[None]:
        """Around a stage that describes pictures."""
        return self.pool.on_gpus() if self.settings.features.is_learned else nullcontext()

    def commit_ledger(self) -> None:
        """Replace the ledger's files by one."""
        self.commit([put_receipts(self.writer.outbox, self.ledger.receipts())], self.state.of_kind("ledger"))

    def recipe(self, setup: str) -> str:
        """Names what is learnt, under some setup, from the corpus as it now stands."""
        shards = "".join(sorted(file.path for file in self.state.of_kind("frames")))
        return f"{setup}:{hashlib.sha256(shards.encode()).hexdigest()[:16]}"

    def has_outgrown(self, learnt_from: int, available: int) -> bool:
        """A pilot's vocabulary and model should not last for ever, nor should each new video replace them."""
        cap = self.settings.train.max_pairs
        return available >= 2 * learnt_from and (not cap or learnt_from < cap)

    def features_by_shard(self) -> dict[str, File]:
        """By the path of the frames shard. Some may be of an earlier vocabulary."""
        return {file.inputs[0]: file for file in self.state.of_kind("features")}


def timed(
    stage: str,
) -> Callable[[Callable[Concatenate[Work, Options], Result]], Callable[Concatenate[Work, Options], Result]]:
    """A decorator. A stage counts only if it commits something, and one inside another counts toward the outer."""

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


def batched_by(shards: Iterable[File], count: str, limit: int) -> Iterator[list[File]]:
    """Runs of shards whose counts add up to the limit at most, or else single shards."""
    batch: list[File] = []
    total = 0
    for shard in shards:
        if batch and total + shard.counts[count] > limit:
            yield batch
            batch, total = [], 0
        batch.append(shard)
        total += shard.counts[count]
    if batch:
        yield batch
