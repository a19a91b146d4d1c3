"""Fewer, larger files with the same rows."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from flobject_scale.cluster.work import Work, timed
from flobject_scale.ingest.extract_task import SHARD_BYTES
from flobject_scale.search.indexing import refresh_indexes
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.ledger import Receipt, put_frames


@dataclass(frozen=True)
class Compacted:
    files_before: int
    files_after: int


class _Merge(NamedTuple):
    outbox: Outbox
    frames: list[File]
    features: list[File]
    receipts: list[Receipt]


@timed("compact")
def compact(work: Work) -> Compacted:
    """Every frames shard must have current features. Readers see the store before or after, and nothing between."""
    before, features = len(work.state.files), work.features_by_shard()
    receipts = defaultdict(list)
    for receipt in work.ledger.receipts():
        receipts[receipt.shard].append(receipt)
    if groups := list(_groups(work.state.of_kind("frames"))):
        merges = [
            _Merge(
                work.writer.outbox,
                group,
                [features[f.path] for f in group],
                [r for f in group for r in receipts[f.path]],
            )
            for group in groups
        ]
        with work.writer.transaction():
            with work.progress.task("compact", len(merges), "files") as advance:
                for files, filed in work.pool.map(_merge, merges):
                    work.commit(files)
                    old = {work.ledger[each.source].receipts[each.piece].shard for each in filed}
                    tokens = (file for file in work.state.of_kind("tokens") if file.notes["shard"] in old)
                    work.commit([file.model_copy(update={"notes": {"shard": files[0].path}}) for file in tokens])
                    work.ledger.enter(filed)
                    advance(1)
            work.commit(drop=[file for merge in merges for file in (*merge.frames, *merge.features)])
            work.commit_ledger()
            refresh_indexes(work, merge=True)
    else:
        refresh_indexes(work, merge=True)
    _merge_annotations(work)
    return Compacted(before, len(work.state.files))


def _groups(files: Iterable[File]) -> Iterator[list[File]]:
    """Of two or more small files, which together make one of the usual size at most."""
    group: list[File] = []
    for file in (file for file in files if file.size < SHARD_BYTES // 2):
        if sum(each.size for each in group) + file.size > SHARD_BYTES:
            yield group
            group = []
        group.append(file)
    if len(group) > 1:
        yield group


def _merge(task: _Merge) -> tuple[list[File], list[Receipt]]:
    frames, features = (
        pa.concat_tables(tables.read(task.outbox.folder, file) for file in files)
        for files in (task.frames, task.features)
    )
    shard, receipts = put_frames(task.outbox, frames, task.receipts)
    place, recipe = posixpath.dirname(task.features[0].path), task.features[0].recipe
    return [shard, task.outbox.put(place, "parquet", tables.encoded(features), recipe=recipe, inputs=[shard])], receipts


def _merge_annotations(work: Work) -> None:
    alike = defaultdict(list)
    for file in work.state.of_kind("annotations"):
        alike[posixpath.dirname(file.path), file.recipe].append(file)
    for (place, recipe), files in alike.items():
        for group in _groups(files):
            table = pa.concat_tables(tables.read(work.folder, file) for file in group)
            data = tables.encoded(table, row_group=None)
            work.commit([work.writer.outbox.put(place, "parquet", data, recipe=recipe, rows=len(table))], group)
