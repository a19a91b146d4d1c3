"""The moment of a source that a single picture shows: among its stored frames and, if its video is at hand, all."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.footage import COLUMNS, Footage, source_video
from flobject_scale.copies.matching.placing import SAME_SLIDE
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.copies.matching.views import closest_view
from flobject_scale.errors import BadInputError, StorageError
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, grey, resized, working_shape
from flobject_scale.vision.registration import agreement, from_box, is_on_paper, overlap, unit

_AROUND = 60  # seconds on each side, in which a still view may have been the same
_WIDEST_GAP = 16  # seconds that are decoded beside a stored frame; a key frame may have no other near it
_SAME_MOMENT, _SAME_VIEW = 0.6, 0.7  # agreements: with its own frame, or one near it; and with any other
_SAME_UNREGISTERED = 0.8  # and where no stored frame has its view
_STEADY = 0.6  # the correlation of neighbouring stored frames
_MOST_GUESSES = 4  # stored frames that are decoded around, where none has the view
_OVERLAID = 0.2  # of a picture, by logos and captions
_ALIKE = 0.8  # of the best correlation
_EXACT, _NEARLY_EXACT = 0.98, 0.93
_APART, _DISTINCT, _STILL = 0.5, 0.6, 0.002  # seconds; the share of a difference that must show; the least difference
_STORED_LOSS = 3  # how much further from a picture its frame is when stored than when decoded, at most
_WINDOW_SECONDS, _MOST_PIXELS = 8, 3e9  # that are decoded together, and for one query: two minutes of 720p
_MOST_STEPS = 3  # beyond a window
_RISING = 0.2  # the correlation at a window's edge that makes a step worth while
_SIDE = 192
_RETRY_SECONDS = 0.5


class Moment(NamedTuple):
    time: float
    score: float
    is_ambiguous: bool


class _Closest(NamedTuple):
    """A window's frame that is most like the picture."""

    correlation: float
    time: float
    score: float
    lead: float  # over the window's other moments, as a share of how much they differ from it
    is_at_edge: bool  # so a better one may lie just outside


class Decoding:
    """The sources of one query, and how much more of their videos may be decoded for it."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self.catalogue = catalogue
        self.pixels_left = _MOST_PIXELS
        # The stored frames give an answer too, so storage that is down is not waited for.
        access = settings.source.model_copy(
            update={"retry_seconds": min(settings.source.retry_seconds, _RETRY_SECONDS)}
        )
        self._settings = settings.model_copy(update={"source": access})
        self._source_id = ""
        self._video: Video | None = None

    def video(self, source: Source) -> Video | None:
        """Return a source's video, if it can be read. The last one stays open."""
        if source.source_id != self._source_id:
            self._source_id = source.source_id
            self._video = None
            with suppress(StorageError):
                self._video = source_video(self.catalogue, source, self._settings)
        return self._video


def moment_of(
    decoding: Decoding, source: Source, picture: np.ndarray, anchor: Anchor, voted: Sequence[float]
) -> Moment | None:
    """Return when a source shows a picture, if it does: near the anchor, or near one of the `voted` times.

    An anchor with no agreement is a guess, which only the video itself can bear out.
    """
    fit = anchor.registration
    if source.kind == "image":
        return Moment(0, fit.agreement, False) if fit.agreement >= _SAME_VIEW else None
    height, width = picture.shape[:2]
    luma = resized(grey(picture), *working_shape(width, height, min(width, height, _SIDE)))
    single = Footage(np.zeros(1), [luma], [Box()], 0, is_dense=True)
    if fit.agreement:
        return _of_registered(decoding, source, single, anchor, voted)
    return _of_unregistered(decoding, source, single, anchor, voted[:_MOST_GUESSES])


def _of_registered(
    decoding: Decoding, source: Source, picture: Footage, anchor: Anchor, voted: Sequence[float]
) -> Moment | None:
    """Place a picture whose view a stored frame has. Without the video, the time is that of a stored frame."""
    view = anchor.registration.view
    stored = _stored_around(decoding.catalogue, source, anchor.time, _AROUND, voted)
    number = int(stored.nearest(anchor.time))
    if not (shared := overlap(view, anchor.box, stored.boxes[number])):
        return None
    details = stored.details(from_box(shared))
    [own] = picture.details(view @ from_box(shared))
    theirs = unit(details)
    [ours] = unit(own[None])
    alike = _alike(theirs, ours, number)
    video = decoding.video(source)
    score = max(agreement(own, details[other]) or 0 for other in alike[:4])
    usual = np.median([agreement(details[other], details[number]) or 0 for other in alike[1:9]] or [0])
    least = max(_SAME_VIEW if video else _SAME_MOMENT, usual - _OVERLAID)
    if is_on_paper(details[number]) or is_on_paper(picture.details(from_box(anchor.box))[0]):
        least = SAME_SLIDE
    time = anchor.time
    likely = list(dict.fromkeys([*alike, *stored.nearest(np.array(voted)).tolist()]))
    if video and (found := _among_frames(decoding, video, stored, picture, anchor, likely, theirs @ ours)):
        best, is_sure = found
        if is_sure and best.score > _SAME_MOMENT:
            return Moment(best.time, best.score, False)
        time = best.time
        score = max(score, best.score)
    return Moment(time, score, True) if score >= least else None


def _of_unregistered(
    decoding: Decoding, source: Source, picture: Footage, anchor: Anchor, voted: Sequence[float]
) -> Moment | None:
    """Look for a picture between stored frames that differ so much from each other that none has its view."""
    stored = _stored_around(decoding.catalogue, source, anchor.time, 0, voted)
    guesses = dict.fromkeys(stored.nearest(np.array([anchor.time, *voted])).tolist())
    likely = [number for number in guesses if not _is_steady(stored, number)]
    if not (likely and (video := decoding.video(source))):
        return None
    if not (found := _among_frames(decoding, video, stored, picture, anchor, likely, np.zeros(len(stored.times)))):
        return None
    best, is_sure = found
    is_slide = is_on_paper(picture.details(from_box(anchor.box))[0])
    least = SAME_SLIDE if is_slide and not is_sure else _SAME_UNREGISTERED
    return Moment(best.time, best.score, not is_sure) if best.score > least else None


def _is_steady(stored: Footage, number: int) -> bool:
    """Tell whether a stored frame has the view of those beside it, and so of every moment near it."""
    beside = [other for other in (number - 1, number + 1) if 0 <= other < len(stored.times)]
    own, *others = unit(stored.details(from_box(stored.boxes[number]), [number, *beside]))
    return bool(others) and all(own @ other > _STEADY for other in others)


def _stored_around(catalogue: Catalogue, source: Source, time: float, reach: float, others: Sequence[float]) -> Footage:
    """Return the stored frames within `reach` seconds of a time, and those at and beside it and some other times."""
    spans = [(time - reach, time + reach)]
    for middle in (time, *others):
        if abs(middle - time) >= reach:
            near = catalogue.frames_between(source, middle - _WIDEST_GAP, middle + _WIDEST_GAP, ("time",))
            times = np.array([row["time"] for row in near])
            place = int(np.argmin(np.abs(times - middle)))
            spans.append((times[max(place - 1, 0)], times[min(place + 1, len(times) - 1)]))
    rows = {row["frame_id"]: row for span in spans for row in catalogue.frames_between(source, *span, COLUMNS)}
    return Footage.of_rows([rows[key] for key in sorted(rows)])


def _alike(frames: np.ndarray, picture: np.ndarray, first: int) -> list[int]:
    """Return the frames that show the picture's view, after the first by how much of what moves in it they share."""
    likeness = frames @ picture
    alike = np.flatnonzero(likeness >= _ALIKE * likeness.max())
    background = frames[alike].mean(axis=0)
    order = np.argsort((frames[alike] - background) @ (background - picture))
    return list(dict.fromkeys([first, *alike[order].tolist()]))


def _among_frames(
    decoding: Decoding,
    video: Video,
    stored: Footage,
    picture: Footage,
    anchor: Anchor,
    alike: list[int],
    likeness: np.ndarray,
) -> tuple[_Closest, bool] | None:
    """Return the frame that is most like a picture, beside these stored ones, and whether it is surely the one."""
    piece, found, is_thorough = video.pieces[0], list[_Closest](), True

    def look(start: float, end: float) -> None:
        with suppress(BadInputError, StorageError):
            frames = Footage.of_proxy(video.proxy(start, end))
            found.extend(_closest(frames, stored.boxes[alike[0]], picture, anchor) if len(frames.times) else [])

    reserve = decoding.pixels_left / 2  # for the sources after this one
    for start, end in _windows(stored, alike):
        pixels = piece.shape[0] * piece.shape[1] * piece.rate * (end - start)
        if found and decoding.pixels_left - pixels < reserve:
            is_thorough = False
            break
        decoding.pixels_left -= pixels if found else 0
        look(start, end)
        if found and (best := max(found)).correlation > _EXACT and best.lead > _DISTINCT:
            elsewhere = likeness[np.abs(stored.times - best.time) > 3 * _APART].max(initial=0)
            if 1 - elsewhere > _STORED_LOSS * (1 - best.correlation):
                return best, True
    if not found:
        return None
    stepped = set[float]()
    for _ in range(_MOST_STEPS):
        best = max(found)
        if not (best.is_at_edge and _RISING < best.correlation < _NEARLY_EXACT) or best.time in stepped:
            break
        stepped.add(best.time)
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
        start = max(bounds[max(first - 1, 0)], bounds[first] - _WIDEST_GAP)
        yield start, min(bounds[last + 1] + 0.05, bounds[last] + _WIDEST_GAP)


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
