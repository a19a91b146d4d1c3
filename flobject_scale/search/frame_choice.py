"""The frames that filters choose, for a reader that takes them all."""

from collections.abc import Iterator

import numpy as np

from flobject_scale.arguments import Filters
from flobject_scale.search.filters import FrameFilter
from flobject_scale.shots.choosing import where_of
from flobject_scale.shots.columns import ShardRows
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard


class FrameChoice:
    """The frames that pass and are not blank. Unlike in a search, `where` goes by each frame's own values."""

    def __init__(self, catalogue: Catalogue, filters: Filters) -> None:
        where = where_of(catalogue, filters)
        self._catalogue = catalogue
        self._allowed = FrameFilter.of(catalogue, filters | {"where": None})
        self._known_rows: dict[str, np.ndarray] = {}  # that pass `where`, by shard key
        self.shards = self._allowed.shards(catalogue)
        if where:
            # `where` raises for a frame that lacks a value. Apply it to all now, and not in the middle of an epoch.
            # At this point `self` yields the frames that pass the other filters.
            passing = where.passing_frames(self)
            self.shards = [shard for shard, _ in passing]
            self._known_rows = {shard.key: rows for shard, rows in passing}

    def __iter__(self) -> Iterator[ShardRows]:
        """Yield each shard that has chosen frames, with their row numbers."""
        for shard in self.shards:
            rows = self.rows_in(shard)
            if len(rows):
                yield ShardRows(shard, rows)

    def rows_in(self, shard: Shard) -> np.ndarray:
        """Return the ascending numbers of the chosen rows in one of `shards`."""
        if shard.key in self._known_rows:
            return self._known_rows[shard.key]
        return self._allowed.rows_in(self._catalogue, shard)
