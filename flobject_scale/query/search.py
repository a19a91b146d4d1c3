"""Similar scenes."""

import heapq
from dataclasses import dataclass

from flobject_scale.analysis.pictures import Query, query_picture
from flobject_scale.analysis.spaces import Space
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.index.shard import Shard, ShardFiles, rank
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Settings
from flobject_scale.store.folder import Folder
from flobject_scale.store.log import State


@dataclass(frozen=True)
class Hit:
    """The best frame of one shot. Times are seconds from the start of playback, and None for a still."""

    frame_id: str
    source: str
    time: float | None
    start: float | None
    end: float | None
    score: float  # 1 for the same picture, and toward 0 with distance


class Searcher:
    """Keeps index shards in memory for as long as the store lists them."""

    def __init__(self, folder: Folder, choices: Choices, progress: Progress) -> None:
        self._folder, self._choices, self._progress = folder, choices, progress
        self._lacking = 0
        self._shards: dict[ShardFiles, Shard] = {}

    def search(self, state: State, query: Query, k: int, by: str) -> list[Hit]:
        if k < 1:
            raise UsageError("k is the number of hits, 1 or more")
        space, listed = Space.current(by, state), ShardFiles.all_in(state, by)
        if space is None or {shard.rows.recipe for shard in listed} != {space.recipe}:
            cure = f"index --by {by}" if state.total("frames", "usable") else "run SOURCE"
            raise FlobjectError(
                f"this store has no {'current ' * bool(listed)}index by {by}; "
                f"build it with `flobject {cure} --store {self._folder.uri}`"
            )
        lacking = sum(shard.counts["usable"] for shard in state.unindexed(by))
        if lacking and lacking != self._lacking:
            self._progress.note(f"the index lacks {lacking:,} stored frames; `flobject index --by {by}` adds them")
        self._lacking = lacking
        settings = Settings.of({**self._choices, **state.settings})
        vector = space.of_picture(self._folder, query_picture(query, settings), settings)
        shards = {files: self._shards.get(files) or Shard(self._folder, files) for files in listed}
        self._shards = {
            files: shard for files, shard in self._shards.items() if files.rows.path in state.files
        } | shards
        # A shot lies within one piece, and so within one shard.
        best = heapq.nsmallest(
            k, (found for shard in shards.values() for found in shard.best_shots(vector, k)), key=rank
        )
        return [
            Hit(
                row["frame_id"],
                row["source"],
                row["time"],
                row["shot_start"],
                row["shot_end"],
                round(1 / (1 + distance), 6),
            )
            for distance, row in best
        ]
