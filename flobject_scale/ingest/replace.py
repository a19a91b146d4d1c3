"""Swapping changed sources' rows for their new ones. A reader finds the old or the new, whole and searchable."""

from flobject_scale.cluster.work import Work
from flobject_scale.encoders.encoding import compute_features
from flobject_scale.labels.label_rows import labelled_pictures, reconcile_labels
from flobject_scale.search.indexing import refresh_indexes
from flobject_scale.store.folder import File
from flobject_scale.store.ledger import REFUSED, Ledger, Receipt, Source
from flobject_scale.upkeep.remove import drop_rows, rewrite_shards


def replace_sources(work: Work, shards: list[File], extracted: Ledger) -> list[Receipt]:
    """Commit the new versions that are fit to replace the stored ones. Returns a receipt for each of the others."""
    fit = {uri: new for uri, new in extracted.items() if _can_replace(new, work.ledger[uri])}
    refusals = [_refusal(new) for uri, new in extracted.items() if uri not in fit]
    losers = [work.ledger[uri] if uri in fit else new for uri, new in extracted.items()]
    pictures = labelled_pictures(work, fit.keys())
    with work.writer.transaction():
        work.commit(shards)
        work.ledger.update(fit)
        work.ledger.enter(refusals)
        rewrite_shards(work, {receipt.shard for source in losers for receipt in source.receipts.values()})
        for file in work.state.of_kind("annotations"):
            drop_rows(work, file, fit.keys())
        reconcile_labels(work, pictures)
        work.commit_ledger()
        compute_features(work)
        refresh_indexes(work)
    return refusals


def _can_replace(new: Source, old: Source) -> bool:
    """A flawed version may replace only one that was flawed too and had no more frames, as a growing recording does."""
    return new.outcome == "done" or (new.outcome == "partial" and old.outcome != "done" and new.frames >= old.frames)


def _refusal(new: Source) -> Receipt:
    return new.first.lost()._replace(
        piece=REFUSED,
        outcome="skipped" if new.outcome == "skipped" else "quarantined",
        reason=f"it keeps the frames of its earlier version, as the new one is unusable: {new.reason}",
    )
