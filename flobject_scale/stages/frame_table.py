"""Derived tables with rows about single frames, such as annotations, objects and users' columns."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.media import jpeg
from flobject_scale.stages.columns import Frames
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, Row, ShardRequest
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, source_id_of
from flobject_scale.store.event_frames import EVENT_COLUMNS, with_event_frames
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State


class FrameTable(DerivedTable):
    """Its schema has `frame_id`, and each frame that is done has one row at least. Blank frames are left out."""

    reads: Sequence[str]  # the columns of the frames table that it needs

    @abstractmethod
    def rows_for(self, context: Context, frames: pa.Table) -> Iterable[Row]:
        """Return the rows for a batch of frames, which has the columns that it `reads`."""

    def left_out(self, context: Context) -> Collection[str]:
        """Return the ids of the sources that it is not for."""
        return ()

    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return the row numbers of a shard's frames that are wanted, and have no current rows.

        Either every frame is wanted, or a few for each shot. In the second case, a shot whose frames have rows already,
        current or outdated, wants those same frames. Any other wants one for each event, or else its middle one.
        """
        columns = ["frame_id", "shot_start", "blank", *EVENT_COLUMNS]
        frames = tables.read_columns(context.folder, request.shard.file, columns)
        done = _frames_in(context.folder, request.current, frames["frame_id"])
        outdated = _frames_in(context.folder, request.outdated, frames["frame_id"])
        left_out = self.left_out(context)

        shots = defaultdict[tuple[str, float | None], list[Row]](list)
        for number, frame in enumerate(frames.to_pylist()):
            source_id = source_id_of(frame["frame_id"])
            is_asked_for = request.source_ids is None or source_id in request.source_ids
            if is_asked_for and source_id not in left_out and not frame["blank"]:
                shots[source_id, frame["shot_start"]].append(frame | {"number": number})

        groups = []
        for shot in shots.values():
            if request.coverage == Coverage.EVERY_FRAME:
                groups += [[frame["number"]] for frame in shot if frame["frame_id"] not in done]
                continue
            with_rows = [frame for frame in shot if frame["frame_id"] in outdated or frame["frame_id"] in done]
            typical = [shot[position] for position in with_event_frames(shot, chosen=[]) or [len(shot) // 2]]
            # They are one group, since a shot with any rows counts as done.
            groups.append([frame["number"] for frame in with_rows or typical if frame["frame_id"] not in done])
        return Choice(sorted(filter(None, groups)))

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        batches = tables.read_rows(context.folder, shard.file, self.reads, rows)
        results = [row for frames in batches for row in self.rows_for(context, frames)]
        return Result(tables.table_of(results, self.schema))

    def replaceable(self, state: State) -> list[File]:
        return [file for file in self.files(state) if not self.is_current(file)]


def decoded_frames(rows: Sequence[Row]) -> Frames:
    """Decode rows of the frames table into the batch that a column's function is given."""
    paths = [row.get("camera_path") for row in rows]  # an older extractor's files lack the column
    return Frames(
        images=[jpeg.decode(row["image"]) for row in rows],
        frame_ids=[row["frame_id"] for row in rows],
        sources=[row["source"] for row in rows],
        times=[row["time"] for row in rows],
        camera_paths=[None if path is None else np.reshape(path, (-1, 4)) for path in paths],
    )


def _frames_in(folder: Folder, files: Iterable[File], frame_ids: pa.ChunkedArray) -> set[str]:
    """Return those of the frame ids that the files have rows for."""
    with_rows = set[str]()
    for file in files:
        stored = tables.read_columns(folder, file, ["frame_id"])["frame_id"]
        with_rows.update(stored.filter(pc.is_in(stored, frame_ids.combine_chunks())).to_pylist())
    return with_rows
