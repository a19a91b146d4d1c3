"""Keeping what is left of a damaged shard, until its videos are at hand to be extracted again."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.encoders.token_cache import SAMPLED
from flobject_scale.labels.lookups import LABELLED_INDEX
from flobject_scale.pipeline import FRAME_TABLES
from flobject_scale.search.index.building import drop_spans
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.entries import COUNTS, LOST, PARTLY_LOST, Receipt, Shard, Source, serials_of
from flobject_scale.store.shards import put_in_place_of
from flobject_scale.tracks.forgetting import forget_tracks
from flobject_scale.upkeep.damaged import set_aside
from flobject_scale.upkeep.salvage import readable_frames

PieceId = tuple[str, int]  # a source's id, and the piece's number


def salvage_shard(work: Work, shard: Shard, *, is_missing: bool) -> None:
    """Replace a shard whose frames file is damaged or missing by the rows that can still be read."""
    serials = set(range(*shard.span))
    sources = [source for source in work.catalogue.sources.rows() if source.serials & serials]
    frames = tables.FRAMES.empty_table()
    if not is_missing:
        set_aside(work.folder, shard.file.path, {source.source_id for source in sources})
        frames = readable_frames(work.folder.read(shard.file.path), shard.file.size)
    _keep_frames(work, shard, sources, frames)
    lost = shard.frames - len(frames)
    if lost:
        work.progress.note(
            f"repair: {lost:,} of the {shard.frames:,} frames of {shard.file.path} cannot be read; "
            "a run extracts them again if it finds their sources"
        )


def drop_salvaged(work: Work) -> None:
    """Drop what is left of partly lost pieces whose files are at hand, so that the run extracts them again.

    A piece is partly lost if only some of its frames could be read from a damaged shard.
    """
    catalogue = work.catalogue
    if not catalogue.sources.total("salvaged"):
        return
    serial_by_piece: dict[PieceId, int] = {}  # for the pieces to drop
    for source in catalogue.sources.get_many(row.source_id for row in catalogue.troubles.rows()).values():
        for receipt in source.receipts:
            if receipt.reason == PARTLY_LOST and catalogue.unchanged_file(source, work.settings.source):
                serial_by_piece[source.source_id, receipt.piece] = receipt.serial
    for shard in catalogue.shards_at(serial_by_piece.values()):
        frames = tables.read(work.folder, shard.file)
        sources = work.catalogue.sources.get_many(tables.source_ids(frames).to_pylist())
        is_kept = [piece not in serial_by_piece for piece in _pieces_of(frames, sources)]
        with work.writer.transaction():
            _keep_frames(work, shard, list(sources.values()), frames.filter(is_kept))


def _keep_frames(work: Work, shard: Shard, sources: Sequence[Source], frames: pa.Table) -> None:
    """Replace a shard by one that has only `frames`, and update the receipts of `sources`, which had frames in it.

    The shots, tracks and index blocks that were made from the old shard are dropped, for the stages to build again.
    """
    serials = range(*shard.span)
    new_shard = put_in_place_of(work.outbox, [shard], frames)
    work.commit(drop=[file for file in work.state.of_kind("shots") if file.covers_any(serials_of(sources))])
    _clear_spans(work, serials)
    forget_tracks(work, sources)

    counts = _counts_by_piece(frames, {source.source_id: source for source in sources})
    rows = work.catalogue.with_names(_with_counts(source, serials, counts) for source in sources)
    if new_shard:
        rows.append(new_shard)
    work.commit(drop=work.state.of_kind(LABELLED_INDEX), put=rows, delete=[shard])
    drop_spans(work, work.state.recipes, *shard.span)


def _clear_spans(work: Work, serials: range) -> None:
    """Clear the spans of the derived files that cover these serials, so that they count as being about any shard.

    Lost frames come back under a new serial when they are extracted again, and their rows must still be found.
    """
    files = [file for place in (*FRAME_TABLES, "links", SAMPLED) for file in work.state.of_kind(place)]
    work.commit([file.model_copy(update={"span": None}) for file in files if file.covers_any(serials)])


def _with_counts(source: Source, serials: range, counts: Mapping[PieceId, Counter[str]]) -> Source:
    """Return a source whose receipts for those serials say how many rows each piece has left."""
    receipts = [receipt for receipt in source.receipts if receipt.serial in serials]
    return source.with_receipts(
        _receipt_for(receipt, counts.get((source.source_id, receipt.piece))) for receipt in receipts
    )


def _pieces_of(frames: pa.Table, sources: Mapping[str, Source]) -> list[PieceId]:
    """Return the piece that each frame is from."""
    rows = zip(tables.source_ids(frames).to_pylist(), frames["time"].to_pylist(), strict=True)
    return [(source_id, sources[source_id].piece_at(time)) for source_id, time in rows]


def _counts_by_piece(frames: pa.Table, sources: Mapping[str, Source]) -> dict[PieceId, Counter[str]]:
    """Count each piece's frames, and how many of them are pairs, usable and moving."""
    counts = defaultdict[PieceId, Counter[str]](Counter)
    flags = pa.table(
        {"pairs": frames["flow"].is_valid(), "usable": pc.invert(frames["blank"]), "moving": frames["moving"]}
    )
    for piece, row in zip(_pieces_of(frames, sources), flags.to_pylist(), strict=True):
        counts[piece].update({"frames": 1} | {name: int(flag) for name, flag in row.items()})
    return counts


def _receipt_for(receipt: Receipt, left: Counter[str] | None) -> Receipt:
    """Return a piece's receipt as lost, partly lost or unchanged, given the counts of the rows that it has left."""
    if not left:
        return Receipt(piece=receipt.piece, outcome="skipped", reason=LOST)
    if all(left[name] == getattr(receipt, name) for name in COUNTS):
        return receipt
    return receipt.model_copy(update={"outcome": "partial", "reason": PARTLY_LOST, **left})
