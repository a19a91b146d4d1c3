"""From verified links to all stretches that sources share: two that link to one stretch share it too."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from flobject_scale.copies.matching.runs import continued_clock, joined_runs
from flobject_scale.media.comparison.alignment import TimeMap

MOST_PAIRED = 300  # sources; a stretch that more have is listed against its first alone

_LEAST_SECONDS = 0.8
_NEARLY_ALL = 0.9  # of a source's length

Interval = tuple[float, float]


class Span(NamedTuple):
    """A stretch of one source that another has too."""

    start: float
    end: float
    source_id: str  # the other's
    clock: TimeMap  # to the other's time
    score: float
    sharers: int = 2

    @property
    def length(self) -> float:
        return self.end - self.start

    def reversed(self, own_id: str) -> "Span":
        """Return it as the other source has it."""
        return Span(self.clock(self.start), self.clock(self.end), own_id, self.clock.inverse(), *self[4:])


def spans_by_source(links: Iterable[tuple[str, Span]]) -> dict[str, list[Span]]:
    """Return each source's links, whichever side it is on, the surest first."""
    linked = defaultdict[str, list[Span]](list)
    for key, span in sorted(links, key=lambda link: (-link[1].score, link)):
        linked[key].append(span)
        linked[span.source_id].append(span.reversed(key))
    return linked


def shared_spans(
    linked: Mapping[str, list[Span]], lengths: Mapping[str, float], order: Sequence[str]
) -> dict[tuple[str, str], list[Span]]:
    """Return each pair's stretches, linked directly or through others. `order` has the best source first."""
    spans = list(_through_originals(linked, order))
    crowded = {span.source_id for _, span in spans if span.sharers > MOST_PAIRED}
    for key, own in linked.items():
        for span in own:
            if not {key, span.source_id} <= crowded or span.length >= _NEARLY_ALL * lengths[key]:
                spans.append((key, span))
    return spans_by_pair(spans)


def spans_by_pair(spans: Iterable[tuple[str, Span]]) -> dict[tuple[str, str], list[Span]]:
    """Return each pair's stretches once, in the time of the source with the lower id."""
    found = defaultdict[tuple[str, str], list[Span]](list)
    for key, span in spans:
        if key < span.source_id:
            found[key, span.source_id].append(span)
        else:
            found[span.source_id, key].append(span.reversed(key))
    return {pair: _merged(own) for pair, own in found.items()}


def without(interval: Interval, others: Iterable[Interval], least: float = _LEAST_SECONDS) -> list[Interval]:
    """Return the parts of an interval that are in no other, and last at least that long."""
    start, end = interval
    parts = []
    for first, last in (*sorted(others), (end, end)):
        if min(first, end) - start >= least:
            parts.append((start, min(first, end)))
        start = max(start, last)
    return parts


def _through_originals(linked: Mapping[str, list[Span]], order: Sequence[str]) -> Iterator[tuple[str, Span]]:
    """Carry each stretch along the links from the first source that has it, and pair all that it reaches."""
    taken = defaultdict[str, list[Interval]](list)
    for original in order:
        extent = min(span.start for span in linked[original]), max(span.end for span in linked[original])
        free = without(extent, taken[original])
        taken[original] += free
        queue = deque(Span(start, end, original, TimeMap(), 1) for start, end in free)
        reached = []  # in the original's time
        while queue:
            here = queue.popleft()
            for link in linked[here.source_id]:
                start = max(here.clock(here.start), link.start)
                end = min(here.clock(here.end), link.end)
                if start >= end:
                    continue
                clock = here.clock.then(link.clock)
                back = clock.inverse()
                for first, last in without((link.clock(start), link.clock(end)), taken[link.source_id]):
                    taken[link.source_id].append((first, last))
                    queue.append(Span(back(first), back(last), link.source_id, clock, min(here.score, link.score)))
                    reached.append(queue[-1])
        yield from _overlapping(original, sorted(reached))


def _overlapping(original: str, spans: list[Span]) -> Iterator[tuple[str, Span]]:
    """Yield the pairs among an original and the sources that have its stretches, which are in order of time."""
    starts = [span.start for span in spans]
    ends = sorted(span.end for span in spans)

    def counted(span: Span) -> Span:
        middle = (span.start + span.end) / 2
        return span._replace(sharers=1 + bisect_right(starts, middle) - bisect_right(ends, middle))

    spans = list(map(counted, spans))
    yield from ((original, span) for span in spans)
    few = [span for span in spans if span.sharers <= MOST_PAIRED]
    for number, a in enumerate(few):
        for b in islice(few, number + 1, None):
            if b.start >= a.end - _LEAST_SECONDS:
                break
            if a.source_id != b.source_id:
                common = a.clock(b.start), a.clock(min(a.end, b.end))
                clock = a.clock.inverse().then(b.clock)
                yield a.source_id, Span(*common, b.source_id, clock, min(a.score, b.score), max(a.sharers, b.sharers))


def _joined(old: Span, new: Span) -> Span | None:
    clock = continued_clock((old.start, old.end), old.clock, (new.start, new.end), new.clock)
    if clock is None:
        return None
    longer = max(old, new, key=lambda span: span.length)
    return Span(old.start, max(old.end, new.end), old.source_id, clock, longer.score, max(old.sharers, new.sharers))


def _merged(spans: list[Span]) -> list[Span]:
    """Return one pair's stretches in order, each once. Of two places for one moment, the longer counts."""
    kept: list[Span] = []
    for span in sorted(joined_runs(sorted(spans), _joined), key=lambda span: -span.length):
        theirs = [other.reversed("") for other in kept]
        if not kept or max(_new_share(span, kept), _new_share(span.reversed(""), theirs)) >= 0.5:
            kept.append(span)
    return sorted(kept)


def _new_share(span: Span, others: list[Span]) -> float:
    parts = without((span.start, span.end), [(other.start, other.end) for other in others])
    return sum(end - start for start, end in parts) / span.length
