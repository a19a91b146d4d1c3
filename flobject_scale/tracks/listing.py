"""Which tracks a listing, a count or an export is about."""

import math
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, check_zone, checked_filters, listed, ranges_in
from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.progress import Progress
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import ShotChooser, sorted_shots
from flobject_scale.shots.zones import require_zone_in_picture
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, source_id_of
from flobject_scale.store.folder import REPORT
from flobject_scale.store.label_tables import is_in_wanted_group
from flobject_scale.store.object_tables import group_names
from flobject_scale.store.track_tables import TRACKS, tracks_in
from flobject_scale.tracks.untracked import untracked_videos
from flobject_scale.vision.boxes import boxes_at, intersections

_CHOOSING_COLUMNS = ("frame_id", "track_id", "source", "shot_start", "start", "end", "score", "group")
_NAMED_VIDEOS = 3  # in a message
_ZONE_STEP = 0.04  # seconds between the boxes that are tested, so that a fast thing cannot jump over a zone

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Track:
    """One thing, followed through a shot. Boxes are x, y, width and height, in the source's pixels."""

    source: str
    track_id: str
    start: float
    end: float  # when the last frame that shows it ends
    group: int | None
    name: str  # of its group
    score: float  # from 0 to 1: how surely it is one whole object
    time: float  # of its clearest view
    box: Box  # there
    first_box: Box
    last_box: Box
    frame_id: str  # of the stored frame that is nearest to `time`
    times: np.ndarray = field(repr=False, compare=False)  # (n,): of the frames that it was followed in
    boxes: np.ndarray = field(repr=False, compare=False)  # (n, 4): at those times

    @property
    def source_id(self) -> str:
        return source_id_of(self.frame_id)


def list_tracks(
    catalogue: Catalogue, filters: Filters, access: Access, zone: Sequence[float] | None, min_score: float
) -> list[Track]:
    """Return the tracks that pass, by source and time. With a `zone`, only those whose box touches it."""
    chosen = chosen_tracks(catalogue, filters, access, ["time", "box", "times", "boxes"], min_score, zone)
    names = group_names(catalogue)
    rows = chosen.drop_columns(["times", "boxes"]).to_pylist()
    return [
        Track(
            source=row["source"],
            track_id=row["track_id"],
            start=round(row["start"], 6),
            end=row["end"],
            group=row["group"],
            name=names.get(row["group"], ""),
            score=round(row["score"], 3),
            time=round(row["time"], 6),
            box=_rounded(row["box"]),
            first_box=_rounded(boxes[0]),
            last_box=_rounded(boxes[-1]),
            frame_id=row["frame_id"],
            times=times,
            boxes=boxes,
        )
        for row, (times, boxes) in zip(rows, paths_in(chosen), strict=True)
    ]


def chosen_tracks(
    catalogue: Catalogue,
    filters: Filters,
    access: Access,
    columns: Sequence[str],
    min_score: float,
    zone: Sequence[float] | None = None,
) -> pa.Table:
    """Return the tracks that pass the filters and are in no hidden group, by source and time.

    The table has those `columns`, and always `source_id`, `source`, `track_id`, `frame_id`, `shot_start`, `start`,
    `end`, `score` and `group`. The limits on time and duration apply to the track itself, `labels` to the name of its
    group, and the other filters to its shot. A `zone` takes only the tracks whose box touches it, and needs the columns
    `times` and `boxes`. Videos that have not been tracked are named on stderr, and it raises if all are such.
    """
    check_zone(zone)
    tracks, shots = candidate_tracks(catalogue, filters, access, columns, min_score)
    if zone is not None:
        require_zone_in_picture(catalogue, shots, zone)
        bounds = time_bounds(filters)
        tracks = tracks.filter(np.array([_touches(*path, zone, bounds) for path in paths_in(tracks)], bool))
    wanted = tracks.filter(tracks["is_wanted"]).drop_columns("is_wanted")
    report_unnamed(len(tracks) - len(wanted), "tracks")
    return wanted


def report_unnamed(count: int, things: str) -> None:
    """Say how many tracks or crossings the labels left out, although they may be of those kinds."""
    if count:
        Progress().note(
            f"warning: the label leaves out {count:,} {things} whose group has no name, or that have no group; "
            f"{REPORT} has pictures of the groups, and `flobject groups` gives names"
        )


def candidate_tracks(
    catalogue: Catalogue, filters: Filters, access: Access, columns: Sequence[str], min_score: float
) -> tuple[pa.Table, pa.Table]:
    """Return the `chosen_tracks` and those that only lack a name, and the shots that pass the filters.

    The column `is_wanted` is false for the tracks that `labels` leaves out because they have no group with a name.
    """
    if not 0 <= min_score <= 1:
        raise UsageError(f"min_score cannot be {min_score}; scores are from 0 to 1")
    filters = checked_filters(filters)
    start, end = time_bounds(filters)
    condition = (pc.field("score") >= np.float32(min_score)) & (pc.field("end") > start) & (pc.field("start") <= end)
    shortest, longest = ranges_in(filters).get("duration", (0, math.inf))
    duration = pc.round(pc.field("end") - pc.field("start"), 4)
    condition &= (duration >= shortest) & (duration <= longest)
    is_wanted = is_in_wanted_group(catalogue, listed(filters["labels"]))
    has_name = pc.field("group").isin(pa.array(list(group_names(catalogue)), pa.int32()))
    condition &= is_wanted | (is_in_wanted_group(catalogue, []) & ~has_name)
    chooser = ShotChooser(catalogue, filters | {"labels": [], "max_duration": None}, access)
    passing_shots = chooser.all()
    shots = passing_shots.select(["source_id", "start"]).rename_columns(["source_id", "shot_start"])
    sources = None if chooser.source_ids is None else list(catalogue.sources.get_many(chooser.source_ids).values())
    untracked = _report_untracked(catalogue, sources, set(shots["source_id"].unique().to_pylist()))

    all_columns = list(dict.fromkeys([*_CHOOSING_COLUMNS, *columns]))
    all_columns = [name for name in all_columns if name != "source_id"]
    parts = [part.filter(condition) for part in tracks_in(catalogue, all_columns, sources)]
    tracks = pa.concat_tables([TRACKS.empty_table().select(all_columns), *parts], promote_options="permissive")
    tracks = tracks.append_column("source_id", tables.source_ids(tracks))
    # Arrow cannot join a table that has lists, so only the keys are joined.
    keys = tracks.select(shots.column_names).append_column("row", [np.arange(len(tracks))])
    keys = keys.filter(~pc.field("source_id").isin(pa.array(untracked, pa.string())))
    passing = keys.join(shots, shots.column_names, join_type="left semi")["row"]
    tracks = sorted_shots(catalogue, tracks.take(passing.sort()))
    wanted_groups = tracks.select(["group"]).filter(is_wanted)["group"].unique()
    return tracks.append_column("is_wanted", pc.is_in(tracks["group"], wanted_groups)), passing_shots


def paths_in(tracks: pa.Table) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each track's (n,) `times` and (n, 4) `boxes`."""
    all_boxes = (boxes.reshape(-1, 4) for boxes in tables.arrays_in(tracks["boxes"]))
    return list(zip(tables.arrays_in(tracks["times"]), all_boxes, strict=True))


def time_bounds(filters: Filters) -> tuple[float, float]:
    """Return the filters' `start` and `end`, which are infinite if they are not given."""
    return ranges_in(filters).get("time", (-math.inf, math.inf))


def _report_untracked(catalogue: Catalogue, sources: Collection[Source] | None, chosen_ids: set[str]) -> list[str]:
    """Say which of the chosen videos lack their tracks, and return their ids. Raise if none has any result."""
    untracked = [video for video in untracked_videos(catalogue, sources) if video.source_id in chosen_ids]
    if untracked:
        names = ", ".join(video.source for video in untracked[:_NAMED_VIDEOS])
        if len(untracked) > _NAMED_VIDEOS:
            names += f" and {len(untracked) - _NAMED_VIDEOS:,} more"
        remedy = f"run `flobject track --store {shlex.quote(catalogue.folder.uri)}`"
        if len(untracked) == len(chosen_ids) or not catalogue.state.newest("tracks"):
            raise FlobjectError(f"not tracked yet: {names}; {remedy}")
        Progress().note(f"warning: this leaves out the videos that are not tracked yet: {names}; {remedy}")
    return [video.source_id for video in untracked]


def _touches(times: np.ndarray, boxes: np.ndarray, zone: Sequence[float], bounds: tuple[float, float]) -> bool:
    """Tell whether a track's (n, 4) boxes overlap a zone at any time within some bounds."""
    start, end = np.clip(bounds, times[0], times[-1])
    tested_times = np.append(np.arange(start, end, _ZONE_STEP), end)
    return bool(intersections(boxes_at(times, boxes, tested_times), np.array([zone])).any())


def _rounded(box: Sequence[float] | np.ndarray) -> Box:
    x, y, width, height = (round(float(side)) for side in box)
    return x, y, width, height
