"""Which shots a listing, a search or an export is about."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, checked_filters, listed, ranges_in
from flobject_scale.names import Begins
from flobject_scale.settings import Access
from flobject_scale.shots.table import stored_shots
from flobject_scale.shots.timecode import timecodes_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import serials_of, source_id_of
from flobject_scale.store.label_tables import shots_with

_AT_ONCE = 4096
_NEW_SHARE, _NEW_SECONDS = 0.25, 0.5  # with either in no better source, a shot is no repeat


@dataclass(frozen=True)
class Shot:
    """A whole shot. Times are seconds from the start of playback, and `end` is where the next frame begins."""

    source: str
    start: float
    end: float
    begins: Begins
    motion: float  # the sum of the next two, in pixels per 1/25 s at 240 lines, as the picture's mean
    camera_motion: float
    object_motion: float
    flags: tuple[str, ...]
    clean_start: float  # its bounds without the transitions at each end
    clean_end: float
    start_timecode: str | None  # None if the store does not know the source's frame rate
    end_timecode: str | None
    frame_id: str  # of a stored frame in its middle
    approximate: bool  # whether it is from key frames alone

    @property
    def source_id(self) -> str:
        return source_id_of(self.frame_id)


class Span(Protocol):
    """A shot or a hit."""

    @property
    def source_id(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def start(self) -> float | None: ...
    @property
    def end(self) -> float | None: ...


def chosen_shots(catalogue: Catalogue, filters: Filters, access: Access) -> pa.Table:
    """Return the rows that pass. It is enough for a shot to overlap the times, and for one part to have the labels."""
    filters = checked_filters(filters)
    shots = shots_within_limits(catalogue, filters)
    if filters.get("without_repeats"):
        keys, starts, ends = (shots[name].to_numpy() for name in ("source_id", "start", "end"))
        new = 1 - Repeats.of_files(catalogue, _source_ids(catalogue, filters), access).share(keys, starts, ends)
        shots = shots.filter((new > _NEW_SHARE) | (new * (ends - starts) > _NEW_SECONDS))
    if labels := listed(filters["labels"]):
        labelled = parts_among(parts_of(shots), shots_with(catalogue, labels))
        shots = shots.take(pc.unique(labelled["row"]))
    return shots


def _source_ids(catalogue: Catalogue, filters: Filters) -> set[str] | None:
    names = listed(filters["sources"])
    return catalogue.source_ids(catalogue.matching(names)) if names else None


def shots_within_limits(catalogue: Catalogue, filters: Filters) -> pa.Table:
    """Return the rows that pass all of some checked filters but those of labels and repeats."""
    ranges = ranges_in(filters)
    start, end = ranges.pop("time", (-math.inf, math.inf))
    condition, serials = (pc.field("end") > start) & (pc.field("start") <= end), None
    for name, (least, most) in ranges.items():
        values = pc.round(pc.field("end") - pc.field("start"), 4) if name == "duration" else pc.field(name)
        condition &= (values >= least) & (values <= most)
    for flags, is_wanted in ((filters["flags"], True), (filters["without_flags"], False)):
        for flag in flags:
            condition &= pc.match_substring(pc.binary_join(pc.field("flags"), " "), flag) == is_wanted
    ids = _source_ids(catalogue, filters)
    if ids is not None:
        condition &= pc.field("source_id").isin(pa.array(ids, pa.string()))
        serials = serials_of(catalogue.sources.get_many(ids).values())
    return stored_shots(catalogue, condition, serials)


def parts_of(shots: pa.Table) -> pa.Table:
    """Return the `source_id` and `shot_start` that the shots' frames have, each with its shot's `row`."""
    rows = pc.list_parent_indices(parts := shots["parts"].combine_chunks())
    return pa.table({"source_id": shots["source_id"].take(rows), "shot_start": parts.flatten(), "row": rows})


def parts_among(parts: pa.Table, others: pa.Table) -> pa.Table:
    """Return the parts whose `source_id` and `shot_start` are in the other table."""
    keys = ["source_id", "shot_start"]
    return parts.join(others.select(keys), keys, join_type="left semi")  # Arrow cannot join a table that has lists


def in_order(catalogue: Catalogue, shots: pa.Table) -> Iterator[Shot]:
    """Yield the shots by their sources' current names, and then by time."""
    names = catalogue.current_names(pc.unique(shots["source_id"]).to_pylist())
    ranks = pc.index_in(shots["source_id"], pa.array(sorted(names, key=names.__getitem__), pa.string()))
    order = pc.sort_indices(
        pa.table([ranks, shots["start"]], ["rank", "start"]), [("rank", "ascending"), ("start", "ascending")]
    )
    stored = [field.name for field in fields(Shot) if field.name in shots.column_names]
    for first in range(0, len(order), _AT_ONCE):
        rows = shots.take(order[first : first + _AT_ONCE])
        sources = catalogue.sources.get_many(rows["source_id"].to_pylist())
        timecodes = timecodes_of(catalogue, sources.values())
        for row in rows.select(stored).to_pylist():
            source = sources[source_id_of(row["frame_id"])]
            timecode = timecodes.get(source.source_id)
            yield Shot(
                **row | {"source": source.source, "flags": tuple(row["flags"])},
                start_timecode=timecode.at(row["start"]) if timecode else None,
                end_timecode=timecode.at(row["end"]) if timecode else None,
                approximate=source.key_frames_only,
            )
