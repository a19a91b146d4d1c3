"""Similar scenes."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from flobject_scale.encoders.spaces import current_space
from flobject_scale.errors import DamagedStoreError, FlobjectError, UsageError
from flobject_scale.media import jpeg
from flobject_scale.progress import Progress
from flobject_scale.search.index_rows import Among, best_of_each
from flobject_scale.search.shard import Shard, ShardFiles
from flobject_scale.settings import Choices, Settings
from flobject_scale.store import tables
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import State
from flobject_scale.store.mirror import make_room
from flobject_scale.upkeep.abilities import index_cure

EVERYTHING = Among()
_CACHED_GROUPS = 64  # about 100 MB, or 4,000 pictures: labelled images are asked for again and again
_RESCORED = 200  # shots that an index's rough order is refined over


@dataclass(frozen=True)
class Hit:
    """The best frame of one shot. Times are seconds from the start of playback, and None for a still."""

    frame_id: str
    source: str
    time: float | None
    start: float | None
    end: float | None
    score: float  # 1 for the same picture; lower is less alike


@dataclass(frozen=True)
class Neighbour:
    hit: Hit
    shard: str
    row: int


class Searcher:
    """Keeps index shards open for as long as the store lists them. Threads may share it."""

    def __init__(self, folder: Folder, choices: Choices, progress: Progress) -> None:
        self.folder, self._choices, self._progress = folder, choices, progress
        self._lacking = 0
        self._row_group = lru_cache(_CACHED_GROUPS)(partial(tables.read_group, folder))
        self._shards: dict[ShardFiles, Shard] = {}
        self._opening = threading.Lock()

    def settings(self, state: State) -> Settings:
        return Settings.in_force(state.settings, self._choices)

    def nearest(
        self, state: State, picture: np.ndarray, k: int, by: str | None = None, among: Among = EVERYTHING
    ) -> list[Neighbour]:
        """The best frame of each of the nearest shots. By default they are compared by the store's scene descriptor."""
        settings = self.settings(state)
        by = by or settings.features.scene_kind
        if k < 1:
            raise UsageError("k is the number of hits, 1 or more")
        space, listed = current_space(self.folder, state, by), ShardFiles.all_in(state, by)
        if (cure := index_cure(self.folder, state, by, space)) or space is None:
            raise FlobjectError(f"this store has no {'current ' * bool(listed)}index by {by}; build it with `{cure}`")
        lacking = sum(shard.counts["usable"] for shard in state.unindexed(by))
        if lacking and lacking != self._lacking:
            self._progress.note(f"the index lacks {lacking:,} stored frames; `flobject index --by {by}` adds them")
        self._lacking = lacking

        cell = space.cell(picture, settings)
        [vector], wanted = space.vectors([cell]), max(k, _RESCORED) if space.rescores else k
        found = [pair for shard in self._opened(state, listed) for pair in shard.nearest(vector, wanted, among)]
        scored = [(1 / (1 + distance), row) for distance, row in best_of_each(found, videos=among.videos)[:wanted]]
        if space.rescores:
            rows = [row for _, row in scored]
            scored = list(zip(space.similarity(cell, [np.array(row["cell"]) for row in rows]), rows, strict=True))
        return _best_first(_neighbour(score, row) for score, row in scored)[:k]

    def _opened(self, state: State, listed: list[ShardFiles]) -> list[Shard]:
        with self._opening:
            new = [files for files in listed if files not in self._shards]
            if new or any(files.rows.path not in state.files for files in self._shards):
                mapped = [file for files in new if files.is_mapped for file in files.both]
                if size := make_room(self.folder, mapped, state.of_kind("index")):
                    self._progress.note(f"copying {size / 1e6:,.0f} MB of the index to this machine, once")
                kept = {files: shard for files, shard in self._shards.items() if files.rows.path in state.files}
                self._shards = kept | {files: Shard(self.folder, files) for files in new}
            return [self._shards[files] for files in listed]

    def reranked(
        self, state: State, picture: np.ndarray, shortlist: list[Neighbour], *, aligned: bool = True
    ) -> list[Neighbour]:
        from flobject_scale.search.matcher import Matcher, on_all_cores

        matcher, rows = Matcher(picture, aligned=aligned), self.frames(state, shortlist, ["image"])
        scores = on_all_cores(lambda row: matcher.match(jpeg.decode(row["image"])).score, rows)
        return _best_first(
            replace(each, hit=replace(each.hit, score=round(score, 6)))
            for each, score in zip(shortlist, scores, strict=True)
        )

    def frames(self, state: State, neighbours: list[Neighbour], columns: list[str]) -> list[dict[str, Any]]:
        """Their rows of the frames table."""
        rows = []
        for neighbour in neighbours:
            if neighbour.shard not in state.files:
                raise DamagedStoreError("the index names frames that are gone; `flobject index` mends it")
            group, row = divmod(neighbour.row, tables.ROW_GROUP)
            rows += self._row_group(state.files[neighbour.shard], group, tuple(columns)).slice(row, 1).to_pylist()
        return rows


def _neighbour(score: float, row: dict[str, Any]) -> Neighbour:
    hit = Hit(row["frame_id"], row["source"], row["time"], row["shot_start"], row["shot_end"], round(score, 6))
    return Neighbour(hit, row["shard"], row["row"])


def _best_first(neighbours: Iterable[Neighbour]) -> list[Neighbour]:
    return sorted(neighbours, key=lambda neighbour: -neighbour.hit.score)
