"""Find the very frame that a picture shows, by decoding a source's video around its likely stored frames."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.footage import Footage, source_video
from flobject_scale.copies.matching.shortlist import Anchor
from flobject_scale.copies.matching.views import fit_picture_view
from flobject_scale.errors import BadInputError, StorageError
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.registration import agreement, from_box, unit

# Seconds
MAX_GAP = 16  # that are decoded on each side of a stored frame; a key frame may have no other near it
_WINDOW_SECONDS = 8  # that are decoded in one go, roughly
_SAME_MOMENT_SECONDS = 0.5  # frames further apart than this are rivals
_NEARBY_SECONDS = 3 * _SAME_MOMENT_SECONDS
_EDGE_SECONDS = _SAME_MOMENT_SECONDS / 2
_FRAME_SLACK = 0.05
_RETRY_SECONDS = 0.5

# Correlations
_EXACT_CORRELATION = 0.98
_NEARLY_EXACT = 0.93
_MIN_CORRELATION = 0.1  # that others are divided by
_PROMISING = 0.2  # at a window's edge, this makes it worth decoding further

_MAX_PIXELS = 3e9  # that are decoded for one query: two minutes of 720p
_WINDOW_GROWTH = 8  # stored frames that a window can gain on each side
_MAX_EXTENSIONS = 3  # beyond a window's edge
_CLEAR_LEAD = 0.6
_MIN_DIFFERENCE = 0.002  # between two frames; in a static scene it keeps the lead near 0
_RATIO_TEST = 0.85  # the best frame's distance must be under this share of its rival's
_STORAGE_LOSS = 3  # how many times further from a picture its frame can be when stored than when decoded


class BestFrame(NamedTuple):
    """The frame of a decoded window that is most like the picture. These sort by correlation."""

    correlation: float
    time: float
    score: float  # its agreement with the picture
    lead: float  # over the window's other moments, as a share of how much they differ from it
    is_at_edge: bool  # of the window, so a better frame may lie just outside


class Decoding:
    """Opens the sources' videos for one query, and holds its budget of pixels to decode."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self.catalogue = catalogue
        self.pixels_left = _MAX_PIXELS
        # The stored frames give an answer too, so storage that is down is not waited for.
        retry_seconds = min(settings.source.retry_seconds, _RETRY_SECONDS)
        access = settings.source.model_copy(update={"retry_seconds": retry_seconds})
        self._settings = settings.model_copy(update={"source": access})
        self._source_id = ""
        self._video: Video | None = None

    def video(self, source: Source) -> Video | None:
        """Return a source's video, or None if it cannot be read. The last one stays open."""
        if source.source_id != self._source_id:
            self._source_id = source.source_id
            self._video = None
            with suppress(StorageError):
                self._video = source_video(self.catalogue, source, self._settings)
        return self._video


class FrameSearch:
    """One search of a video for the frame that a picture shows."""

    def __init__(self, video: Video, stored: Footage, likely: list[int], picture: Footage, anchor: Anchor) -> None:
        """`likely` has the numbers of the `stored` frames to decode around, the likeliest first."""
        self._video = video
        self._stored = stored
        self._likely = likely
        self._picture = picture
        self._anchor = anchor
        self._results: list[BestFrame] = []  # one for each window

    def run(self, decoding: Decoding, stored_correlations: np.ndarray) -> tuple[BestFrame, bool] | None:
        """Decode window after window, within the budget. Return the best frame, and whether it is surely the one.

        A window is the span of video around a likely stored frame. `stored_correlations` has the picture's correlation
        with each stored frame. Return None if no window gives a frame.
        """
        reserved_pixels = decoding.pixels_left / 2  # half of the budget is left for the sources after this one
        is_exhaustive = True
        for start, end in _windows(self._stored, self._likely):
            if self._results:  # the budget applies only once some window has given a frame
                pixels = self._pixels_in(end - start)
                if decoding.pixels_left - pixels < reserved_pixels:
                    is_exhaustive = False
                    break
                decoding.pixels_left -= pixels
            self._search_window(start, end)
            if self._results and self._is_unbeatable(max(self._results), stored_correlations):
                return max(self._results), True
        if not self._results:
            return None
        self._extend_past_edges()
        best = max(self._results)
        is_sure = self._beats_its_rivals(best) and (is_exhaustive or best.correlation > _NEARLY_EXACT)
        return best, is_sure

    def _pixels_in(self, seconds: float) -> float:
        """Return how many pixels that many seconds of the video have."""
        piece = self._video.pieces[0]
        return piece.shape[0] * piece.shape[1] * piece.rate * seconds

    def _search_window(self, start: float, end: float) -> None:
        """Decode a span, and add its best frame to the results. A span that cannot be read adds nothing."""
        with suppress(BadInputError, StorageError):
            frames = Footage.of_proxy(self._video.proxy(start, end))
            if len(frames.times) and (best := self._best_frame(frames)):
                self._results.append(best)

    def _best_frame(self, frames: Footage) -> BestFrame | None:
        """Fit the picture to decoded frames, and return the one that it correlates with best. None if no view fits."""
        fit = fit_picture_view(frames, self._stored.boxes[self._likely[0]], self._picture, self._anchor)
        if not fit:
            return None
        frame_details = frames.details(fit.view @ from_box(fit.shared))
        [picture_detail] = self._picture.details(from_box(fit.shared))
        vectors = unit(frame_details)
        # `unit` leaves the vectors of plain frames short. Here they get length 1 too.
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
        correlations = vectors @ picture_detail.ravel() / (np.linalg.norm(picture_detail) + 1e-6)
        best = int(np.argmax(correlations))
        time = float(frames.times[best])
        return BestFrame(
            correlation=float(correlations[best]),
            time=time,
            score=agreement(picture_detail, frame_details[best]) or 0,
            lead=_lead(best, frames.times, vectors, correlations),
            is_at_edge=min(time - frames.times[0], frames.times[-1] - time) < _EDGE_SECONDS,
        )

    def _is_unbeatable(self, best: BestFrame, stored_correlations: np.ndarray) -> bool:
        """Tell whether the search can stop: this frame fits exactly, and no stored frame elsewhere comes close."""
        if not (best.correlation > _EXACT_CORRELATION and best.lead > _CLEAR_LEAD):
            return False
        is_elsewhere = np.abs(self._stored.times - best.time) > _NEARBY_SECONDS
        best_elsewhere = stored_correlations[is_elsewhere].max(initial=0)
        # 1 - correlation is a distance. Storing blurs a frame, so even the right one would be some times further away.
        return bool(1 - best_elsewhere > _STORAGE_LOSS * (1 - best.correlation))

    def _extend_past_edges(self) -> None:
        """While the best frame is at the edge of its window and a better one is plausible, decode around it."""
        visited = set[float]()
        for _ in range(_MAX_EXTENSIONS):
            best = max(self._results)
            may_improve = best.is_at_edge and _PROMISING < best.correlation < _NEARLY_EXACT
            if not may_improve or best.time in visited:
                break
            visited.add(best.time)
            self._search_window(best.time - _NEARBY_SECONDS, best.time + _NEARBY_SECONDS)

    def _beats_its_rivals(self, best: BestFrame) -> bool:
        """Tell whether a frame is clearly better than other windows' frames (a ratio test) and its own window's."""
        rivals = (other.correlation for other in self._results if abs(other.time - best.time) > _SAME_MOMENT_SECONDS)
        passes_ratio_test = 1 - best.correlation < _RATIO_TEST * (1 - max(rivals, default=0))
        return passes_ratio_test and best.lead > _CLEAR_LEAD


def _lead(best: int, times: np.ndarray, vectors: np.ndarray, correlations: np.ndarray) -> float:
    """Return how clearly a picture is one frame and no other moment: 1 if it is that frame, 0 if another ties with it.

    `vectors` are the frames' details at unit length, and `correlations` are the picture's with each frame. For each
    frame at another moment, the picture's distance from it is divided by the `best` frame's distance from it. The least
    such ratio is returned.
    """
    is_rival = np.abs(times - times[best]) > _SAME_MOMENT_SECONDS
    # Overlays and compression lower all of a copy's correlations in proportion, so the best one sets the scale.
    distances_from_picture = 1 - correlations[is_rival] / max(correlations[best], _MIN_CORRELATION)
    distances_from_best = 1 - vectors[is_rival] @ vectors[best] + _MIN_DIFFERENCE
    return float((distances_from_picture / distances_from_best).min(initial=1))


def _windows(stored: Footage, likely: list[int]) -> Iterator[tuple[float, float]]:
    """Yield the (start, end) seconds to decode around each likely stored frame: from the one before to the one after.

    `likely` has numbers of `stored` frames, the likeliest first. That one gets a span of its own, as it often ends the
    search. After it, adjacent likely frames share a span.
    """
    times = np.append(stored.times, stored.end)
    pending = set(likely)
    for number in likely:
        if number not in pending:
            continue
        first, last = (number, number) if number == likely[0] else _grow_window(times, number, pending)
        pending -= set(range(first, last + 1))
        start = max(times[max(first - 1, 0)], times[first] - MAX_GAP)
        end = min(times[last + 1] + _FRAME_SLACK, times[last] + MAX_GAP)
        yield start, end


def _grow_window(times: np.ndarray, number: int, pending: set[int]) -> tuple[int, int]:
    """Return the first and last of a run of adjacent frames around frame `number`, a few seconds long at most.

    `times` has each stored frame's seconds, and the run takes in only frames whose numbers are `pending`.
    """
    first = last = number
    for _ in range(_WINDOW_GROWTH):
        if first - 1 in pending and times[last] - times[first] < _WINDOW_SECONDS:
            first -= 1
        if last + 1 in pending and times[last] - times[first] < _WINDOW_SECONDS:
            last += 1
    return first, last
