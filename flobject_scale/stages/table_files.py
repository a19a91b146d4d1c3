"""Upkeep of the files of any derived table: writing, deleting rows, and merging."""

import posixpath
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.stages.coverage import Coverage, Covered, FilesBySerial, Span, coverage_of, with_coverage
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File, Folder, Outbox

_FILE_BYTES = 4 * 2**20  # of a merged file, which a lookup reads and a removal rewrites
_SMALL_BYTES = _FILE_BYTES // 4
_MOST_SMALL_FILES = 16
_LEAST_BYTES = _FILE_BYTES // 256  # that a file counts as, since each costs a request
_ROWS_A_GROUP = {"shots": 4096}  # they are looked up by source. Other tables' files are read whole, in one request

Successors = dict[File, File | None]  # what takes each file's place, if anything does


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


def is_of_sources(source_ids: pa.Array) -> pc.Expression:
    """Return the condition that a row's `frame_id` is of one of the sources."""
    return pc.utf8_slice_codeunits(pc.field("frame_id"), 0, tables.ID_LENGTH).isin(source_ids)


def delete_source_rows(work: Work, sources: Collection[Source], *, place: str, due_again: bool = False) -> None:
    """Delete the sources' rows from the derived tables in the store's folder `place`, such as "annotations".

    With `due_again`, the tables are marked as incomplete there, so that the rows will be computed again.
    """
    serials = serials_of(sources)
    files = [file for file in work.state.of_kind(place) if file.covers_any(serials)]
    source_ids = pa.array([source.source_id for source in sources], pa.string())
    delete_rows(work, files, is_of_sources(source_ids), due_again=due_again)


def delete_rows(work: Work, files: Iterable[File], condition: pc.Expression, *, due_again: bool) -> None:
    """Have the workers rewrite some files of a derived table without the rows that meet a condition, and commit that.

    Set `due_again` if the rows' frames stay in the store: the table is then marked as incomplete there, so that the
    rows will be computed again. Without it, the table still counts as complete.
    """
    if not (files := list(files)):
        return
    successors = _changed(work.pool.map(partial(_without_rows, work.outbox, condition, due_again), files))
    with work.writer.transaction():
        if successors:
            work.commit(filter(None, successors.values()), drop=successors)
        if due_again:
            reopen(work, list(successors))


def without_replaced_rows(work: Work, new_by_old: Mapping[File, list[File]], *, by_source: bool) -> Successors:
    """Have the workers rewrite old files without the frames, or the sources, that some new files have rows for.

    Returns the successors of those that have changed, for the caller to commit.
    """
    if not new_by_old:
        return {}
    return _changed(work.pool.map(partial(_without_replaced, work.outbox, by_source), new_by_old.items()))


def _changed(rewritten: Iterable[tuple[File, File | None]]) -> Successors:
    """Return the successors of those files that are not their own."""
    return {old: new for old, new in rewritten if new != old}


def _without_replaced(outbox: Outbox, by_source: bool, task: tuple[File, list[File]]) -> tuple[File, File | None]:
    old, new_files = task
    new = read_files(outbox.folder, new_files, ["frame_id"])
    if by_source:
        condition = is_of_sources(pc.unique(tables.source_ids(new)))
    else:
        condition = pc.field("frame_id").isin(pc.unique(new["frame_id"]))
    return _without_rows(outbox, condition, old.recipe != new_files[0].recipe, old)


def _without_rows(outbox: Outbox, condition: pc.Expression, due_again: bool, file: File) -> tuple[File, File | None]:
    """Return a file with what is to take its place: itself, a copy without the rows that meet a condition, or None."""
    rows = tables.read(outbox.folder, file)
    kept = rows.filter(~condition)
    if len(kept) == len(rows):
        return file, file
    # Even a file with no rows left is needed if its note says that the table is complete for its span.
    keeps_coverage = coverage_of(file) > Coverage.SOME and not due_again
    return file, put_successor(outbox, file, kept) if len(kept) or keeps_coverage else None


def reopen(work: Work, lost: Sequence[File]) -> None:
    """Record that a table is no longer complete for the spans of these files, which have lost rows or are gone."""
    reopened = []
    for (folder, recipe), files in _by_table(lost).items():
        lost_files = FilesBySerial(files)
        for other in work.state.of_kind(folder):
            says_complete = other.recipe == recipe and coverage_of(other) > Coverage.SOME
            if says_complete and (not other.span or lost_files.overlapping(*other.span)):
                reopened.append(with_coverage(other, Coverage.SOME, other.span))
    if reopened:
        work.commit(reopened)


def _by_table(files: Iterable[File]) -> dict[tuple[str, str], list[File]]:
    """Return files by their folder and recipe."""
    by_table = defaultdict[tuple[str, str], list[File]](list)
    for file in files:
        by_table[file.path.rpartition("/")[0], file.recipe].append(file)
    return by_table


def merge_small_files(work: Work, place: str, before: int | None = None) -> None:
    """Merge a folder's small files once there are many. With `before`, only files about earlier serials count."""
    files = work.state.of_kind(place)
    if before is not None:
        files = [file for file in files if file.span and file.span[1] <= before]
    if small := _worth_merging(files):
        merge_files(work, place=place, among=small)


def rewriting_batches(work: Work, place: str, files: Sequence[File]) -> list[list[File]]:
    """Divide files that may have to be written again into tasks, so that the same write merges the small ones."""
    small = _worth_merging(files)
    return [*_merging_batches(work, place, small), *([file] for file in set(files) - set(small))]


def _worth_merging(files: Iterable[File]) -> list[File]:
    """Return the small files, if there are many. Merging a few every time would rewrite rows over and over."""
    small = [file for file in files if file.size < _SMALL_BYTES]
    return small if len(small) > _MOST_SMALL_FILES else []


def reading_batches(files: Iterable[File]) -> list[list[File]]:
    """Divide files into tasks that read them."""
    return list(runs_of(files, _weight, _FILE_BYTES))


def _weight(file: File) -> int:
    return max(file.size, _LEAST_BYTES)


def merge_files(work: Work, *, place: str, among: Sequence[File] | None = None) -> None:
    """Merge the files of the derived tables below the folder `place`, or only those `among` them, and commit that.

    Files are merged only with neighbours of the same subfolder, recipe and coverage, and up to a few megabytes.
    """
    if batches := [batch for batch in _merging_batches(work, place, among) if len(batch) > 1]:
        for wave in work.pool.waves(partial(_merged, work.outbox), deque(batches)):
            work.commit([merged for _, merged in wave], drop=[file for batch, _ in wave for file in batch])


def _merging_batches(work: Work, place: str, among: Sequence[File] | None = None) -> Iterator[list[File]]:
    """Divide the files below a folder, or only those `among` them, into batches that can each become one file."""
    all_files = work.state.of_kind(place)
    table_files = _by_table(all_files)
    for table, files in _by_table(all_files if among is None else among).items():
        for group in _mergeable_groups(files, table_files[table]):
            yield from runs_of(group, _weight, _FILE_BYTES)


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
    """Write the files' rows as one file. Return the old files, and the new one."""
    return files, put_merged(outbox, files, read_files(outbox.folder, files))


def read_files(folder: Folder, files: Sequence[File], columns: list[str] | None = None) -> pa.Table:
    """Read some files of one table. A column that only some of them have is null for the others."""
    parts = folder.map_reads(partial(tables.read, folder, columns=columns), files)
    return pa.concat_tables(parts, promote_options="default")


def put_merged(outbox: Outbox, files: Sequence[File], rows: pa.Table) -> File:
    """Write `rows` as the one file that replaces a batch of files, with the sums of its counts."""
    counts = Counter[str]()
    for file in files:
        counts.update(file.counts)
    notes = {name: note for file in files for name, note in file.notes.items()}
    span = _hull(files) if files[0].span else None  # either all of them have a span, or none has
    return put_successor(outbox, files[0].model_copy(update={"span": span, "counts": counts, "notes": notes}), rows)
