"""SMPTE timecode, and shots as a CMX 3600 edit decision list."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from flobject_scale.progress import printable

_USUAL_RATE = 25.0  # for a slideshow, or a source whose rate the store does not know
_RATES = (5, 99)  # that timecode can count


class Timecode(NamedTuple):
    rate: float
    origin: int = 0  # the count of the first frame
    drops: bool = False  # whether numbers are left out, so that an NTSC rate keeps to the clock

    @classmethod
    def of(cls, rate: float | None, first: str | None = None) -> Self:
        """Return the timecode of a source with that rate, whose first frame may have one of its own."""
        rate = rate if rate and _RATES[0] <= rate <= _RATES[1] else _USUAL_RATE
        if not (found := re.fullmatch(r"(\d\d):(\d\d):(\d\d)([:;.])(\d\d)", first or "")):
            return cls(rate)
        (hours, minutes, seconds, frames), base = map(int, found.group(1, 2, 3, 5)), round(rate)
        minutes, drops = 60 * hours + minutes, found[4] != ":" and base % 30 == 0
        dropped = drops * (base // 15) * (minutes - minutes // 10)
        return cls(rate, (60 * minutes + seconds) * base + frames - dropped, drops)

    def count(self, seconds: float) -> int:
        return self.origin + round(seconds * self.rate)

    def at(self, seconds: float) -> str:
        return self.written(self.count(seconds))

    def written(self, count: int) -> str:
        base = round(self.rate)
        if dropped := self.drops * (base // 15):
            tens, rest = divmod(count, 600 * base - 9 * dropped)
            count += dropped * (9 * tens + max(rest - dropped, 0) // (60 * base - dropped))
        seconds, frames = divmod(count, base)
        return f"{seconds // 3600 % 24:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}{':;'[self.drops]}{frames:02d}"


class Event(NamedTuple):
    source: str
    clock: Timecode
    start: float
    end: float


def edit_list(events: Iterable[Event], title: str) -> Iterator[str]:
    """Yield the lines of a list that plays the events in turn. It has one rate, which is that of the first."""
    yield f"TITLE: {printable(title)}"
    record, position, drops = None, 0, None
    for number, (source, clock, start, end) in enumerate(events, 1):
        record = record or clock._replace(origin=0)
        if round(clock.rate) != round(record.rate):
            clock = record._replace(origin=record.count(clock.origin / clock.rate))
        if clock.drops != drops:
            yield "FCM: DROP FRAME" if (drops := clock.drops) else "FCM: NON-DROP FRAME"
        first = clock.count(start)
        length = max(clock.count(end) - first, 1)
        times = (*map(clock.written, (first, first + length)), *map(record.written, (position, position + length)))
        yield f"\n{number:03d}  AX       AA/V  C        {' '.join(times)}"
        yield f"* FROM CLIP NAME: {printable(posixpath.basename(source))}"
        yield f"* SOURCE FILE: {printable(source)}"
        position += length
