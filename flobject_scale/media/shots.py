"""Hard cuts and repeated frames. A frame is judged only when asked, so most skipped frames are never needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice

import av
import cv2
import numpy as np

from flobject_scale.media.thumbnails import Thumbnail, difference, thumbnail_of, unexplained, unexplained_by_brightness
from flobject_scale.media.track import Skipped, Timed

_LONGEST_REPEAT = 4
_REPEAT_SHARE = 0.15  # of the change nearby
_REPEAT_NOISE = 24  # grey levels by which encoding the same picture again may move a pixel

_REACH = 2  # frames on each side that a cut is compared with
_MIN_CHANGE = 1.0  # grey levels
_STANDS_OUT = 1.25
_MIN_UNEXPLAINED = 0.08
_UNEXPLAINED_RATIO = 2.2

_ANOTHER_SCENE = 0.3  # unexplained, between frames that have no neighbours to be compared with

_DOUBTFUL = 0.9  # the share of a cut's least change at which skipped frames are looked at
_RESTLESS = 0.6  # and that at which it is better not to skip
_NEAR = _REACH + _LONGEST_REPEAT  # frames on each side that judging a cut may look at
_REMEMBERED = 32  # frames that have passed, whose thumbnails are kept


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
    """A frame among its neighbours. `next` decodes as far ahead as a judgement needs."""

    def __init__(self, timed: Timed, previous: "Frame | None", rest: Iterator[Timed], may_skip: bool) -> None:
        self._may_skip = may_skip
        self._picture, self.time, self.previous, self._rest = timed.frame, timed.time, previous, rest
        self.is_first, self.is_skipped = previous is None, isinstance(timed.frame, Skipped)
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
            for way in (self._earlier, self._later)
            if len(side := [*islice(way(), _LONGEST_REPEAT)]) == _LONGEST_REPEAT and not side[-1].is_first
        )
        if self._may_skip:  # the frames at hand may settle it
            sides = [sorted(side, key=Frame._needs_skipped) for side in sides]
            sides = sorted(sides, key=lambda side: sum(map(Frame._needs_skipped, side)))
        verdicts = (any(self._step < _REPEAT_SHARE * other._step for other in side) for side in sides)
        return next(verdicts, False) and all(verdicts)

    @property
    def starts_shot(self) -> bool:
        """Whether a change stands out from its neighbours, is not explained by motion, and lasts."""
        if self.is_first:
            return True
        if self._may_skip and self._is_near_skipped() and not self._decoded_from_here()._may_hide_a_cut:
            return False
        if self.is_repeat or self._change < _MIN_CHANGE:
            return False
        before = _distinct(self._earlier(), _REACH + 1)[::-1]
        if sum(self._change < _STANDS_OUT * other._change for other in before[1:]) > 1:
            return False  # whatever comes after, which need not be decoded yet
        after = _distinct(self._later(), _REACH)
        nearby = sorted(other._change for other in before[1:] + after)
        usual = nearby[-2] if len(nearby) > 1 else 0.0  # the largest may be another cut
        run = [frame.thumbnail for frame in (*before, self, *after)]
        return self._change >= _STANDS_OUT * usual and _is_lasting_break(run, len(before))

    def is_calm(self) -> bool:
        """Whether, with the frame before it skipped, there would be no need to look at that one."""
        earlier = [frame for frame in islice(self._earlier(), 1, 4) if not frame.is_skipped]
        return bool(earlier) and not _differ(earlier[0].thumbnail, self.thumbnail, _RESTLESS)

    @cached_property
    def _step(self) -> float:
        return difference(self.previous.thumbnail.fine, self.thumbnail.fine) if self.previous else 0.0

    @cached_property
    def _change(self) -> float:
        """The coarse change since the last frame that is no repeat."""
        earlier = next((frame for frame in self._earlier() if not frame.is_repeat), None)
        return difference(earlier.thumbnail.coarse, self.thumbnail.coarse) if earlier else 0.0

    @cached_property
    def _may_hide_a_cut(self) -> bool:
        """Whether a cut could lie between the last decoded frame and this one, which would then differ as it does."""
        earlier = next((frame for frame in self._earlier() if not frame.is_skipped), None)
        return not earlier or self.is_skipped or _differ(earlier.thumbnail, self.thumbnail, _DOUBTFUL)

    def _is_near_skipped(self) -> bool:
        ahead = self
        for _ in range(_NEAR):
            ahead = ahead.next or ahead
        return ahead.since_skipped <= 2 * _NEAR + 2

    def _decoded_from_here(self) -> "Frame":
        return self.next._decoded_from_here() if self.is_skipped and self.next else self

    def _needs_skipped(self) -> bool:
        return self.since_skipped <= 1

    def _earlier(self) -> Iterator["Frame"]:
        frame = self.previous
        while frame:
            yield frame
            frame = frame.previous

    def _later(self) -> Iterator["Frame"]:
        frame = self.next
        while frame:
            yield frame
            frame = frame.next


def look_unrelated(first: Thumbnail, second: Thumbnail) -> bool:
    """Guess whether two frames are of different shots, with none of those between or around them to go by."""
    return unexplained_by_brightness(first, second) > _ANOTHER_SCENE and unexplained(first, second) > _ANOTHER_SCENE


def _distinct(frames: Iterator[Frame], count: int) -> list[Frame]:
    return list(islice((frame for frame in frames if not frame.is_repeat), count))


def _differ(first: Thumbnail, second: Thumbnail, share: float) -> bool:
    """Whether two frames differ by that share of what any cut does. The cheapest measures come first."""
    return (
        difference(first.coarse, second.coarse) >= share * _MIN_CHANGE
        and unexplained_by_brightness(first, second) > share * _MIN_UNEXPLAINED
        and unexplained(first, second) > share * _MIN_UNEXPLAINED
    )


def _is_lasting_break(run: list[Thumbnail], here: int) -> bool:
    if (own := unexplained(run[here - 1], run[here])) <= _MIN_UNEXPLAINED:
        return False
    beside = [unexplained(run[at - 1], run[at]) for at in (here - 1, here + 1) if 0 < at < len(run)]
    bar = max(_MIN_UNEXPLAINED, _UNEXPLAINED_RATIO * min(np.mean(beside or 0), 2 * min(beside, default=0)))
    across = [(run[here - 1], later) for later in run[here + 1 :]] + [(early, run[here]) for early in run[: here - 1]]
    # After a flash, the old picture is back.
    return own > bar and all(unexplained(*pair) > bar for pair in across)
