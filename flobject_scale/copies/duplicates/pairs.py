"""From links and comparisons to the table of every stretch that two sources share."""

from collections.abc import Iterator
from typing import Any

from flobject_scale.copies.duplicates.evidence import Evidence, Pair, is_within
from flobject_scale.copies.duplicates.keeping import Groups
from flobject_scale.copies.duplicates.losses import DIFFERS
from flobject_scale.copies.duplicates.stretches import Span, shared_spans, spans_by_pair, spans_by_source

_PART_OF_THE_PICTURE = "shares only a part of the picture"
_UNCHECKED = "looks alike, and has not been compared in full"

Row = dict[str, Any]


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
