"""Hard cuts. Flashes and blended frames are set aside first, and a small network judges the changes that stand out."""

from collections.abc import Iterable
from itertools import chain, islice, pairwise, takewhile

import cv2
import numpy as np

from flobject_scale.media.extraction.frames import Frame
from flobject_scale.media.shot_detection.mismatch import mismatch, unexplained_by_brightness
from flobject_scale.media.shot_detection.networks import chance_of
from flobject_scale.media.shot_detection.thumbnails import LEAST_CONTRAST, Thumbnail, difference, inside_bars

_REACH = 2  # changes on each side that a cut is compared with
_NEAR = 6  # frames on each side that this may look at, with repeats among them
_MIN_CHANGE = 0.25  # grey levels
_STANDS_OUT = 1.25
_OUTRIGHT = 0.7  # a change of this much contrast is looked at even if its neighbours are as large
_MIN_UNEXPLAINED, _MIN_LOST = 0.02, 0.12
_PLAIN, _WELL_LIT = 2, 40  # contrasts
_LIKELY = 0.7

_ANOTHER_SCENE = 0.3  # unexplained, between frames that have no neighbours to be compared with
_DOUBTFUL = 0.9  # the share of a cut's least change at which skipped frames are looked at
_RESTLESS = 0.6  # and that at which it is better not to skip

_SLIDE_CHANGE, _INK, _LEAST_INK = 0.03, 24, 24  # grey levels of a whole frame, and of a stroke; and pixels
_STILL = 0.2  # of that change

_FLASH_LEVELS = 5
_FLASH_SECONDS, _FLASH_FRAMES, _DARK_FRAMES = 0.45, 12, 3
_BLENDED_FRAMES = 2
_BLEND_STANDS_OUT = 3
_LEAST_BLEND = 1 / 16  # of the contrast


def starts_shot(frame: Frame) -> bool:
    """Judge a frame, after all before it. One that begins a flash or a blend marks those frames as spoilt."""
    if frame.is_first or frame.is_spoilt:
        return frame.is_first
    before = next(earlier for earlier in frame.earlier() if not earlier.is_spoilt)
    if before is frame.previous:
        if frame.is_near_skipped(_NEAR) and not _may_hide_a_change(frame):
            return False
        if _changes_slide(before, frame):
            return True
        if not _stands_out(before, frame):
            return False
        for spoilt in _flash(before, frame) or _blend(before, frame):
            spoilt.is_spoilt = True
        if frame.is_spoilt:
            return False
    if _is_to_or_from_plain(before, frame):
        return True
    return _differ(before.thumbnail, frame.thumbnail) and is_cut(cut_features(before, frame))


def is_cut(features: np.ndarray) -> bool:
    return chance_of("cut", features[None])[0, 0] > _LIKELY


def cut_features(before: Frame, after: Frame) -> np.ndarray:
    """Describe the change between two frames, and the least change nearby on each side, which may have other cuts.

    Differences are in units of the pictures' contrast, so a dim scene measures the same as a bright one.
    """
    first, second = inside_bars([before.thumbnail, after.thumbnail])
    own = _link(first, second)
    sides = [_distinct(chain([before], before.earlier()))[::-1], _distinct(chain([after], after.later()))]
    links = [[_link(*inside_bars([a.thumbnail, b.thumbnail])) for a, b in pairwise(side)] for side in sides]
    calmest = [np.min(side, axis=0)[:3] for side in links if side] or [own[:3]]
    levels = [np.sort(each.coarse, axis=None).astype(np.float32) for each in (first, second)]
    colours = [each.chroma.mean(axis=(1, 2)) for each in (first, second)]
    contrast = _mean_contrast(first, second)
    sizes = (
        difference(first.chroma, second.chroma) / contrast + 0.02,
        np.abs(colours[0] - colours[1]).mean() / contrast + 0.02,
        difference(*levels) / contrast + 0.02,
        min(first.contrast, second.contrast) + 1,
        min(max(after.time - before.time, 0.04), 2),
    )
    return np.concatenate(
        [own, np.min(calmest, axis=0), np.max(calmest, axis=0), np.log(sizes), [_correlation(first, second)]]
    )


def is_calm(frame: Frame) -> bool:
    """Whether, with the frame before it skipped, there would be no need to look at that one."""
    earlier = [each for each in islice(frame.earlier(), 1, 4) if not each.is_skipped]
    return bool(earlier) and not _differ(earlier[0].thumbnail, frame.thumbnail, _RESTLESS)


def look_unrelated(first: Thumbnail, second: Thumbnail) -> bool:
    """Guess whether two frames are of different shots, with none of those between or around them to go by."""
    first, second = inside_bars([first, second])
    return min(unexplained_by_brightness(first, second), mismatch(first, second).unexplained) > _ANOTHER_SCENE


def _link(first: Thumbnail, second: Thumbnail) -> np.ndarray:
    unexplained, *shares, roughness = mismatch(first, second)
    change = difference(first.coarse, second.coarse) / _mean_contrast(first, second)
    return np.array([np.log(change + 0.01), np.log(unexplained + 0.01), *shares, np.log(roughness + 0.05)])


def _mean_contrast(first: Thumbnail, second: Thumbnail) -> float:
    return (first.contrast + second.contrast) / 2 + 1


def _bounded_contrast(frame: Frame) -> float:
    """Return the contrast that thresholds of change are scaled by."""
    return min(max(frame.thumbnail.contrast, LEAST_CONTRAST), _WELL_LIT)


def _distinct(frames: Iterable[Frame], count: int = _REACH + 1) -> list[Frame]:
    return list(islice((frame for frame in frames if not (frame.is_spoilt or frame.is_repeat)), count))


def _stands_out(before: Frame, frame: Frame) -> bool:
    if frame.change < _MIN_CHANGE or frame.is_repeat:
        return False
    if frame.time - before.time > _FLASH_SECONDS or frame.change > _OUTRIGHT * _bounded_contrast(before):
        return True
    sides = (_distinct(way(), _REACH) for way in (frame.earlier, frame.later))  # the later need not be decoded yet
    return all(frame.change >= _STANDS_OUT * min((each.change for each in side), default=0) for side in sides)


def _changes_slide(before: Frame, frame: Frame) -> bool:
    """Whether it is a new slide between stills, which last longer than a cartoon holds a drawing."""
    if (
        frame.change < _SLIDE_CHANGE
        or before.change > _STILL * frame.change
        or not _is_new_slide(before.thumbnail, frame.thumbnail)
    ):
        return False
    earlier = takewhile(lambda each: each.time > before.time - _FLASH_SECONDS, before.earlier())
    return all(
        each.change < _STILL * frame.change
        for each in chain(islice(earlier, 20), islice(frame.later(), 2))
        if not each.is_skipped
    )


def _is_new_slide(first: Thumbnail, second: Thumbnail) -> bool:
    """Whether most of the writing on a plain ground has given way to other writing, however little there is."""
    is_changed = cv2.absdiff(first.fine, second.fine) > _INK
    if not _LEAST_INK <= np.count_nonzero(is_changed) < 0.1 * is_changed.size:
        return False
    marks = [cv2.absdiff(each.fine, cv2.medianBlur(each.fine, 5)) for each in (first, second)]
    is_plain = all(np.count_nonzero(each > 3) < 0.15 * each.size for each in marks)
    inks = [is_changed[each > _INK] for each in marks]
    return is_plain and all(len(ink) > _LEAST_INK / 2 and ink.mean() > 0.5 for ink in inks)


def _is_to_or_from_plain(before: Frame, frame: Frame) -> bool:
    """Whether one is of a single colour, and the other so unlike it that no fade leads there in a frame."""
    low, high = sorted(each.thumbnail.contrast for each in (before, frame))
    return low < _PLAIN and max(high, difference(before.thumbnail.coarse, frame.thumbnail.coarse)) > 6 * _PLAIN


def _may_hide_a_change(frame: Frame) -> bool:
    """Whether the decoded frames on each side differ as they would with a cut or a flash between them."""
    ways = (frame.earlier(), chain([frame], frame.later()))
    before, after = (next((each.thumbnail for each in way if not each.is_skipped), None) for way in ways)
    if not (before and after):
        return True
    is_relit = abs(before.mean - after.mean) > _DOUBTFUL * _FLASH_LEVELS
    return is_relit or _differ(before, after, _DOUBTFUL) or _is_new_slide(before, after)


def _differ(first: Thumbnail, second: Thumbnail, share: float = 1) -> bool:
    """Whether two frames differ by that share of what any cut does. The cheapest measures come first."""
    if difference(first.coarse, second.coarse) < share * _MIN_CHANGE:
        return False
    first, second = inside_bars([first, second])
    if min(first.contrast, second.contrast) < _PLAIN:  # it has no texture to lose
        return (
            difference(first.coarse, second.coarse) > share * _FLASH_LEVELS
            or max(first.contrast, second.contrast) > 2 * _PLAIN
        )
    if unexplained_by_brightness(first, second) < share * _MIN_UNEXPLAINED:
        return False
    found = mismatch(first, second)
    return found.unexplained > share * _MIN_UNEXPLAINED and found.gained > share * _MIN_LOST


def _flash(before: Frame, frame: Frame) -> list[Frame]:
    """Return the frames from this one on that are the picture before, lit up or blacked out for a moment."""
    usual, run, peak = before.thumbnail, list[Frame](), 0.0
    sign = 1 if frame.thumbnail.mean > usual.mean else -1
    if sign * (frame.thumbnail.mean - usual.mean) < _FLASH_LEVELS:
        return []
    for later in islice(chain([frame], frame.later()), 1 + (_FLASH_FRAMES if sign > 0 else _DARK_FRAMES)):
        excess = sign * (later.thumbnail.mean - usual.mean)
        if later.time - before.time > _FLASH_SECONDS:
            break
        if excess < 0.12 * peak or not _is_relit(usual, later.thumbnail, sign):
            return run if excess < 0.8 * peak else []
        run.append(later)
        peak = max(peak, excess)
    return []


def _is_relit(usual: Thumbnail, other: Thumbnail, sign: int) -> bool:
    """Whether light has only been added, or only taken away, to the same picture or until little is left of it."""
    usual, other = inside_bars([usual, other])
    if sign * (other.mean - usual.mean) < 0.7 * difference(usual.coarse, other.coarse):
        return False
    if sign < 0:
        return other.contrast < 2 * _PLAIN or _correlation(usual, other) > 0.5
    is_washed_out = np.mean(other.coarse > other.coarse.max() - 12.0) > 0.4
    is_in_part = np.mean(cv2.absdiff(usual.coarse, other.coarse) < 5) > 0.4  # as under a rolling shutter
    return bool(is_washed_out or is_in_part) or _correlation(usual, other) > 0.5


def _blend(before: Frame, frame: Frame) -> list[Frame]:
    """Return the frames from this one on that mix the picture before with another, as a change of frame rate does."""
    if frame.change < _LEAST_BLEND * _bounded_contrast(before):
        return []
    ahead = _distinct(chain([frame], frame.later()), _BLENDED_FRAMES + 2)
    for count in range(1, len(ahead) - 1):
        first, last = before.thumbnail, ahead[count].thumbnail
        if (
            difference(first.coarse, last.coarse) > _BLEND_STANDS_OUT * max(before.change, ahead[count + 1].change)
            and all(_is_between(first, each.thumbnail, last) for each in ahead[:count])
            and look_unrelated(first, last)
        ):
            return list(islice(chain([frame], frame.later()), _frames_between(frame, ahead[count])))
    return []


def _frames_between(frame: Frame, later: Frame) -> int:
    return next(count for count, each in enumerate(frame.later(), 1) if each is later)


def _is_between(first: Thumbnail, middle: Thumbnail, last: Thumbnail) -> bool:
    """Whether the step to it and the step from it go one way, and neither is slight."""
    there, on = (b.coarse.ravel().astype(np.float32) - a.coarse.ravel() for a, b in ((first, middle), (middle, last)))
    lengths = np.linalg.norm(there), np.linalg.norm(on)
    return bool(there @ on > 0.6 * lengths[0] * lengths[1] and min(lengths) > 0.08 * sum(lengths))


def _correlation(first: Thumbnail, second: Thumbnail) -> float:
    product = cv2.mean(first.coarse.astype(np.float32) * second.coarse)[0]
    return (product - first.mean * second.mean) / (first.contrast * second.contrast + 1)
