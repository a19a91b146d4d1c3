"""The derived table of one user's function."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from flobject_scale.cluster.pool import one_thread
from flobject_scale.columns.loading import USER_FAULTS, UserFunction, describe_fault
from flobject_scale.columns.naming import check_names, taken_names
from flobject_scale.columns.values import BadValueError, results_by_frame, typed_values, united_types
from flobject_scale.errors import ColumnError
from flobject_scale.progress import clock
from flobject_scale.stages.frame_table import FrameTable, decoded_frames
from flobject_scale.stages.table import Context, Result, Row
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import column_tables, tables
from flobject_scale.store.column_tables import ValueTypes
from flobject_scale.store.entries import Shard, source_id_of
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State

_SECONDS_A_FRAME_ON_A_GPU = 0.02  # a guess, which only sizes tasks: the driver may have no GPU to time it on
_RESUMING = "what was computed is kept, and the same command goes on from there"


class ColumnTable(FrameTable):
    """One row a frame. Its columns and their types are those of the first values, and the rest must agree."""

    reads = ("frame_id", "time", "camera_path", "image")

    def __init__(self, function: UserFunction, state: State) -> None:
        other_functions = column_tables.stored_functions(state)
        stored = other_functions.pop(function.name, None)
        self._taken = taken_names(other_functions.values())
        check_names([function.name], self._taken)

        self._function = function
        self.stage = function.name
        self.place = f"{column_tables.PLACE}/{function.name}"
        self.recipe = function.options.version
        self.types: ValueTypes = stored.types if stored and stored.version == self.recipe else {}
        self.schema = column_tables.schema_of(self.types)
        if function.options.gpus:
            self.uses_gpus = True
            self.gpu_share = function.options.gpus
            self.seconds_a_frame = _SECONDS_A_FRAME_ON_A_GPU

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Return the rows for these frames. If the function fails, return those so far along with the failure."""
        done: list[Row] = []
        failure = None
        try:
            for frames in tables.read_rows(context.folder, shard.file, self.reads, rows):
                for row in self.rows_for(context, frames):  # one by one, so that a failure keeps the earlier rows
                    done.append(row)
        except ColumnError as error:
            failure = error
        notes = column_tables.type_notes(self.types)
        notes[column_tables.ORIGIN_NOTE] = self._function.origin
        if self._function.code_digest:
            notes[column_tables.CODE_NOTE + self._function.code_digest] = 1
        return Result(tables.table_of(done, self.schema), notes=notes, failure=failure)

    def rows_for(self, context: Context, frames: pa.Table) -> Iterator[Row]:
        """Call the function on batches of the frames, and yield a row for each frame, with its types checked."""
        batch_size = self._function.options.batch_size
        for batch in runs_of(_with_sources(context, frames), weight=lambda _: 1, limit=batch_size):
            for frame, result in zip(batch, self._results(batch), strict=True):
                try:
                    values, types = typed_values(result, self._function.name)
                    self._merge_types(types)
                except BadValueError as error:
                    raise self._bad_value(f"at {_describe(frame)}", error) from None
                yield {"frame_id": frame["frame_id"], **values}

    def time_a_frame(self, context: Context, shard: Shard, rows: list[int]) -> float:
        """Return the seconds that one frame takes, by wall time, since the function may wait for a service."""
        [frames] = tables.read_rows(context.folder, shard.file, self.reads, rows[:1])
        with one_thread():
            list(self.rows_for(context, frames))  # the first time loads models
            started = time.perf_counter()
            list(self.rows_for(context, frames))
        return time.perf_counter() - started

    def accept(self, folder: Folder, file: File) -> None:
        """Check on the driver that a worker's file has the same types as the others."""
        try:
            self._merge_types(column_tables.noted_types(file.notes))
        except BadValueError as error:
            first_id = tables.read(folder, file, ["frame_id"])["frame_id"][0]
            raise self._bad_value(f"in the frames from {first_id}", error) from None

    def replaceable(self, state: State) -> list[File]:
        """Return no file, since an earlier version goes all at once."""
        return []

    def supersede(self, work: Work, files: Sequence[File]) -> None:
        """Drop all of an earlier version along with the first new values, so that no reader can mix the two."""
        outdated = [file for file in self.files(work.state) if not self.is_current(file)]
        if outdated:
            work.commit(drop=outdated)

    def _results(self, batch: list[Row]) -> Iterator[Any]:
        """Yield the function's result for each frame. If it raises, try the frames singly to find the bad one.

        If every frame works alone, their results are yielded, and the batch's failure is still raised afterwards.
        """
        function = self._function.started()
        try:
            results = results_by_frame(function(decoded_frames(batch)), len(batch))
        except BadValueError as error:
            raise self._bad_value(f"in the batch from {_describe(batch[0])}", error) from None
        except USER_FAULTS as error:
            where = _describe(batch[0])
            if len(batch) > 1:
                for frame in batch:  # this raises at the bad frame, if there is one
                    yield from self._results([frame])
                where = f"a batch of {len(batch)}, though on none of its frames alone. It starts with {where}"
            raise ColumnError(f"{self.stage} failed on {where}: {describe_fault(error)}; {_RESUMING}") from error
        yield from results

    def _merge_types(self, types: ValueTypes) -> None:
        """Check some values' types against the table's, and fill in what the table did not know yet."""
        if types != self.types:
            if not self.types:
                check_names(types, self._taken)
            self.types = united_types(self.types, types)
            self.schema = column_tables.schema_of(self.types)

    def _bad_value(self, where: str, error: BadValueError) -> ColumnError:
        """Return the error for a value that cannot be stored. `where` names the frames."""
        return ColumnError(f"{where}, {self.stage} gave {error}")


def _with_sources(context: Context, frames: pa.Table) -> list[Row]:
    """Return the frames with their sources' present names. The stored ones are from the time of extraction."""
    rows = frames.to_pylist()
    names = context.catalogue.current_names({source_id_of(row["frame_id"]) for row in rows})
    return [row | {"source": names.get(source_id_of(row["frame_id"]), "")} for row in rows]


def _describe(frame: Row) -> str:
    """Name a frame for an error message, with its source and time."""
    moment = "" if frame["time"] is None else f" at {clock(frame['time'])}"
    return f"frame {frame['frame_id']} ({frame['source']}{moment})"
