"""The shots and tracks that a description fits."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from flobject_scale.encoders.description import Description, chance_of
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.encoders.text import Text
from flobject_scale.names import FITTING_SCORE
from flobject_scale.search.by_track import hits_of_tracks, merged, nearest_tracks
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import BlockIndex, Found, FrameIndex
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.store.index_files import PORTRAIT_INDEX, index_named
from flobject_scale.vision.tokens import unit

_MOST_OF_A_SHOT = 0.75
_MOST_NEAR_MISSES = 16_384  # a direction is given up once so many of its nearest frames have scored too little


@dataclass(frozen=True, kw_only=True)
class Closest(Hit):
    """The frame or track that came closest to a text which nothing fits."""

    looks_like: Annotated[str, Field(description="The common thing that fits this frame best; empty if none does.")]


class TextHits(list[Hit]):
    """A text's hits. If there are none, `closest` says what came closest, unless no frame passes the filters."""

    def __init__(self, hits: Iterable[Hit], closest: Closest | None = None) -> None:
        super().__init__(hits)
        self.closest = closest


def search_text(searcher: Searcher, text: str, k: int, allowed: FrameFilter, min_score: float) -> TextHits:
    """Return the `k` best shots and tracks. A score is the chance that a frame or portrait shows what is described.

    If none reaches `min_score`, the result is empty, and its `closest` has the one that came nearest.
    """
    prompt_for(text)  # only to raise for an empty text, before a missing index is reported
    encoder, index = searcher.opened(Text.name)
    assert isinstance(encoder, Text)
    assert isinstance(index, BlockIndex)
    description = encoder.description(text)
    of_frames = _Candidates(
        index.with_vectors(),
        description,
        partial(searcher.nearest_shots, allowed=allowed),
        lambda found, scores: searcher.hits(found.frames, scores, allowed),
    )
    of_tracks = _track_candidates(searcher, encoder, description, allowed)
    tracks = of_tracks.best(k, min_score) if of_tracks else []
    shots = [_or_its_track(hit, tracks) for hit in of_frames.best(k, min_score)]
    if hits := merged([*shots, *tracks]):
        return TextHits(hits[:k])

    # Nothing fits, so say what came closest.
    closest = [hit for kind in (of_frames, of_tracks) if kind for hit in kind.closest(encoder)]
    return TextHits([], max(closest, key=lambda hit: hit.score, default=None))


class _Candidates(NamedTuple):
    """The frames, or the tracks, that a text is compared with."""

    rows: FrameIndex  # which gives its vectors as arrays
    description: Description
    nearest: Callable[[FrameIndex, np.ndarray, int], Found]  # the best row of each of so many hits
    as_hits: Callable[[Found, list[float]], Sequence[Hit]]

    def best(self, k: int, min_score: float) -> Sequence[Hit]:
        """Return the `k` best hits among those that score enough."""
        scored = _ScoredIndex(self.rows, self.description, min_score)
        found = self.nearest(scored, unit(self.description.directions[0]), k)
        return self.as_hits(found, (-found.distances).tolist())  # that index gives negated scores as its distances

    def closest(self, encoder: Text) -> list[Closest]:
        """Return the hit that is nearest to the text, however it scores, or none if none passes the filters."""
        found = self.nearest(self.rows, unit(self.description.directions[0]), 1)
        vectors = found.arrays
        assert vectors is not None
        hits = self.as_hits(found, chance_of(self.description.margins(vectors)).tolist())
        return [Closest(**vars(hit.plain()), looks_like=encoder.name_for(vectors[0])) for hit in hits]


def _track_candidates(
    searcher: Searcher, encoder: Text, description: Description, allowed: FrameFilter
) -> _Candidates | None:
    """Return the tracks as candidates, if the store has an index of their portraits under the text's model."""
    recipe = index_named(searcher.state, PORTRAIT_INDEX)
    index = searcher.index_of(recipe) if recipe and recipe.settings["weights"] == encoder.stored.recipe.key else None
    if not index:
        return None
    return _Candidates(
        index.with_vectors(),
        description.for_portraits(encoder.lexicon),
        partial(nearest_tracks, searcher, allowed=allowed),
        partial(hits_of_tracks, searcher.catalogue),
    )


def _or_its_track(hit: Hit, tracks: Sequence[Hit]) -> Hit:
    """Return a shot's hit or, with its score, a track in its frame that stands for it.

    A track does if it scores as much, or if it fits too and lasts for most of the shot. A text about the scene
    therefore keeps its shot.
    """
    for track in tracks:
        start = track.start or 0
        end = track.end or 0
        if track.source_id == hit.source_id and start <= (hit.time or 0) < end:
            fills_shot = end - start >= _MOST_OF_A_SHOT * ((hit.end or 0) - (hit.start or 0))
            if track.score >= hit.score or (fills_shot and track.score >= FITTING_SCORE):
                return replace(track, score=hit.score)
    return hit


class _ScoredIndex(FrameIndex):
    """A view of the index in which a frame's distance is its score, negated. It has only frames that score enough.

    This is the threshold algorithm. Each of the description's directions is searched as a query of its own. Rival words
    only lower a score, so the furthest frame found in a direction bounds the scores of all that are still unseen there.
    """

    def __init__(self, index: FrameIndex, description: Description, min_score: float) -> None:
        self._index = index
        self._description = description
        self._min_score = min_score
        self._open_directions = list(description.directions)  # those whose further frames may still score enough
        self._passing: list[Found] = []

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        """Return the frames that score enough and that no unseen frame can beat, and whether the search is finished.

        `query` is ignored. The text has several query vectors, its directions, and each that is still open is searched
        for `count` frames. A direction is closed once its further frames cannot score enough, or after too many that
        did not. The result's distances are negated scores, and it includes what earlier calls found.
        """
        still_open = []
        best_unseen = 0.0
        for direction in self._open_directions:
            found, is_last = self._index.nearest(unit(direction), count, allowed, wider)
            assert found.arrays is not None
            scores = chance_of(self._description.margins(found.arrays))
            passes = scores >= self._min_score
            self._passing.append(Found(-scores, found.frames).take(passes))
            # The most that a frame beyond these can score through this direction.
            bound = float(chance_of(found.arrays @ direction).min(initial=1))
            near_misses = np.count_nonzero(~passes)
            may_have_more = not is_last and bound >= self._min_score
            if not may_have_more or near_misses >= _MOST_NEAR_MISSES:
                continue
            still_open.append(direction)
            # After very many frames, what this direction has yet to find no longer holds other results back.
            if len(scores) < _MOST_NEAR_MISSES:
                best_unseen = max(best_unseen, bound)
        self._open_directions = still_open
        return Found.best(self._passing, count=sys.maxsize, horizon=-best_unseen), not still_open
