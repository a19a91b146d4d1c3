"""Edit decision lists in the CMX 3600 format, which has room for 999 events, 24 hours and one frame rate."""

import math
import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from flobject_scale.errors import UsageError
from flobject_scale.media.video.timecode import Timecode, standard_rate
from flobject_scale.progress import printable

MOST_EVENTS = 999


class Event(NamedTuple):
    """A span of a source, in seconds of its playback."""

    source: str
    timecode: Timecode
    start: float
    end: float


class EditList:
    """One EDL. Its events play one after another, at the standard frame rate that suits the first one's source."""

    def __init__(self, first: Timecode) -> None:
        self._record = first.recounted(standard_rate(first.rate))._replace(origin=0)  # the edited timeline's clock
        self._lines: list[str] = []
        self._event_count = 0
        self._position = 0  # of the next event, in frames
        self._drops: bool | None = None  # whether the last event had drop-frame timecode

    def add(self, event: Event) -> bool:
        """Append an event if there is room, and tell whether there was."""
        timecode, first, length = self._frames_of(event)
        if self._event_count == MOST_EVENTS or self._position + length >= self._record.frames_a_day:
            return False
        self._event_count += 1
        if timecode.drops != self._drops:
            self._lines.append("FCM: DROP FRAME" if timecode.drops else "FCM: NON-DROP FRAME")
            self._drops = timecode.drops
        source_in = timecode.label(first)
        source_out = timecode.label(first + length)
        record = f"{self._record.label(self._position)} {self._record.label(self._position + length)}"
        # The event's number, the reel AX (any file), both sound channels and video, a cut, and then the four times.
        self._lines += ["", f"{self._event_count:03d}  AX       AA/V  C        {source_in} {source_out} {record}"]
        if source_out < source_in:
            # The source's timecode wraps at midnight. An M2 line sets a speed, here the normal one, and makes editing
            # programs take the event's length from its record times, which are those in the edited timeline.
            self._lines.append(f"M2   AX       {self._record.rate:05.1f}                {source_in.replace(';', ':')}")
        self._lines.append(f"* FROM CLIP NAME: {printable(posixpath.basename(event.source))}")
        self._lines.append(f"* FROM FILE: {printable(event.source)}")  # for OpenTimelineIO
        self._lines.append(f"* SOURCE FILE: {printable(event.source)}")
        if timecode.base != event.timecode.base:
            self._lines.append(f"* CONVERTED FROM {event.timecode.rate:.5g} FPS")
        self._position += length
        return True

    def text(self, title: str) -> str:
        """Return the file. The format has no field for the rate, so the title gives it."""
        lines = [f"TITLE: {printable(title)}, {self._record.rate:.5g} fps", *self._lines]
        return "".join(f"{line}\n" for line in lines)

    def _frames_of(self, event: Event) -> tuple[Timecode, int, int]:
        """Return an event's timecode at the list's rate, the number of its first frame, and its length in frames.

        Where the rates differ, it is rounded inward, so that it shows nothing of the shots beside it.
        """
        native = event.timecode
        timecode = native.recounted(self._record.rate)
        # Seconds become a frame number at the source's own rate, and then one at the list's rate.
        first = math.ceil(native.count_in(timecode, native.count(event.start)))
        stop = math.floor(native.count_in(timecode, native.count(event.end)))
        length = max(stop - first, 1)
        if max(first - timecode.origin, length) >= min(timecode.frames_a_day, self._record.frames_a_day):
            raise UsageError(
                f"{event.source} runs for over 24 hours, after which timecode repeats; "
                "leave its later shots out with --end, or choose the format csv"
            )
        return timecode, first, length


def edit_lists(events: Iterable[Event], *, by_rate: bool) -> list[EditList]:
    """Return as many lists as the events need. With `by_rate`, sources of different rates go in different lists."""
    lists: list[EditList] = []
    latest: dict[int | None, EditList] = {}  # the list that is being filled, for each rate
    for event in events:
        rate = round(standard_rate(event.timecode.rate)) if by_rate else None
        was_added = rate in latest and latest[rate].add(event)  # a full list refuses it
        if not was_added:
            latest[rate] = EditList(event.timecode)
            latest[rate].add(event)
            lists.append(latest[rate])
    return lists
