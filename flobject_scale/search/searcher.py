"""Similar scenes, as a chain of steps: encode the query, find the nearest frames, group them by shot, and rerank."""

import copy
import math
import posixpath
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from flobject_scale.arguments import require_at_least
from flobject_scale.encoders.base import Encoder, encoder_kind, serving_encoder
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.text import Text
from flobject_scale.errors import FlobjectError
from flobject_scale.media.framing import QueryRegion
from flobject_scale.names import SCENE_KINDS
from flobject_scale.progress import Progress
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import REPRESENTATIVE, shot_keys
from flobject_scale.search.index.nearest import BlockIndex, Found, FrameIndex, IndexSearchedAhead, damaged_index
from flobject_scale.settings import Choices, Settings
from flobject_scale.stages.table import Context
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import frame_id, source_id_of
from flobject_scale.store.index_files import IndexFiles, indexed_frames, serving_files, unindexed_frames
from flobject_scale.store.log import Recipe, State
from flobject_scale.store.ranges import RangeCache

ANY_FRAME = FrameFilter()
_MOST_LOOKED_UP = 256  # representatives whose own frames are read, after which a search stops widening
_FRAMES_PER_SHOT = 8  # a first guess at how many neighbours make one hit
_RESCORED = 200  # shots whose order an encoder's own similarity refines

Grouping = Callable[[Catalogue, np.ndarray], np.ndarray]  # gives frames a key, and each key is one hit at most


@dataclass(frozen=True)
class Hit:
    """The best frame of one shot. Times are seconds from the start of playback, and None for a still.

    If it is the `same`, `time` is the query's own moment, and `frame_id` is of the stored frame nearest to it.
    """

    frame_id: str
    source: str
    time: Annotated[float | None, Field(description="Seconds from the start of playback; null for a still.")]
    start: float | None
    end: float | None
    score: Annotated[float, Field(description="1 for the same picture; lower is less alike.")]
    approximate: Annotated[bool, Field(description="Whether `start` and `end` are from key frames alone.")] = False
    same: Annotated[bool, Field(description="Whether it shows the query's very view, not only a similar one.")] = False
    ambiguous: Annotated[bool, Field(description="Whether it is the same view, but its time is a guess.")] = False

    @property
    def source_id(self) -> str:
        return source_id_of(self.frame_id)

    @property
    def shot(self) -> tuple[str, float | None]:
        """Its source's id, and the start of its part of a shot."""
        return self.source_id, self.start

    def plain(self) -> "Hit":
        """Return it with only the fields that every hit has."""
        return Hit(**{field.name: getattr(self, field.name) for field in fields(Hit)})


def by_shot(catalogue: Catalogue, frames: np.ndarray) -> np.ndarray:
    """Group an index's rows by shot: a `Grouping`."""
    return shot_keys(frames["source_id"], frames["shot_start"])


def by_video(catalogue: Catalogue, frames: np.ndarray) -> np.ndarray:
    """Group an index's rows by film: a `Grouping`."""
    source_ids = frames["source_id"].astype(str)
    names = catalogue.current_names(source_ids.tolist())
    stills = np.isnan(frames["time"])
    films = [video_of(names[source_id], is_still) for source_id, is_still in zip(source_ids, stills, strict=True)]
    return np.array(films, str)


def video_of(name: str, is_still: bool) -> str:
    """Return the name of a source's film: its own, or for a still its folder, which most likely holds one film."""
    return posixpath.dirname(name) if is_still else name


class Searcher:
    """Searches one commit of a store. It takes over the files that an `earlier` one has open. Threads may share it."""

    def __init__(
        self, catalogue: Catalogue, choices: Choices, progress: Progress, earlier: "Searcher | None" = None
    ) -> None:
        self.catalogue = catalogue
        self.folder = catalogue.folder
        self.state = catalogue.state
        self.settings = Settings.in_force(self.state.settings, choices)
        self._progress = progress
        self._earlier: dict[str, tuple[Encoder, FrameIndex]] = {}  # indexes of earlier commits, until each is reopened
        if earlier:
            self._earlier = earlier._earlier | earlier._indexes
        self._indexes: dict[str, tuple[Encoder, FrameIndex]] = {}  # by encoder name
        self._others: dict[str, BlockIndex] = {}  # by recipe key; see `index_of`
        self._opening = threading.Lock()
        capacity = round(self.settings.search.cache_gb * 1e9)
        self.cache: RangeCache = earlier.cache if earlier else RangeCache(self.folder, capacity, progress.note)
        self.cache.keep_only(self.state.of_kind("index"))

    @property
    def default_by(self) -> str:
        """The name of the encoder that serves a search which names none."""
        return default_encoder(self.state, self.settings)

    def ahead_of(
        self, vectors: Sequence[np.ndarray], k: int, least_frames: int, by: str, allowed: FrameFilter
    ) -> "Searcher":
        """Return a searcher that has looked up the vectors of one query together, to save round trips to a bucket.

        It has enough frames for a first try at `k` shots, and `least_frames` at least, with their sources' rows.
        """
        encoder, index = self.opened(by)
        count = max(_shots_to_fetch(encoder, k) * _FRAMES_PER_SHOT, least_frames)
        searched = IndexSearchedAhead(index, vectors, count, allowed)
        if self.cache.is_remote:
            source_ids = []
            for found, _ in searched.answers:
                source_ids += list(dict.fromkeys(found.frames["source_id"].astype(str).tolist()))[: k + 1]
            self.catalogue.read_ahead(source_ids)
        searcher = copy.copy(self)
        searcher._indexes = self._indexes | {by: (encoder, searched)}
        return searcher

    def search(
        self, regions: Sequence[QueryRegion], k: int, by: str | None, allowed: FrameFilter, rerank: bool, shortlist: int
    ) -> list[Hit]:
        """Search with each region of a picture, and return the hits of the one whose first hit is best.

        The regions are the whole picture and any insets. With `rerank`, `shortlist` hits are reordered by SIFT Flow.
        """
        count = max(k, shortlist) if rerank else k
        answers = [self.nearest(region.working, count, by, allowed) for region in regions]
        top_scores = [hits[0].score if hits else 0 for hits in answers]
        best = top_scores.index(max(top_scores))
        hits = answers[best]
        if rerank:
            hits = self.reranked(regions[best].working, hits, by)
        return hits[:k]

    def nearest(
        self,
        picture: np.ndarray,
        k: int,
        by: str | None = None,
        allowed: FrameFilter = ANY_FRAME,
        grouping: Grouping = by_shot,
    ) -> list[Hit]:
        """Return the best frame of each of the `k` shots that are nearest to an RGB picture, by the encoder `by`."""
        encoder, index = self.opened(by or self.default_by)
        return self.nearest_in(encoder, index, picture, k, allowed, grouping)

    def nearest_in(
        self,
        encoder: Encoder,
        index: FrameIndex,
        picture: np.ndarray,
        k: int,
        allowed: FrameFilter,
        grouping: Grouping = by_shot,
    ) -> list[Hit]:
        """Return the best frame of each of the `k` shots that are nearest to an RGB picture, in an open index.

        If the encoder has a finer similarity than its vectors' distance, the index keeps its whole arrays. More shots
        are then fetched, and scored by that. Otherwise a score is 1 / (1 + distance).
        """
        [array] = encoder.encode(Batch([picture]))
        [vector] = encoder.vectors([array.ravel()])
        distances, frames, arrays = self.nearest_shots(index, vector, _shots_to_fetch(encoder, k), allowed, grouping)
        scores = (1 / (1 + distances)).tolist() if arrays is None else encoder.similarity(array, list(arrays))
        return best_first(self.hits(frames, scores, allowed))[:k]

    def nearest_shots(
        self, index: FrameIndex, vector: np.ndarray, k: int, allowed: FrameFilter, grouping: Grouping = by_shot
    ) -> Found:
        """Return the nearest row of each of the `k` nearest shots. The search widens until it has that many."""
        require_at_least(1, k=k)
        # A representative passes a filter on time if its span overlaps the range. A brief range can still fall between
        # two of its frames, so then each one's stored frames are looked up, for a limited number of representatives.
        sampling_interval = self.settings.extract.every
        is_range_brief = allowed.end is not None and allowed.end - (allowed.start or 0) < 2 * sampling_interval
        for found in index.widening(vector.astype(np.float32), k * _FRAMES_PER_SHOT, allowed):
            has_looked_up_too_many = False
            if is_range_brief and found.frames.dtype == REPRESENTATIVE:
                has_looked_up_too_many = len(found.frames) > _MOST_LOOKED_UP
                found = self._with_a_frame_in_range(found, allowed)
            best = _first_of_each(found, grouping(self.catalogue, found.frames))[:k]
            if len(best) == k or has_looked_up_too_many:
                break
        return found.take(best)

    def _with_a_frame_in_range(self, representatives: Found, allowed: FrameFilter) -> Found:
        """Keep the representatives that stand for some stored frame within the filter's times."""
        one_row_arrays = representatives.frames[:, None]
        # `hits` leaves out a representative that has no such frame. The score does not matter here.
        has_frame = [bool(self.hits(row, [0], allowed)) for row in one_row_arrays]
        return representatives.take(np.flatnonzero(has_frame))

    def reranked(
        self, picture: np.ndarray, shortlist: list[Hit], by: str | None = None, *, aligned: bool = True
    ) -> list[Hit]:
        """Return the hits of the index `by`, scored and ordered by how well SIFT Flow aligns them with the picture."""
        from flobject_scale.search.reranking import aligned_scores  # it loads numba

        encoder, _ = self.opened(by or self.default_by)
        scores = aligned_scores(self.catalogue, encoder, picture, shortlist, aligned=aligned)
        return best_first(replace(hit, score=round(score, 6)) for hit, score in zip(shortlist, scores, strict=True))

    def frames(self, hits: Sequence[Hit], columns: Sequence[str]) -> list[dict]:
        """Return the hits' rows of the frames table."""
        return self.catalogue.frames([hit.frame_id for hit in hits], columns)

    def opened(self, by: str) -> tuple[Encoder, FrameIndex]:
        """Return the encoder of that name with its index, which is opened on first use."""
        with self._opening:
            if by not in self._indexes:
                self._indexes[by] = self._open(encoder_kind(by).name)
                self._earlier.pop(by, None)
            return self._indexes[by]

    def index_of(self, recipe: Recipe) -> BlockIndex | None:
        """Return an index that belongs to no encoder, such as that of objects, or None if it has no rows."""
        with self._opening:
            if recipe.key not in self._others:
                files = IndexFiles.of(self.state, recipe.key)
                if not files.frames:
                    return None
                self._others[recipe.key] = BlockIndex(self.cache, files)
            return self._others[recipe.key]

    def _open(self, by: str) -> tuple[Encoder, FrameIndex]:
        """Open an encoder's index, or raise with the command that builds it. Say if it lacks frames."""
        encoder = serving_encoder(self.folder, self.state, self.settings, by)
        if not (encoder and indexed_frames(self.state, by)):
            from flobject_scale.encoders.text_index import text_cost  # it loads the stages

            command = index_command(self.catalogue, self.settings, by)
            cost = f", which encodes {text_cost(self.catalogue)}" if by == Text.name else ""
            raise FlobjectError(f"this store has no index by {by}; build it with `{command}`{cost}")
        lacking = unindexed_frames(self.catalogue, by)
        if lacking > 0:
            self._progress.note(f"the index lacks {lacking:,} stored frames; `flobject index --by {by}` adds them")
        _, earlier = self._earlier.get(by, (None, None))
        return encoder, BlockIndex(self.cache, serving_files(self.state, by, encoder.recipe.key), earlier)

    def hits(self, frames: np.ndarray, scores: Sequence[float], allowed: FrameFilter = ANY_FRAME) -> list[Hit]:
        """Return an index's rows as hits, in their order.

        A representative outside the filter's times gives way to a frame within them, or is left out if it has none.
        """
        source_ids = frames["source_id"].astype(str).tolist()
        names = self.catalogue.current_names(source_ids)
        if not names.keys() >= set(source_ids):
            raise damaged_index(f"{self.folder.uri}/index")
        approximate_ids = self.catalogue.with_key_frames_only(source_ids)
        times = frames[["time", "shot_start", "shot_end"]].tolist()
        hits = []
        for source_id, (time, start, end), score in zip(source_ids, times, scores, strict=True):
            if math.isnan(time):  # a still
                time = start = end = None
            is_approximate = source_id in approximate_ids
            hits.append(
                Hit(frame_id(source_id, time), names[source_id], time, start, end, round(score, 6), is_approximate)
            )
        if frames.dtype != REPRESENTATIVE:
            return hits
        spans = frames[["first", "last"]].tolist()
        moved = [self._moved_into_range(hit, span, allowed) for hit, span in zip(hits, spans, strict=True)]
        return [hit for hit in moved if hit is not None]

    def _moved_into_range(self, hit: Hit, span: Sequence[float], allowed: FrameFilter) -> Hit | None:
        """Return a representative's hit, moved to the nearest frame within the filter's times if it is outside them.

        `span` is the first and last time that it stands for. Return None if none of those frames will do.
        """
        first, last = span
        start = max(first, allowed.start or 0)
        end = min(last, math.inf if allowed.end is None else allowed.end)
        if hit.time is None or start <= hit.time <= end:
            return hit
        [source] = self.catalogue.sources.get_many([hit.source_id]).values()
        rows = [row for row in self.catalogue.frames_between(source, start, end, ["time", "blank"]) if not row["blank"]]
        if not rows:
            return None
        nearest = rows[0] if hit.time < start else rows[-1]
        return replace(hit, frame_id=nearest["frame_id"], time=nearest["time"])


@lru_cache(maxsize=1)
def searcher_for(context: Context) -> Searcher:
    """Return a searcher for a worker's task. The tasks of one stage share it."""
    searcher = Searcher(context.catalogue, context.settings.flat(), Progress(quiet=True))
    searcher.cache.expect_reads_all_over(searcher.state.of_kind("index"))
    return searcher


def default_encoder(state: State, settings: Settings) -> str:
    """Return the name of the feature set's scene encoder.

    While a store changes over to another feature set, the old encoder serves until the new one's index is whole.
    """
    preferred = settings.features.scene_kind
    for by in (preferred, *SCENE_KINDS):
        if state.indexes.get(by):
            return by
    return preferred


def index_command(catalogue: Catalogue, settings: Settings, by: str) -> str | None:
    """Return the command that builds the index of the encoder `by`, or None if the store has that index."""
    if serving_encoder(catalogue.folder, catalogue.state, settings, by) and indexed_frames(catalogue.state, by):
        return None
    words = f"index --by {by}" if catalogue.total("usable") else "run SOURCE"
    return f"flobject {words} --store {shlex.quote(catalogue.folder.uri)}"


def _shots_to_fetch(encoder: Encoder, k: int) -> int:
    """Return how many shots to take from an index for `k` hits: more, if the encoder then scores them again."""
    return max(k, _RESCORED) if encoder.rescores and k > 0 else k


def _first_of_each(found: Found, keys: np.ndarray) -> np.ndarray:
    """Return the position of each key's nearest frame, nearest first. Ties go by id and time, and not by row order."""
    order = np.lexsort((found.frames["time"], found.frames["source_id"], found.distances))
    _, firsts = np.unique(keys[order], return_index=True)
    return order[np.sort(firsts)]


def best_first(hits: Iterable[Hit]) -> list[Hit]:
    """Sort hits by falling score. Ties go by source and time."""
    return sorted(hits, key=lambda hit: (-hit.score, hit.source, hit.time or 0))
