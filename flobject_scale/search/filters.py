"""Which frames a search may return."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, checked_filters, listed, ranges_in
from flobject_scale.search.blocks import STAND_IN, as_ids, shot_keys
from flobject_scale.shots.choosing import parts_among, parts_of, shots_within_limits
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import serials_of
from flobject_scale.store.label_tables import shots_with

_MOST_LOCATED = 20_000  # sources; for more, it costs less to search everything and then discard


@dataclass(frozen=True)
class FrameFilter:
    sources: Collection[str] | None = None  # ids, like `without`
    without: Collection[str] = ()
    shots: pa.Table | None = None  # with `source_id` and `shot_start`
    moving: bool = False
    start: float | None = None  # seconds into a video; a still has no time, and so never passes these two
    end: float | None = None
    repeats: Repeats | None = None  # to leave out
    serials: Sequence[int] | None = None  # of all the shards that can hold such frames, in order, if that is known
    frames: int | None = None  # and how many there are at most

    @classmethod
    def of(cls, catalogue: Catalogue, filters: Filters) -> "FrameFilter":
        """Return the filter for a caller's. Labels and times are of each frame's own part of its shot."""
        filters = checked_filters(filters)
        start = filters.get("start")
        end = filters.get("end")
        sources = listed(filters["sources"])
        ids = catalogue.source_ids(catalogue.matching(sources)) if sources else None
        repeats = Repeats.of(catalogue, ids) if filters.get("without_repeats") else None
        shots = shots_with(catalogue, labels) if (labels := listed(filters["labels"])) else None
        if filters["flags"] or filters["without_flags"] or ranges_in(filters).keys() - {"time"}:
            parts = parts_of(shots_within_limits(catalogue, filters))
            shots = parts if shots is None else parts_among(parts, shots)
        if shots is not None:
            having = set(pc.unique(shots["source_id"]).to_pylist())
            ids = having if ids is None else ids & having
        if ids is None or len(ids) > _MOST_LOCATED:
            return cls(ids, shots=shots, start=start, end=end, repeats=repeats)
        found = catalogue.sources.get_many(ids).values()
        serials, frames = serials_of(found), sum(each.usable for each in found)
        return cls(ids, shots=shots, start=start, end=end, repeats=repeats, serials=serials, frames=frames)

    def allows(self, frames: np.ndarray) -> np.ndarray:
        """Tell for each of a block's frames whether it passes. A tombstone never does."""
        ids = frames["source_id"]
        passes = ids != b""
        if self.sources is not None:
            passes &= _is_in(ids, self._source_ids)
        if self.without:
            passes &= ~_is_in(ids, as_ids(self.without))
        if self.moving:
            passes &= frames["moving"]
        if self.start is not None or self.end is not None:
            passes &= _is_between(frames, self.start or 0, np.inf if self.end is None else self.end)
        if self.repeats is not None:
            passes[passes] = ~self.repeats.has(ids[passes], frames["time"][passes])
        if self.shots is not None:
            passes[passes] = _is_in(shot_keys(ids[passes], frames["shot_start"][passes]), self._shot_keys)
        return passes

    @cached_property
    def _source_ids(self) -> np.ndarray:
        return as_ids(self.sources or ())

    @cached_property
    def _shot_keys(self) -> np.ndarray:
        assert self.shots is not None
        return np.sort(shot_keys(*(self.shots[name].to_numpy() for name in ("source_id", "shot_start"))))


def _is_between(frames: np.ndarray, start: float, end: float) -> np.ndarray:
    """Tell whether each frame is, or for a stand-in whether the span of its frames reaches in."""
    first, last = ("first", "last") if frames.dtype == STAND_IN else ("time", "time")
    return (frames[last] >= start) & (frames[first] <= end)


def _is_in(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values
