"""The moment of a source that a single picture shows: among its stored frames and, if its video is at hand, all."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.footage import Footage, Video, source_video
from flobject_scale.copies.placing import SAME_SLIDE
from flobject_scale.copies.shortlist import Anchor
from flobject_scale.copies.views import closest_view
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, grey, resized, working_shape
from flobject_scale.vision.registration import agreement, from_box, is_on_paper, overlap, unit

_AROUND = 60  # seconds on each side, in which a still view may have been the same
_SAME_MOMENT, _SAME_VIEW = 0.6, 0.7  # agreements: with its own frame, or one near it; and with any other
_OVERLAID = 0.2  # of a picture, by logos and captions
_ALIKE = 0.8  # of the best correlation
_EXACT, _NEARLY_EXACT = 0.98, 0.93
_APART, _DISTINCT, _STILL = 0.5, 0.6, 0.002  # seconds; the share of a difference that must show; the least difference
_STORED_LOSS = 3  # how much further from a picture its frame is when stored than when decoded, at most
_WINDOW_SECONDS, _MOST_PIXELS = 8, 1.5e9  # that are decoded together, and in all: a minute of 720p
_MOST_STEPS = 3  # beyond a window
_SIDE = 192


class Moment(NamedTuple):
    time: float
    stored: float  # the time of a stored frame beside it
    score: float
    is_ambiguous: bool


class _Closest(NamedTuple):
    """A window's frame that is most like the picture."""

    correlation: float
    time: float
    score: float
    lead: float  # over the window's other moments, as a share of how much they differ from it
    is_at_edge: bool  # so a better one may lie just outside


def moment_of(
    catalogue: Catalogue, settings: Settings, source: Source, picture: np.ndarray, anchor: Anchor
) -> Moment | None:
    fit, (height, width) = anchor.registration, picture.shape[:2]
    if source.kind == "image":
        return Moment(0, 0, fit.agreement, False) if fit.agreement >= _SAME_VIEW else None
    luma = resized(grey(picture), *working_shape(width, height, min(width, height, _SIDE)))
    single = Footage(np.zeros(1), [luma], [Box()], 0, is_dense=True)
    stored = Footage.stored(catalogue, source, anchor.time - _AROUND, anchor.time + _AROUND)
    number = int(stored.nearest(anchor.time))
    if not (shared := overlap(fit.view, anchor.box, stored.boxes[number])):
        return None
    details, [own] = stored.details(from_box(shared)), single.details(fit.view @ from_box(shared))
    theirs, [ours] = unit(details), unit(own[None])
    alike = _alike(theirs, ours, number) if fit.agreement else [number]

    def at(time: float, score: float, is_ambiguous: bool) -> Moment:
        return Moment(time, float(stored.times[stored.nearest(time)]), score, is_ambiguous)

    video, time = source_video(catalogue, source, settings), float(stored.times[alike[0]])
    score = max(agreement(own, details[each]) or 0 for each in alike[:4])
    usual = np.median([agreement(details[each], details[alike[0]]) or 0 for each in alike[1:9]] or [0])
    least = max(_SAME_VIEW if video else _SAME_MOMENT, usual - _OVERLAID)
    if is_on_paper(details[alike[0]]) or is_on_paper(single.details(from_box(anchor.box))[0]):
        least = SAME_SLIDE
    if video and (found := _among_frames(video, stored, single, anchor, alike, theirs @ ours)):
        best, is_sure = found
        if is_sure and best.score > (_SAME_MOMENT if fit.agreement else _SAME_VIEW + _OVERLAID / 2):
            return at(best.time, best.score, False)
        time, score = best.time, max(score, best.score) * bool(fit.agreement)
    return at(time, score, video is not None or bool(np.ptp(stored.times[alike]) > 2.5)) if score >= least else None


def _alike(frames: np.ndarray, picture: np.ndarray, first: int) -> list[int]:
    """Return the frames that show the picture's view, after the first by how much of what moves in it they share."""
    likeness = frames @ picture
    alike = np.flatnonzero(likeness >= _ALIKE * likeness.max())
    background = frames[alike].mean(axis=0)
    order = np.argsort((frames[alike] - background) @ (background - picture))
    return list(dict.fromkeys([first, *alike[order].tolist()]))


def _among_frames(
    video: Video, stored: Footage, picture: Footage, anchor: Anchor, alike: list[int], likeness: np.ndarray
) -> tuple[_Closest, bool] | None:
    """Return the frame that is most like a picture, beside these stored ones, and whether it is surely the one."""
    piece, found, is_thorough = video.pieces[0], list[_Closest](), True

    def look(start: float, end: float) -> None:
        with suppress(BadInputError, UnavailableError):
            frames = Footage.of_proxy(video.proxy(start, end))
            found.extend(_closest(frames, stored.boxes[alike[0]], picture, anchor) if len(frames.times) else [])

    seconds = _MOST_PIXELS / max(piece.shape[0] * piece.shape[1] * piece.rate, 1)
    for start, end in _windows(stored, alike):
        if found and (seconds := seconds - (end - start)) < 0:
            is_thorough = False
            break
        look(start, end)
        if found and (best := max(found)).correlation > _EXACT and best.lead > _DISTINCT:
            elsewhere = likeness[np.abs(stored.times - best.time) > 3 * _APART].max(initial=0)
            if 1 - elsewhere > _STORED_LOSS * (1 - best.correlation):
                return best, True
    if not found:
        return None
    for _ in range(_MOST_STEPS):
        if (best := max(found)).correlation < _NEARLY_EXACT and best.is_at_edge:
            found[found.index(best)] = best._replace(is_at_edge=False)
            look(best.time - 3 * _APART, best.time + 3 * _APART)
    best = max(found)
    rival = max((each.correlation for each in found if abs(each.time - best.time) > _APART), default=0)
    is_best = 1 - best.correlation < 0.85 * (1 - rival) and (is_thorough or best.correlation > _NEARLY_EXACT)
    return best, is_best and best.lead > _DISTINCT


def _windows(stored: Footage, alike: list[int]) -> Iterator[tuple[float, float]]:
    """Yield the spans around these frames in turn. After the first, neighbours are decoded together."""
    bounds, left = np.append(stored.times, stored.end), dict.fromkeys(alike)
    for number in (each for each in alike if each in left):
        first = last = number
        for step in (-1, 1) * _WINDOW_SECONDS * (number != alike[0]):
            if (further := first - 1 if step < 0 else last + 1) in left and bounds[last] - bounds[
                first
            ] < _WINDOW_SECONDS:
                first, last = min(first, further), max(last, further)
        left = {each: None for each in left if not first <= each <= last}
        reach = 2 * _WINDOW_SECONDS  # a key frame may have no other near it
        yield max(bounds[max(first - 1, 0)], bounds[first] - reach), min(bounds[last + 1] + 0.05, bounds[last] + reach)


def _closest(frames: Footage, box: Box, picture: Footage, anchor: Anchor) -> list[_Closest]:
    if not (fit := closest_view(frames, box, picture, anchor)):
        return []
    details, [own] = frames.details(fit.view @ from_box(fit.shared)), picture.details(from_box(fit.shared))
    theirs = unit(details)
    theirs /= np.linalg.norm(theirs, axis=1, keepdims=True) + 1e-6
    correlations = theirs @ own.ravel() / (np.linalg.norm(own) + 1e-6)
    best = int(np.argmax(correlations))
    is_other = np.abs(frames.times - frames.times[best]) > _APART
    # What a copy's overlays and compression take from one frame's correlation, they take from all in proportion.
    leads = (1 - correlations[is_other] / max(correlations[best], 0.1)) / (1 - theirs[is_other] @ theirs[best] + _STILL)
    score = agreement(own, details[best]) or 0
    time = float(frames.times[best])
    is_at_edge = min(time - frames.times[0], frames.times[-1] - time) < _APART / 2
    return [_Closest(float(correlations[best]), time, score, float(leads.min(initial=1)), is_at_edge)]
