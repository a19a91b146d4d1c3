"""Taking sources out of a store: frames, features, annotations, index and ledger, in one commit."""

import posixpath
from collections.abc import Sequence, Set
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.stages.index import refresh_indexes
from flobject_scale.stages.label_rows import commit_labels
from flobject_scale.stages.tokens import drop_unneeded_tokens
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import REPORT, File, Outbox
from flobject_scale.store.labels import labelled_images
from flobject_scale.store.ledger import Receipt, put_frames
from flobject_scale.store.matching import matching_sources


class _Rewrite(NamedTuple):
    outbox: Outbox
    frames: File
    features: File | None
    kept: list[Receipt]


def remove(work: Work, sources: Sequence[str]) -> list[str]:
    """Delete sources, and have later runs leave them out. Returns those that were meant."""
    meant = matching_sources(sources, work.ledger.keys() | work.state.removed, "source of this store")
    if not meant <= set(work.state.removed):
        with work.writer.transaction():
            purge(work, meant & work.ledger.keys())
            labels = labelled_images(work.folder, work.state).to_pylist()
            if any(row["source"] in meant for row in labels):
                commit_labels(work, [row for row in labels if row["source"] not in meant])
            drop_unneeded_tokens(work)
            work.commit(removed=sorted(meant.union(work.state.removed)))
    return sorted(meant)


def undo_remove(work: Work, sources: Sequence[str]) -> list[str]:
    meant = matching_sources(sources, set(work.state.removed), "removed source")
    work.commit(removed=sorted(set(work.state.removed) - meant))
    return sorted(meant)


def purge(work: Work, sources: Set[str]) -> None:
    if not sources:
        return
    work.folder.delete(REPORT)  # it may show their frames
    touched = {receipt.shard for source in sources for receipt in work.ledger.pop(source).receipts.values()} - {""}
    kept: dict[str, list[Receipt]] = {}
    for receipt in work.ledger.receipts():
        if receipt.shard in touched:
            kept.setdefault(receipt.shard, []).append(receipt)
    features = work.features_by_shard()
    rewrites = [_Rewrite(work.writer.outbox, work.state.files[path], features.get(path), kept[path]) for path in kept]
    old = [file for path in touched for file in (work.state.files[path], features.get(path)) if file]
    with work.writer.transaction():
        work.commit(drop=old)
        for files, receipts in work.pool.map(_rewrite, rewrites):
            work.commit(files)
            work.ledger.enter(receipts)
        for file in work.state.of_kind("annotations"):
            drop_rows(work, file, sources)
        work.commit_ledger()
        refresh_indexes(work)


def drop_rows(work: Work, file: File, sources: Set[str]) -> None:
    table = tables.read(work.folder, file)
    kept = table.filter(pc.invert(pc.is_in(table["source"], pa.array(list(sources)))))
    if len(kept) < len(table):
        place, data = posixpath.dirname(file.path), tables.encoded(kept)
        work.commit(
            [work.writer.outbox.put(place, "parquet", data, recipe=file.recipe, rows=len(kept))] if kept else [], [file]
        )


def _rewrite(task: _Rewrite) -> tuple[list[File], list[Receipt]]:
    frames = tables.read(task.outbox.folder, task.frames)
    keep = pc.is_in(frames["source"], pa.array({receipt.source for receipt in task.kept}))
    shard, receipts = put_frames(task.outbox, frames.filter(keep), task.kept)
    if task.features is None:
        return [shard], receipts
    data = tables.encoded(tables.read(task.outbox.folder, task.features).filter(keep))
    place = posixpath.dirname(task.features.path)
    return [shard, task.outbox.put(place, "parquet", data, recipe=task.features.recipe, inputs=[shard])], receipts
