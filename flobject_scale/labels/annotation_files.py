"""The files of what `annotate` found."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from flobject_scale.cluster.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File

_FILE_BYTES = 16 * 2**20


def annotated_frames(work: Work, sources: Collection[Source], files: Iterable[File]) -> set[str]:
    """Return the ids of the sources' frames that some files have."""
    ids, serials = pa.array([source.source_id for source in sources], pa.string()), serials_of(sources)
    parts = (tables.read(work.folder, file, ["frame_id"]) for file in files if file.covers_any(serials))
    return {frame for part in parts for frame in part.filter(tables.is_of(part, ids))[0].to_pylist()}


def forget_annotations(work: Work, sources: Collection[Source], files: Iterable[File] | None = None) -> None:
    """Drop the sources' rows from some files, or from all."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    serials = serials_of(sources)
    for file in work.state.of_kind("annotations") if files is None else files:
        if file.covers_any(serials) and (is_gone := tables.is_of(table := tables.read(work.folder, file), ids)).any():
            _replace(work, [file], table.filter(~is_gone))


def merge_annotations(work: Work) -> None:
    alike = defaultdict(list)
    for file in sorted(work.state.of_kind("annotations"), key=lambda file: file.span or (0, 0)):
        alike[posixpath.dirname(file.path), file.recipe].append(file)
    for run in (run for files in alike.values() for run in runs_of(files, lambda file: file.size, _FILE_BYTES)):
        if len(run) > 1:
            _replace(work, run, pa.concat_tables(tables.read(work.folder, file) for file in run))


def _replace(work: Work, files: Sequence[File], table: pa.Table) -> None:
    spans, new = [file.span for file in files if file.span], []
    span = (min(each[0] for each in spans), max(each[1] for each in spans)) if len(spans) == len(files) else None
    if len(table):
        place, data = posixpath.dirname(files[0].path), tables.encoded(table, row_group=None)
        new = [work.outbox.put(place, "parquet", data, recipe=files[0].recipe, span=span, counts={"rows": len(table)})]
    work.commit(new, files)
