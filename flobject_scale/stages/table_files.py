"""Upkeep of the files of any derived table: writing, deleting rows, and merging."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.stages.coverage import Coverage, Covered, Span, coverage_of, with_coverage
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File, Outbox

_FILE_BYTES = 4 * 2**20  # of a merged file, which a lookup reads and a removal rewrites
_SMALL_BYTES = _FILE_BYTES // 4
_MOST_SMALL_FILES = 16


def put_rows(
    outbox: Outbox,
    place: str,
    rows: pa.Table,
    recipe: str,
    span: Span | None,
    counts: Mapping[str, int] = {},
    notes: Mapping[str, Any] = {},
) -> File:
    """Write rows as a file of one row group, for the caller to commit."""
    data = tables.encoded(rows, row_group=None)
    counts = {**counts, "rows": len(rows)}
    return outbox.put(place, "parquet", data, recipe=recipe, span=span, counts=counts, notes=notes)


def put_successor(outbox: Outbox, file: File, rows: pa.Table) -> File:
    """Write other rows as a file that is otherwise like this one."""
    return put_rows(outbox, posixpath.dirname(file.path), rows, file.recipe, file.span, file.counts, file.notes)


def is_of_sources(sources: Collection[Source]) -> pc.Expression:
    """Return the condition that a row's `frame_id` is of one of the sources."""
    source_ids = pa.array([source.source_id for source in sources], pa.string())
    return pc.utf8_slice_codeunits(pc.field("frame_id"), 0, tables.ID_LENGTH).isin(source_ids)


def delete_source_rows(work: Work, sources: Collection[Source], *, place: str, due_again: bool = False) -> None:
    """Delete the sources' rows from the files below a folder."""
    serials = serials_of(sources)
    files = [file for file in work.state.of_kind(place) if file.covers_any(serials)]
    delete_rows(work, files, is_of_sources(sources), due_again=due_again)


def delete_rows(work: Work, files: Iterable[File], condition: pc.Expression, *, due_again: bool) -> None:
    """Delete some rows. With `due_again`, their frames are due again; otherwise those are leaving the store."""
    changed = []
    for file in files:
        rows = tables.read(work.folder, file)
        kept = rows.filter(~condition)
        if len(kept) < len(rows):
            is_needed = len(kept) or (coverage_of(file) and not due_again)  # an empty one still says what is complete
            work.commit([put_successor(work.outbox, file, kept)] if is_needed else [], [file])
            changed.append(file)
    if due_again:
        reopen(work, changed)


def reopen(work: Work, lost: Sequence[File]) -> None:
    """Record that a table is no longer complete for the spans of these files, which have lost rows or are gone."""
    reopened = {
        other.path: with_coverage(other, Coverage.SOME, other.span)
        for file in lost
        for other in work.state.of_kind(posixpath.dirname(file.path))
        if coverage_of(other) and other.recipe == file.recipe and (not file.span or other.overlaps(*file.span))
    }
    if reopened:
        work.commit(reopened.values())


def merge_small_files(work: Work, place: str) -> None:
    """Merge a folder's small files once there are many. Doing so every time would rewrite rows over and over."""
    small = [file for file in work.state.of_kind(place) if file.size < _SMALL_BYTES]
    if len(small) > _MOST_SMALL_FILES:
        merge_files(work, place=place, among=small)


def merge_files(work: Work, *, place: str, among: Sequence[File] | None = None) -> None:
    """Merge neighbouring files that have one folder, recipe and coverage."""
    every = work.state.of_kind(place)
    by_table = defaultdict[tuple[str, str], list[File]](list)
    for file in every if among is None else among:
        by_table[posixpath.dirname(file.path), file.recipe].append(file)
    runs = []
    for (folder, recipe), files in by_table.items():
        table = [file for file in every if file.recipe == recipe and file.path.startswith(f"{folder}/")]
        for alike in _by_coverage(files, table):
            runs += [run for run in runs_of(alike, lambda file: file.size, _FILE_BYTES) if len(run) > 1]
    for run, merged in work.pool.map(partial(_merged, work.outbox), runs) if runs else ():
        work.commit([merged], run)


def _by_coverage(files: Sequence[File], table: Sequence[File]) -> list[list[File]]:
    """Divide some of a table's files into groups that can be merged, and note each group's coverage on its files.

    A merged file claims its coverage from its first serial to its last, so a group must not span an incomplete gap.
    """
    complete = {level: Covered(table, level) for level in (Coverage.EVERY_FRAME, Coverage.EVERY_SHOT)}
    groups = defaultdict[tuple[Coverage, bool], list[list[File]]](lambda: [[]])
    for file in sorted(files, key=lambda file: file.span or (0, 0)):
        level = next((level for level, spans in complete.items() if file.span and file.span in spans), Coverage.SOME)
        alike = groups[level, file.span is None]
        if level and alike[-1] and _hull([alike[-1][0], file]) not in complete[level]:
            alike.append([])
        alike[-1].append(with_coverage(file, level, file.span))
    return [group for alike in groups.values() for group in alike]


def _hull(files: Sequence[File]) -> Span:
    """Return the smallest span that contains those of the files."""
    spans = [file.span for file in files if file.span]
    return min(start for start, _ in spans), max(stop for _, stop in spans)


def _merged(outbox: Outbox, files: list[File]) -> tuple[list[File], File]:
    """Write the files' rows as one file. Return the old files, and the new one."""
    rows = pa.concat_tables([tables.read(outbox.folder, file) for file in files], promote_options="default")
    counts = {name: count for file in files for name, count in file.counts.items()}
    notes = {name: note for file in files for name, note in file.notes.items()}
    like = files[0].model_copy(update={"span": files[0].span and _hull(files), "counts": counts, "notes": notes})
    return files, put_successor(outbox, like, rows)
