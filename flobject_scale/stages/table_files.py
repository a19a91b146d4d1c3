"""Upkeep of the files of any derived table: writing, deleting rows, and merging."""

import posixpath
from collections import Counter, defaultdict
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
_ROWS_A_GROUP = {"shots": 4096}  # they are looked up by source. Other tables' files are read whole, in one request


def put_rows(
    outbox: Outbox,
    place: str,
    rows: pa.Table,
    recipe: str,
    span: Span | None,
    counts: Mapping[str, int] = {},
    notes: Mapping[str, Any] = {},
) -> File:
    """Write rows as a file, for the caller to commit."""
    data = tables.encoded(rows, row_group=_ROWS_A_GROUP.get(place))
    counts = {**counts, "rows": len(rows)}
    return outbox.put(place, "parquet", data, recipe=recipe, span=span, counts=counts, notes=notes)


def put_successor(outbox: Outbox, file: File, rows: pa.Table) -> File:
    """Write `rows` as a new file with the folder, recipe, span and notes of `file`, which it is to replace."""
    return put_rows(outbox, posixpath.dirname(file.path), rows, file.recipe, file.span, file.counts, file.notes)


def is_of_sources(sources: Collection[Source]) -> pc.Expression:
    """Return the condition that a row's `frame_id` is of one of the sources."""
    source_ids = pa.array([source.source_id for source in sources], pa.string())
    return pc.utf8_slice_codeunits(pc.field("frame_id"), 0, tables.ID_LENGTH).isin(source_ids)


def delete_source_rows(work: Work, sources: Collection[Source], *, place: str, due_again: bool = False) -> None:
    """Delete the sources' rows from the derived tables in the store's folder `place`, such as "annotations".

    With `due_again`, the tables are marked as incomplete there, so that the rows will be computed again.
    """
    serials = serials_of(sources)
    files = [file for file in work.state.of_kind(place) if file.covers_any(serials)]
    delete_rows(work, files, is_of_sources(sources), due_again=due_again)


def delete_rows(work: Work, files: Iterable[File], condition: pc.Expression, *, due_again: bool) -> None:
    """Rewrite some files of a derived table without the rows that meet a condition, and commit each.

    Set `due_again` if the rows' frames stay in the store: the table is then marked as incomplete there, so that the
    rows will be computed again. Without it, the table still counts as complete.
    """
    changed = []
    for file in files:
        rows = tables.read(work.folder, file)
        kept = rows.filter(~condition)
        if len(kept) < len(rows):
            # Even a file with no rows left is needed if its note says that the table is complete for its span.
            keeps_coverage = coverage_of(file) > Coverage.SOME and not due_again
            successors = [put_successor(work.outbox, file, kept)] if len(kept) or keeps_coverage else []
            work.commit(add=successors, drop=[file])
            changed.append(file)
    if due_again:
        reopen(work, changed)


def reopen(work: Work, lost: Sequence[File]) -> None:
    """Record that a table is no longer complete for the spans of these files, which have lost rows or are gone."""
    reopened = {}
    for file in lost:
        for other in work.state.of_kind(posixpath.dirname(file.path)):
            says_complete = coverage_of(other) > Coverage.SOME
            overlaps = not file.span or other.overlaps(*file.span)  # a file with no span may be about any shard
            if says_complete and overlaps and other.recipe == file.recipe:
                reopened[other.path] = with_coverage(other, Coverage.SOME, other.span)
    if reopened:
        work.commit(reopened.values())


def merge_small_files(work: Work, place: str) -> None:
    """Merge a folder's small files once there are many. Doing so every time would rewrite rows over and over."""
    small = [file for file in work.state.of_kind(place) if file.size < _SMALL_BYTES]
    if len(small) > _MOST_SMALL_FILES:
        merge_files(work, place=place, among=small)


def merge_files(work: Work, *, place: str, among: Sequence[File] | None = None) -> None:
    """Merge the files of the derived tables below the folder `place`, or only those `among` them, and commit that.

    Files are merged only with neighbours of the same subfolder, recipe and coverage, and up to a few megabytes.
    """
    all_files = work.state.of_kind(place)
    by_table = defaultdict[tuple[str, str], list[File]](list)
    for file in all_files if among is None else among:
        by_table[posixpath.dirname(file.path), file.recipe].append(file)
    batches = []
    for (folder, recipe), files in by_table.items():
        table_files = [file for file in all_files if file.recipe == recipe and file.path.startswith(f"{folder}/")]
        for group in _mergeable_groups(files, table_files):
            batches += [batch for batch in runs_of(group, lambda file: file.size, _FILE_BYTES) if len(batch) > 1]
    if batches:
        for batch, merged in work.pool.map(partial(_merged, work.outbox), batches):
            work.commit(add=[merged], drop=batch)


def _mergeable_groups(files: Sequence[File], table_files: Sequence[File]) -> list[list[File]]:
    """Divide `files`, which are some of the `table_files`, into groups that can each be merged into one file.

    Each file is returned with the best coverage that the whole table has for its span, and a group has one coverage.
    A merged file says that it is complete from its first serial to its last, so a group ends at an incomplete gap.
    """
    complete = {level: Covered(table_files, level) for level in (Coverage.EVERY_FRAME, Coverage.EVERY_SHOT)}
    groups_by_level = defaultdict[tuple[Coverage, bool], list[list[File]]](lambda: [[]])
    for file in sorted(files, key=lambda file: file.span or (0, 0)):
        level = next((level for level, spans in complete.items() if file.span and file.span in spans), Coverage.SOME)
        groups = groups_by_level[level, file.span is None]  # files with no span are merged only with each other
        if level > Coverage.SOME and groups[-1]:
            merged_span = _hull([groups[-1][0], file])
            if merged_span not in complete[level]:
                groups.append([])
        groups[-1].append(with_coverage(file, level, file.span))
    return [group for groups in groups_by_level.values() for group in groups]


def _hull(files: Sequence[File]) -> Span:
    """Return the smallest span that contains those of the files."""
    spans = [file.span for file in files if file.span]
    return min(start for start, _ in spans), max(stop for _, stop in spans)


def _merged(outbox: Outbox, files: list[File]) -> tuple[list[File], File]:
    """Write the files' rows as one file, with their counts summed. Return the old files, and the new one."""
    rows = pa.concat_tables([tables.read(outbox.folder, file) for file in files], promote_options="default")
    counts = Counter[str]()
    for file in files:
        counts.update(file.counts)
    notes = {name: note for file in files for name, note in file.notes.items()}
    span = _hull(files) if files[0].span else None  # either all of them have a span, or none has
    template = files[0].model_copy(update={"span": span, "counts": counts, "notes": notes})
    return files, put_successor(outbox, template, rows)
