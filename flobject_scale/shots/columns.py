"""The columns that expressions and datasets know, for rows that are shots or frames.

A frame has the columns of its shot and source. A shot has those of its source, and a summary of its frames'.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale import quality
from flobject_scale.shots.summaries import summarised
from flobject_scale.shots.table import SHOTS, durations_of, parts_of, stored_shots
from flobject_scale.stages.work import runs_of
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.column_tables import column_values, stored_columns
from flobject_scale.store.entries import Shard, frame_id

_BATCH_FRAMES = 2**15
_BATCH_SECONDS = 2**15  # of shots, which is about as many frames

OF_SHOTS = {
    "duration": pa.float64(),
    **{name: SHOTS.field(name).type for name in ("start", "end", "begins", "clean_start", "clean_end")},
    **{name: SHOTS.field(name).type for name in ("motion", "camera_motion", "object_motion", "flags")},
}
_OF_QUALITY = dict.fromkeys(quality.COLUMN_NAMES, pa.float64())  # which shots have, and each of their frames too
_OF_FRAMES = {name: tables.FRAMES.field(name).type for name in ("time", "width", "height", "gap", "blank", "moving")}
# Each with its field in the table of sources.
_OF_SOURCES = {
    "source": ("source", pa.string()),
    "kind": ("kind", pa.string()),
    "codec": ("codec", pa.string()),
    "rate": ("rate", pa.float64()),
    "source_width": ("width", pa.int64()),
    "source_height": ("height", pa.int64()),
    "source_duration": ("duration", pa.float64()),
    "source_size": ("size", pa.int64()),
    "approximate": ("key_frames_only", pa.bool_()),
}
_IDS = {"frame_id": pa.string(), "source_id": pa.string()}

# Pictures and arrays, which only a dataset of frames gives.
BULKY = ("image", "crop", "flow", "camera", "camera_path", "next_image", "dense_flow")


class ShardRows(NamedTuple):
    """Some of a shard's frames."""

    shard: Shard
    rows: np.ndarray  # ascending, and not empty


class KnownColumns:
    """The columns of one commit of a store. A computed column hides a stored one of the same name."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.computed = stored_columns(catalogue)
        of_sources = {name: column_type for name, (_, column_type) in _OF_SOURCES.items()}
        self.types: dict[str, pa.DataType] = OF_SHOTS | _OF_QUALITY | _OF_FRAMES | of_sources | _IDS | self.computed

    def of_shots(self, shots: pa.Table, names: Sequence[str]) -> pa.Table:
        """Return the named columns for shots or windows. A frames' column is summarised over each one's frames."""
        computed_names = [name for name in names if name in self.computed]
        stored_names = [name for name in names if name not in self.computed]
        values = {name: shots[name] for name in (*_IDS, *_OF_QUALITY)}
        values |= _shot_columns(shots)
        values |= self._source_columns(shots["source_id"], stored_names)

        frame_column_names = [name for name in stored_names if name in _OF_FRAMES]
        if computed_names or frame_column_names:
            shards, frames = self._frames_in(shots, frame_column_names)
            for name in frame_column_names:
                values[name] = summarised(frames[name], frames["row"], len(shots))
            usable = frames.filter(~pc.field("blank"))  # users' functions never see blank frames
            values["blank"] = _has_no_frame(len(shots), usable)  # a shot is blank only if all of its frames are
            for name, column in self._computed_columns(usable, computed_names, shards).items():
                values[name] = summarised(column, usable["row"], len(shots))
        return pa.table({name: values[name] for name in names})

    def of_frames(self, chosen: Sequence[ShardRows], names: Sequence[str]) -> pa.Table:
        """Return the named columns for some frames. A still has null in the columns of shots."""
        computed_names = [name for name in names if name in self.computed]
        stored_names = [name for name in names if name not in self.computed]
        frame_column_names = [name for name in stored_names if name in _OF_FRAMES or name in BULKY]
        frames = self._read_frames(chosen, frame_column_names)
        values = {name: frames[name] for name in (*_IDS, *frame_column_names)}
        values |= self._source_columns(frames["source_id"], stored_names)

        if OF_SHOTS.keys() & stored_names:
            source_ids = pc.unique(frames["source_id"]).to_pylist()
            shots = stored_shots(self.catalogue, source_ids=source_ids)
            values |= _shot_columns(shots.take(_rows_of_shots(frames, shots)))
        if _OF_QUALITY.keys() & stored_names:
            values |= self._quality_columns(frames)
        values |= self._computed_columns(frames, computed_names, [shard for shard, _ in chosen])
        return pa.table({name: values[name] for name in names})

    def pending_shots(self, shots: pa.Table, name: str) -> pa.Array:
        """Tell for each shot whether a user's column has yet to be computed for any of its frames."""
        shards, frames = self._frames_in(shots, [])
        pending = frames.filter(self._are_pending(frames, name, shards))
        return pc.invert(_has_no_frame(len(shots), pending))

    def pending_frames(self, chosen: Sequence[ShardRows], name: str) -> pa.ChunkedArray:
        """Tell for each frame whether a user's column has yet to be computed for it."""
        return self._are_pending(self._read_frames(chosen, []), name, [shard for shard, _ in chosen])

    def _are_pending(self, frames: pa.Table, name: str, shards: Sequence[Shard]) -> pa.ChunkedArray:
        """Flag the frames of those shards that are not blank, and that a column has no row for."""
        done = column_values(self.catalogue, [name], _serials_of(shards))["frame_id"]
        return pc.invert(pc.or_(frames["blank"], pc.is_in(frames["frame_id"], done.combine_chunks())))

    def are_blank(self, shots: pa.Table) -> pa.Array:
        """Tell for each shot whether all of its frames are blank."""
        _, frames = self._frames_in(shots, [])
        return _has_no_frame(len(shots), frames.filter(~pc.field("blank")))

    def _frames_in(self, shots: pa.Table, names: Sequence[str]) -> tuple[list[Shard], pa.Table]:
        """Return the shots' shards, and each shot's frames in order of time, with its `row`. Windows may overlap."""
        sources = self.catalogue.sources.get_many(pc.unique(shots["source_id"]).to_pylist())
        shards = self.catalogue.shards_of(sources.values())
        frames = self._read_frames([ShardRows(shard, np.arange(shard.frames)) for shard in shards], names)
        frames = frames.sort_by("frame_id")
        stored_ids = frames["frame_id"].to_numpy().astype(bytes)
        firsts = np.searchsorted(stored_ids, _frame_ids(shots["source_id"], shots["first_frame"]))
        stops = np.searchsorted(stored_ids, _frame_ids(shots["source_id"], shots["last_frame"]), side="right")
        rows = np.repeat(np.arange(len(shots)), stops - firsts)
        numbers_in_shot = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return shards, frames.take(firsts[rows] + numbers_in_shot).append_column("row", pa.array(rows))

    def _quality_columns(self, frames: pa.Table) -> dict[str, pa.Array]:
        """Return the frames' own values in the built-in columns. Their shots keep them, and so a still has none."""
        shots = stored_shots(self.catalogue, source_ids=pc.unique(frames["source_id"]).to_pylist(), with_looks=True)
        by_shot = shots["looks"].combine_chunks()
        looks = by_shot.flatten()
        ids = _frame_ids(shots["source_id"].take(pc.list_parent_indices(by_shot)), looks.field("time"))
        rows = pc.index_in(frames["frame_id"], pa.array(ids, pa.string()))
        return {name: looks.field(name).take(rows).cast(pa.float64()) for name in _OF_QUALITY}

    def _read_frames(self, chosen: Sequence[ShardRows], names: Sequence[str]) -> pa.Table:
        """Return `frame_id`, `source_id`, `shot_start`, `blank` and other columns of the frames table."""
        wanted = list(dict.fromkeys(["frame_id", "shot_start", "blank", *names]))
        row_groups = [tables.FRAMES.empty_table().select(wanted)]
        for shard, rows in chosen:
            row_groups += tables.read_rows(self.catalogue.folder, shard.file, wanted, rows)
        frames = pa.concat_tables(row_groups, promote_options="default").combine_chunks()
        return frames.append_column("source_id", tables.source_ids(frames))

    def _source_columns(self, source_ids: pa.ChunkedArray, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Return those of the named columns that come from the sources table, with a value for each id."""
        wanted = {name: _OF_SOURCES[name] for name in names if name in _OF_SOURCES}
        if not wanted:
            return {}
        schema = pa.schema([("source_id", pa.string()), *wanted.values()])
        pages = self.catalogue.sources.select(pc.unique(source_ids).to_pylist(), schema.names)
        sources = pa.concat_tables([schema.empty_table(), *pages], promote_options="default")
        rows = pc.index_in(source_ids, sources["source_id"])  # for each id, its row among those read
        return {name: sources[field].take(rows) for name, (field, _) in wanted.items()}

    def _computed_columns(
        self, frames: pa.Table, names: Sequence[str], shards: Sequence[Shard]
    ) -> dict[str, pa.ChunkedArray]:
        """Return users' columns for frames of those shards, with null where one has not been computed."""
        if not names:
            return {}
        values = column_values(self.catalogue, names, _serials_of(shards))
        rows = pc.index_in(frames["frame_id"], values["frame_id"])
        return {name: values[name].take(rows) for name in names}


def batches_of_shots(shots: pa.Table) -> Iterator[pa.Table]:
    """Yield the shots in runs whose frames' values fit in memory.

    A run has about `_BATCH_SECONDS` of footage, since about one frame is stored for each second.
    """
    seconds = np.cumsum(durations_of(shots).to_numpy() + 1)  # even the shortest shot has a frame
    run_starts = np.flatnonzero(np.diff(seconds // _BATCH_SECONDS)) + 1
    for rows in np.split(np.arange(len(shots)), run_starts):
        yield shots.take(rows)


def batches_of_frames(chosen: Iterable[ShardRows], most_frames: int = _BATCH_FRAMES) -> Iterator[list[ShardRows]]:
    """Yield the frames in runs whose values fit in memory. A shard is never divided."""
    return runs_of(chosen, lambda shard_rows: len(shard_rows.rows), most_frames)


def _frame_ids(source_ids: pa.ChunkedArray, times: pa.ChunkedArray) -> np.ndarray:
    return np.array(list(map(frame_id, source_ids.to_pylist(), times.to_pylist())), bytes)


def _serials_of(shards: Sequence[Shard]) -> list[int]:
    return sorted(serial for shard in shards for serial in range(*shard.span))


def _shot_columns(shots: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return the columns that come from the shots table itself, with `duration`."""
    return {name: durations_of(shots) if name == "duration" else shots[name] for name in OF_SHOTS}


def _rows_of_shots(frames: pa.Table, shots: pa.Table) -> pa.ChunkedArray:
    """Return for each frame the row of its shot, or null if that is not among the shots."""
    parts = parts_of(shots)
    return parts["row"].take(pc.index_in(_part_keys(frames), _part_keys(parts)))


def _part_keys(table: pa.Table) -> pa.ChunkedArray:
    """Return a text key for each row, which is equal for rows of the same `source_id` and `shot_start`."""
    return pc.binary_join_element_wise(table["source_id"], table["shot_start"].cast(pa.string()), " ")


def _has_no_frame(shot_count: int, frames: pa.Table) -> pa.Array:
    """Tell for each shot whether no frame has it as its `row`."""
    return pa.array(np.bincount(frames["row"].to_numpy(), minlength=shot_count) == 0)
