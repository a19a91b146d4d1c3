"""Guessing, before a frame is decoded, whether a sample or a cut will need it. Only speed depends on the guess."""

import math
from collections import deque
from collections.abc import Callable

from flobject_scale.media.extraction.frames import Frame
from flobject_scale.media.shot_detection.cuts import is_calm
from flobject_scale.vision.flow import NOMINAL_GAP

# Frames before and after a sample's pair that are looked at. Where little moves, more are, to tell repeats.
_AROUND_LIVELY, _AROUND_QUIET = (1, 0), (6, 7)
_AROUND_A_CUT = 3
_SURPRISE = 2.5  # a packet this many times larger or smaller than its like warns of a cut
_LOOK_SECONDS = 0.25  # between looks at how much is moving
_QUIET_SECONDS = 3
_BUSY_SECONDS = 1.5
_PAUSE_SECONDS = 0.2  # for each frame by which decoding again has cost more than skipping saved


class Forecast:
    def __init__(self, every: float, on_frame: Callable[[], None]) -> None:
        self._every, self._on_frame, self.saved = every, on_frame, 0.0
        self.begin(25, False)

    def begin(self, rate: float, is_used: bool) -> None:
        self._step, self.is_used = 1 / rate, is_used
        self._shot_start: float | None = None
        self._now = self._next_look = self._quiet_until = self._paused_until = self._anchor = -math.inf
        self._sizes = deque[int](maxlen=7), deque[int](maxlen=15)  # of frames that are shown last so far, and others
        self._warnings = deque[tuple[float, float]]()

    def preview(self, time: float, size: int, is_keyframe: bool) -> None:
        """Take note of a packet that is yet to be decoded."""
        sizes = self._sizes[time < self._anchor]
        usual = sorted(sizes)[len(sizes) // 2] if sizes else 0
        is_surprise = size > _SURPRISE * usual or (time > self._anchor and size * _SURPRISE < usual)
        if is_keyframe or (is_surprise and (time > self._anchor or size > min(self._sizes[0], default=0))):
            self._warnings.append((time if is_keyframe else min(time, self._anchor), time))
        sizes.append(size)
        self._anchor = max(time, self._anchor)

    def observe(self, frame: Frame, starts_shot: bool) -> None:
        """Take note of a frame that has been judged."""
        if not self.is_used:
            return
        self._now = frame.time
        if starts_shot:
            self._shot_start = self._next_look = frame.time
        elif frame.since_skipped > 1:
            if frame.is_slight:
                self._quiet_until = frame.time + _QUIET_SECONDS
            if frame.time >= self._next_look + _LOOK_SECONDS:
                self._next_look = frame.time
                if not is_calm(frame):
                    self._paused_until = max(self._paused_until, frame.time + _BUSY_SECONDS)

    def missed(self, frames: int) -> None:
        """Take note of frames that were decoded a second time."""
        self._on_frame()
        self.saved -= 2 * frames  # they are mostly reference frames, which cost more
        self._paused_until = max(self._paused_until, self._now + _BUSY_SECONDS - _PAUSE_SECONDS * min(self.saved, 0))

    def needs(self, time: float) -> bool:
        if self._shot_start is None or time < self._paused_until:
            return True
        before, after = (frames * self._step for frames in self._around(time))
        while self._warnings and self._warnings[0][1] < time - 2:
            self._warnings.popleft()
        reach = (_AROUND_A_CUT + 0.5) * self._step
        if any(start - before - reach < time < stop + after + reach for start, stop in self._warnings):
            return True
        early = before + 0.05 * self._step
        pair = (max(round(NOMINAL_GAP / self._step), 1) + 0.95) * self._step
        return (time - self._shot_start + early) % self._every < early + pair + after

    def _around(self, time: float) -> tuple[int, int]:
        return _AROUND_QUIET if time < self._quiet_until else _AROUND_LIVELY
