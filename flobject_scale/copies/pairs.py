"""From links to every pair of sources that share a stretch, the groups of whole copies, and the best of each."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from scipy.cluster.hierarchy import DisjointSet

from flobject_scale.cluster.work import Work
from flobject_scale.copies.merit import Merit, best_of, merits_of
from flobject_scale.copies.stretches import Span, is_whole, reversed_span, shared_spans, spans_by_source
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import DUPLICATES, links_in
from flobject_scale.store.entries import Source

_AS_LONG = 0.5  # seconds that deleting a whole copy may lose


def update_pairs(work: Work) -> None:
    """Write the table of pairs again, if the links or the sources' merits have changed."""
    rows = [row for table in links_in(work.catalogue) for row in table.to_pylist()]
    links, filled = [row for row in rows if row["b_id"]], {row["a_id"]: row["filled"] for row in rows if row["filled"]}
    sources = work.catalogue.sources.get_many(link[side] for link in links for side in ("a_id", "b_id"))
    merits = merits_of(work.catalogue, sources.values(), filled, work.settings.source)
    given = [file.sha256 for file in work.state.of_kind("links")], sorted(merits.items())
    recipe = hashlib.sha256(repr(given).encode()).hexdigest()[:16]
    if (old := work.state.newest("duplicates")) and old.recipe == recipe:
        return
    table = pa.Table.from_pylist(pairs_of(links, sources, merits), DUPLICATES)
    # Training follows this digest, so it must not change with names, or with how links lie in files.
    spans = table.select(["b_id", "b_start", "b_end"]).sort_by([("b_id", "ascending"), ("b_start", "ascending")])
    notes = {"repeats": hashlib.sha256(tables.encoded(spans, row_group=None)).hexdigest()[:16] if len(table) else ""}
    data, counts = tables.encoded(table, row_group=None), {"rows": len(table)}
    work.commit(
        [work.outbox.put("duplicates", "parquet", data, recipe=recipe, counts=counts, notes=notes)],
        [old] if old else [],
    )


def forget_links(work: Work, sources: Sequence[Source]) -> None:
    """Drop the sources' links. Those that linked to them are due again, as they may have met only through them."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    for file in work.state.of_kind("links"):
        table = tables.read(work.folder, file)
        is_gone = pc.field("a_id").isin(ids) | pc.field("b_id").isin(ids)
        if len(gone := table.filter(is_gone)):
            is_due = pc.field("b_id").is_null() & pc.field("a_id").isin(pc.unique(gone["a_id"]))
            data = tables.encoded(kept := table.filter(~is_gone & ~is_due), row_group=None)
            work.commit([work.outbox.put("links", "parquet", data, counts={"rows": len(kept)})], [file])
    if work.state.newest("duplicates"):
        update_pairs(work)


def pairs_of(
    links: Sequence[Mapping[str, Any]], sources: Mapping[str, Source], merits: Mapping[str, Merit]
) -> list[dict[str, Any]]:
    """Return the rows of the table."""
    linked = spans_by_source(links)
    # Format 1 has no durations.
    lengths = {key: sources[key].duration or max(sources[key].frames, *(s.end for s in linked[key])) for key in linked}
    ranks = {key: (*merits[key].rank(lengths[key]), key) for key in linked}
    shared = shared_spans(linked, lengths, sorted(linked, key=ranks.__getitem__))
    kinds = {pair: _kind(spans, [lengths[key] for key in pair]) for pair, spans in shared.items()}
    groups = DisjointSet(sorted(linked))
    for pair in (pair for pair, kind in kinds.items() if kind == "whole"):
        groups.merge(*pair)
    keepers = {key: best for group in groups.subsets() for best in [best_of(group, merits)] for key in group}
    # One order for all pairs, so that some source always keeps a stretch.
    order = {key: (ranks[keepers[key]], key != keepers[key], ranks[key]) for key in linked}
    rows = []
    for (a, b), spans in shared.items():
        is_turned, kind = order[a] > order[b], kinds[a, b]
        keep = sources[keepers[a]] if kind == "whole" else None
        for span in spans:
            first, span = (b, reversed_span(a, span)) if is_turned else (a, span)
            rows.append(
                _row(sources[first], sources[span.source_id], span, lengths)
                | {"kind": kind, "keep": keep and keep.source, "keep_id": keep and keep.source_id}
            )
    return sorted(rows, key=lambda row: (row["keep"] is None, row["keep"], row["a"], row["b"], row["a_start"]))


def _row(a: Source, b: Source, span: Span, lengths: Mapping[str, float]) -> dict[str, Any]:
    start, end = (
        max(span.start, 0, -span.offset),
        min(span.end, lengths[a.source_id], lengths[b.source_id] - span.offset),
    )
    times = {"a_start": start, "a_end": end, "b_start": start + span.offset, "b_end": end + span.offset}
    row = {name: round(time, 3) + 0.0 if a.kind == "video" else None for name, time in times.items()}
    return row | {
        "a": a.source,
        "b": b.source,
        "a_id": a.source_id,
        "b_id": b.source_id,
        "score": round(span.score, 3),
        "shared_by": span.sharers,
    }


def _kind(spans: list[Span], lengths: list[float]) -> str:
    is_covered = [is_whole(sum(span.end - span.start for span in spans), length) for length in lengths]
    if all(is_covered) and max(lengths) - min(lengths) <= _AS_LONG:
        return "whole"
    return "contained" if any(is_covered) else "partial"
