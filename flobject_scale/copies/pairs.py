"""From links and comparisons to the table of every stretch that two sources share."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.evidence import Evidence, Pair, is_within, remembered_preference
from flobject_scale.copies.keeping import Groups
from flobject_scale.copies.losses import DIFFERS
from flobject_scale.copies.stretches import Span, shared_spans, spans_by_pair, spans_by_source
from flobject_scale.stages.table_files import delete_rows
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import DUPLICATES, RECIPE, links_in, stored_pairs
from flobject_scale.store.entries import Source, serials_of
from flobject_scale.store.folder import File

_PART_OF_THE_PICTURE = "shares only a part of the picture"
_UNCHECKED = "looks alike, and has not been compared in full"

Row = dict[str, Any]


def update_pairs(work: Work, evidence: Evidence, prefer: Sequence[str]) -> None:
    """Write the table of pairs again, if anything that it follows from has changed."""
    files = [file.sha256 for kind in ("links", "comparisons") for file in work.state.of_kind(kind)]
    given = files, sorted(evidence.merits.items()), sorted(evidence.lengths.items()), list(prefer)
    digest = _digest(repr(given).encode())
    old = work.state.newest("duplicates")
    if not (old and old.recipe == RECIPE and old.notes.get("evidence") == digest):
        _save_pairs(work, pa.Table.from_pylist(pairs_of(evidence), DUPLICATES), prefer, digest)


def _save_pairs(work: Work, table: pa.Table, prefer: Sequence[str], digest: str) -> None:
    # Training follows this digest, so it must not change with names, or with how links lie in files.
    repeats = table.filter(pc.field("is_repeat")).select(["b_id", "b_start", "b_end"])
    repeats = repeats.sort_by([("b_id", "ascending"), ("b_start", "ascending")])
    notes = {"repeats": _digest(tables.encoded(repeats, row_group=None)) if len(repeats) else ""}
    notes |= {"prefer": json.dumps(list(prefer)), "evidence": digest}
    data = tables.encoded(table, row_group=None)
    new = work.outbox.put("duplicates", "parquet", data, recipe=RECIPE, counts={"rows": len(table)}, notes=notes)
    work.commit([new], work.state.of_kind("duplicates"))


def forget_links(work: Work, sources: Sequence[Source]) -> None:
    """Drop the sources' links. Those that linked to them are due again, as they may have met only through them."""
    ids = pa.array([source.source_id for source in sources], pa.string())
    pairs = stored_pairs(work.catalogue)
    linking = [
        linker
        for links in links_in(work.catalogue, ["a_id", "b_id"])
        for linker in links.filter(pc.field("b_id").isin(ids) & ~pc.field("a_id").isin(ids))["a_id"].to_pylist()
    ]
    linkers = work.catalogue.sources.get_many(linking)
    is_due = pc.field("b_id").is_null() & pc.field("a_id").isin(pa.array(list(linkers), pa.string()))
    is_gone = pc.field("a_id").isin(ids) | pc.field("b_id").isin(ids)
    serials = serials_of([*sources, *linkers.values()])
    delete_rows(work, _files_of(work, serials_of(linkers.values())), is_due, reopens=True)
    delete_rows(work, [*_files_of(work, serials), *work.state.of_kind("comparisons")], is_gone, reopens=False)
    if len(pairs.filter(is_gone)):
        _update_related_pairs(work, pairs, _related(pairs, ids))


def _files_of(work: Work, serials: Sequence[int]) -> list[File]:
    return [file for file in work.state.of_kind("links") if serials and file.covers_any(serials)]


def _related(pairs: pa.Table, ids: pa.Array) -> pa.Array:
    """Return the ids of the sources that pairs join to these, through any number of others."""
    related = ids
    while True:
        touched = pairs.filter(pc.field("a_id").isin(related) | pc.field("b_id").isin(related))
        reached = pc.unique(pa.chunked_array([related, *touched["a_id"].chunks, *touched["b_id"].chunks]))
        if len(reached) == len(related):
            return reached
        related = reached


def _update_related_pairs(work: Work, pairs: pa.Table, related: pa.Array) -> None:
    """Work out the pairs of some sources again, and leave all others as they are."""
    prefer = remembered_preference(work.catalogue)
    evidence = Evidence.read(work.catalogue, prefer, work.settings.source, among=related)
    others = pairs.filter(~pc.field("a_id").isin(related))
    table = pa.concat_tables([others, pa.Table.from_pylist(pairs_of(evidence), DUPLICATES)])
    _save_pairs(work, table, prefer, digest="")  # which has the next `duplicates` put them in order


def pairs_of(evidence: Evidence) -> list[Row]:
    """Return the rows of the table."""
    advice = {key: group for group in Groups(evidence).advice() for key in group.order}
    ranks = {key: (*evidence.merits[key].rank(evidence.lengths[key]), key) for key in evidence.sources}
    # One order for all pairs, so that some source always keeps a stretch.
    places = {key: place for group in advice.values() for place, key in enumerate(group.order)}
    order = {key: (ranks[group.order[0]], places[key]) for key, group in advice.items()}

    rows: list[tuple[tuple[bool, str | None], Row]] = []  # each with the place of its group
    for (a, b), spans, doubt in _stretches(evidence, sorted(order, key=order.__getitem__)):
        comparison = evidence.comparisons.get((a, b))
        is_whole = advice[a] is advice[b] and (comparison is None or comparison.is_same_footage)
        if order[a] > order[b]:
            spans = [span.reversed(a) for span in spans]
            a, b = b, a
        row: Row = {"a_id": a, "b_id": b, "is_repeat": not doubt, "a_reason": doubt, "b_reason": doubt}
        if is_whole:
            keep = advice[a].keep
            row["is_repeat"] = bool(keep) or not any(DIFFERS in advice[a].reasons[key] for key in (a, b))
            row |= {"kind": "whole", "keep_id": keep, "keep": keep and evidence.sources[keep].source}
            row |= {"a_reason": advice[a].reasons[a], "b_reason": advice[a].reasons[b]}
            spans = [max(spans, key=lambda span: span.length)._replace(start=0, end=evidence.lengths[a])]
        else:
            is_contained = is_within(evidence.lengths[a], spans)
            is_contained |= is_within(evidence.lengths[b], [span.reversed(a) for span in spans])
            row["kind"] = "contained" if is_contained and not doubt else "partial"
        group = evidence.sources[advice[a].order[0]].source if is_whole else None
        rows += (((group is None, group), row | _stretch_fields(evidence, a, span)) for span in spans)
    rows.sort(key=lambda item: (item[0], item[1]["a"], item[1]["b"], item[1]["a_start"]))
    return [row for _, row in rows]


def _stretches(evidence: Evidence, order: list[str]) -> Iterator[tuple[Pair, list[Span], str | None]]:
    """Yield each pair with its stretches and, if neither side can stand for the other there, the reason."""
    direct = spans_by_pair((link.source_id, link.span) for link in evidence.links)
    doubts = {pair: _UNCHECKED for pair in direct if evidence.sources[pair[0]].kind == "image"}
    doubts |= {link.pair: _PART_OF_THE_PICTURE for link in evidence.links if link.is_inset}
    compared: dict[Pair, list[Span]] = {}
    for (a, b), (alignment, verdict) in evidence.comparisons.items():
        shared = [(0, evidence.lengths[a])] if verdict.shared is None else verdict.shared
        score = max((span.score for span in direct.get((a, b), ())), default=None)
        if shared:
            doubts.pop((a, b), None)
            compared[a, b] = [Span(start, end, b, alignment.clock, score or 1) for start, end in shared]
        elif score:
            doubts[a, b] = DIFFERS

    # A comparison sees every frame, and so overrules the links of its pair.
    sure = {pair: spans for pair, spans in (direct | compared).items() if pair not in doubts}
    linked = spans_by_source((a, span) for (a, _), spans in sure.items() for span in spans)
    found = shared_spans(linked, evidence.lengths, [key for key in order if key in linked])
    found |= {pair: spans for pair, spans in compared.items() if not evidence.comparisons[pair].is_same_footage}
    for pair, doubt in doubts.items():
        if pair not in found or doubt != _UNCHECKED:
            found.pop(pair, None)
            yield pair, direct[pair], doubt
    yield from ((pair, spans, None) for pair, spans in found.items())


def _stretch_fields(evidence: Evidence, key: str, span: Span) -> Row:
    a = evidence.sources[key]
    back = span.clock.inverse()
    start = max(span.start, 0.0, back(0.0))
    end = min(span.end, evidence.lengths[key], back(evidence.lengths[span.source_id]))
    times = {"a_start": start, "a_end": end, "b_start": span.clock(start), "b_end": span.clock(end)}
    return {name: round(time, 3) + 0.0 if a.kind == "video" else None for name, time in times.items()} | {
        "a": a.source,
        "b": evidence.sources[span.source_id].source,
        "score": round(span.score, 3),
        "shared_by": span.sharers,
    }


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
