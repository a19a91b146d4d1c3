"""A decoded frame that is linked to its neighbours, so that judging it can look back and ahead."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import cv2

from flobject_scale.media.shot_detection.thumbnails import difference, thumbnail_of
from flobject_scale.media.video.track import Timed

_LONGEST_REPEAT = 4  # frames on each side in which real change is looked for
_REPEAT_SHARE = 0.15  # of that change, which a repeat stays below
_REPEAT_NOISE = 24  # grey levels by which encoding the same picture again may move a pixel
_REMEMBERED = 40  # frames that have passed, whose thumbnails are kept


def frames_in_context(frames: Iterable[Timed]) -> Iterator["LinkedFrame"]:
    """Yield each frame as a node of a linked list, so that the caller can look at its neighbours.

    To bound memory, a frame loses its full picture as soon as the caller moves on, and is unlinked a few dozen frames
    later.
    """
    rest = iter(frames)
    first = next(rest, None)
    frame = LinkedFrame(first, None, rest) if first else None
    passed = deque[LinkedFrame]()
    while frame:
        yield frame
        del frame.picture
        passed.append(frame)
        if len(passed) > _REMEMBERED:
            passed.popleft().next = None
            passed[0].previous = None
        frame = frame.next


class LinkedFrame:
    """A frame in a doubly linked list, which grows from `rest` as far ahead as anyone looks."""

    def __init__(self, timed: Timed, previous: "LinkedFrame | None", rest: Iterator[Timed]) -> None:
        self.picture = timed.frame
        self.time = timed.time
        self.thumbnail = thumbnail_of(timed.frame)  # now, while the picture is in the processor's cache
        self.previous = previous
        self.is_first = previous is None
        self.is_spoilt = False  # by a flash, or by a cut that blends two shots in it
        self._rest = rest

    @cached_property
    def next(self) -> "LinkedFrame | None":
        """The following frame, which is decoded when it is first asked for."""
        timed = next(self._rest, None)
        return LinkedFrame(timed, self, self._rest) if timed else None

    @cached_property
    def change(self) -> float:
        """The mean change of the coarse thumbnail since the frame before, in grey levels."""
        return difference(self.previous.thumbnail.coarse, self.thumbnail.coarse) if self.previous else 0.0

    @cached_property
    def is_repeat(self) -> bool:
        """Whether it only repeats the frame before: it barely changes, while some frame on each side does.

        A scene that is simply still therefore has no repeats. At an end of the video, one side is enough.
        """
        if not self.previous:
            return False
        if cv2.norm(self.previous.thumbnail.fine, self.thumbnail.fine, cv2.NORM_INF) > _REPEAT_NOISE:
            return False
        was_compared = False
        for direction in (self.earlier(), self.later()):
            side = list(islice(direction, _LONGEST_REPEAT))
            if len(side) < _LONGEST_REPEAT or side[-1].is_first:
                continue  # the video ends too soon on this side
            side_changes_far_more = any(self._fine_change < _REPEAT_SHARE * other._fine_change for other in side)
            if not side_changes_far_more:
                return False
            was_compared = True
        return was_compared

    def earlier(self) -> Iterator["LinkedFrame"]:
        """Yield the frames before this one, nearest first, as far back as they are remembered."""
        frame = self.previous
        while frame:
            yield frame
            frame = frame.previous

    def later(self) -> Iterator["LinkedFrame"]:
        """Yield the frames after this one, decoding them as they are taken."""
        frame = self.next
        while frame:
            yield frame
            frame = frame.next

    @cached_property
    def _fine_change(self) -> float:
        """As `change`, but of the fine thumbnail, in which small movements show."""
        return difference(self.previous.thumbnail.fine, self.thumbnail.fine) if self.previous else 0.0
