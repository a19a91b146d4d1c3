"""A set of spans of many sources, which tells how much of any other span it covers."""

import numpy as np

_SOURCE_SECONDS = 1e7  # that each source gets on a shared time axis, which is more than any video has


class SpanSet:
    """The union of some spans, in seconds. Sources are named by numbers or by byte strings.

    All sources lie on one time axis, each at its own offset. The cumulative covered time along that axis is piecewise
    linear, so two interpolations give the covered time within any span.
    """

    def __init__(self, sources: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self._sources, numbers = np.unique(sources, return_inverse=True)
        offsets = _SOURCE_SECONDS * numbers
        spans = _union(starts + offsets, ends + offsets)
        # The total grows by nothing up to a span's start, and by the span's length up to its end.
        growth = np.column_stack([np.zeros(len(spans)), spans[:, 1] - spans[:, 0]])
        # A point before all spans keeps the arrays from being empty.
        self._times = np.append(-_SOURCE_SECONDS, spans.ravel())
        self._cumulative = np.append(0, np.cumsum(growth.ravel()))

    def seconds_in(self, sources: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return how much of each of some spans is covered."""
        if not len(self._sources):
            return np.zeros(sources.shape)
        numbers = np.searchsorted(self._sources, sources).clip(max=len(self._sources) - 1)
        offsets = _SOURCE_SECONDS * numbers
        until_start = np.interp(starts + offsets, self._times, self._cumulative)
        until_end = np.interp(ends + offsets, self._times, self._cumulative)
        return np.where(self._sources[numbers] == sources, until_end - until_start, 0)


def _union(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Merge intervals that overlap. Returns the (n, 2) starts and ends of the disjoint ones, in order."""
    order = np.argsort(starts)
    starts = starts[order]
    reach = np.maximum.accumulate(ends[order])  # the latest end so far
    is_first = np.ones(len(starts), bool)
    is_first[1:] = starts[1:] > reach[:-1]
    is_last = np.roll(is_first, -1)
    return np.column_stack([starts[is_first], reach[is_last]])
