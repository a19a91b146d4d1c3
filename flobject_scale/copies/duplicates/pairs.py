"""Turn links and comparisons into the table of pairs, which has a row for each span that two sources share."""

from collections.abc import Iterator
from typing import NamedTuple

from flobject_scale.copies.duplicates.evidence import Evidence, Row, any_covers
from flobject_scale.copies.duplicates.keeping import Advice, CopyGroups
from flobject_scale.copies.duplicates.losses import DIFFERS
from flobject_scale.copies.duplicates.spans import Pair, SharedSpan, all_shared_spans, spans_by_pair, spans_by_source

GROUP_NAME = "group_name"  # in a row of whole copies: the name of their group's best source

_PART_OF_THE_PICTURE = "shares only a part of the picture"
_UNCHECKED = "looks alike, and has not been compared in full"


class _Sharing(NamedTuple):
    """What two sources, given by id, have in common."""

    a: str
    b: str
    spans: list[SharedSpan]  # in the time of `a`
    doubt: str | None  # why neither can replace the other there, if that is so

    def swapped(self) -> "_Sharing":
        """Return the same with `a` and `b` exchanged."""
        return _Sharing(self.b, self.a, [span.reversed(self.a) for span in self.spans], self.doubt)


def pairs_of(evidence: Evidence) -> list[Row]:
    """Return the rows of the table of duplicates, in no order. In each, `a` is the better source."""
    groups = list(CopyGroups(evidence).advice())
    group_of = {source_id: group for group in groups for source_id in group.best_first}
    best_first = _rank_sources(evidence, groups)
    ranks = {source_id: position for position, source_id in enumerate(best_first)}

    rows: list[Row] = []
    for sharing in _sharings(evidence, best_first):
        group = group_of[sharing.a]
        comparison = evidence.comparisons.get((sharing.a, sharing.b))
        is_whole = group is group_of[sharing.b] and (comparison is None or comparison.is_same_footage)
        if ranks[sharing.a] > ranks[sharing.b]:
            sharing = sharing.swapped()
        if is_whole:
            rows.append(_whole_copy_row(evidence, sharing, group))
        else:
            rows += _partial_copy_rows(evidence, sharing)
    return rows


def _rank_sources(evidence: Evidence, groups: list[Advice]) -> list[str]:
    """Return all source ids, best first: the groups by the merit of their best source, each in its own order.

    All pairs follow this one order, so every span has one source in which it is not a repeat.
    """

    def rank(group: Advice) -> tuple:
        best = group.best_first[0]
        return *evidence.merits[best].rank(evidence.lengths[best]), best

    return [source_id for group in sorted(groups, key=rank) for source_id in group.best_first]


def _sharings(evidence: Evidence, best_first: list[str]) -> Iterator[_Sharing]:
    """Yield the spans that each pair of sources shares, with the lower id as `a`.

    A pair is doubtful if its link does not prove a copy, as with an inset. It is yielded with that doubt, and no other
    pairs are inferred through it.
    """
    linked = spans_by_pair((link.source_id, link.span) for link in evidence.links)
    compared = _compared_spans(evidence, linked)
    doubts = _doubts(evidence, linked, compared)

    # A comparison sees every frame, and so overrules the links of its pair.
    trusted = {pair: spans for pair, spans in (linked | compared).items() if pair not in doubts}
    trusted_by_source = spans_by_source((a, span) for (a, _), spans in trusted.items() for span in spans)
    shared = all_shared_spans(
        trusted_by_source, evidence.lengths, [source_id for source_id in best_first if source_id in trusted_by_source]
    )
    # Where a comparison found only some footage in common, its spans also overrule what was inferred.
    shared |= {pair: spans for pair, spans in compared.items() if not evidence.comparisons[pair].is_same_footage}

    for pair, doubt in doubts.items():
        is_confirmed_through_others = doubt == _UNCHECKED and pair in shared
        if not is_confirmed_through_others:
            shared.pop(pair, None)
            yield _Sharing(*pair, linked[pair], doubt)
    for pair, spans in shared.items():
        yield _Sharing(*pair, spans, doubt=None)


def _compared_spans(evidence: Evidence, linked: dict[Pair, list[SharedSpan]]) -> dict[Pair, list[SharedSpan]]:
    """Return the spans that each comparison found its pair to share, if any, with the score of the pair's best link."""
    spans = {}
    for (a, b), (alignment, verdict) in evidence.comparisons.items():
        intervals = [(0, evidence.lengths[a])] if verdict.shared is None else verdict.shared
        if intervals:
            score = max((span.score for span in linked.get((a, b), ())), default=1)
            spans[a, b] = [SharedSpan(start, end, b, alignment.clock, score) for start, end in intervals]
    return spans


def _doubts(
    evidence: Evidence, linked: dict[Pair, list[SharedSpan]], compared: dict[Pair, list[SharedSpan]]
) -> dict[Pair, str]:
    """Return the linked pairs in which neither side can replace the other, each with the reason.

    Those are stills and insets that no comparison has confirmed, and pairs in which a comparison found nothing shared.
    `compared` has only the pairs in which a comparison did find something.
    """
    doubts = {(a, b): _UNCHECKED for a, b in linked if evidence.sources[a].kind == "image"}
    doubts |= {link.pair: _PART_OF_THE_PICTURE for link in evidence.links if link.is_inset}
    for pair in evidence.comparisons:
        if pair in compared:
            doubts.pop(pair, None)
        elif pair in linked:
            doubts[pair] = DIFFERS
    return doubts


def _whole_copy_row(evidence: Evidence, sharing: _Sharing, group: Advice) -> Row:
    """Return the one row of two whole copies, with their group's advice.

    `is_repeat` says that `b` adds nothing, so that training can leave it out.
    """
    a_reason = group.reasons[sharing.a]
    b_reason = group.reasons[sharing.b]
    longest = max(sharing.spans, key=lambda span: span.length)
    whole = longest._replace(start=0, end=evidence.lengths[sharing.a])
    return _span_columns(evidence, sharing.a, whole) | {
        "kind": "whole",
        GROUP_NAME: evidence.sources[group.best_first[0]].source,
        "keep_id": group.keep,
        "keep": evidence.sources[group.keep].source if group.keep else None,
        "a_reason": a_reason,
        "b_reason": b_reason,
        "is_repeat": bool(group.keep) or (DIFFERS not in a_reason and DIFFERS not in b_reason),
    }


def _partial_copy_rows(evidence: Evidence, sharing: _Sharing) -> list[Row]:
    """Return a row for each span of two sources that are not whole copies. One may still contain all of the other."""
    is_a_covered = any_covers(sharing.spans, evidence.lengths[sharing.a])
    is_b_covered = any_covers(sharing.swapped().spans, evidence.lengths[sharing.b])
    is_contained = (is_a_covered or is_b_covered) and not sharing.doubt
    columns = {
        "kind": "contained" if is_contained else "partial",
        "a_reason": sharing.doubt,
        "b_reason": sharing.doubt,
        "is_repeat": not sharing.doubt,
    }
    return [_span_columns(evidence, sharing.a, span) | columns for span in sharing.spans]


def _span_columns(evidence: Evidence, source_id: str, span: SharedSpan) -> Row:
    """Return the columns that say where a span is: both sources, and its times clipped to both. Stills have none."""
    source = evidence.sources[source_id]
    from_other = span.clock.inverse()
    start = max(span.start, 0.0, from_other(0.0))
    end = min(span.end, evidence.lengths[source_id], from_other(evidence.lengths[span.other_id]))
    times = {"a_start": start, "a_end": end, "b_start": span.clock(start), "b_end": span.clock(end)}
    columns: Row = {
        "a_id": source_id,
        "b_id": span.other_id,
        "a": source.source,
        "b": evidence.sources[span.other_id].source,
        "score": round(span.score, 3),
        "shared_by": span.shared_by,
    }
    for name, time in times.items():
        columns[name] = round(time, 3) + 0.0 if source.kind == "video" else None  # adding 0.0 turns -0.0 into 0.0
    return columns
