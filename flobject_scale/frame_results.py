"""Files of rows about frames, such as annotations, objects and shots; and choosing a frame of each shot."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.cluster.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, frame_id, serials_of, source_id_of
from flobject_scale.store.folder import File

KINDS = ("annotations", "objects")
_PLACE, _FRAMING = ("frame_id", "source", "time", "shot_start", "shot_end"), ("width", "height", "crop")
_FRAMES_A_TASK = 32
_FILE_BYTES = 16 * 2**20


class Frames(NamedTuple):
    """Some rows of one shard, in order."""

    shard: Shard
    rows: list[int]

    def in_tasks(self) -> Iterator["Frames"]:
        return (
            Frames(self.shard, self.rows[at : at + _FRAMES_A_TASK]) for at in range(0, len(self.rows), _FRAMES_A_TASK)
        )


def due_frames(work: Work, sources: Collection[Source], done: Iterable[File], *, every_frame: bool) -> list[Frames]:
    """Return the middle one of each shot's frames with motion, or all of its frames, unless the files have them."""
    ids, serials = pa.array([source.source_id for source in sources], pa.string()), serials_of(sources)
    parts = (tables.read_columns(work.folder, file, ["frame_id"]) for file in done if file.covers_any(serials))
    known, due = {key for part in parts for key in part.filter(tables.is_of(part, ids))[0].to_pylist()}, []
    for shard, table in work.catalogue.rows_of(sources, ["shot_start", "blank", "moving"]):
        shots = defaultdict(list)
        for shot, row in zip(tables.shots_of(table), table.to_pylist(), strict=True):
            if not row["blank"]:
                shots[shot].append(row)
        undone = (shot for shot in shots.values() if known.isdisjoint(row["frame_id"] for row in shot))
        best = ([row for row in shot if row["moving"]] or shot for shot in undone)
        chosen = (
            (row for shot in shots.values() for row in shot) if every_frame else (rows[len(rows) // 2] for rows in best)
        )
        if rows := sorted(row["row"] for row in chosen if row["frame_id"] not in known):
            due.append(Frames(shard, rows))
    return due


def result_files(work: Work, kinds: Iterable[str] = KINDS) -> list[File]:
    return [file for kind in kinds for file in work.state.of_kind(kind)]


def forget_results(work: Work, sources: Collection[Source], files: Iterable[File] | None = None) -> None:
    """Drop the sources' rows from some files, or from all."""
    ids, serials = pa.array([source.source_id for source in sources], pa.string()), serials_of(sources)
    for file in result_files(work) if files is None else files:
        if file.covers_any(serials) and (is_gone := tables.is_of(table := tables.read(work.folder, file), ids)).any():
            _replace(work, [file], table.filter(~is_gone))


def hand_on_results(work: Work, successors: Mapping[str, Source]) -> None:
    """Give results to the sources that were extracted again from the same bytes, for the frames that are the same."""
    earlier = work.catalogue.sources.get_many(successors)
    renewed = [old for key, old in earlier.items() if old.content == successors[key].content]
    if not (files := [file for file in result_files(work) if file.covers_any(serials_of(renewed))]):
        return
    heirs, serials = dict(_same_frames(work, renewed, successors)), serials_of(successors.values())
    for file in files:
        # A successor may have results already, from a twin that format 1 stored apart.
        alike = (each for each in work.state.of_kind(posixpath.dirname(file.path)) if each.covers_any(serials))
        done = {key for each in alike for key in tables.read_columns(work.folder, each, ["frame_id"])[0].to_pylist()}
        due = pa.array([key for key, place in heirs.items() if place["frame_id"] not in done], pa.string())
        table = tables.read(work.folder, file).filter(pc.field("frame_id").isin(due))
        if rows := [row | heirs[row["frame_id"]] for row in table.to_pylist()]:
            work.commit([_like(work, [file], pa.Table.from_pylist(rows, table.schema), (serials[0], serials[-1] + 1))])


def _same_frames(
    work: Work, sources: Sequence[Source], successors: Mapping[str, Source]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the id of each frame that a successor has at the same time and in the same framing, and its place there."""
    heirs = {source.source_id: successors[source.source_id] for source in sources}
    parts = work.catalogue.rows_of([*sources, *heirs.values()], [*_PLACE[1:], *_FRAMING])
    frames = {row["frame_id"]: row for _, table in parts for row in table.to_pylist()}
    for key, old in frames.items():
        heir = heirs.get(source_id_of(key))
        new = frames.get(frame_id(heir.source_id, old["time"])) if heir else None
        if new and all(old[name] == new[name] for name in _FRAMING):
            yield key, {name: new[name] for name in _PLACE}


def merge_results(work: Work, *kinds: str) -> None:
    alike = defaultdict(list)
    for file in sorted(result_files(work, kinds), key=lambda file: file.span or (0, 0)):
        alike[posixpath.dirname(file.path), file.recipe].append(file)
    for run in (run for files in alike.values() for run in runs_of(files, lambda file: file.size, _FILE_BYTES)):
        if len(run) > 1:
            _replace(work, run, pa.concat_tables(tables.read(work.folder, file) for file in run))


def _replace(work: Work, files: Sequence[File], table: pa.Table) -> None:
    spans = [file.span for file in files if file.span]
    span = (min(each[0] for each in spans), max(each[1] for each in spans)) if len(spans) == len(files) else None
    is_needed = len(table) or files[0].path.startswith("shots/")  # an empty one still says that its span is done
    work.commit([_like(work, files, table, span)] if is_needed else [], files)


def _like(work: Work, files: Sequence[File], table: pa.Table, span: tuple[int, int] | None) -> File:
    """Write rows as a file of the same place and recipe as these."""
    place, data = posixpath.dirname(files[0].path), tables.encoded(table, row_group=None)
    counts = {name: count for file in files for name, count in file.counts.items()} | {"rows": len(table)}
    return work.outbox.put(place, "parquet", data, recipe=files[0].recipe, span=span, counts=counts)
