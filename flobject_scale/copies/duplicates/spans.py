"""Infer all shared spans from the verified links: two sources that are linked to one span also share it."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from flobject_scale.copies.matching.runs import continued_clock, joined_runs
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.media.comparison.measures import Interval

MAX_PAIRED = 300  # sources; where more share a span, each is paired only with the best of them

_MIN_SECONDS = 0.8
_NEARLY_ALL = 0.9  # of a source's length
_MIN_NEW_SHARE = 0.5  # of a span, that longer spans of the same pair must leave uncovered

Pair = tuple[str, str]  # source ids, the lower first


class SharedSpan(NamedTuple):
    """A span of one source, in its own seconds, that another source has too."""

    start: float
    end: float
    other_id: str
    clock: TimeMap  # to the other source's time
    score: float
    shared_by: int = 2  # sources that have it

    @property
    def length(self) -> float:
        return self.end - self.start

    def reversed(self, source_id: str) -> "SharedSpan":
        """Return the same span from the other source's side. `source_id` is this side's id."""
        return self._replace(
            start=self.clock(self.start), end=self.clock(self.end), other_id=source_id, clock=self.clock.inverse()
        )


SourceSpan = tuple[str, SharedSpan]  # a span, after the id of the source whose seconds it is in


def spans_by_source(links: Iterable[SourceSpan]) -> dict[str, list[SharedSpan]]:
    """Return the links of each source, highest score first. A link is listed under both of its sources."""
    by_source = defaultdict[str, list[SharedSpan]](list)
    for source_id, span in sorted(links, key=lambda link: (-link[1].score, link)):
        by_source[source_id].append(span)
        by_source[span.other_id].append(span.reversed(source_id))
    return by_source


def spans_by_pair(spans: Iterable[SourceSpan]) -> dict[Pair, list[SharedSpan]]:
    """Group spans by their pair of sources, and merge them. They come in the time of the source with the lower id."""
    by_pair = defaultdict[Pair, list[SharedSpan]](list)
    for source_id, span in spans:
        if source_id < span.other_id:
            by_pair[source_id, span.other_id].append(span)
        else:
            by_pair[span.other_id, source_id].append(span.reversed(source_id))
    return {pair: _merged(pair_spans) for pair, pair_spans in by_pair.items()}


def all_shared_spans(
    links: Mapping[str, list[SharedSpan]], lengths: Mapping[str, float], best_first: Sequence[str]
) -> dict[Pair, list[SharedSpan]]:
    """Return the spans that each pair shares, whether it is linked directly or through other sources.

    `links` and `lengths` (in seconds) go by source id, and `best_first` lists those ids.
    """
    spans = list(_inferred_spans(links, best_first))
    crowd = {span.other_id for _, span in spans if span.shared_by > MAX_PAIRED}
    for source_id, source_links in links.items():
        for link in source_links:
            # Within a crowd, such as all videos with one intro, only nearly whole copies are paired with each other.
            is_within_crowd = source_id in crowd and link.other_id in crowd
            if not is_within_crowd or link.length >= _NEARLY_ALL * lengths[source_id]:
                spans.append((source_id, link))
    return spans_by_pair(spans)


def uncovered(interval: Interval, others: Iterable[Interval], min_length: float = _MIN_SECONDS) -> list[Interval]:
    """Subtract other intervals from an interval, and return the remaining parts that are at least `min_length` long."""
    position, end = interval
    parts = []
    for other_start, other_end in (*sorted(others), (end, end)):  # the empty one closes the last gap
        gap_end = min(other_start, end)
        if gap_end - position >= min_length:
            parts.append((position, gap_end))
        position = max(position, other_end)
    return parts


def _inferred_spans(links: Mapping[str, list[SharedSpan]], best_first: Sequence[str]) -> Iterator[SourceSpan]:
    """Follow the links from each source in turn, the best first, and pair up all sources that its footage reaches."""
    visited = defaultdict[str, list[Interval]](list)
    for root in best_first:
        reached = _follow_links(root, links, visited)
        yield from _pair_up(root, sorted(reached))


def _follow_links(
    root: str, links: Mapping[str, list[SharedSpan]], visited: defaultdict[str, list[Interval]]
) -> list[SharedSpan]:
    """Search breadth first for every copy of a source's footage, and return those spans in that source's time.

    `visited` has the intervals of each source that a search has reached. They are skipped, and new ones are added. An
    item of the queue is a span of `root`, with the source that the search has come to as its `other_id`.
    """
    linked_extent = min(link.start for link in links[root]), max(link.end for link in links[root])
    unvisited = uncovered(linked_extent, visited[root])
    visited[root] += unvisited
    queue = deque(SharedSpan(start, end, root, TimeMap(), score=1) for start, end in unvisited)
    reached = []
    while queue:
        span = queue.popleft()
        for link in links[span.other_id]:
            # The part of the link that this span covers, in the time of the source that the search has come to.
            start = max(span.clock(span.start), link.start)
            end = min(span.clock(span.end), link.end)
            if start >= end:
                continue
            from_root = span.clock.then(link.clock)
            to_root = from_root.inverse()
            for new_start, new_end in uncovered((link.clock(start), link.clock(end)), visited[link.other_id]):
                visited[link.other_id].append((new_start, new_end))
                score = min(span.score, link.score)
                onward = SharedSpan(to_root(new_start), to_root(new_end), link.other_id, from_root, score)
                queue.append(onward)
                reached.append(onward)
    return reached


def _pair_up(root: str, spans: list[SharedSpan]) -> Iterator[SourceSpan]:
    """Yield the spans that `root` shares with other sources, and then what any two of those share through it.

    `spans` are in order of time. Each result comes after the id of the source whose seconds it is in. A span that
    hundreds of sources have is paired with `root` alone.
    """
    spans = _with_sources_counted(spans)
    for span in spans:
        yield root, span
    uncrowded = [span for span in spans if span.shared_by <= MAX_PAIRED]
    for number, earlier in enumerate(uncrowded):
        for later in islice(uncrowded, number + 1, None):
            if later.start >= earlier.end - _MIN_SECONDS:
                break
            if earlier.other_id != later.other_id:
                yield earlier.other_id, _overlap_between(earlier, later)


def _with_sources_counted(spans: list[SharedSpan]) -> list[SharedSpan]:
    """Return one source's spans, sorted by time, each with the number of sources that have it as `shared_by`.

    That is the source itself, plus one for each span that covers this span's middle.
    """
    starts = [span.start for span in spans]
    ends = sorted(span.end for span in spans)
    counted = []
    for span in spans:
        middle = (span.start + span.end) / 2
        covering = bisect_right(starts, middle) - bisect_right(ends, middle)  # have begun, less have ended
        counted.append(span._replace(shared_by=1 + covering))
    return counted


def _overlap_between(earlier: SharedSpan, later: SharedSpan) -> SharedSpan:
    """Given two overlapping spans of one source, return what the earlier one's other source shares with the later's."""
    return SharedSpan(
        start=earlier.clock(later.start),
        end=earlier.clock(min(earlier.end, later.end)),
        other_id=later.other_id,
        clock=earlier.clock.inverse().then(later.clock),
        score=min(earlier.score, later.score),
        shared_by=max(earlier.shared_by, later.shared_by),
    )


def _merged(spans: list[SharedSpan]) -> list[SharedSpan]:
    """Join the spans of two sources that continue one another, and drop those that add little.

    A span adds little if longer ones cover most of it, both in this source's time and in the other's.
    """
    runs = joined_runs(sorted(spans), _extended)
    kept: list[SharedSpan] = []
    kept_on_other_side: list[SharedSpan] = []
    for span in sorted(runs, key=lambda run: -run.length):
        other_side = span.reversed("")  # only its times are used
        new_share = max(_new_share(span, kept), _new_share(other_side, kept_on_other_side)) if kept else 1
        if new_share >= _MIN_NEW_SHARE:
            kept.append(span)
            kept_on_other_side.append(other_side)
    return sorted(kept)


def _extended(run: SharedSpan, later: SharedSpan) -> SharedSpan | None:
    """Return one span that covers both, or None if the later one does not continue the run."""
    clock = continued_clock((run.start, run.end), run.clock, (later.start, later.end), later.clock)
    if clock is None:
        return None
    longer = max(run, later, key=lambda span: span.length)
    return run._replace(
        end=max(run.end, later.end), clock=clock, score=longer.score, shared_by=max(run.shared_by, later.shared_by)
    )


def _new_share(span: SharedSpan, others: list[SharedSpan]) -> float:
    """Return the share of a span's length that the others do not cover."""
    parts = uncovered((span.start, span.end), [(other.start, other.end) for other in others])
    return sum(end - start for start, end in parts) / span.length
