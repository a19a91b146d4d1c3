"""Join spans that continue one another at the same offset in time."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from flobject_scale.media.comparison.alignment import TimeMap

Item = TypeVar("Item")

_MAX_GAP = 0.15  # seconds; a longer gap may hold other footage
_MAX_DISAGREEMENT = 0.25  # seconds by which two clocks may differ where they meet
_MIN_SECONDS_FOR_DRIFT = 30  # that a span must add to a run, for a change of offset to count as a change of speed


def joined_runs(items: Iterable[Item], join: Callable[[Item, Item], Item | None]) -> list[Item]:
    """Merge items, given in order of time, into runs. Each extends the first run that it can, or starts a new one.

    `join(run, item)` returns the extended run, or None if the item does not continue it.
    """
    runs: list[Item] = []
    for item in items:
        for number, run in enumerate(runs):
            if extended := join(run, item):
                runs[number] = extended
                break
        else:
            runs.append(item)
    return runs


def continued_clock(
    run: tuple[float, float], run_clock: TimeMap, span: tuple[float, float], span_clock: TimeMap
) -> TimeMap | None:
    """Return one time map for a run and a later span, or None if there is a gap or a jump between the two.

    Both are (start, end) in one video's seconds, and each clock maps those to the other video's.
    """
    run_start, run_end = run
    span_start, span_end = span
    meeting = (span_start + min(run_end, span_end)) / 2
    if span_start > run_end + _MAX_GAP or abs(run_clock(meeting) - span_clock(meeting)) > _MAX_DISAGREEMENT:
        return None
    if span_end - run_end < _MIN_SECONDS_FOR_DRIFT or run_clock == span_clock:
        is_run_longer = run_end - run_start >= span_end - span_start
        return run_clock if is_run_longer else span_clock
    # Over a long time the two drift apart, so take the line from the run's start to the span's end.
    speed = (span_clock(span_end) - run_clock(run_start)) / (span_end - run_start)
    return TimeMap(run_clock(run_start) - speed * run_start, speed)
