"""The kinds of search behind one call: by a scene, by words, and by an object."""

from collections.abc import Sequence
from dataclasses import dataclass

from flobject_scale.arguments import Filters, require_at_least
from flobject_scale.errors import UsageError
from flobject_scale.media.framing import Query
from flobject_scale.names import FITTING_SCORE, OBJECT_SHORTLIST, SHORTLIST
from flobject_scale.search.by_text import search_text
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.searcher import Hit, Searcher


@dataclass(frozen=True)
class Search:
    """The arguments of `Store.search`."""

    image: Query | None
    text: str | None
    box: Sequence[float] | None
    object_id: str | None
    k: int
    by: str | None
    rerank: bool
    shortlist: int | None
    min_score: float | None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.image, self.text, self.object_id)) != 1:
            raise UsageError("search for one thing: a picture, a text, or a discovered object")
        if self.box is not None and self.image is None:
            raise UsageError("a box needs the picture that it is in")
        if isinstance(self.box, str):
            raise UsageError("a box is four numbers: x, y, width and height")
        require_at_least(1, k=self.k, shortlist=1 if self.shortlist is None else self.shortlist)
        if not 0 <= (self.min_score or 0) <= 1:
            raise UsageError(f"min_score cannot be {self.min_score}; scores are from 0 to 1")
        if self.text is not None and (self.rerank or self.shortlist or self.by not in (None, "text")):
            raise UsageError("a text is searched by the text index alone; leave out `by`, `rerank` and `shortlist`")
        if self._is_for_an_object and self.by not in (None, "learned"):
            raise UsageError("an object is searched by learned features alone; leave out `by`")

    def hits(self, searcher: Searcher, filters: Filters) -> list[Hit]:
        allowed, least = FrameFilter.of(searcher.catalogue, filters), self.min_score or 0
        if self.text is not None:
            return search_text(searcher, self.text, self.k, allowed, FITTING_SCORE if self.min_score is None else least)
        if self._is_for_an_object:
            return [hit for hit in self._object_hits(searcher, allowed) if hit.score >= least]
        assert self.image is not None
        shortlist = SHORTLIST if self.shortlist is None else self.shortlist
        return searcher.search(self.image, self.k, self.by, allowed, self.rerank, shortlist, least)

    @property
    def _is_for_an_object(self) -> bool:
        return self.box is not None or self.object_id is not None

    def _object_hits(self, searcher: Searcher, allowed: FrameFilter) -> Sequence[Hit]:
        from flobject_scale.objects.search import search_box, search_object

        options = self.k, allowed, self.rerank, OBJECT_SHORTLIST if self.shortlist is None else self.shortlist
        if self.image is not None and self.box is not None:
            return search_box(searcher, self.image, self.box, *options)
        return search_object(searcher, str(self.object_id), *options)
