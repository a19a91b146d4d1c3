"""Keeping the rows about frames when their source is extracted again from the same bytes."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.stages.coverage import Coverage, with_coverage
from flobject_scale.stages.table import Row
from flobject_scale.stages.table_files import put_rows
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.entries import Source, frame_id, serials_of, source_id_of
from flobject_scale.store.layout import TableFolder

_LOCATION = ("frame_id", "source", "time", "shot_start", "shot_end")
_FRAMING = ("width", "height", "crop")


def hand_on_rows(work: Work, successors: Mapping[str, Source], table_folder: TableFolder) -> None:
    """Copy a table's rows from re-extracted sources to the identical frames of their new versions.

    `successors` maps each old source's id to its new version. The copied rows get the new frames' ids and times.
    They are marked as incomplete, since the new version may have further frames.
    """
    old_sources = work.catalogue.sources.get_many(successors)
    same_content = [old for key, old in old_sources.items() if old.content == successors[key].content]
    old_serials = serials_of(same_content)
    files = [file for file in work.state.of_kind(table_folder.place) if file.covers_any(old_serials)]
    if not files:
        return
    compared = (*_FRAMING, "content_hash") if table_folder.needs_same_pixels else _FRAMING
    new_locations = dict(_same_frames(work, same_content, successors, compared))
    new_serials = serials_of(successors.values())
    for file in files:
        folder = posixpath.dirname(file.path)
        done = _frames_done(work, folder, new_serials)  # a successor that was stored before may have rows already
        ids_to_copy = [old_id for old_id, new in new_locations.items() if new["frame_id"] not in done]
        table = tables.read(work.folder, file).filter(pc.field("frame_id").isin(pa.array(ids_to_copy, pa.string())))
        if len(table):
            moved_rows = [row | new_locations[row["frame_id"]] for row in table.to_pylist()]
            rows = pa.Table.from_pylist(moved_rows, table.schema)
            span = new_serials[0], new_serials[-1] + 1
            copy = put_rows(work.outbox, folder, rows, file.recipe, span, file.counts, file.notes)
            work.commit([with_coverage(copy, Coverage.SOME, span)])


def _frames_done(work: Work, folder: str, serials: Sequence[int]) -> set[str]:
    """Return the ids of the frames that a table's files for these shards have rows for."""
    files = (file for file in work.state.of_kind(folder) if file.covers_any(serials))
    return {key for file in files for key in tables.read_columns(work.folder, file, ["frame_id"])[0].to_pylist()}


def _same_frames(
    work: Work, sources: Sequence[Source], successors: Mapping[str, Source], compared: Sequence[str]
) -> Iterator[tuple[str, Row]]:
    """Yield each old frame's id with the new frame's id, name and times, if the `compared` columns are equal."""
    successor_of = {source.source_id: successors[source.source_id] for source in sources}
    columns = [*_LOCATION[1:], *compared]  # `frame_id` comes anyway
    shard_tables = work.catalogue.rows_of([*sources, *successor_of.values()], columns)
    frames = {row["frame_id"]: row for _, table in shard_tables for row in table.to_pylist()}  # both old and new
    for old_id, old in frames.items():
        successor = successor_of.get(source_id_of(old_id))
        new = frames.get(frame_id(successor.source_id, old["time"])) if successor else None
        if new and all(old[column] == new[column] for column in compared):
            yield old_id, {column: new[column] for column in _LOCATION}
