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

_PLACE = ("frame_id", "source", "time", "shot_start", "shot_end")
_FRAMING = ("width", "height", "crop")


def hand_on_rows(work: Work, successors: Mapping[str, Source], table_folder: TableFolder) -> None:
    """Copy a table's rows from re-extracted sources to the identical frames of their new versions.

    `successors` maps each old source's id to its new version.
    """
    earlier = work.catalogue.sources.get_many(successors)
    renewed = [old for key, old in earlier.items() if old.content == successors[key].content]
    old_serials = serials_of(renewed)
    files = [file for file in work.state.of_kind(table_folder.place) if file.covers_any(old_serials)]
    if not files:
        return
    compared = (*_FRAMING, "content_hash") if table_folder.needs_same_pixels else _FRAMING
    new_places = dict(_same_frames(work, renewed, successors, compared))
    serials = serials_of(successors.values())
    for file in files:
        folder = posixpath.dirname(file.path)
        done = _frames_done(work, folder, serials)  # a successor may have been a twin, with rows of its own
        due = pa.array([key for key, new in new_places.items() if new["frame_id"] not in done], pa.string())
        table = tables.read(work.folder, file).filter(pc.field("frame_id").isin(due))
        if len(table):
            rows = pa.Table.from_pylist([row | new_places[row["frame_id"]] for row in table.to_pylist()], table.schema)
            span = serials[0], serials[-1] + 1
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
    heirs = {source.source_id: successors[source.source_id] for source in sources}
    parts = work.catalogue.rows_of([*sources, *heirs.values()], [*_PLACE[1:], *compared])
    frames = {row["frame_id"]: row for _, table in parts for row in table.to_pylist()}
    for key, old in frames.items():
        heir = heirs.get(source_id_of(key))
        new = frames.get(frame_id(heir.source_id, old["time"])) if heir else None
        if new and all(old[name] == new[name] for name in compared):
            yield key, {name: new[name] for name in _PLACE}
