"""Tell common intros, outros and idents from the other footage that videos share.

A stretch is one piece of footage, wherever it appears. It is common if it is short, several unrelated videos have it,
and it is the main content of hardly any.
"""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.copies.duplicates.graphs import components
from flobject_scale.store.span_sets import SpanSet

# Unrelated videos that must have a stretch: at their start or end, or else anywhere.
_SEVERAL = 3
_MANY = 8
_VIDEOS_A_MAIN = 4  # more than so many must have it for each video of which it is the main content

# Shares of a video's length
_MAIN_SHARE = 0.6
_TITLES_SHARE = 0.1  # a span up to this is short even if it is over `_SHORT_SECONDS`, as a series' titles are
_EDGE_SHARE = 0.02

_SHORT_SECONDS = 30
_TITLES_SECONDS = 120
_EDGE_SECONDS = 1.5  # from a video's start or end, unless `_EDGE_SHARE` is more
_SAME_BOUND_SECONDS = 0.5
_BOUND_ERROR_SECONDS = 1.0  # of a span that rests on stored frames


class SharedSpans(NamedTuple):
    """The table of pairs as (n, 2) arrays, with a column for each of a pair's sides."""

    videos: np.ndarray  # positions in some list of videos
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, pairs: pa.Table, source_ids: pa.Array | pa.ChunkedArray) -> Self:
        """Return the pairs that have both sides among those videos."""
        positions = {side: pc.index_in(pairs[f"{side}_id"], source_ids) for side in "ab"}
        times = {name: pairs[name] for name in ("a_start", "b_start", "a_end", "b_end")}
        a, b, *bounds = (column.to_numpy() for column in pa.table(positions | times).drop_null().columns)
        return cls(np.column_stack([a, b]).astype(np.int64), np.column_stack(bounds[:2]), np.column_stack(bounds[2:]))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in self))


def are_common(spans: SharedSpans, lengths: np.ndarray, groups: np.ndarray, arrivals: np.ndarray) -> np.ndarray:
    """Tell for each pair whether it shares only a common stretch.

    `lengths` has each video's seconds. Videos with one number in `groups` are related, and count once. Only
    the videos that arrived first with a stretch can make it a popular clip, so what was common stays so.
    """
    seconds = (spans.ends - spans.starts).max(axis=1)
    longest = (_TITLES_SHARE * lengths[spans.videos].max(axis=1)).clip(_SHORT_SECONDS, _TITLES_SECONDS)
    is_short = seconds <= longest
    short = spans.take(is_short)
    stretches = _stretches(short)

    def count(is_counted: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return for each short pair how many distinct labels its stretch has, among some of the (n, 2) sides."""
        codes = (stretches[:, None] * len(lengths) + labels)[is_counted]
        return np.bincount(np.unique(codes) // len(lengths), minlength=len(stretches))[stretches]

    length = lengths[short.videos]
    is_main = short.ends - short.starts > _MAIN_SHARE * length
    is_at_edge = np.minimum(short.starts, length - short.ends) <= np.maximum(_EDGE_SECONDS, _EDGE_SHARE * length)
    having = count(~is_main, groups[short.videos])
    is_common = (having >= _MANY) | (count(is_at_edge & ~is_main, groups[short.videos]) >= _SEVERAL)
    first_arrivals = np.full(stretches.max(initial=0) + 1, np.inf)
    np.minimum.at(first_arrivals, stretches, arrivals[short.videos].min(axis=1).astype(float))
    came_first = arrivals[short.videos] == first_arrivals[stretches, None]
    is_common &= having > _VIDEOS_A_MAIN * count(is_main & came_first, short.videos)
    result = np.zeros(len(seconds), bool)
    # Copies of a short clip stay tied, even if other pairs found it in fragments that look like an intro and an outro.
    result[is_short] = (is_common | _lie_within(short, short.take(is_common))) & ~is_main.all(axis=1)
    return result


def _stretches(spans: SharedSpans) -> np.ndarray:
    """Number the pairs' stretches. Two pairs have the same if they begin and end together in one video."""
    bunches = spans.videos.ravel()  # of the sides, which each round divides further
    for bounds in (spans.starts.ravel(), spans.ends.ravel()):
        order = np.lexsort((bounds, bunches))
        is_first = np.diff(bunches[order], prepend=-1) > 0
        is_first |= np.diff(bounds[order], prepend=0) > _SAME_BOUND_SECONDS
        bunches = np.empty_like(bunches)
        bunches[order] = np.cumsum(is_first) - 1
    edges = bunches.reshape(-1, 2)
    return components(bunches.max(initial=-1) + 1, edges)[edges[:, 0]]


def _lie_within(spans: SharedSpans, others: SharedSpans) -> np.ndarray:
    """Tell for each pair whether other pairs cover one of its sides, as when only a part of an intro was found."""
    inside = SpanSet(*(column.ravel() for column in others)).seconds_in(*spans)
    outside = spans.ends - spans.starts - inside
    return (outside < np.minimum(inside, _BOUND_ERROR_SECONDS)).any(axis=1)
