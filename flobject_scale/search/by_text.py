"""The shots that a description fits."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from flobject_scale.encoders.description import Description, chance_of
from flobject_scale.encoders.prompts import prompt_for
from flobject_scale.encoders.text import Text
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.nearest import BlockIndex, Found, FrameIndex
from flobject_scale.search.searcher import Hit, Searcher, best_first
from flobject_scale.vision.tokens import unit

_MOST_NEAR_MISSES = 16_384  # a direction is given up once so many of its nearest frames have scored too little


@dataclass(frozen=True, kw_only=True)
class Closest(Hit):
    """The frame that came closest to a text which nothing fits."""

    looks_like: Annotated[str, Field(description="The common thing that fits this frame best; empty if none does.")]


class TextHits(list[Hit]):
    """A text's hits. If there are none, `closest` says what came closest, unless no frame passes the filters."""

    def __init__(self, hits: Iterable[Hit], closest: Closest | None = None) -> None:
        super().__init__(hits)
        self.closest = closest


def search_text(searcher: Searcher, text: str, k: int, allowed: FrameFilter, min_score: float) -> TextHits:
    """Return the best frame of each of the `k` best shots. A score is the chance that it shows what is described.

    If none reaches `min_score`, the result is empty, and its `closest` has the frame that came nearest.
    """
    prompt_for(text)  # only to raise for an empty text, before a missing index is reported
    encoder, index = searcher.opened(Text.name)
    assert isinstance(encoder, Text)
    assert isinstance(index, BlockIndex)
    description = encoder.description(text)
    index = index.with_vectors()
    query = unit(description.directions[0])
    found = searcher.nearest_shots(_ScoredIndex(index, description, min_score), query, k, allowed)
    scores = -found.distances  # that index gives negated scores as its distances
    if hits := searcher.hits(found.frames, scores.tolist(), allowed):
        return TextHits(best_first(hits))

    # Nothing fits, so say what came closest.
    _, frames, vectors = searcher.nearest_shots(index, query, 1, allowed)
    assert vectors is not None
    closest = searcher.hits(frames, chance_of(description.margins(vectors)).tolist(), allowed)
    if not closest:
        return TextHits([])
    return TextHits([], Closest(**vars(closest[0]), looks_like=encoder.name_for(vectors[0])))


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
        self.files = index.files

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
