"""Spatial alignment: refine an anchor's view, which is the affine transform between its two frames.

An anchor's frames can be a second apart, so its view includes how the camera moved meanwhile. Here the frame of the
very same moment is found, and the view is fitted to that.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.copies.matching.footage import Footage
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.vision.picture import Box
from flobject_scale.vision.registration import GRID, MIRROR, from_box, overlap, unit

_SEARCH_SECONDS = 1.2  # on each side of an anchor, within which its frame's true moment lies
_CHEAP_FITS = 3  # that come before any refinement
_GOOD_ENOUGH = 0.85  # the score of a cheap fit that makes refinement needless
_UNCROPPED_BONUS = 0.03  # most copies are not cropped
_UNCONFIRMED_PENALTY = 0.6  # for a fit that no second pair of frames can confirm

_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)
_TRACKED_FRAMES = 40  # in each direction, at most
_TRACKED_SECONDS = 1  # in each direction, at most
_LOST = 0.25  # the correlation at which tracking stops
_GRID_PIXELS = np.array([[GRID[0], 0, -0.5], [0, GRID[1], -0.5], [0, 0, 1]])  # from fractions of the detail's grid


class ViewFit(NamedTuple):
    """How a single picture lies in one frame of some footage."""

    correlation: float
    view: np.ndarray  # 3 x 3, from fractions of the picture's frame to fractions of the footage's
    shared: Box  # the part of the picture's frame that both show
    time: float  # of the footage's frame


ScoredFit = tuple[float, ViewFit]


def fit_clip_view(query: Footage, stored: Footage, anchor: Anchor) -> ViewFit | None:
    """Return how the stored frame at an anchor lies in a query clip, judged by that frame and its neighbours.

    One frame is not enough: in a pan, a shifted view fits it to any nearby moment.
    """
    query_times = stored.times - anchor.time + anchor.query_time  # of each stored frame, going by the anchor
    seconds_to_edge = np.minimum(query_times - query.times[0], query.end - query_times)
    anchor_frame = int(stored.nearest(anchor.time))
    frames_to_fit = [anchor_frame]
    if seconds_to_edge[anchor_frame] < _SEARCH_SECONDS / 2:
        # The query may lack this frame's moment, so a neighbour that lies further inside is tried first.
        nearby = sorted([anchor_frame, *stored.neighbours(anchor_frame)])
        innermost = max(nearby, key=lambda number: seconds_to_edge[number])
        if innermost != anchor_frame:
            frames_to_fit.insert(0, innermost)
    return _best_fit(
        scored_fit
        for number in frames_to_fit
        for scored_fit in _fits_of_stored_frame(query, stored, anchor, number, float(query_times[number]))
    )


def fit_picture_view(frames: Footage, frames_box: Box, picture: Footage, anchor: Anchor) -> ViewFit | None:
    """Return how a query picture lies in the decoded frame that it fits best.

    `frames_box` is the part of those frames inside any borders. The best fit is refined once more on its own frame.
    Return None if nothing fits.
    """
    view = np.linalg.inv(anchor.registration.view)
    fits = _candidate_fits(frames, frames_box, picture, anchor.box, view, anchor.time)
    best = _best_fit((fit.correlation + bonus, fit) for fit, bonus in fits)
    if not best:
        return None
    [template] = picture.details(from_box(best.shared))
    refined = _track(frames.only_at(best.time), template, best.view, best.shared, best.time)
    return max((best, *refined), key=lambda fit: fit.correlation)


def _best_fit(scored_fits: Iterator[ScoredFit]) -> ViewFit | None:
    """Return the fit with the highest score, or None if there are none.

    The fits are computed on demand, and the first few are cheap. If one of those is good enough, the rest are skipped.
    """
    best = None
    best_score = -np.inf
    for number, (score, fit) in enumerate(scored_fits):
        if score > best_score:
            best = fit
            best_score = score
        if number < _CHEAP_FITS and best_score > _GOOD_ENOUGH:
            break
    return best


def _fits_of_stored_frame(
    query: Footage, stored: Footage, anchor: Anchor, number: int, query_time: float
) -> Iterator[ScoredFit]:
    """Yield (score, fit) for each way in which stored frame `number` may lie in the query around `query_time`.

    The score is the mean of the fit's own correlation and that of the stored frames beside it, plus any bonus for a
    likely view.
    """
    frames = query.between(query_time - _SEARCH_SECONDS, query_time + _SEARCH_SECONDS)
    picture = stored.only_at(stored.times[number])
    view = anchor.registration.view
    for fit, bonus in _candidate_fits(frames, anchor.box, picture, picture.boxes[0], view, query_time):
        confirmation = _correlation_of_neighbours(query, stored, number, fit)
        if confirmation is None:
            confirmation = fit.correlation - _UNCONFIRMED_PENALTY
        yield (fit.correlation + confirmation) / 2 + bonus, fit


def _correlation_of_neighbours(query: Footage, stored: Footage, number: int, fit: ViewFit) -> float | None:
    """Apply a stored frame's fit to up to two frames beside it, and return their mean correlation with the query's.

    Return None if the query has no frame at their times.
    """
    nearby = (number - 1, number + 1, number - 2, number + 2)
    neighbours = np.array([other for other in nearby if 0 <= other < len(stored.times)], int)
    query_frames = query.shown_at(stored.times[neighbours] - stored.times[number] + fit.time)
    paired = np.flatnonzero(query_frames >= 0)[:2]
    if not len(paired):
        return None
    region = from_box(fit.shared)
    query_vectors = unit(query.details(fit.view @ region, query_frames[paired]))
    stored_vectors = unit(stored.details(region, neighbours[paired]))
    return float((query_vectors * stored_vectors).sum(axis=1).mean())


def _candidate_fits(
    frames: Footage, frames_box: Box, picture: Footage, picture_box: Box, view: np.ndarray, time: float
) -> Iterator[tuple[ViewFit, float]]:
    """Yield ways in which a picture may lie in one of the frames, cheapest first, each with a bonus for being likely.

    The boxes are the two sides' areas inside any borders. `view` and `time` are the first guess. A few fixed views are
    tried on all frames first, and then `view` is refined from frame to frame.
    """
    if not len(frames.times):
        return
    for guess, bonus in _guessed_views(frames_box, picture_box, view):
        if shared := overlap(guess, frames_box, picture_box):
            [picture_vector] = unit(picture.details(from_box(shared)))
            correlations = unit(frames.details(guess @ from_box(shared))) @ picture_vector
            yield ViewFit(float(correlations.max()), guess, shared, frames.times[correlations.argmax()]), bonus
    if shared := overlap(view, frames_box, picture_box):
        [template] = picture.details(from_box(shared))
        for fit in _track(frames, template, view, shared, time):
            if refined_shared := overlap(fit.view, frames_box, picture_box):
                yield fit._replace(shared=refined_shared), 0


def _guessed_views(frames_box: Box, picture_box: Box, view: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Return the views to try without refinement, each with a bonus to its score for being likely.

    They are: the picture's area inside its borders stretched onto the frames' such area; whole frame onto whole frame;
    and the given `view`. The first two are mirrored if that one is.
    """
    frame_onto_frame = MIRROR if view[0, 0] < 0 else np.eye(3)
    box_onto_box = from_box(frames_box) @ frame_onto_frame @ np.linalg.inv(from_box(picture_box))
    guesses = [(box_onto_box, _UNCROPPED_BONUS)]
    if not np.allclose(box_onto_box, frame_onto_frame):
        guesses.append((frame_onto_frame, _UNCROPPED_BONUS))
    return [*guesses, (view, 0)]


def _track(frames: Footage, template: np.ndarray, view: np.ndarray, shared: Box, time: float) -> Iterator[ViewFit]:
    """Track a picture through the frames, forward from a time and then backward, and yield its fit to each frame.

    `template` is the detail of the picture's box `shared`. Each frame's alignment starts from the previous frame's.
    """
    middle = int(frames.nearest(time))
    step = math.ceil(len(frames.times) / (2 * _TRACKED_FRAMES))  # which is the limit in each of two directions
    forward = range(middle, len(frames.times), step)
    backward = range(middle - step, -1, -step)
    for numbers in (forward, backward):
        region = view @ from_box(shared)
        for number in numbers:
            correlation, region = _align_by_ecc(frames, number, template, region)
            if correlation < _LOST or abs(frames.times[number] - time) > _TRACKED_SECONDS:
                break
            yield ViewFit(correlation, region @ np.linalg.inv(from_box(shared)), shared, float(frames.times[number]))


def _align_by_ecc(frames: Footage, number: int, template: np.ndarray, region: np.ndarray) -> tuple[float, np.ndarray]:
    """Move a region of one frame to fit a template, by maximising the enhanced correlation coefficient (ECC).

    Return the correlation and the new region, or 0 and the old region if that does not converge.
    """
    [detail] = frames.details(region, [number])
    identity = np.eye(2, 3, dtype=np.float32)
    with suppress(cv2.error):
        # The last two arguments ask for no mask and no blur.
        correlation, warp = cv2.findTransformECC(template, detail, identity, cv2.MOTION_AFFINE, _ECC_CRITERIA, None, 1)
        # The warp is in pixels of the detail's grid, and the region starts from fractions of it.
        return correlation, region @ np.linalg.inv(_GRID_PIXELS) @ np.vstack([warp, (0, 0, 1)]) @ _GRID_PIXELS
    return 0.0, region
