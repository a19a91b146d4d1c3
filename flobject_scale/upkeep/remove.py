"""Taking sources out of a store: frames, features, annotations, index and ledger, in one commit."""

import posixpath
from collections.abc import Sequence, Set
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.cluster.work import Work
from flobject_scale.files.naming import matching_sources
from flobject_scale.files.storage import S3_SCHEME
from flobject_scale.labels.label_rows import commit_labels
from flobject_scale.labels.labelled_tokens import drop_unneeded_tokens
from flobject_scale.search.indexing import refresh_indexes
from flobject_scale.store import mirror, tables
from flobject_scale.store.folder import REPORT, File, Outbox
from flobject_scale.store.label_tables import labelled_images
from flobject_scale.store.ledger import Receipt, put_frames
from flobject_scale.upkeep import damaged

_OF_THE_PARTNER = ("camera", "flow", "motion", "next_image", "dense_flow")


class _Rewrite(NamedTuple):
    outbox: Outbox
    frames: File
    features: File | None
    kept: list[Receipt]


def remove(work: Work, sources: Sequence[str]) -> list[str]:
    """Delete sources, and have later runs leave them out. Returns those that were meant."""
    partners = {receipt.partner for receipt in work.ledger.receipts()} - {""}
    meant = matching_sources(sources, work.ledger.keys() | partners | set(work.state.removed), "source of this store")
    if meant & (work.ledger.keys() | partners) or not meant <= set(work.state.removed):
        with work.writer.transaction():
            _purge(work, meant)
            work.commit(drop=work.state.of_kind("checkpoints"), removed=sorted(meant.union(work.state.removed)))
    damaged.scrub(work.folder, meant)
    mirror.drop_unlisted(work.folder, work.state.of_kind("index"))
    if work.folder.uri.startswith(S3_SCHEME):
        work.progress.note(
            "if the bucket keeps old versions, their pictures are still in those; "
            "another machine drops its copy of the index at its next search"
        )
    return sorted(meant)


def undo_remove(work: Work, sources: Sequence[str]) -> list[str]:
    meant = matching_sources(sources, set(work.state.removed), "removed source")
    work.commit(removed=sorted(set(work.state.removed) - meant))
    return sorted(meant)


def _purge(work: Work, sources: Set[str]) -> None:
    gone = [work.ledger.pop(source) for source in sources & work.ledger.keys()]
    widowed = [receipt for receipt in work.ledger.receipts() if receipt.partner in sources]
    work.ledger.enter(receipt._replace(partner="", pairs=0, moving=0) for receipt in widowed)
    rewrite_shards(work, {r.shard for r in (*widowed, *(r for source in gone for r in source.receipts.values()))})
    for file in work.state.of_kind("annotations"):
        drop_rows(work, file, sources)
    labels = labelled_images(work.folder, work.state).to_pylist()
    if any(row["source"] in sources for row in labels):
        commit_labels(work, [row for row in labels if row["source"] not in sources])
    drop_unneeded_tokens(work)
    work.commit_ledger()
    refresh_indexes(work)


def rewrite_shards(work: Work, paths: Set[str]) -> None:
    """Cut frames shards, and their features, down to what the ledger now has in them."""
    work.folder.delete(REPORT)  # it may show the frames that go
    paths, features = paths - {""}, work.features_by_shard()
    kept: dict[str, list[Receipt]] = {}
    for receipt in work.ledger.receipts():
        if receipt.shard in paths:
            kept.setdefault(receipt.shard, []).append(receipt)
    rewrites = [_Rewrite(work.writer.outbox, work.state.files[path], features.get(path), kept[path]) for path in kept]
    work.commit(drop=[file for path in paths for file in (work.state.files[path], features.get(path)) if file])
    for files, receipts in work.pool.map(_rewrite, rewrites):
        work.commit(files)
        work.ledger.enter(receipts)


def drop_rows(work: Work, file: File, sources: Set[str]) -> None:
    table = tables.read(work.folder, file)
    kept = table.filter(pc.invert(pc.is_in(table["source"], pa.array(list(sources), pa.string()))))
    if len(kept) < len(table):
        place, data = posixpath.dirname(file.path), tables.encoded(kept)
        work.commit(
            [work.writer.outbox.put(place, "parquet", data, recipe=file.recipe, rows=len(kept))] if kept else [], [file]
        )


def _rewrite(task: _Rewrite) -> tuple[list[File], list[Receipt]]:
    frames = tables.read(task.outbox.folder, task.frames)
    keep = pc.is_in(frames["source"], pa.array({receipt.source for receipt in task.kept}))
    stills = {receipt.source for receipt in task.kept if not receipt.pairs}
    shard, receipts = put_frames(task.outbox, _unpaired(frames.filter(keep), stills), task.kept)
    if task.features is None:
        return [shard], receipts
    data = tables.encoded(tables.read(task.outbox.folder, task.features).filter(keep))
    place = posixpath.dirname(task.features.path)
    return [shard, task.outbox.put(place, "parquet", data, recipe=task.features.recipe, inputs=[shard])], receipts


def _unpaired(frames: pa.Table, sources: Set[str]) -> pa.Table:
    is_still = pc.is_in(frames["source"], pa.array(list(sources), pa.string()))
    columns = {name: pc.if_else(is_still, None, frames[name]) for name in _OF_THE_PARTNER}
    columns["moving"] = pc.and_not(frames["moving"], is_still)
    return pa.table({name: columns.get(name, frames[name]) for name in frames.column_names}, tables.FRAMES)
