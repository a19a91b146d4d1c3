"""SMPTE timecode: frame counts as hours, minutes, seconds and frames."""

import math
import re
from fractions import Fraction
from typing import NamedTuple, Self

_NTSC = 1000 / 1001
_STANDARD_RATES = (24 * _NTSC, 24, 25, 30 * _NTSC, 30, 48 * _NTSC, 48, 50, 60 * _NTSC, 60)
_RATE_TOLERANCE = 3e-4  # less than half of what tells 29.97 from 30
LABEL = re.compile(r"(\d\d):(\d\d):(\d\d)([:;.])(\d{1,3})")


class Timecode(NamedTuple):
    """A way to number frames. A frame's count is its position since midnight, and its label is that as text."""

    rate: float
    origin: int = 0  # the count of the first frame
    drops: bool = False  # drop-frame: some labels are left out, so that an NTSC rate keeps to the clock
    first_time: float = 0.0  # the seconds at which the first frame is shown

    @classmethod
    def of(cls, rate: float, label: str | None = None, first_time: float = 0.0) -> Self:
        """Return the timecode of a video whose first frame has that label, or else 00:00:00:00.

        Timecode needs a whole or NTSC rate. Any other, such as the mean of a variable one, becomes a standard rate.
        """
        if not (_is_whole(rate) or _is_whole(rate / _NTSC)):
            rate = standard_rate(rate)
        fields = LABEL.fullmatch(label or "")
        if not fields:
            return cls(rate, first_time=first_time)
        hours, minutes, seconds, frames = map(int, fields.group(1, 2, 3, 5))
        separator = fields[4]
        is_drop_frame = separator != ":" and round(rate) % 30 == 0  # as in 01:00:00;00 at 29.97 or 59.94
        timecode = cls(rate, drops=is_drop_frame, first_time=first_time)
        return timecode._replace(origin=timecode._count_of(3600 * hours + 60 * minutes + seconds, frames))

    @property
    def base(self) -> int:
        """The number of labels in a second, such as 30 at 29.97 frames a second."""
        return round(self.rate)

    @property
    def frames_a_day(self) -> int:
        """The count at which labels start again from 00:00:00:00."""
        return self._count_of(24 * 3600, 0)

    def count(self, seconds: float) -> int:
        """Return the count of the frame that starts at a time of playback."""
        return self.origin + max(round((seconds - self.first_time) * self.rate), 0)

    def at(self, seconds: float) -> str:
        """Return the label of the frame that starts at a time of playback."""
        return self.label(self.count(seconds))

    def label(self, count: int) -> str:
        """Return the label of a count. After midnight, labels start again from zero."""
        seconds, frames = self._seconds_and_frames(count)
        separator = ";" if self.drops else ":"
        digits = 3 if self.base > 100 else 2
        return f"{seconds // 3600 % 24:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}{separator}{frames:0{digits}d}"

    def recounted(self, rate: float) -> Self:
        """Return the timecode at another rate whose first frame has the same hours, minutes and seconds."""
        other = self._replace(rate=rate, drops=self.drops and round(rate) % 30 == 0)
        return other._replace(origin=math.floor(self.count_in(other, self.origin)))

    def count_in(self, other: "Timecode", count: int) -> Fraction:
        """Convert a count to another timecode's, keeping its label's time down to the fraction of a second."""
        seconds, frames = self._seconds_and_frames(count)
        return other._count_of(seconds, 0) + Fraction(frames * other.base, self.base)

    @property
    def _dropped_a_minute(self) -> int:
        """The labels that drop-frame leaves out at the start of each minute but every tenth: 2 at 29.97."""
        return self.base // 15 if self.drops else 0

    def _seconds_and_frames(self, count: int) -> tuple[int, int]:
        """Convert a count of frames since midnight to its label's seconds since midnight, and frames.

        Drop-frame timecode skips a few labels at the start of nine minutes in every ten. Those are added back first.
        """
        dropped = self._dropped_a_minute
        if dropped:
            frames_in_ten_minutes = 600 * self.base - 9 * dropped
            frames_in_short_minute = 60 * self.base - dropped
            ten_minutes, rest = divmod(count, frames_in_ten_minutes)
            further_minutes = max(rest - dropped, 0) // frames_in_short_minute
            count += dropped * (9 * ten_minutes + further_minutes)
        return divmod(count, self.base)

    def _count_of(self, seconds: int, frames: int) -> int:
        """Return the count of the label with those seconds since midnight, and frames."""
        minutes = seconds // 60
        return seconds * self.base + frames - self._dropped_a_minute * (minutes - minutes // 10)


def standard_rate(rate: float) -> float:
    """Return the nearest rate of film or television, preferring one that is a multiple or divisor of `rate`."""

    def unfitness(standard: float) -> tuple[bool, float]:
        """Return a key that sorts whole ratios first, and then small ones."""
        ratio = max(rate / standard, standard / rate)
        return not _is_whole(ratio), ratio

    return min(_STANDARD_RATES, key=unfitness)


def _is_whole(number: float) -> bool:
    return math.isclose(number, round(number), rel_tol=_RATE_TOLERANCE)
