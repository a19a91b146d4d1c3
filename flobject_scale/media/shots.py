"""Hard cuts and repeated frames, found on thumbnails that are read straight from the decoder's luma plane."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from flobject_scale.media.track import Timed
from flobject_scale.vision.flow import pixel_grid

_FINE = (128, 72)
_COARSE = (32, 18)

_LONGEST_REPEAT = 4
_REPEAT_SHARE = 0.15  # of the change nearby
_REPEAT_NOISE = 24  # grey levels by which encoding the same picture again may move a pixel

_REACH = 2  # frames on each side that a cut is compared with
_MIN_CHANGE = 1.0  # grey levels
_STANDS_OUT = 1.25
_MIN_UNEXPLAINED = 0.08
_UNEXPLAINED_RATIO = 2.2


@dataclass
class Thumbnail:
    """A frame's luma at two small sizes."""

    fine: np.ndarray
    coarse: np.ndarray
    change: float = 0.0  # since the frame before

    @cached_property
    def standardised(self) -> np.ndarray:
        smooth = cv2.GaussianBlur(self.fine, (5, 5), 1.0)
        mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(smooth))
        gain = 48 / max(deviation, 12)
        return cv2.addWeighted(smooth, gain, smooth, 0, 128 - gain * mean)


def mark_cuts(frames: Iterable[Timed]) -> Iterator[tuple[Timed, bool]]:
    """Yield each frame that is not a repeat, and whether a new shot starts with it."""
    distinct = _with_changes(_without_repeats(_with_changes(_thumbnails(frames), "fine")), "coarse")
    for timed, before, thumbnail, after in _in_context(distinct, _REACH + 1, _REACH):
        yield timed, not before or _is_cut(before, thumbnail, after)


def _thumbnails(frames: Iterable[Timed]) -> Iterator[tuple[Timed, Thumbnail]]:
    scaler = VideoReformatter()
    for timed in frames:
        frame = timed.frame
        if not _depth(frame.format.name):
            frame = scaler.reformat(frame, *_FINE, "yuv420p", interpolation="POINT", threads=1)
        fine = _luma_grid(frame.planes[0], _depth(frame.format.name))
        yield timed, Thumbnail(fine, cv2.resize(fine, _COARSE, interpolation=cv2.INTER_AREA))


@cache
def _depth(format_name: str) -> int:
    """Return the bit depth of a planar YUV format, and 0 for any other."""
    is_plain = format_name.startswith("yuv") and not format_name.endswith("be")
    return av.VideoFormat(format_name).components[0].bits if is_plain else 0


def _luma_grid(plane: av.video.plane.VideoPlane, depth: int) -> np.ndarray:
    values = np.frombuffer(plane, np.uint8 if depth == 8 else np.uint16).reshape(plane.height, -1)  # type: ignore[call-overload]
    points = cv2.resize(values[:, : plane.width], _FINE, interpolation=cv2.INTER_NEAREST)
    return points if depth == 8 else (points >> depth - 8).astype(np.uint8)


def _with_changes(pairs: Iterable[tuple[Timed, Thumbnail]], view: str) -> Iterator[tuple[Timed, Thumbnail]]:
    previous = None
    for timed, thumbnail in pairs:
        change = _difference(getattr(previous, view), getattr(thumbnail, view)) if previous else 0.0
        yield timed, Thumbnail(thumbnail.fine, thumbnail.coarse, change)
        previous = thumbnail


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def _in_context(
    pairs: Iterable[tuple[Timed, Thumbnail]], behind: int, ahead: int
) -> Iterator[tuple[Timed, list[Thumbnail], Thumbnail, list[Thumbnail]]]:
    """Yield each frame with the thumbnails around it. Frames that have passed are let go, as they can be large."""
    before: deque[Thumbnail] = deque(maxlen=behind)
    waiting: deque[tuple[Timed, Thumbnail]] = deque()
    rest = iter(pairs)
    while True:
        while len(waiting) <= ahead and (pair := next(rest, None)):
            waiting.append(pair)
        if not waiting:
            return
        timed, thumbnail = waiting.popleft()
        yield timed, list(before), thumbnail, [later for _, later in waiting]
        before.append(thumbnail)


def _without_repeats(pairs: Iterable[tuple[Timed, Thumbnail]]) -> Iterator[tuple[Timed, Thumbnail]]:
    """Drop repeated frames, which barely change while those around them do. A scene that is simply still has none."""
    for timed, before, thumbnail, after in _in_context(pairs, _LONGEST_REPEAT + 1, _LONGEST_REPEAT):
        sides = [side for side in (before[1:], after) if len(side) == _LONGEST_REPEAT]
        nearby = min((max(other.change for other in side) for side in sides), default=0.0)
        is_slight = before and thumbnail.change < _REPEAT_SHARE * nearby
        if not (is_slight and cv2.norm(before[-1].fine, thumbnail.fine, cv2.NORM_INF) <= _REPEAT_NOISE):
            yield timed, thumbnail


def _is_cut(before: list[Thumbnail], thumbnail: Thumbnail, after: list[Thumbnail]) -> bool:
    """Whether a change stands out from its neighbours, is not explained by motion, and lasts."""
    nearby = sorted(other.change for other in before[1:] + after)
    usual = nearby[-2] if len(nearby) > 1 else 0.0  # the largest may be another cut
    if thumbnail.change < max(_MIN_CHANGE, _STANDS_OUT * usual):
        return False
    run, here = [*before, thumbnail, *after], len(before)
    if (unexplained := _unexplained(before[-1], thumbnail)) <= _MIN_UNEXPLAINED:
        return False
    beside = [_unexplained(run[at - 1], run[at]) for at in (here - 1, here + 1) if 0 < at < len(run)]
    bar = max(_MIN_UNEXPLAINED, _UNEXPLAINED_RATIO * min(np.mean(beside or 0), 2 * min(beside, default=0)))
    across = [(before[-1], later) for later in after] + [(earlier, thumbnail) for earlier in before[:-1]]
    # After a flash, the old picture is back.
    return unexplained > bar and all(_unexplained(*pair) > bar for pair in across)


def _unexplained(first: Thumbnail, second: Thumbnail) -> float:
    """Return two thumbnails' difference after brightness and motion are compensated, in units of their contrast."""
    a, b = first.standardised, second.standardised
    flow = _coarse_flow().calc(a, b, None)
    moved = cv2.remap(b, flow + pixel_grid(*a.shape), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return _difference(a, moved) / 48


@cache
def _coarse_flow() -> cv2.DISOpticalFlow:
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(1)
    return solver
