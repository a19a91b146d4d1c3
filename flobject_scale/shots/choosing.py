"""Which shots a listing, a search or an export is about."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import and_, methodcaller
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import FILTERS, Filters, checked_filters, listed, ranges_in
from flobject_scale.names import Begins
from flobject_scale.settings import Access
from flobject_scale.shots.table import parts_of, stored_shots
from flobject_scale.shots.timecode import timecodes_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.copy_tables import Repeats
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.label_tables import shots_with

if TYPE_CHECKING:
    from flobject_scale.shots.where import Where

Keep = Callable[[pa.Table], pa.Table]  # returns those of some shots or windows that pass

_BATCH_SHOTS = 4096  # that become Python objects at a time
# A shot is no repeat if more than this share of it, or more than so many seconds, appear in no better source.
_NEW_SHARE = 0.25
_NEW_SECONDS = 0.5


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
    sharpness: float  # the built-in columns, as the means over its stored frames
    brightness: float
    highlights: float
    text_share: float
    shake: float | None  # None if the camera's path was not recorded

    @property
    def source_id(self) -> str:
        return source_id_of(self.frame_id)


class Span(Protocol):
    """Anything that is a span of time in a source, such as a shot or a hit."""

    @property
    def source_id(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def start(self) -> float | None: ...
    @property
    def end(self) -> float | None: ...


class ShotChooser:
    """Applies filters to whole shots. A shot passes `time` if it overlaps it, and `labels` if any part has them."""

    def __init__(self, catalogue: Catalogue, filters: Filters, access: Access, *, clean: bool = False) -> None:
        """With `clean`, the limits on duration apply to a shot without its transitions."""
        self._catalogue = catalogue
        self._filters = checked_filters(filters)
        self._limits = _limits(self._filters, clean=clean)
        labels = listed(self._filters["labels"])
        self._where = where_of(catalogue, filters)
        self.source_ids = chosen_source_ids(catalogue, self._filters)
        self._labelled = shots_with(catalogue, labels) if labels else None
        self._repeats = Repeats.of_files(catalogue, self.source_ids, access) if filters.get("without_repeats") else None

    def all(self) -> pa.Table:
        """Return the rows of the shots table that pass."""
        return self.among(self.source_ids)

    def among(self, source_ids: Collection[str] | None) -> pa.Table:
        """Return the rows that pass for some of the chosen sources, by id. None means any source."""
        shots = stored_shots(self._catalogue, _all_of(self._limits.values()), source_ids)
        for keep in self._further_steps().values():
            shots = keep(shots)
        return shots

    def steps(self) -> dict[str, Keep]:
        """Return a function for each filter but `sources`, by its option, in the order in which they apply."""
        limits = {option: methodcaller("filter", condition) for option, condition in self._limits.items()}
        return {**limits, **self._further_steps()}

    def _further_steps(self) -> dict[str, Keep]:
        """Return the steps that need more than the shots table."""
        steps: dict[str, Keep] = {}
        if self._repeats:
            steps["--no-repeats"] = partial(_without_repeats, repeats=self._repeats)
        if self._labelled is not None:
            option = " ".join(f"--label {label}" for label in self._filters["labels"])
            steps[option] = partial(shots_with_parts, parts=self._labelled)
        if self._where:  # it comes last, so that a shot which another filter drops may lack a value
            steps[f"--where {self._filters['where']}"] = self._where.passing_shots
        return steps


def where_of(catalogue: Catalogue, filters: Filters) -> "Where | None":
    """Return the filters' checked expression, if they have one. Other queries need not load its code."""
    text = filters.get("where")
    if text is None:
        return None
    from flobject_scale.shots.where import Where

    return Where(catalogue, text)


def chosen_source_ids(catalogue: Catalogue, filters: Filters) -> set[str] | None:
    """Return the ids of the sources that the `sources` filter names, or None if it names none."""
    names = listed(filters["sources"])
    return catalogue.source_ids(catalogue.matching(names)) if names else None


def shots_within_limits(catalogue: Catalogue, filters: Filters, source_ids: Collection[str] | None) -> pa.Table:
    """Return the shots that pass the filters' numeric bounds and flags, of some sources or, with None, of any."""
    return stored_shots(catalogue, _all_of(_limits(filters).values()), source_ids)


def _limits(filters: Filters, *, clean: bool = False) -> dict[str, pc.Expression]:
    """Return the condition for each of the filters' numeric bounds and flags, by its option."""
    start = pc.field("start")
    end = pc.field("end")
    duration = pc.round(pc.field("clean_end") - pc.field("clean_start") if clean else end - start, 4)
    conditions = {}
    for name, declared in FILTERS.items():
        quantity = declared.lower_bound_of or declared.upper_bound_of
        if not quantity or filters.get(name) is None:
            continue
        least, most = ranges_in(filters)[quantity]
        values = duration if quantity == "duration" else pc.field(quantity)
        if declared.lower_bound_of:
            conditions[f"--{declared.option} {least:g}"] = end > least if quantity == "time" else values >= least
        else:
            conditions[f"--{declared.option} {most:g}"] = start <= most if quantity == "time" else values <= most
    # Arrow cannot test whether a list has an item, so the flags are joined and searched as text.
    flags_as_text = pc.binary_join(pc.field("flags"), " ")
    for flag in filters["flags"]:
        conditions[f"--flag {flag}"] = pc.match_substring(flags_as_text, flag)
    for flag in filters["without_flags"]:
        conditions[f"--no-flag {flag}"] = ~pc.match_substring(flags_as_text, flag)
    return conditions


def _all_of(conditions: Iterable[pc.Expression]) -> pc.Expression:
    return reduce(and_, conditions, pc.scalar(True))


def _without_repeats(shots: pa.Table, repeats: Repeats) -> pa.Table:
    """Drop the shots that a better source also has. A shot stays if enough of it, by share or in seconds, is new."""
    starts = shots["start"].to_numpy()
    ends = shots["end"].to_numpy()
    new_share = 1 - repeats.share(shots["source_id"].to_numpy(), starts, ends)
    return shots.filter((new_share > _NEW_SHARE) | (new_share * (ends - starts) > _NEW_SECONDS))


def shots_with_parts(shots: pa.Table, parts: pa.Table) -> pa.Table:
    """Return the shots that contain any of the parts, which are given by `source_id` and `shot_start`.

    A part is the frames of a shot that share a `shot_start`. A long shot has several.
    """
    return shots.take(pc.unique(parts_among(parts_of(shots), parts)["row"]).sort())


def parts_among(parts: pa.Table, others: pa.Table) -> pa.Table:
    """Return the parts whose `source_id` and `shot_start` are in the other table."""
    keys = ["source_id", "shot_start"]
    return parts.join(others.select(keys), keys, join_type="left semi")  # Arrow cannot join a table that has lists


def sorted_shots(catalogue: Catalogue, shots: pa.Table) -> pa.Table:
    """Return the rows with their sources' current names, ordered by those and then by time."""
    names = catalogue.current_names(pc.unique(shots["source_id"]).to_pylist())
    positions = pc.index_in(shots["source_id"], pa.array(names.keys(), pa.string()))
    current_names = pa.array(names.values(), pa.string()).take(positions)
    renamed = shots.drop_columns("source").append_column("source", current_names)
    return renamed.sort_by([("source", "ascending"), ("start", "ascending")])


def as_shots(catalogue: Catalogue, shots: pa.Table) -> Iterator[Shot]:
    """Yield a `Shot`, with its timecodes, for each row of a table from `sorted_shots`."""
    stored_fields = [field.name for field in fields(Shot) if field.name in shots.column_names]
    for first in range(0, len(shots), _BATCH_SHOTS):
        rows = shots.slice(first, _BATCH_SHOTS)
        sources = catalogue.sources.get_many(rows["source_id"].to_pylist())
        timecodes = timecodes_of(catalogue, sources.values())
        for row in rows.select(stored_fields).to_pylist():
            source = sources[source_id_of(row["frame_id"])]
            timecode = timecodes.get(source.source_id)
            yield Shot(
                **row | {"flags": tuple(row["flags"])},
                start_timecode=timecode.at(row["start"]) if timecode else None,
                end_timecode=timecode.at(row["end"]) if timecode else None,
                approximate=source.key_frames_only,
            )
