"""Events: the spans in which something moves on its own."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.arguments import Filters, check_zone, listed, ranges_in, require_at_least
from flobject_scale.media.movements import Movement, events_of
from flobject_scale.settings import Access
from flobject_scale.shots.choosing import ShotChooser, sorted_shots
from flobject_scale.shots.joining import frames_by_part
from flobject_scale.shots.stored_movements import GUESSING_COLUMNS, RECORDED_COLUMNS, has_movements, movements_of
from flobject_scale.shots.table import stored_shots
from flobject_scale.shots.zones import require_zone_in_picture
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.label_tables import shots_with

PartKey = tuple[str, float]  # a source's id, and the start of a part of a shot


@dataclass(frozen=True)
class Event:
    """A span of one shot in which something moves on its own. Times are seconds from the start of playback."""

    source: str
    start: float
    end: float
    box: tuple[int, int, int, int]  # x, y, width and height of all that moves, in the pixels that a player shows
    source_id: str
    approximate: bool  # whether it is from the stored frames alone, after a key-frame pass or an older release


def event_spans(catalogue: Catalogue, source_ids: Collection[str]) -> pa.Table:
    """Return some videos' events, in order: each one's `source_id`, `start` and `end`. None crosses a cut."""
    shots = stored_shots(catalogue, source_ids=source_ids).sort_by([("source_id", "ascending"), ("start", "ascending")])
    by_shot = shots["events"].combine_chunks()
    events = by_shot.flatten()
    owners = shots["source_id"].take(pc.list_parent_indices(by_shot))
    return pa.table({"source_id": owners, "start": events.field("start"), "end": events.field("end")})


def list_events(
    catalogue: Catalogue, filters: Filters, access: Access, zone: Sequence[float] | None = None, margin: float = 0
) -> list[Event]:
    """Return the events of the shots that pass the filters, by source and time.

    The limits on time and duration apply to the events themselves, and `labels` to the part of the shot that has them.
    With a `zone` (x, y, width, height), only movement there counts. A `margin` then adds so many seconds on each side,
    as far as the shot lasts, and joins the events that come to touch.
    """
    require_at_least(0, margin=margin)
    check_zone(zone)
    shots = ShotChooser(catalogue, filters | {"max_duration": None}, access).all()
    if zone is not None:
        require_zone_in_picture(catalogue, shots, zone)
    shots = sorted_shots(catalogue, shots.filter(pc.greater(pc.list_value_length(shots["events"]), 0)))
    sources = catalogue.sources.get_many(pc.unique(shots["source_id"]).to_pylist())
    in_zone = None if zone is None else _events_in_zone(catalogue, sources, zone)
    labelled = _labelled_parts(catalogue, filters)
    ranges = ranges_in(filters)

    found = []
    for shot in shots.select(["source_id", "source", "start", "end", "parts", "events"]).to_pylist():
        source_id = shot["source_id"]
        if in_zone is None:
            events = [Movement(**event) for event in shot["events"]]
        else:
            events = events_of(event for part in shot["parts"] for event in in_zone[source_id, part])
        events = [event for event in events if _is_within(event, ranges)]
        if labelled is not None:
            events = [event for event in events if not labelled.isdisjoint(_parts_with(event, shot))]
        widened = (event._replace(start=event.start - margin, end=event.end + margin) for event in events)
        for start, end, left, top, right, bottom in events_of(widened, longest_pause=0):
            bounds = round(max(start, shot["start"]), 6), round(min(end, shot["end"]), 6)
            box = left, top, right - left, bottom - top
            found.append(Event(shot["source"], *bounds, box, source_id, not has_movements(sources[source_id])))
    return found


def _is_within(event: Movement, ranges: dict[str, tuple[float, float]]) -> bool:
    """Tell whether an event overlaps the filters' range of time, and has a length in their range of duration."""
    earliest, latest = ranges.get("time", (-math.inf, math.inf))
    shortest, longest = ranges.get("duration", (0, math.inf))
    return event.end > earliest and event.start <= latest and shortest <= round(event.end - event.start, 4) <= longest


def _labelled_parts(catalogue: Catalogue, filters: Filters) -> set[PartKey] | None:
    """Return the parts of shots that have all of the filters' labels, or None if they name none."""
    labels = listed(filters.get("labels") or ())
    if not labels:
        return None
    parts = shots_with(catalogue, labels)
    return set(zip(parts["source_id"].to_pylist(), parts["shot_start"].to_pylist(), strict=True))


def _parts_with(event: Movement, shot: dict[str, Any]) -> Iterator[PartKey]:
    """Yield the parts of a shot that an event overlaps."""
    starts = shot["parts"]
    for start in starts[max(bisect_right(starts, event.start) - 1, 0) :]:
        if start >= event.end:
            return
        yield shot["source_id"], start


def _events_in_zone(
    catalogue: Catalogue, sources: dict[str, Source], zone: Sequence[float]
) -> defaultdict[PartKey, list[Movement]]:
    """Return the events of each part of some videos' shots, counting only the movements in a zone."""
    events = defaultdict[PartKey, list[Movement]](list)
    for is_recorded in (True, False):
        videos = {source_id: video for source_id, video in sources.items() if has_movements(video) == is_recorded}
        columns = RECORDED_COLUMNS if is_recorded else RECORDED_COLUMNS + GUESSING_COLUMNS
        for shard in catalogue.shards_of(videos.values()):
            for (source_id, start), frames in frames_by_part(catalogue.folder, shard, videos, columns):
                events[source_id, start] = events_of(_cropped(movements_of(frames, videos[source_id]), zone))
    return events


def _cropped(movements: Iterable[Movement], zone: Sequence[float]) -> Iterator[Movement]:
    """Yield the movements that reach into a zone, with their boxes cut down to it."""
    x, y, width, height = zone
    for start, end, left, top, right, bottom in movements:
        left = max(left, math.floor(x))
        top = max(top, math.floor(y))
        right = min(right, math.ceil(x + width))
        bottom = min(bottom, math.ceil(y + height))
        if left < right and top < bottom:
            yield Movement(start, end, left, top, right, bottom)
