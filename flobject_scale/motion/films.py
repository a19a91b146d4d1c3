"""Searches for moving frames that are spread over many films, since one film's frames mostly move alike."""

from dataclasses import replace

import numpy as np

from flobject_scale.encoders.builtin import Learned
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import Found, FrameIndex
from flobject_scale.search.searcher import ANY_FRAME, Grouping, Hit, Searcher, by_video, video_of
from flobject_scale.store.catalogue import Catalogue

_ENOUGH_ROWS = 4000  # of an index, after which no more films are looked for


class _NearestPart(FrameIndex):
    """A view of an index whose searches stop widening once they have found `_ENOUGH_ROWS`.

    A store of a few long films never has as many as are asked for, so each search would otherwise read all of it.
    """

    def __init__(self, index: FrameIndex) -> None:
        self._index = index

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        found, is_last = self._index.nearest(query, count, allowed, wider)
        return found, is_last or len(found.frames) >= _ENOUGH_ROWS


def two_a_video(catalogue: Catalogue, frames: np.ndarray) -> np.ndarray:
    """Group an index's rows by film, and by whether they are at an odd second: a `Grouping`."""
    return np.char.add(by_video(catalogue, frames), np.where(frames["time"] % 2 < 1, " even", " odd"))


def film_of(hit: Hit) -> str:
    """Return the name of a hit's video or, for a listed pair, of its folder."""
    return video_of(hit.source, hit.time is None)


def frames_like_picture(
    searcher: Searcher,
    picture: np.ndarray,
    count: int,
    by: str | None,
    allowed: FrameFilter = ANY_FRAME,
    grouping: Grouping = by_video,
) -> list[Hit]:
    """Return the moving frame that is nearest to a working picture in each of up to `count` groups, nearest first."""
    encoder, index = searcher.opened(by or searcher.default_by)
    return searcher.nearest_in(encoder, _NearestPart(index), picture, count, replace(allowed, moving=True), grouping)


def frames_like_vector(searcher: Searcher, vector: np.ndarray, count: int, allowed: FrameFilter) -> list[Hit]:
    """Return up to `count` moving frames, two of a film at most, that are nearest to a learned scene vector."""
    _, index = searcher.opened(Learned.name)
    found = searcher.nearest_shots(_NearestPart(index), vector, count, replace(allowed, moving=True), two_a_video)
    return searcher.hits(found.frames, (1 / (1 + found.distances)).tolist())
