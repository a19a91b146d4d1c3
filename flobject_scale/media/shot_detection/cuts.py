"""Hard cuts. Flashes and blended frames are set aside first, and a small network judges the changes that stand out."""

from collections.abc import Iterable
from itertools import chain, islice, pairwise, takewhile

import cv2
import numpy as np

from flobject_scale.media.extraction.frames import LinkedFrame
from flobject_scale.media.shot_detection.mismatch import mismatch, most_gained, unexplained_by_brightness
from flobject_scale.media.shot_detection.networks import chance_of
from flobject_scale.media.shot_detection.thumbnails import LEAST_CONTRAST, Thumbnail, difference, inside_bars

_REACH = 2  # changes on each side that a cut is compared with
_MIN_CHANGE = 0.25  # grey levels
_STANDS_OUT = 1.25  # times the least change on each side
_OUTRIGHT = 0.7  # a change of this much contrast is looked at even if its neighbours are as large
# What any cut has at least, in a `Mismatch`.
_MIN_UNEXPLAINED = 0.02
_MIN_LOST = 0.12
# Contrasts, in grey levels.
_PLAIN_CONTRAST = 2
_WELL_LIT = 40
_MOST_FADE_STEP = 12  # grey levels from a plain frame to the next of a fade
_LIKELY = 0.7  # the network's probability above which a change is a cut
_ANOTHER_SCENE = 0.3  # unexplained, between frames that have no neighbours to be compared with

_SLIDE_CHANGE = 0.03  # grey levels, over the whole frame
_STILL_SHARE = 0.2  # of a slide's change, which the frames around it stay below
_STILL_BEFORE = 20  # frames that are checked for that, at most
_STILL_AFTER = 2
_INK = 24  # grey levels by which writing differs from its ground
_LEAST_INK = 24  # pixels
_MOST_INK_SHARE = 0.1  # of the pixels, that a change of writing alters
_FAINTEST_MARK = 3  # grey levels
_MOST_MARKED_SHARE = 0.15  # of the pixels of a plain ground

_FLASH_LEVELS = 5  # by which it changes the mean brightness, at least
_FLASH_SECONDS = 0.45
_FLASH_FRAMES = 12
_FADED_SHARE = 0.12  # of its peak, below which a flash is over
_FALLEN_SHARE = 0.8  # of its peak, below which the brightness must be afterwards
_ONE_WAY_SHARE = 0.7  # of the whole difference, which a change of light makes in the mean
_WASHED_OUT_LEVELS = 12.0  # from the brightest pixel
_UNLIT_LEVELS = 5  # by which a pixel that a flash misses may change
_MUCH_OF_A_PICTURE = 0.4
_DARK_FRAMES = 3  # of a blackout
_SAME_PICTURE = 0.5  # the correlation of a picture with itself in other light

_BLENDED_FRAMES = 2
_BLEND_STANDS_OUT = 3  # times the changes before and after it
_LEAST_BLEND = 1 / 16  # of the contrast
_LEAST_BLEND_COSINE = 0.6  # between the steps into a blended frame and out of it
_LEAST_STEP_SHARE = 0.08  # of both steps together


def starts_shot(frame: LinkedFrame) -> bool:
    """Tell whether a frame is the first of all, or the first after a hard cut. Call it for every frame, in order.

    If the frame begins a flash, or a blend of two shots, this sets `is_spoilt` on those frames, and none of them starts
    a shot. The first good frame after them is then compared with the last good one before.
    """
    if frame.is_first:
        return True
    if frame.is_spoilt:
        return False
    before = next(earlier for earlier in frame.earlier() if not earlier.is_spoilt)
    if before is frame.previous:  # no spoilt frames lie between them
        if _changes_slide(before, frame):
            return True
        if not _stands_out(before, frame):
            return False
        for spoilt in _flash_frames(before, frame) or _blended_frames(before, frame):
            spoilt.is_spoilt = True
        if frame.is_spoilt:
            return False
    if _is_to_or_from_plain(before, frame):
        return True
    return _may_be_cut(before.thumbnail, frame.thumbnail) and is_cut(cut_features(before, frame))


def is_cut(features: np.ndarray) -> bool:
    """Have the network judge the `cut_features` of one change."""
    return chance_of("cut", features[None])[0, 0] > _LIKELY


def cut_features(before: LinkedFrame, after: LinkedFrame) -> np.ndarray:
    """Return the cut network's input vector for the change between two frames.

    It describes that change; the least change among a few frames on each side, since those may have other cuts; and how
    colour and brightness differ. Differences are in units of the pictures' contrast, so a dim scene measures the same
    as a bright one. The small constants keep the logarithms finite.
    """
    first, second = inside_bars([before.thumbnail, after.thumbnail])
    change = _change_features(first, second)
    earlier = _distinct_frames(chain([before], before.earlier()))[::-1]
    later = _distinct_frames(chain([after], after.later()))
    # If neither side has two frames, the change itself stands in for theirs.
    calmest = [_least_change(side) for side in (earlier, later) if len(side) > 1] or [change[:3]]
    sorted_lumas = [np.sort(thumbnail.coarse, axis=None).astype(np.float32) for thumbnail in (first, second)]
    colours = [thumbnail.chroma.mean(axis=(1, 2)) for thumbnail in (first, second)]
    contrast = _mean_contrast(first, second)
    magnitudes = (
        difference(first.chroma, second.chroma) / contrast + 0.02,
        np.abs(colours[0] - colours[1]).mean() / contrast + 0.02,
        difference(*sorted_lumas) / contrast + 0.02,  # of the histograms
        min(first.contrast, second.contrast) + 1,
        min(max(after.time - before.time, 0.04), 2),  # seconds, as from 25 frames a second to a slide show
    )
    return np.concatenate(
        [change, np.min(calmest, axis=0), np.max(calmest, axis=0), np.log(magnitudes), [_correlation(first, second)]]
    )


def look_unrelated(first: Thumbnail, second: Thumbnail) -> bool:
    """Guess whether two frames are of different shots, with none of those between or around them to go by."""
    first, second = inside_bars([first, second])
    return min(unexplained_by_brightness(first, second), mismatch(first, second).unexplained) > _ANOTHER_SCENE


def _change_features(first: Thumbnail, second: Thumbnail) -> np.ndarray:
    """Return the mean difference of two thumbnails, followed by the fields of their `Mismatch`.

    Those that are not shares are given as logarithms, with a small constant to keep them finite.
    """
    unexplained, *shares, roughness = mismatch(first, second)
    change = difference(first.coarse, second.coarse) / _mean_contrast(first, second)
    return np.array([np.log(change + 0.01), np.log(unexplained + 0.01), *shares, np.log(roughness + 0.05)])


def _least_change(frames: list[LinkedFrame]) -> np.ndarray:
    """Return the minima of the first three `_change_features`, over the steps from each frame to the next."""
    changes = [_change_features(*inside_bars([one.thumbnail, other.thumbnail])) for one, other in pairwise(frames)]
    return np.min(changes, axis=0)[:3]


def _mean_contrast(first: Thumbnail, second: Thumbnail) -> float:
    """Return the mean of two thumbnails' contrasts, plus 1, so that it is safe to divide by."""
    return (first.contrast + second.contrast) / 2 + 1


def _bounded_contrast(frame: LinkedFrame) -> float:
    """Return the contrast that thresholds of change are scaled by."""
    return min(max(frame.thumbnail.contrast, LEAST_CONTRAST), _WELL_LIT)


def _distinct_frames(frames: Iterable[LinkedFrame], count: int = _REACH + 1) -> list[LinkedFrame]:
    """Return the first `count` frames that are neither spoilt nor repeats."""
    return list(islice((frame for frame in frames if not (frame.is_spoilt or frame.is_repeat)), count))


def _stands_out(before: LinkedFrame, frame: LinkedFrame) -> bool:
    """Tell whether a frame's change is worth a closer look: it is large, follows a pause, or exceeds those nearby."""
    if frame.change < _MIN_CHANGE or frame.is_repeat:
        return False
    if frame.time - before.time > _FLASH_SECONDS or frame.change > _OUTRIGHT * _bounded_contrast(before):
        return True
    for direction in (frame.earlier(), frame.later()):  # the later ones are decoded only if need be
        least_nearby = min((other.change for other in _distinct_frames(direction, _REACH)), default=0)
        if frame.change < _STANDS_OUT * least_nearby:
            return False
    return True


def _changes_slide(before: LinkedFrame, frame: LinkedFrame) -> bool:
    """Tell whether a frame is a new slide. It must follow a still that lasts longer than a cartoon holds a drawing."""
    if frame.change < _SLIDE_CHANGE or before.change > _STILL_SHARE * frame.change:
        return False
    if not _is_new_slide(before.thumbnail, frame.thumbnail):
        return False
    recent = takewhile(lambda earlier: earlier.time > before.time - _FLASH_SECONDS, before.earlier())
    around = chain(islice(recent, _STILL_BEFORE), islice(frame.later(), _STILL_AFTER))
    return all(other.change < _STILL_SHARE * frame.change for other in around)


def _is_new_slide(first: Thumbnail, second: Thumbnail) -> bool:
    """Tell whether most of the writing on a plain ground has given way to other writing, however little there is."""
    is_changed = cv2.absdiff(first.fine, second.fine) > _INK
    if not _LEAST_INK <= np.count_nonzero(is_changed) < _MOST_INK_SHARE * is_changed.size:
        return False
    for thumbnail in (first, second):
        marks = cv2.absdiff(thumbnail.fine, cv2.medianBlur(thumbnail.fine, 5))  # thin strokes, without their ground
        has_plain_ground = np.count_nonzero(marks > _FAINTEST_MARK) < _MOST_MARKED_SHARE * marks.size
        ink_changed = is_changed[marks > _INK]  # a flag for each pixel of writing
        has_other_writing = len(ink_changed) > _LEAST_INK / 2 and ink_changed.mean() > 0.5
        if not (has_plain_ground and has_other_writing):
            return False
    return True


def _is_to_or_from_plain(before: LinkedFrame, frame: LinkedFrame) -> bool:
    """Tell whether one frame is of a single colour, and the other too unlike it to be one step of a fade."""
    low, high = sorted([before.thumbnail.contrast, frame.thumbnail.contrast])
    change = difference(before.thumbnail.coarse, frame.thumbnail.coarse)
    return low < _PLAIN_CONTRAST and max(high, change) > _MOST_FADE_STEP


def _may_be_cut(first: Thumbnail, second: Thumbnail) -> bool:
    """Tell whether two frames differ by as much as any cut does. The cheapest measures come first."""
    if difference(first.coarse, second.coarse) < _MIN_CHANGE:
        return False
    first, second = inside_bars([first, second])
    if min(first.contrast, second.contrast) < _PLAIN_CONTRAST:  # it has no texture to lose
        has_other_level = difference(first.coarse, second.coarse) > _FLASH_LEVELS
        return has_other_level or max(first.contrast, second.contrast) > 2 * _PLAIN_CONTRAST
    if unexplained_by_brightness(first, second) < _MIN_UNEXPLAINED or most_gained(first, second) <= _MIN_LOST:
        return False
    after_motion = mismatch(first, second)
    return after_motion.unexplained > _MIN_UNEXPLAINED and after_motion.gained > _MIN_LOST


def _flash_frames(before: LinkedFrame, frame: LinkedFrame) -> list[LinkedFrame]:
    """Return the frames of a flash or a brief blackout that starts at this frame, or an empty list.

    They show the picture before in other light, and the brightness must then fall back from its peak.
    """
    usual = before.thumbnail
    sign = 1 if frame.thumbnail.mean > usual.mean else -1  # a flash, or a blackout
    if sign * (frame.thumbnail.mean - usual.mean) < _FLASH_LEVELS:
        return []
    longest = _FLASH_FRAMES if sign > 0 else _DARK_FRAMES
    flashed: list[LinkedFrame] = []
    peak = 0.0
    for later in islice(chain([frame], frame.later()), longest + 1):
        if later.time - before.time > _FLASH_SECONDS:
            break
        excess = sign * (later.thumbnail.mean - usual.mean)
        has_faded = excess < _FADED_SHARE * peak
        if has_faded or not _is_relit(usual, later.thumbnail, sign):
            return flashed if excess < _FALLEN_SHARE * peak else []
        flashed.append(later)
        peak = max(peak, excess)
    return []  # it lasts too long


def _is_relit(usual: Thumbnail, other: Thumbnail, sign: int) -> bool:
    """Tell whether `other` is the usual picture with light added (`sign` 1) or taken away (-1).

    It must still resemble that picture, unless it is so bright or so dark that little is left.
    """
    usual, other = inside_bars([usual, other])
    goes_one_way = sign * (other.mean - usual.mean) >= _ONE_WAY_SHARE * difference(usual.coarse, other.coarse)
    if not goes_one_way:
        return False
    if sign < 0:
        return other.contrast < 2 * _PLAIN_CONTRAST or _correlation(usual, other) > _SAME_PICTURE
    is_washed_out = np.mean(other.coarse > other.coarse.max() - _WASHED_OUT_LEVELS) > _MUCH_OF_A_PICTURE
    # Under a rolling shutter, a flash leaves part of the frame unchanged.
    is_lit_in_part = np.mean(cv2.absdiff(usual.coarse, other.coarse) < _UNLIT_LEVELS) > _MUCH_OF_A_PICTURE
    return bool(is_washed_out or is_lit_in_part) or _correlation(usual, other) > _SAME_PICTURE


def _blended_frames(before: LinkedFrame, frame: LinkedFrame) -> list[LinkedFrame]:
    """Return the one or two frames from this one on that mix two shots, with their repeats, or an empty list.

    A conversion of the frame rate leaves such frames at a cut.
    """
    if frame.change < _LEAST_BLEND * _bounded_contrast(before):
        return []
    ahead = _distinct_frames(chain([frame], frame.later()), _BLENDED_FRAMES + 2)
    for count in range(1, len(ahead) - 1):  # try one blended frame, and then two
        after = ahead[count]
        first = before.thumbnail
        last = after.thumbnail
        change_outside = max(before.change, ahead[count + 1].change)
        if (
            difference(first.coarse, last.coarse) > _BLEND_STANDS_OUT * change_outside
            and all(_is_between(first, mixed.thumbnail, last) for mixed in ahead[:count])
            and look_unrelated(first, last)
        ):
            return _frames_up_to(frame, after)
    return []


def _frames_up_to(first: LinkedFrame, stop: LinkedFrame) -> list[LinkedFrame]:
    """Return the frames from `first` up to, but not including, `stop`."""
    return list(takewhile(lambda frame: frame is not stop, chain([first], first.later())))


def _is_between(first: Thumbnail, middle: Thumbnail, last: Thumbnail) -> bool:
    """Tell whether the middle is a mix of the others: the steps to it and from it go one way, and neither is tiny."""
    step_in = middle.coarse.ravel().astype(np.float32) - first.coarse.ravel()
    step_out = last.coarse.ravel().astype(np.float32) - middle.coarse.ravel()
    lengths = np.linalg.norm(step_in), np.linalg.norm(step_out)
    go_one_way = step_in @ step_out > _LEAST_BLEND_COSINE * lengths[0] * lengths[1]
    return bool(go_one_way and min(lengths) > _LEAST_STEP_SHARE * sum(lengths))


def _correlation(first: Thumbnail, second: Thumbnail) -> float:
    """Return the correlation of two coarse thumbnails. It is near 0 if either is plain."""
    product = cv2.mean(first.coarse.astype(np.float32) * second.coarse)[0]
    return (product - first.mean * second.mean) / (first.contrast * second.contrast + 1)
