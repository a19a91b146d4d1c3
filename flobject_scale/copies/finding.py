"""The batch stage that links each new piece of a source to the corpus, and brings the table of pairs up to date."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.work import Work, runs_of, timed
from flobject_scale.copies.comparing import compare_copies
from flobject_scale.copies.evidence import Evidence, remembered_preference
from flobject_scale.copies.footage import COLUMNS
from flobject_scale.copies.linking import TRIES, links_of
from flobject_scale.copies.pairs import update_pairs
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.frame_results import merge_results
from flobject_scale.search.searcher import searcher_for_tasks
from flobject_scale.settings import Settings
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import LINKS, RECIPE, links_in
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Outbox

_FRAMES_A_TASK = 400
_SECONDS_A_FRAME = 0.005  # roughly, to judge whether workers are worth starting

Row = dict[str, Any]


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    shard: Shard
    pieces: list[tuple[Source, int]]


@timed("duplicates")
def find_duplicates(work: Work, prefer: Sequence[str] | None = None) -> None:
    """Compare what is new with all the rest. Of equal copies, those in `prefer` are kept; by default as last time."""
    prefer = remembered_preference(work.catalogue) if prefer is None else prefer
    files = (file for kind in ("links", "comparisons") for file in work.state.of_kind(kind))
    if outdated := [file for file in files if file.recipe != RECIPE]:
        work.commit(drop=outdated)
    _link_pieces(work)
    evidence = Evidence.read(work.catalogue, prefer, work.settings.source)
    compare_copies(work, evidence)
    update_pairs(work, evidence, prefer)


def _link_pieces(work: Work) -> None:
    whole, lacking = _compared(work.catalogue)
    by_serial = defaultdict(list)
    for source in work.catalogue.sources.rows():
        for receipt in source.receipts:
            if not receipt.usable or (key := (source.source_id, receipt.piece)) in whole:
                continue
            if key not in lacking or work.catalogue.unchanged_file(source, work.settings.source):
                by_serial[receipt.serial].append((source, receipt))
    queue, frames = deque[_Task](), sum(receipt.frames for due in by_serial.values() for _, receipt in due)
    for shard in work.catalogue.shards_at(by_serial):
        due = [each for serial in range(*shard.span) for each in by_serial.get(serial, ())]
        for run in runs_of(due, lambda each: each[1].frames + TRIES, _FRAMES_A_TASK):
            queue.append(_Task(work.outbox, work.settings, shard, [(source, receipt.piece) for source, receipt in run]))
    if queue:
        work.pool.expect(frames * _SECONDS_A_FRAME)
        with work.progress.task("duplicates", frames, "frames") as advance:
            for wave in work.pool.waves(_compare, queue):
                work.commit([file for file, _ in wave])
                advance(sum(count for _, count in wave))
        merge_results(work, "links")
        _, lacking = _compared(work.catalogue)
    if count := len({source_id for source_id, _ in lacking}):
        work.progress.note(
            f"sources that could not be read: {count:,}; some of their copies are found only when they can"
        )


def _compared(catalogue: Catalogue) -> tuple[set[tuple[str, int]], set[tuple[str, int]]]:
    """Return the pieces that have been compared in full, and those that lacked their video."""
    pieces = defaultdict[bool, set[tuple[str, int]]](set)
    for table in links_in(catalogue, ["a_id", "piece", "lacked_video"]):
        for source_id, piece, has_lacked in zip(*table.drop_null().to_pydict().values(), strict=True):
            pieces[has_lacked].add((source_id, piece))
    return pieces[False], pieces[True] - pieces[False]


def _compare(task: _Task) -> tuple[File, int]:
    """Return the file of some pieces' links, and how many frames they have."""
    folder, wanted = task.outbox.folder, {(source.source_id, piece): source for source, piece in task.pieces}
    searcher = searcher_for_tasks(folder, task.outbox.claim, task.settings)
    encoder, _ = searcher.opened(searcher.default_by)
    sources = {source.source_id: source for source, _ in task.pieces}

    def piece_of(row: Row) -> tuple[str, int]:
        source = sources.get(key := source_id_of(row["frame_id"]))
        return key, source.piece_at(row["time"]) if source else -1

    places = tables.read_columns(folder, task.shard.file, ["frame_id", "time"]).to_pylist()
    numbers = np.array([number for number, row in enumerate(places) if piece_of(row) in wanted])
    groups = zip(
        tables.read_rows(folder, task.shard.file, ["frame_id", "blank", *COLUMNS], numbers),
        stored_arrays(folder, task.shard, encoder, numbers),
        strict=True,
    )
    rows = (
        row | {"vector": vector}
        for table, arrays in groups
        for row, vector in zip(table.to_pylist(), encoder.vectors(arrays), strict=True)
    )
    links, unseen = list[Row](), set(wanted)
    for (key, piece), own in groupby(rows, piece_of):
        links += (link | {"a_id": key, "piece": piece} for link in links_of(searcher, sources[key], list(own)))
        unseen.discard((key, piece))
    links += ({"a_id": key, "piece": piece, "lacked_video": False} for key, piece in sorted(unseen))
    data = tables.encoded(pa.Table.from_pylist(links, LINKS), row_group=None)
    return task.outbox.put("links", "parquet", data, recipe=RECIPE, counts={"rows": len(links)}), len(numbers)
