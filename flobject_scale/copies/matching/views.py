"""How one picture lies in another's frame at the same moment.

An anchor's two pictures are up to a second apart, so its view includes how the camera moved meanwhile.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import GRID, MIRROR, from_box, overlap, unit

_NEAR = 1.2  # seconds around an anchor in which its frame's true moment lies
_ALIGNED = 0.85  # a correlation
_PLAIN_BONUS = 0.03  # most copies are not cropped
_MOST_REFITTED = 40
_ECC = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)


class Fit(NamedTuple):
    correlation: float
    view: np.ndarray  # from fractions of the picture's frame to fractions of the footage's
    shared: Box  # of the picture's frame
    time: float  # in the footage


def fitted_view(query: Footage, stored: Footage, anchor: Anchor) -> Fit | None:
    """Return the view that a stored frame and its neighbours bear out best. In a pan, any moment fits one alone."""
    number, moments = int(stored.nearest(anchor.time)), stored.times - anchor.time + anchor.query_time
    room = np.minimum(moments - query.times[0], query.end - moments)
    # Near an end of the query, the anchor's own frame may be of a moment that the query lacks.
    inner = max(range(max(number - 1, 0), min(number + 2, len(room))), key=room.__getitem__)
    numbers = dict.fromkeys((inner, number) if room[number] < _NEAR / 2 else (number,))
    return _best(each for n in numbers for each in _borne_out(query, stored, anchor, n, float(moments[n])))


def _borne_out(
    query: Footage, stored: Footage, anchor: Anchor, number: int, moment: float
) -> Iterator[tuple[float, Fit]]:
    time, others = stored.times[number], (number - 1, number + 1, number - 2, number + 2)
    beside = np.array([each for each in others if 0 <= each < len(stored.times)], int)
    near, single = query.between(moment - _NEAR, moment + _NEAR), stored.between(time, time + 1e-6)
    for fit, bonus in _fits(near, anchor.box, single, single.boxes[0], anchor.registration.view, moment):
        shown, wanted = query.shown_at(stored.times[beside] - time + fit.time), from_box(fit.shared)
        rest = fit.correlation - 0.6
        if len(ours := beside[shown >= 0][:2]):
            theirs = unit(query.details(fit.view @ wanted, shown[shown >= 0][:2]))
            rest = float((theirs * unit(stored.details(wanted, ours))).sum(axis=1).mean())
        yield (fit.correlation + rest) / 2 + bonus, fit


def closest_view(frames: Footage, box: Box, picture: Footage, anchor: Anchor) -> Fit | None:
    """Return the view in which a picture best fits one of some frames, whose content is in a box."""
    fits = _fits(frames, box, picture, anchor.box, np.linalg.inv(anchor.registration.view), anchor.time)
    if not (fit := _best((fit.correlation + bonus, fit) for fit, bonus in fits)):
        return None
    own, [target] = frames.between(fit.time, fit.time + 1e-6), picture.details(from_box(fit.shared))
    polished = (
        Fit(each, view, fit.shared, fit.time)
        for each, view, _ in _refitted(own, target, fit.view, fit.shared, fit.time)
    )
    return max((fit, *polished), key=lambda each: each.correlation)


def _best(fits: Iterator[tuple[float, Fit]]) -> Fit | None:
    """Return the one of most merit. The first are cheap, and may be good enough."""
    best: tuple[float, Fit | None] = (-np.inf, None)
    for number, each in enumerate(fits):
        best = each if each[0] > best[0] else best
        if number < 3 and best[0] > _ALIGNED:
            break
    return best[1]


def _fits(
    frames: Footage, box: Box, single: Footage, own: Box, view: np.ndarray, time: float
) -> Iterator[tuple[Fit, float]]:
    """Yield ways in which a box of one picture fits a box of some frame, each with a bonus for being likely."""
    mirror = MIRROR if view[0, 0] < 0 else np.eye(3)
    plain = from_box(box) @ mirror @ np.linalg.inv(from_box(own))
    for each, bonus in (
        (plain, _PLAIN_BONUS),
        *([] if np.allclose(plain, mirror) else [(mirror, _PLAIN_BONUS)]),
        (view, 0),
    ):
        if len(frames.times) and (shared := overlap(each, box, own)):
            correlations = unit(frames.details(each @ from_box(shared))) @ unit(single.details(from_box(shared)))[0]
            yield Fit(float(correlations.max()), each, shared, frames.times[correlations.argmax()]), bonus
    if len(frames.times) and (shared := overlap(view, box, own)):
        for correlation, refitted, moment in _refitted(frames, single.details(from_box(shared))[0], view, shared, time):
            if its_own := overlap(refitted, box, own):
                yield Fit(correlation, refitted, its_own, moment), 0


def _refitted(
    frames: Footage, target: np.ndarray, view: np.ndarray, shared: Box, time: float
) -> Iterator[tuple[float, np.ndarray, float]]:
    """Align the target with each frame in turn, outward from a time, starting from the last frame's view."""
    to_pixels, middle = np.array([[GRID[0], 0, -0.5], [0, GRID[1], -0.5], [0, 0, 1]]), int(frames.nearest(time))
    step = -(-len(frames.times) // (2 * _MOST_REFITTED))
    for numbers in (range(middle, len(frames.times), step), range(middle - step, -1, -step)):
        wanted = view @ from_box(shared)
        for number in numbers:
            fit, seen = 0.0, frames.details(wanted, [number])[0]
            with suppress(cv2.error):  # it does not converge
                fit, warp = cv2.findTransformECC(
                    target, seen, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, _ECC, None, 1
                )
                wanted = wanted @ np.linalg.inv(to_pixels) @ np.vstack([warp, (0, 0, 1)]) @ to_pixels
            if fit < 0.25 or abs(frames.times[number] - time) > 1:
                break
            yield fit, wanted @ np.linalg.inv(from_box(shared)), float(frames.times[number])
