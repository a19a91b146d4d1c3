"""The kinds of search behind one call: by a scene, by words, and by an object."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from flobject_scale.arguments import Filters, SearchOptions, checked_filters, has_shot_limits, limits_whole_shots
from flobject_scale.copies.matching.shortlist import NEIGHBOURS
from flobject_scale.copies.matching.sightings import Sighting, picture_embeddings, sightings_of
from flobject_scale.errors import UsageError
from flobject_scale.media.framing import Query, QueryRegion, blank_query, query_regions, read_query
from flobject_scale.names import FITTING_SCORE, OBJECT_SHORTLIST, SHORTLIST
from flobject_scale.search.by_text import TextHits, search_text
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher, best_first
from flobject_scale.store.entries import Source, serials_of

_FEW_FRAMES = 5000  # in a store this small, filtering all shots costs less than searching twice
_CANDIDATES_PER_HIT = (3, 30)  # in each try to fill the answer, before all shots are filtered
_LEAST_SIGHTINGS = 8  # among which a sure one is looked for, as other hours of a fixed camera may come before it


@dataclass(frozen=True, kw_only=True)
class Search(SearchOptions):
    """One query with its options, as `Store.search` takes them. Making it checks that they go together."""

    image: Query | None
    text: str | None
    box: Sequence[float] | None
    object_id: str | None

    def __post_init__(self) -> None:
        if sum(query is not None for query in (self.image, self.text, self.object_id)) != 1:
            raise UsageError("search for one thing: a picture, a text, or a discovered object or track")
        if self.box is not None and self.image is None:
            raise UsageError("a box needs the picture that it is in")
        if isinstance(self.box, str):
            raise UsageError("a box is four numbers: x, y, width and height")
        super().__post_init__()
        if self.text is not None and (self.rerank or self.shortlist or self.by not in (None, "text")):
            raise UsageError("a text is searched by the text index alone; leave out `by`, `rerank` and `shortlist`")
        if self._is_for_an_object and self.by not in (None, "learned"):
            raise UsageError("an object is searched by learned features alone; leave out `by`")

    def hits(self, searcher: Searcher, filters: Filters) -> list[Hit]:
        """Return the best hits that pass the filters.

        In a large store, filters that are costly to apply are first tried on the best hits alone.
        """
        filters = checked_filters(filters)
        has_costly_filter = has_shot_limits(filters) or filters.get("where") is not None
        is_large = searcher.catalogue.total("frames") > _FEW_FRAMES
        # Searching first asks for more hits, which would lengthen a reranked shortlist and so change the answer.
        has_shortlist = self.rerank or self._is_for_an_object
        if has_costly_filter and is_large and not has_shortlist:
            hits = self._search_then_filter(searcher, filters)
            if hits:
                return hits
        return self._hits_among(searcher, FrameFilter.of(searcher.catalogue, filters))

    def _search_then_filter(self, searcher: Searcher, filters: Filters) -> list[Hit]:
        """Search with the cheap filters only, and apply the rest to the best hits. Return none if too few pass."""
        # A costly filter reads the shots table or a column. The index has what the others need.
        cheap_filters = {
            name: value for name, value in filters.items() if name != "where" and not limits_whole_shots(name)
        }
        loosely_allowed = FrameFilter.of(searcher.catalogue, cast(Filters, cheap_filters))
        for factor in _CANDIDATES_PER_HIT:
            count = self.k * factor
            candidates = replace(self, k=count)._hits_among(searcher, loosely_allowed)
            allowed = FrameFilter.of(searcher.catalogue, filters, among={hit.source_id for hit in candidates})
            hits = [hit for hit in candidates if allowed.allows_part(*hit.shot)]
            has_seen_all = len(candidates) < count
            if len(hits) >= self.k or has_seen_all:
                return hits[: self.k] if self.text is None else TextHits(hits[: self.k])
        return []

    def _hits_among(self, searcher: Searcher, allowed: FrameFilter) -> list[Hit]:
        """Search the allowed frames by text, object or scene, and leave out the hits that score too little."""
        if self.text is not None:
            min_score = FITTING_SCORE if self.min_score is None else self.min_score
            return search_text(searcher, self.text, self.k, allowed, min_score)
        min_score = self.min_score or 0
        if self._is_for_an_object:
            return [hit for hit in self._object_hits(searcher, allowed) if hit.score >= min_score]
        return [hit for hit in self._scene_hits(searcher, allowed) if hit.score >= min_score][: self.k]

    @property
    def is_short(self) -> bool:
        """Whether it aligns no pictures and looks for no object, and so costs little to repeat."""
        return not (self.rerank or self._is_for_an_object)

    @property
    def _is_for_an_object(self) -> bool:
        return self.box is not None or self.object_id is not None

    def _scene_hits(self, searcher: Searcher, allowed: FrameFilter) -> list[Hit]:
        """Return the shots that show the query picture itself, and then those that are only similar.

        Among the former, those whose time is sure come first. Each keeps the score that the search by similarity gives
        its shot. `regions` are the whole picture and any picture inside it, such as the video in a screenshot.
        """
        assert self.image is not None
        picture = read_query(self.image, searcher.settings)
        regions = query_regions(picture, searcher.settings)
        if not regions:
            raise blank_query(self.image)
        shortlist = SHORTLIST if self.shortlist is None else self.shortlist
        by = self.by or searcher.default_by
        embeddings = picture_embeddings(searcher, regions, by)
        vectors = [embedding.vector for embedding in embeddings]
        shots = max(self.k, shortlist) if self.rerank else self.k
        searcher = searcher.ahead_of(vectors, shots, NEIGHBOURS, by, allowed)
        nearest = searcher.search(regions, self.k, self.by, allowed, self.rerank, shortlist)
        similar_by_shot = {hit.shot: hit for hit in nearest}
        same_picture_hits = []
        for sighting in self._enough_of(sightings_of(searcher, picture, embeddings, by, allowed, is_quick=True)):
            [hit] = searcher.hits(sighting.frame, [0])
            similar_hit = similar_by_shot.pop(hit.shot, None)  # a shot is listed only once
            score = similar_hit.score if similar_hit else self._score_of_shot(searcher, regions, sighting.source, hit)
            same_picture_hits.append(
                replace(hit, frame_id=sighting.frame_id, score=score, same=True, ambiguous=sighting.is_ambiguous)
            )
        sure_ones_first = sorted(best_first(same_picture_hits), key=lambda hit: hit.ambiguous)
        return [*sure_ones_first, *similar_by_shot.values()]

    def _enough_of(self, sightings: Iterator[Sighting]) -> Iterator[Sighting]:
        """Yield where `match` finds the picture, and stop once `k` of those places have a sure time.

        A sighting is a source that shows the picture, with the moment. Its time is ambiguous if other moments look the
        same, as on a fixed camera.
        """
        sure_count = 0
        for sighting in islice(sightings, max(self.k, _LEAST_SIGHTINGS)):
            yield sighting
            if not sighting.is_ambiguous:
                sure_count += 1
            if sure_count == self.k:
                return

    def _score_of_shot(self, searcher: Searcher, regions: list[QueryRegion], source: Source, hit: Hit) -> float:
        """Score a hit that the nearest-neighbour search missed, by searching again within its shot alone."""
        end = None if hit.end is None else math.nextafter(hit.end, 0)  # a frame at the end is the next shot's
        shot = FrameFilter(
            [hit.source_id], start=hit.start, end=end, serials=serials_of([source]), frames=source.usable
        )
        best = searcher.search(regions, k=1, by=self.by, allowed=shot, rerank=self.rerank, shortlist=1)
        return best[0].score if best else 0

    def _object_hits(self, searcher: Searcher, allowed: FrameFilter) -> Sequence[Hit]:
        """Search for the object in the image's `box`, or else for the discovered object or track `object_id`."""
        from flobject_scale.objects.search import search_box, search_object

        shortlist = OBJECT_SHORTLIST if self.shortlist is None else self.shortlist
        if self.image is not None and self.box is not None:
            return search_box(searcher, self.image, self.box, self.k, allowed, self.rerank, shortlist)
        return search_object(searcher, str(self.object_id), self.k, allowed, self.rerank, shortlist)
