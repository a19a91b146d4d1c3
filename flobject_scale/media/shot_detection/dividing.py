"""From a piece's cuts and gradual transitions to its shots."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from flobject_scale.names import Begins

MAX_PART_SECONDS = 30
SLACK = 0.002  # some containers round times to milliseconds
_LEAST_BETWEEN = 0.15  # seconds from a gradual transition to a cut, or else they are one
_LONGEST_HOLD = 1.0  # on black or white in the middle of a fade, beyond which it is a shot


class Transition(NamedTuple):
    """The frames from `start` up to `end` belong to neither shot. A clean cut has none."""

    start: float
    end: float
    cuts: tuple[float, ...] = ()
    is_gradual: bool = False


class Section(NamedTuple):
    """As much of a shot as lies in one piece."""

    begins: Begins | None  # None if it began in an earlier piece
    start: float
    end: float
    clean_start: float  # its bounds without transitions
    clean_end: float

    def part_at(self, time: float) -> dict[str, float]:
        """Return the bounds of a hit at that time. A long shot is divided into equal parts, so that each can be one."""
        parts = max(math.ceil((self.end - self.start - SLACK) / MAX_PART_SECONDS), 1)
        edges = [round(self.start + (self.end - self.start) * part / parts, 6) for part in range(parts + 1)]
        part = sum(edge <= time for edge in edges[1:-1])
        return {"shot_start": edges[part], "shot_end": edges[part + 1]}


def merged(transitions: Iterable[Transition], is_plain: Callable[[float, float], bool]) -> list[Transition]:
    """Join each gradual transition to those that it touches, or that only a moment of one colour parts it from."""
    result: list[Transition] = []
    for new in sorted(transitions):
        while result and (new.is_gradual or result[-1].is_gradual):
            old = result[-1]
            gap = new.start - old.end
            least_gap = 0 if old.is_gradual and new.is_gradual else _LEAST_BETWEEN
            if gap > least_gap and (gap > _LONGEST_HOLD or not is_plain(old.end, new.start)):
                break
            new = Transition(result.pop().start, max(old.end, new.end), old.cuts + new.cuts, True)
        result.append(new)
    return result


def sections(
    transitions: Sequence[Transition], times: Sequence[float], span: tuple[float, float], end: float
) -> list[Section]:
    """Return the shots of a piece. `times` are its frames' and its margins', and its last frame ends at `end`."""

    def frame_from(time: float) -> float:
        place = bisect_left(times, time)
        return times[place] if place < len(times) else max(time, end)

    if (start := frame_from(span[0])) >= end:
        return []
    begins: dict[float, Begins | None] = {start: "start" if start == times[0] else None}
    for each in transitions:
        if each.is_gradual and (each.start <= times[0] or each.end > times[-1]):
            continue  # the film fades in or out
        # Two pieces agree on their own border more surely than on the middle of a transition.
        borders = [border for border in span if each.is_gradual and each.start <= border <= each.end]
        time = frame_from((borders or (each.cuts if len(each.cuts) == 1 else [(each.start + each.end) / 2]))[0])
        if start <= time < end:
            begins[time] = "gradual" if each.is_gradual else "cut"
    result = []
    for first, last in pairwise([*sorted(begins), end]):
        clean_start = max([first, *(frame_from(each.end) for each in transitions if each.start <= first)])
        clean_end = min([last, *(frame_from(each.start) for each in transitions if each.start > first)])
        result.append(Section(begins[first], first, last, min(clean_start, last), clean_end))
    return result
