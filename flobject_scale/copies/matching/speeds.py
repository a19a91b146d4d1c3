"""The speed at which a query plays a source's footage, from a line through the matrix of their frames' likeness."""

import numpy as np

from flobject_scale.copies.matching.footage import Footage

_SPEEDS = (0.3, 3.4)  # the least and the most
_LEAST_PEAK = 0.35  # a correlation
_LEAST_PEAKS = 3
_MOST_PEAKS = 24
_BETTER = 1.1  # times the support of the best line at the usual speed
_NEAR = 0.12  # seconds around a line, in which a stored frame's peak counts as on it
_LEAST_DRIFT = 0.07  # seconds that the speed must make up over the stretch


def other_speed(query: Footage, query_details: np.ndarray, stored: Footage, stored_details: np.ndarray) -> float | None:
    """Return the source's seconds for each of the query's, if some speed explains the frames better than 1 does.

    The details are (frames, values). The query has nearly all of its frames.
    """
    # Without their means, a fixed camera's frames are alike only where the same things are in the same places.
    likeness = _centred(stored_details) @ _centred(query_details).T
    peaks = likeness.max(axis=1)
    clear = np.flatnonzero(peaks > _LEAST_PEAK)
    if len(clear) < _LEAST_PEAKS:
        return None
    chosen = np.sort(clear[np.argsort(-peaks[clear], kind="stable")[:_MOST_PEAKS]])
    source_times = stored.times[chosen]
    query_times = query.times[likeness[chosen].argmax(axis=1)]

    # Each line passes through one peak, at the usual speed or toward a later peak.
    first, second = np.triu_indices(len(chosen), 1)
    slopes = (query_times[second] - query_times[first]) / (source_times[second] - source_times[first])
    is_plausible = (slopes > 1 / _SPEEDS[1]) & (slopes < 1 / _SPEEDS[0])
    through = np.concatenate([np.arange(len(chosen)), first[is_plausible]])
    slopes = np.concatenate([np.ones(len(chosen)), slopes[is_plausible]])
    lines = query_times[through, None] + slopes[:, None] * (stored.times - source_times[through, None])

    is_inside = (lines >= query.times[0] - _NEAR) & (lines < query.end)
    along = likeness[np.arange(len(stored.times)), query.nearest(lines)]
    supports = np.square(along.clip(0) * is_inside).sum(axis=1)
    best = int(supports.argmax())
    if supports[best] <= _BETTER * supports[: len(chosen)].max():
        return None
    return _fitted_speed(likeness, query.times, stored.times, lines[best])


def _fitted_speed(likeness: np.ndarray, query: np.ndarray, stored: np.ndarray, line: np.ndarray) -> float | None:
    """Fit the speed by least squares to the peaks beside a line, which has a query time for each stored frame."""
    near = likeness * (np.abs(query - line[:, None]) < _NEAR)
    weights = near.max(axis=1)
    on_line = np.flatnonzero(weights > _LEAST_PEAK)
    if len(on_line) < _LEAST_PEAKS:
        return None
    slope, _ = np.polyfit(stored[on_line], query[near[on_line].argmax(axis=1)], 1, w=weights[on_line])
    drift = abs(slope - 1) * np.ptp(stored[on_line])
    return float(1 / slope) if drift > _LEAST_DRIFT else None


def _centred(details: np.ndarray) -> np.ndarray:
    """Return what sets each frame apart from their mean, at unit length. If that is only noise, it stays short."""
    deviations = details - details.mean(axis=0)
    return deviations / np.sqrt(np.einsum("ij,ij->i", deviations, deviations) + 0.005)[:, None]
