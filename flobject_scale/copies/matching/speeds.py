"""Estimate the speed at which a query plays a source, from a line through their frames' similarity matrix."""

import numpy as np

from flobject_scale.copies.matching.footage import Footage

_MIN_SPEED = 0.3
_MAX_SPEED = 3.4
_MIN_PEAK_SIMILARITY = 0.35
_MIN_PEAKS = 3
_MAX_PEAKS = 24
_MIN_ADVANTAGE = 1.1  # times the support of the best line at normal speed
_ON_LINE = 0.12  # seconds from a line, within which a peak counts as on it
_MIN_DRIFT = 0.07  # seconds by which the speed must shift the last frame against the first
_NOISE = 0.005  # the squared length of a deviation that is only noise


def other_speed(query: Footage, query_details: np.ndarray, stored: Footage, stored_details: np.ndarray) -> float | None:
    """Return the source's seconds for each second of the query, or None if no speed fits clearly better than 1.

    The details are (frames, values), and the query is decoded video. In the matrix of similarities between stored
    frames and query frames, a copy shows as a straight line, whose slope gives the speed. Lines through the matrix's
    highest peaks are tried, and the one with most similarity along it is refined.
    """
    # Without their means, a fixed camera's frames are alike only where the same things are in the same places.
    similarity = _centred(stored_details) @ _centred(query_details).T
    peaks = similarity.max(axis=1)
    rows_with_peak = np.flatnonzero(peaks > _MIN_PEAK_SIMILARITY)
    if len(rows_with_peak) < _MIN_PEAKS:
        return None
    peak_rows = np.sort(rows_with_peak[np.argsort(-peaks[rows_with_peak], kind="stable")[:_MAX_PEAKS]])
    peak_query_times = query.times[similarity[peak_rows].argmax(axis=1)]
    lines = _lines_through(stored.times[peak_rows], peak_query_times, stored.times)

    is_inside = (lines >= query.times[0] - _ON_LINE) & (lines < query.end)
    along_lines = similarity[np.arange(len(stored.times)), query.nearest(lines)]
    supports = np.square(along_lines.clip(0) * is_inside).sum(axis=1)
    best = int(supports.argmax())
    support_at_normal_speed = supports[: len(peak_rows)].max()  # the first lines, one a peak, have slope 1
    if supports[best] <= _MIN_ADVANTAGE * support_at_normal_speed:
        return None
    return _fitted_speed(similarity, query.times, stored.times, lines[best])


def _lines_through(source_times: np.ndarray, query_times: np.ndarray, stored_times: np.ndarray) -> np.ndarray:
    """Return candidate lines through some (source time, query time) points, as (lines, stored frames) query times.

    First comes one line through each point at normal speed, and then one through each two points at a plausible speed.
    """
    first, second = np.triu_indices(len(source_times), 1)
    pair_slopes = (query_times[second] - query_times[first]) / (source_times[second] - source_times[first])
    is_plausible = (pair_slopes > 1 / _MAX_SPEED) & (pair_slopes < 1 / _MIN_SPEED)
    points = np.concatenate([np.arange(len(source_times)), first[is_plausible]])
    slopes = np.concatenate([np.ones(len(source_times)), pair_slopes[is_plausible]])
    return query_times[points, None] + slopes[:, None] * (stored_times - source_times[points, None])


def _fitted_speed(
    similarity: np.ndarray, query_times: np.ndarray, stored_times: np.ndarray, line: np.ndarray
) -> float | None:
    """Fit the speed by least squares to the peaks near a line. Return None for too few peaks, or a speed of about 1.

    `similarity` is (stored frames, query frames), and `line` has a query time for each stored frame.
    """
    near_line = similarity * (np.abs(query_times - line[:, None]) < _ON_LINE)
    peaks = near_line.max(axis=1)
    inliers = np.flatnonzero(peaks > _MIN_PEAK_SIMILARITY)
    if len(inliers) < _MIN_PEAKS:
        return None
    peak_times = query_times[near_line[inliers].argmax(axis=1)]
    slope, _ = np.polyfit(stored_times[inliers], peak_times, 1, w=peaks[inliers])
    drift = abs(slope - 1) * np.ptp(stored_times[inliers])
    return float(1 / slope) if drift > _MIN_DRIFT else None


def _centred(details: np.ndarray) -> np.ndarray:
    """Subtract the mean frame from each frame, and scale the rest to unit length. Mere noise stays short."""
    deviations = details - details.mean(axis=0)
    return deviations / np.sqrt(np.einsum("ij,ij->i", deviations, deviations) + _NOISE)[:, None]
