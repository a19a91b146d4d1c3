"""Which frames a search may return."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, checked_filters, has_shot_limits, listed
from flobject_scale.search.index.blocks import FRAME, as_ids, frames_in, read_frame_columns, shot_keys
from flobject_scale.shots.choosing import (
    chosen_source_ids,
    parts_among,
    shots_with_parts,
    shots_within_limits,
    where_of,
)
from flobject_scale.shots.table import parts_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import Shard, serials_of
from flobject_scale.store.label_tables import shots_with

if TYPE_CHECKING:
    from flobject_scale.shots.where import Where

_WHOLLY_REPEATED = 0.99  # of a shot; what is left is only the rounding of its ends
_MOST_LOCATED = 20_000  # sources; for more, it costs less to search everything and then discard


@dataclass(frozen=True)
class FrameFilter:
    """A test on the rows of an index or a shard. Each field that is set narrows it."""

    sources: Collection[str] | None = None  # the ids of the sources to keep; None keeps all
    without: Collection[str] = ()  # the ids of the sources to leave out
    shots: pa.Table | None = None  # the parts of shots to keep, by `source_id` and `shot_start`
    moving: bool = False  # whether to keep only frames with independent motion
    start: float | None = None  # seconds into a video; a still has no time, and so never passes these two
    end: float | None = None
    repeats: Repeats | None = None  # to leave out
    serials: Sequence[int] | None = None  # of all the shards that can hold such frames, in order, if that is known
    frames: int | None = None  # and how many there are at most

    @classmethod
    def of(cls, catalogue: Catalogue, filters: Filters, among: Collection[str] | None = None) -> "FrameFilter":
        """Turn a caller's filters into a test on frames. `among` narrows it to those source ids.

        Labels and times are tested on each frame's own part of its shot. Limits such as duration are tested on whole
        shots, and a `where` expression on whole shots and on stills.
        """
        filters = checked_filters(filters)
        labels = listed(filters["labels"])
        where = where_of(catalogue, filters)
        source_ids = chosen_source_ids(catalogue, filters)
        allowed = cls(
            source_ids if among is None else _intersection(source_ids, among),
            shots=shots_with(catalogue, labels) if labels else None,
            start=filters.get("start"),
            end=filters.get("end"),
            repeats=Repeats.of(catalogue, source_ids) if filters.get("without_repeats") else None,
        )._with_shards_located(catalogue)
        if not (where or has_shot_limits(filters)):
            return allowed

        parts = allowed._parts_that_pass(catalogue, filters, where)
        if where and not has_shot_limits(filters):  # a still can pass `where`, but no limit on shots
            stills = where.passing_stills(allowed._stills(catalogue))
            parts = pa.concat_tables([parts, stills], promote_options="default")
        return replace(allowed, shots=parts)._with_shards_located(catalogue)

    def _with_shards_located(self, catalogue: Catalogue) -> "FrameFilter":
        """Return a copy that knows which sources and shards can pass, so that a search can skip the others.

        With very many sources, return this filter unchanged. The copy has the shards' `serials`, and the most `frames`
        that can pass.
        """
        source_ids = self.sources
        if self.shots is not None:
            ids_with_shots = pc.unique(self.shots["source_id"])
            if len(ids_with_shots) <= _MOST_LOCATED:
                source_ids = _intersection(source_ids, ids_with_shots.to_pylist())
        if source_ids is None or len(source_ids) > _MOST_LOCATED:
            return self
        sources = catalogue.sources.get_many(source_ids).values()
        frames = sum(source.usable for source in sources)
        return replace(self, sources=source_ids, serials=serials_of(sources), frames=frames)

    def _parts_that_pass(self, catalogue: Catalogue, filters: Filters, where: "Where | None") -> pa.Table:
        """Apply the limits and `where` to whole shots, and return the parts of those that pass.

        If `self.shots` is set, as it is by labels, only parts that are also in it are returned.
        """
        shots = shots_within_limits(catalogue, filters, self.sources)
        if where:
            # Drop the shots that are out anyway first, since `where` raises for a shot that lacks a value.
            if self.shots is not None:
                shots = shots_with_parts(shots, self.shots)
            if self.repeats:
                repeated = self.repeats.share(*(shots[name].to_numpy() for name in ("source_id", "start", "end")))
                shots = shots.filter(repeated < _WHOLLY_REPEATED)
            shots = where.passing_shots(shots, ignores_blank=True)
        parts = parts_of(shots)
        return parts if self.shots is None else parts_among(parts, self.shots)

    def _stills(self, catalogue: Catalogue) -> Iterator[tuple[Shard, np.ndarray]]:
        """Yield each shard that has allowed stills, with their row numbers."""
        may_have_stills = catalogue.sources.total("image") and self.start is None and self.end is None
        if not may_have_stills:
            return
        for shard in self.shards(catalogue):
            rows = self.rows_in(catalogue, shard, stills_only=True)
            if len(rows):
                yield shard, rows

    def shards(self, catalogue: Catalogue) -> list[Shard]:
        """Return the shards that may have frames which pass."""
        return list(catalogue.shards.rows()) if self.serials is None else catalogue.shards_at(self.serials)

    def rows_in(self, catalogue: Catalogue, shard: Shard, *, stills_only: bool = False) -> np.ndarray:
        """Return the ascending numbers of a shard's rows that pass and are not blank."""
        table = read_frame_columns(catalogue.folder, shard)
        frames = frames_in(table)
        passes = self.allows(frames) & ~table["blank"].to_numpy()
        if stills_only:
            passes &= np.isnan(frames["time"])
        return np.flatnonzero(passes)

    def allows_part(self, source_id: str, shot_start: float | None) -> bool:
        """Tell whether a part of a shot, or a still, is among `shots`."""
        key = shot_keys(as_ids([source_id]), np.array([shot_start], float))
        return self.shots is None or bool(_is_in(key, self._shot_keys)[0])

    def allows(self, frames: np.ndarray) -> np.ndarray:
        """Return an (n,) mask of those of a block's `frames` that pass. A tombstone never does."""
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
        # The last two tests cost more, and so look only at the frames that still pass.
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
        """The keys of `shots`, sorted for binary search."""
        assert self.shots is not None
        return np.sort(shot_keys(self.shots["source_id"].to_numpy(), self.shots["shot_start"].to_numpy()))


def _intersection(source_ids: Collection[str] | None, others: Collection[str]) -> set[str]:
    """Return the ids that are in both. None stands for all ids."""
    return set(others) if source_ids is None else set(source_ids).intersection(others)


def _is_between(frames: np.ndarray, start: float, end: float) -> np.ndarray:
    """Tell for each frame whether its time is in a range. For a representative or a track, any overlap will do."""
    first, last = ("time", "time") if frames.dtype == FRAME else ("first", "last")
    return (frames[last] >= start) & (frames[first] <= end)


def _is_in(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Tell for each value whether a sorted array has it, by binary search."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values
