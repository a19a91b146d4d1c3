"""Which of a source's frames a clip has, and when it shows them. Times are the source's seconds."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, chain, pairwise, takewhile
from typing import NamedTuple

import av

from flobject_scale.errors import BadInputError
from flobject_scale.media.pieces import Clip, Piece

ROUNDING_SECONDS = 0.0011  # Matroska and FLV round each time to a millisecond, and so two may be off by one
_LONGEST_STEP_SECONDS = 0.5  # a frame that lasts longer is a slide, whatever the file gives as its rate
_TICK = Fraction(1, 90_000)


class Shown(NamedTuple):
    """A frame, with the times from which and until which a player shows it."""

    frame: av.VideoFrame
    time: float
    until: float


class Stamped(NamedTuple):
    """A frame of a clip, with its timestamp and duration in the clip's ticks."""

    frame: av.VideoFrame
    pts: int
    duration: int


class Schedule(NamedTuple):
    """A clip's frames, and the span of the source that they and its sound cover."""

    start: float
    end: float
    tick: Fraction  # seconds
    frames: Iterator[Stamped]


class Demand:
    """Tells which frames some clips may need."""

    def __init__(self, clips: Sequence[Clip], piece: Piece, fps: float | None) -> None:
        if fps:
            spans = sorted((moment, moment) for clip in clips for moment in _moments(clip, fps))
        else:  # the frame after a clip tells how long its last one is shown
            spans = sorted((clip.start, clip.end + step_of(piece)) for clip in clips)
        self._starts = [start for start, _ in spans]
        self._latest_ends = list(accumulate((end for _, end in spans), max))

    def includes(self, time: float, until: float) -> bool:
        """Tell whether a frame that is shown for that span is needed."""
        begun = bisect_left(self._starts, until)
        return begun > 0 and self._latest_ends[begun - 1] >= time


def scheduled(frames: Iterator[Shown], clip: Clip, piece: Piece, fps: float | None) -> Schedule:
    """Choose and time a clip's frames, from those that are shown during it.

    This, or the iterator later on, raises `BadInputError` if the source lacks a frame that the clip must have.
    """
    if not fps:
        return _at_own_times(frames, clip, step_of(piece))
    moments = _moments(clip, fps)
    return Schedule(clip.start, clip.start + len(moments) / fps, 1 / exact_rate(fps), _at_moments(frames, moments))


def exact_rate(rate: float) -> Fraction:
    """Return a number of frames a second as a fraction, such as 30000/1001."""
    return Fraction(rate).limit_denominator(1001)


def step_of(piece: Piece) -> float:
    """Return the usual seconds from one of a source's frames to the next."""
    return min(1 / piece.rate, _LONGEST_STEP_SECONDS)


def counts_before(end: float, time: float, until: float, step: float) -> bool:
    """Tell whether a clip that ends then has a frame of that span: over half of it, or of a `step`, must be inside."""
    middle = time + min(until - time, step) / 2
    return round(until - end, 6) <= 0 or middle + ROUNDING_SECONDS < end


def _moments(clip: Clip, fps: float) -> list[float]:
    """Return the times at which a clip of that rate takes the frame that is showing.

    Each is a little late, so that it meets a frame whose time was rounded up.
    """
    # A half is rounded down, so that a window has as many frames if its shot ends a millisecond early.
    count = max(math.ceil(round(round(clip.end - clip.start, 6) * fps - 0.5, 6)), 1)
    last = math.nextafter(clip.end, -math.inf)
    return [min(clip.start + number / fps + ROUNDING_SECONDS, last) for number in range(count)]


def _at_moments(frames: Iterator[Shown], moments: list[float]) -> Iterator[Stamped]:
    """Yield the frame that is showing at each moment, for one tick each."""
    shown = None
    for number, moment in enumerate(moments):
        if not shown or shown.until <= moment:
            shown = next((later for later in frames if later.until > moment), None)
        if not shown or shown.time > moment:
            raise BadInputError(f"it has no frame at {moment:.2f} s: it is damaged there, or ends early")
        yield Stamped(shown.frame, number, 1)


def _at_own_times(frames: Iterator[Shown], clip: Clip, step: float) -> Schedule:
    """Schedule every frame at its own time, from the one that is showing at the clip's start.

    A clip that starts between two frames moves back to the first of them, and keeps its length. A last frame counts if
    over half of it is then inside. At a constant rate, clips of one length therefore have one number of frames.
    """
    first = next((shown for shown in frames if shown.time >= clip.start or _outlasts(shown, clip.start)), None)
    if not first:
        raise BadInputError(f"it has no frame at {clip.start:.2f} s")
    is_slide = clip.start - first.time > step + ROUNDING_SECONDS  # it has been up for long, and is cut short instead
    start = clip.start if is_slide else first.time
    end = clip.end - max(clip.start - start, 0)

    def is_inside(shown: Shown) -> bool:
        return counts_before(end, shown.time, shown.until, step)

    def ticks(time: float) -> int:
        return max(round((time - start) / _TICK), 0)

    def stamped() -> Iterator[Stamped]:
        later_frames = takewhile(is_inside, frames)
        for shown, following in pairwise(chain([first], later_frames, [None])):
            assert shown
            until = following.time if following else end
            yield Stamped(shown.frame, ticks(shown.time), max(ticks(until) - ticks(shown.time), 1))

    return Schedule(start, end, _TICK, stamped())


def _outlasts(shown: Shown, time: float) -> bool:
    """Tell whether a frame is still shown after a time, by more than rounding explains."""
    return shown.until > time + ROUNDING_SECONDS


class SharedFrames:
    """Hands one pass over a source's frames to clips in order of their starts, which may overlap."""

    def __init__(self, frames: Iterator[Shown]) -> None:
        self._rest = frames
        self._kept = deque[Shown]()  # for later clips

    def during(self, clip: Clip, next_start: float) -> Iterator[Shown]:
        """Yield the frames that are shown during a clip, and keep those that are still shown at `next_start`."""
        while self._kept and self._kept[0].until <= clip.start:
            self._kept.popleft()
        for shown in chain(list(self._kept), self._new(next_start)):
            if shown.time >= clip.end:
                return
            if shown.until > clip.start:
                yield shown

    def _new(self, keep_from: float) -> Iterator[Shown]:
        """Yield the frames that no clip has seen yet."""
        for shown in self._rest:
            if shown.until > keep_from:
                self._kept.append(shown)
            yield shown
