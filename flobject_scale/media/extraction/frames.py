"""A frame among its neighbours. Its picture is looked at only when asked, so most skipped frames are never needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice

import av
import cv2

from flobject_scale.media.shot_detection.thumbnails import Thumbnail, difference, thumbnail_of
from flobject_scale.media.video.track import Skipped, Timed

_LONGEST_REPEAT = 4
_REPEAT_SHARE = 0.15  # of the change nearby
_REPEAT_NOISE = 24  # grey levels by which encoding the same picture again may move a pixel
_REMEMBERED = 40  # frames that have passed, whose thumbnails are kept


def frames_in_context(frames: Iterable[Timed], may_skip: Callable[[], bool] = lambda: False) -> Iterator["Frame"]:
    """Yield each frame, linked to its neighbours. The pictures of those that have passed are let go.

    `may_skip` is asked once the first frame has come. Without that, fewer are held, and decoding is faster.
    """
    rest, passed = iter(frames), deque[Frame]()
    frame = Frame(first, None, rest, may_skip()) if (first := next(rest, None)) else None
    while frame:
        yield frame
        frame.release()
        passed.append(frame)
        if len(passed) > _REMEMBERED:
            passed.popleft().next = passed[0].previous = None
        frame = frame.next


class Frame:
    """`next` decodes as far ahead as a judgement needs."""

    def __init__(self, timed: Timed, previous: "Frame | None", rest: Iterator[Timed], may_skip: bool) -> None:
        self._may_skip = may_skip
        self._picture, self.time, self.previous, self._rest = timed.frame, timed.time, previous, rest
        self.is_first, self.is_skipped = previous is None, isinstance(timed.frame, Skipped)
        self.is_spoilt = False  # by a flash, or by a cut that blends two shots in it
        self.since_skipped: int = 0 if self.is_skipped else previous.since_skipped + 1 if previous else _REMEMBERED
        self._thumbnail = None if self.is_skipped else thumbnail_of(timed.frame)  # while the picture is in the cache

    @cached_property
    def next(self) -> "Frame | None":
        return Frame(timed, self, self._rest, self._may_skip) if (timed := next(self._rest, None)) else None

    @property
    def picture(self) -> av.VideoFrame:
        return self._picture.decoded() if isinstance(self._picture, Skipped) else self._picture

    @property
    def thumbnail(self) -> Thumbnail:
        self._thumbnail = self._thumbnail or thumbnail_of(self.picture)
        return self._thumbnail

    def release(self) -> None:
        if not isinstance(self._picture, Skipped):
            del self._picture
        elif self._picture.frame:
            self._thumbnail, self._picture.frame = self.thumbnail, None

    @cached_property
    def change(self) -> float:
        """The coarse change since the frame before, in grey levels."""
        return difference(self.previous.thumbnail.coarse, self.thumbnail.coarse) if self.previous else 0.0

    @cached_property
    def is_slight(self) -> bool:
        """Whether no pixel has changed more than it could in a repeat."""
        earlier = self.previous
        return bool(earlier and cv2.norm(earlier.thumbnail.fine, self.thumbnail.fine, cv2.NORM_INF) <= _REPEAT_NOISE)

    @cached_property
    def is_repeat(self) -> bool:
        """Whether it barely changes while the frames around it do. A scene that is simply still has no repeats."""
        if not self.is_slight:
            return False
        sides: Iterable[list[Frame]] = (
            side
            for way in (self.earlier, self.later)
            if len(side := [*islice(way(), _LONGEST_REPEAT)]) == _LONGEST_REPEAT and not side[-1].is_first
        )
        if self._may_skip:  # the frames at hand may settle it
            sides = [sorted(side, key=Frame._needs_skipped) for side in sides]
            sides = sorted(sides, key=lambda side: sum(map(Frame._needs_skipped, side)))
        verdicts = (any(self._step < _REPEAT_SHARE * other._step for other in side) for side in sides)
        return next(verdicts, False) and all(verdicts)

    def is_near_skipped(self, reach: int) -> bool:
        if not self._may_skip:
            return False
        *_, ahead = self, *islice(self.later(), reach)
        return ahead.since_skipped <= 2 * reach + 2

    def earlier(self) -> Iterator["Frame"]:
        frame = self.previous
        while frame:
            yield frame
            frame = frame.previous

    def later(self) -> Iterator["Frame"]:
        frame = self.next
        while frame:
            yield frame
            frame = frame.next

    @cached_property
    def _step(self) -> float:
        return difference(self.previous.thumbnail.fine, self.thumbnail.fine) if self.previous else 0.0

    def _needs_skipped(self) -> bool:
        return self.since_skipped <= 1
