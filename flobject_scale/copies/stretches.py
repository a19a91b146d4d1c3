"""From verified links to all stretches that sources share: two that link to one stretch share it too."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple

from flobject_scale.copies.runs import joined_runs

MOST_PAIRED = 300  # sources; a stretch that more have is listed against its first alone

_LEAST_SECONDS = 0.8
_SAME_OFFSET, _BRIDGED = 0.3, 2.5  # seconds
_WHOLE, _WHOLE_SLACK = 0.9, 0.3  # of a source's length, and seconds


class Span(NamedTuple):
    """A stretch of one source, as it lies in another's time."""

    start: float
    end: float
    source_id: str
    offset: float  # its own time less the other's
    score: float
    sharers: int = 2


def spans_by_source(links: Iterable[Mapping[str, Any]]) -> dict[str, list[Span]]:
    """Return each source's links, whichever side it is on, the surest first."""
    linked = defaultdict[str, list[Span]](list)
    for link in sorted(links, key=lambda link: (-link["score"], link["a_id"], link["b_id"], link["a_start"])):
        a, b, start, end, offset, score = (
            link[name] for name in ("a_id", "b_id", "a_start", "a_end", "offset", "score")
        )
        linked[a].append(Span(start, end, b, offset, score))
        linked[b].append(Span(start + offset, end + offset, a, -offset, score))
    return linked


def shared_spans(
    linked: Mapping[str, list[Span]], lengths: Mapping[str, float], order: Sequence[str]
) -> dict[tuple[str, str], list[Span]]:
    """Return each pair's stretches in its first source's time. `order` has the best source first."""
    spans, found = list(_through_originals(linked, order)), defaultdict[tuple[str, str], list[Span]](list)
    crowded = {span.source_id for _, span in spans if span.sharers > MOST_PAIRED}
    for a, own in linked.items():
        spans += (
            (a, span)
            for span in own
            if not {a, span.source_id} <= crowded or is_whole(span.end - span.start, lengths[a])
        )
    for a, span in spans:
        if a < span.source_id:
            found[a, span.source_id].append(span)
        else:
            found[span.source_id, a].append(reversed_span(a, span))
    return {pair: list(_merged(own)) for pair, own in found.items()}


def is_whole(seconds: float, length: float) -> bool:
    return seconds >= _WHOLE * length - _WHOLE_SLACK


def _through_originals(linked: Mapping[str, list[Span]], order: Sequence[str]) -> Iterator[tuple[str, Span]]:
    """Carry each stretch along the links from the first source that has it, and pair all that it reaches."""
    taken = defaultdict[str, list[tuple[float, float]]](list)
    for original in order:
        free = _without((min(s.start for s in linked[original]), max(s.end for s in linked[original])), taken[original])
        taken[original] += free
        queue, reached = deque(Span(*each, original, 0, 1) for each in free), list[Span]()
        while queue:
            reached.append(here := queue.popleft())
            for link in linked[here.source_id]:
                offset = here.offset + link.offset
                start, end = max(here.start, link.start - here.offset), min(here.end, link.end - here.offset)
                for first, last in _without((start + offset, end + offset), taken[link.source_id]):
                    taken[link.source_id].append((first, last))
                    queue.append(
                        Span(first - offset, last - offset, link.source_id, offset, min(here.score, link.score))
                    )
        yield from _overlapping(reached[: len(free)], sorted(reached[len(free) :]))


def _overlapping(own: list[Span], others: list[Span]) -> Iterator[tuple[str, Span]]:
    """Yield the pairs among an original's stretches and the others' that lie on them."""
    starts, ends = [span.start for span in others], sorted(span.end for span in others)

    def counted(span: Span) -> Span:
        middle = (span.start + span.end) / 2
        return span._replace(sharers=1 + bisect_right(starts, middle) - bisect_right(ends, middle))

    others = list(map(counted, others))
    yield from ((own[0].source_id, span) for span in others)
    few = [span for span in others if span.sharers <= MOST_PAIRED]
    for number, a in enumerate(few):
        for b in takewhile(lambda b: b.start < a.end - _LEAST_SECONDS, islice(few, number + 1, None)):  # noqa: B023
            if a.source_id != b.source_id:
                span = b.start + a.offset, min(a.end, b.end) + a.offset
                yield (
                    a.source_id,
                    Span(*span, b.source_id, b.offset - a.offset, min(a.score, b.score), max(a.sharers, b.sharers)),
                )


def _without(span: tuple[float, float], others: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the parts of a span that are in no other, and long enough to count."""
    (start, end), parts = span, []
    for first, last in (*sorted(others), (end, end)):
        if min(first, end) - start >= _LEAST_SECONDS:
            parts.append((start, min(first, end)))
        start = max(start, last)
    return parts


def reversed_span(source_id: str, span: Span) -> Span:
    return span._replace(
        start=span.start + span.offset, end=span.end + span.offset, source_id=source_id, offset=-span.offset
    )


def _joined(old: Span, new: Span) -> Span | None:
    if abs(old.offset - new.offset) >= _SAME_OFFSET or new.start >= old.end + _BRIDGED:
        return None
    longer = max(old, new, key=lambda span: span.end - span.start)
    return longer._replace(start=old.start, end=max(old.end, new.end), sharers=max(old.sharers, new.sharers))


def _merged(spans: list[Span]) -> Iterator[Span]:
    """Yield one pair's stretches, each once. Of two places for one moment, the longer counts."""
    kept: list[Span] = []
    for span in sorted(joined_runs(sorted(spans), _joined), key=lambda span: span.start - span.end):
        sides = ((span, kept), (reversed_span("", span), [reversed_span("", each) for each in kept]))
        fresh = max(sum(b - a for a, b in _without(own[:2], (each[:2] for each in rest))) for own, rest in sides)
        if not kept or fresh >= (span.end - span.start) / 2:
            kept.append(span)
    yield from sorted(kept)
