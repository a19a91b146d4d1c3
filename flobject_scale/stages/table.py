"""What a derived table declares. `filling` does the rest."""

import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.pool import one_thread
from flobject_scale.errors import FlobjectError
from flobject_scale.settings import Settings
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State

Row = dict[str, Any]


class Context:
    """The store as a stage found it. The log's state travels with it, so that no worker has to read the log."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self.folder = catalogue.folder
        self.settings = settings
        self._id = uuid4()  # a commit's number would not do, as a store can be deleted and made again
        self._catalogue: Catalogue | None = catalogue
        self._pickled_state = np.zeros(0, np.uint8)  # Ray hands an array to each task without copying it

    def __getstate__(self) -> dict[str, Any]:
        if self._catalogue and not len(self._pickled_state):
            self._pickled_state = np.frombuffer(pickle.dumps(self._catalogue.state), np.uint8)
        return vars(self) | {"_catalogue": None}

    def __hash__(self) -> int:
        return hash(self._id)

    def __eq__(self, other: object) -> bool:
        """Two are equal within one stage, so a context can be the key under which a worker keeps a model."""
        if not isinstance(other, Context):
            return NotImplemented
        return self._id == other._id

    @property
    def catalogue(self) -> Catalogue:
        return self._catalogue or _loaded_catalogue(self)


@lru_cache(maxsize=1)
def _loaded_catalogue(context: Context) -> Catalogue:
    return Catalogue(context.folder, pickle.loads(context._pickled_state.data))


@dataclass(frozen=True)
class ShardRequest:
    """What is wanted of one shard."""

    shard: Shard
    coverage: Coverage
    source_ids: Collection[str] | None  # None for all
    current: Sequence[File]  # the table's files that may have results for the shard, under its present recipe
    outdated: Sequence[File]  # and under any other


class Choice(NamedTuple):
    """The frames of a shard that are due."""

    groups: list[list[int]]  # their row numbers, in order. A group is never divided between tasks
    is_complete: bool = True  # False if others are due, and cannot be done now
    core_seconds: float = 0  # for them all, if the table can tell that better than by their number

    @property
    def frames(self) -> int:
        return sum(map(len, self.groups))

    def seconds(self, seconds_a_frame: float) -> float:
        """Return one core's seconds for the frames, by the table's own estimate if there is one."""
        return self.core_seconds or self.frames * seconds_a_frame


class Result(NamedTuple):
    """What a task has computed."""

    rows: pa.Table
    is_complete: bool = True  # False if its frames should be looked at again by a later run
    notes: Mapping[str, Any] = {}  # for the log to keep with its file
    failure: FlobjectError | None = None  # what cut it short. The frames that have rows are kept, and the run stops
    skipped: Mapping[str, str] = {}  # why, by source id. Only frames that have rows are done, and the run goes on
    serials: Collection[int] = ()  # of any other shards whose earlier rows these may replace


class DerivedTable(ABC):
    """A table whose rows follow from stored frames. An instance travels to the workers, so it must be small."""

    stage: str  # its name in progress and timings
    place: str  # the folder of its files
    schema: pa.Schema
    recipe: str  # names all that its rows depend on beside the frames. Rows under another recipe are outdated
    seconds_a_frame: float | None = None  # on one core. None has the runner time a frame, and say what it expects
    unit: str = "frames"  # what the frames that it chooses stand for, in progress and estimates
    sample_factor: int = 1  # so many times the usual shards are looked at for an estimate, if its work is uneven
    memory: int = 0  # bytes for each worker, if the usual reservation is too little
    uses_gpus: bool = False
    gpu_share: float | None = None  # for each worker, if the table runs code of its own there and not our models
    is_by_source: bool = False  # whether new rows replace all earlier ones of their sources, or only of their frames
    is_merged_by_its_stage: bool = False  # whether its caller merges the new files, which it may have to rewrite anyway

    def files(self, state: State) -> list[File]:
        """Return the files that have its rows, or rows that its own replace."""
        return state.of_kind(self.place)

    def replaceable(self, state: State) -> list[File]:
        """Return the files from which rows are deleted, in the commit that adds new rows for the same frames."""
        return []

    def is_current(self, file: File) -> bool:
        return file.recipe == self.recipe and file.path.startswith(f"{self.place}/")

    @abstractmethod
    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return the frames that are due. It runs on a worker."""

    @abstractmethod
    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Return the table's rows for some frames of a shard. It runs on a worker."""

    def time_a_frame(self, context: Context, shard: Shard, rows: list[int]) -> float:
        """Return one core's seconds for a frame, from a trial of these."""
        with one_thread():
            self.compute(context, shard, rows)  # the first time loads kernels and models
            started = time.process_time()
            self.compute(context, shard, rows)
        return (time.process_time() - started) / len(rows)

    def counts(self, rows: pa.Table) -> dict[str, int]:
        """Return what the log should note of a new file, beside its length."""
        return {}

    def accept(self, folder: Folder, file: File) -> None:
        """Raise a `FlobjectError` if a new file does not fit the table's others. It runs on the driver."""
        return

    def supersede(self, work: Work, files: Sequence[File]) -> None:
        """Drop whatever else these new files make obsolete. It is part of the commit that adds them."""
        return


def frame_ids_at(folder: Folder, shard: Shard, rows: Sequence[int] | np.ndarray) -> list[str]:
    groups: Iterable[pa.Table] = tables.read_rows(folder, shard.file, ["frame_id"], rows)
    return [frame_id for group in groups for frame_id in group["frame_id"].to_pylist()]
