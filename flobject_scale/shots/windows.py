"""Excerpts of shots, such as windows of one length. Each is a row like a shot's, with its own motion and flags."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.shots.columns import batches_of_shots
from flobject_scale.shots.looks import Look, summary_of
from flobject_scale.stages.table import Row
from flobject_scale.store.entries import frame_id

MAX_WINDOWS = 10_000_000
SLACK = 0.002  # seconds that a window may lack, since containers round their frames' times


class ShotsBySource:
    """Some rows of the shots table, for finding the one that a moment lies in."""

    def __init__(self, shots: pa.Table) -> None:
        self._shots = defaultdict[str, list[Row]](list)
        for shot in shots.sort_by("start").to_pylist():
            self._shots[shot["source_id"]].append(shot)

    def last_begun(self, source_id: str, time: float) -> Row | None:
        """Return the last of a source's shots that starts by that time. It may have ended since."""
        shots = self._shots[source_id]
        number = bisect_right(shots, time, key=itemgetter("start")) - 1
        return shots[number] if number >= 0 else None


def excerpt_of(shot: Row, start: float, end: float) -> Row:
    """Return the row for a span of a shot, whose own row must have `looks`."""
    looks = _looks_between(shot["looks"], start, end)
    first_event = bisect_right(shot["events"], start, key=itemgetter("end"))
    events = shot["events"][first_event : bisect_left(shot["events"], end, key=itemgetter("start"))]
    first_part = max(bisect_right(shot["parts"], start) - 1, 0)
    return shot | {
        "start": start,
        "end": end,
        "begins": None,
        "clean_start": max(start, shot["clean_start"]),
        "clean_end": min(end, shot["clean_end"]),
        "frame_id": frame_id(shot["source_id"], looks[len(looks) // 2]["time"]),
        "parts": shot["parts"][first_part : bisect_left(shot["parts"], end)],
        "events": events,
        "looks": looks,
        **summary_of(looks, has_event=bool(events)),
    }


def windows_of(shots: pa.Table, length: float, stride: float) -> pa.Table:
    """Divide rows that have `looks` into windows of `length` seconds, one every `stride` from each row's start."""
    spare_seconds = pc.subtract(shots["end"], shots["start"]).to_numpy() - length + SLACK
    counts = (np.floor(spare_seconds / stride) + 1).clip(min=0)
    if counts.sum() > MAX_WINDOWS:
        raise UsageError(
            f"that makes {counts.sum():,.0f} windows, and the limit is {MAX_WINDOWS:,}; "
            "give a longer --stride, or export a part of the store at a time with --source"
        )

    def spans_in(shot: Row) -> Iterator[tuple[float, float]]:
        for number in range(shot["count"]):
            start = round(shot["start"] + number * stride, 6)
            yield start, min(round(start + length, 6), shot["end"])

    return _excerpts(shots.append_column("count", pa.array(counts, pa.int64())), spans_in).drop_columns("count")


def frame_windows_of(shots: pa.Table, length: int, stride: int, times: tuple[float, float]) -> pa.Table:
    """Divide shots that have `looks` into windows of `length` stored frames, among those in a range of `times`."""
    earliest, latest = times

    def spans_in(shot: Row) -> Iterator[tuple[float, float]]:
        bounds = [*(look["time"] for look in shot["looks"]), math.inf]
        for first in range(bisect_left(bounds, earliest), len(bounds) - length, stride):
            if bounds[first + length - 1] <= latest:
                yield bounds[first], min(bounds[first + length], shot["end"] + SLACK)

    return _excerpts(shots, spans_in)


def _excerpts(shots: pa.Table, spans_in: Callable[[Row], Iterator[tuple[float, float]]]) -> pa.Table:
    """Return the excerpts of each shot that `spans_in` chooses, without the columns `looks` and `events`."""
    schema = shots.drop_columns(["looks", "events"]).schema
    batches = []
    for batch in batches_of_shots(shots):
        excerpts = [excerpt_of(shot, start, end) for shot in batch.to_pylist() for start, end in spans_in(shot)]
        batches.append(pa.Table.from_pylist(excerpts, schema))
    return pa.concat_tables(batches)


def _looks_between(looks: Sequence[Look], start: float, end: float) -> Sequence[Look]:
    """Return the looks in a span of time or, if no frame is stored there, the nearest one."""
    first = bisect_left(looks, start, key=itemgetter("time"))
    stop = bisect_left(looks, end, key=itemgetter("time"))
    if first < stop:
        return looks[first:stop]
    middle = (start + end) / 2
    neighbours = looks[max(first - 1, 0) : first + 1]
    return [min(neighbours, key=lambda look: abs(look["time"] - middle))]
