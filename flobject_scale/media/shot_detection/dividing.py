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
_LONGEST_HOLD = 1.0  # seconds on black or white in the middle of a fade, beyond which it is a shot


class Transition(NamedTuple):
    """The frames from `start` up to `end` belong to neither shot. A clean cut has none."""

    start: float
    end: float
    cuts: tuple[float, ...] = ()  # the times of the hard cuts in it
    is_gradual: bool = False


class Section(NamedTuple):
    """As much of a shot as lies in one piece."""

    begins: Begins | None  # None if it began in an earlier piece
    start: float
    end: float
    clean_start: float  # its bounds without transitions
    clean_end: float

    def part_at(self, time: float) -> dict[str, float]:
        """Return the bounds of the part that holds a time. A section is divided into equal parts of 30 s at most."""
        parts = max(math.ceil((self.end - self.start - SLACK) / MAX_PART_SECONDS), 1)
        edges = [round(self.start + (self.end - self.start) * part / parts, 6) for part in range(parts + 1)]
        part = sum(edge <= time for edge in edges[1:-1])
        return {"shot_start": edges[part], "shot_end": edges[part + 1]}


def merged(transitions: Iterable[Transition], is_plain: Callable[[float, float], bool]) -> list[Transition]:
    """Sort transitions, and merge each gradual one with those that it runs into.

    `is_plain(start, end)` tells whether the picture is of one colour between two times.
    """
    result: list[Transition] = []
    for new in sorted(transitions):
        while result and _are_one(result[-1], new, is_plain):
            old = result.pop()
            new = Transition(old.start, max(old.end, new.end), old.cuts + new.cuts, is_gradual=True)
        result.append(new)
    return result


def _are_one(earlier: Transition, later: Transition, is_plain: Callable[[float, float], bool]) -> bool:
    """Tell whether two transitions touch, or have only a short hold on one colour between them. Two cuts never do."""
    if not (earlier.is_gradual or later.is_gradual):
        return False
    gap = later.start - earlier.end
    least_gap = 0 if earlier.is_gradual and later.is_gradual else _LEAST_BETWEEN
    return gap <= least_gap or (gap <= _LONGEST_HOLD and is_plain(earlier.end, later.start))


def sections(
    transitions: Sequence[Transition], times: Sequence[float], span: tuple[float, float], end: float
) -> list[Section]:
    """Divide a piece into sections at its transitions. Each starts on a frame.

    `span` is the piece's start and stop, `times` are those of its frames, margins included, and its last frame ends at
    `end`. A section's clean bounds leave out the frames that belong to a transition.
    """

    def frame_from(time: float) -> float:
        """Return the time of the first frame from that time on."""
        index = bisect_left(times, time)
        return times[index] if index < len(times) else max(time, end)

    start = frame_from(span[0])
    if start >= end:
        return []
    # How each section begins, by its start. None means that its shot carries on from the piece before.
    begins: dict[float, Begins | None] = {start: "start" if start == times[0] else None}
    for transition in transitions:
        if transition.is_gradual and (transition.start <= times[0] or transition.end > times[-1]):
            continue  # a fade at the very start or end divides nothing
        time = frame_from(_dividing_time(transition, span))
        if start <= time < end:
            begins[time] = "gradual" if transition.is_gradual else "cut"
    result = []
    for section_start, section_end in pairwise([*sorted(begins), end]):
        earlier_ends = [frame_from(transition.end) for transition in transitions if transition.start <= section_start]
        later_starts = [frame_from(transition.start) for transition in transitions if transition.start > section_start]
        clean_start = min(max([section_start, *earlier_ends]), section_end)
        clean_end = min([section_end, *later_starts])
        result.append(Section(begins[section_start], section_start, section_end, clean_start, clean_end))
    return result


def _dividing_time(transition: Transition, span: tuple[float, float]) -> float:
    """Return the time within a transition at which the next shot starts.

    That is a border of the piece's `span`, if a gradual transition crosses one. Otherwise it is the transition's hard
    cut, if it has exactly one, or else its middle.
    """
    if transition.is_gradual:
        # Two pieces agree on their own border more surely than on the middle of a transition.
        for border in span:
            if transition.start <= border <= transition.end:
                return border
    return transition.cuts[0] if len(transition.cuts) == 1 else (transition.start + transition.end) / 2
