"""Whole shots from stored frames: each shard's parts of shots, and then those parts joined by source."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.media.movements import Movement, events_of
from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.shot_detection.dividing import SLACK, Section
from flobject_scale.shots.looks import Look, looks_of, summary_of
from flobject_scale.shots.stored_movements import GUESSING_COLUMNS, RECORDED_COLUMNS, Frame, movements_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import Folder
from flobject_scale.store.legacy.extraction import inferred_sections

_COLUMNS = (*RECORDED_COLUMNS, *GUESSING_COLUMNS, "shot", "blank", "object_speed", "gap", "camera", "camera_path")
_ARRAYS = ("camera", "motion")


class ShotPart(NamedTuple):
    """The frames that share a `shot_start`."""

    start: float
    end: float
    section: Section | None  # None if the frames do not record it
    frame_id: str  # of the middle one
    looks: list[Look]  # one for each frame
    events: list[Movement]
    crop: list[float]  # the box inside its black bars


def frames_by_part(
    folder: Folder, shard: Shard, source_ids: Collection[str], columns: Sequence[str]
) -> Iterator[tuple[tuple[str, float], list[Frame]]]:
    """Yield the source id and start of each part of a shot that some videos have in a shard, with its frames."""
    frame_ids = tables.read_columns(folder, shard.file, ["frame_id"])
    is_wanted = tables.is_of(frame_ids, pa.array(list(source_ids), pa.string()))
    groups = tables.read_rows(folder, shard.file, columns, np.flatnonzero(is_wanted))
    rows = (row for group in groups for row in _rows_of(group))
    for key, frames in groupby(rows, lambda row: (source_id_of(row["frame_id"]), row["shot_start"])):
        yield key, list(frames)


def parts_in(folder: Folder, shard: Shard, videos: Mapping[str, Source]) -> dict[str, list[ShotPart]]:
    """Return the parts of shots that some videos have in a shard, by source id. It decodes their stored frames."""
    parts = defaultdict(list)
    for (source_id, _), frames in frames_by_part(folder, shard, videos, _COLUMNS):
        parts[source_id].append(_part_of(frames, videos[source_id]))
    return parts


def _part_of(frames: list[Frame], source: Source) -> ShotPart:
    """Summarise the rows of the frames that share a `shot_start`, which are in order of time."""
    first = frames[0]
    return ShotPart(
        start=first["shot_start"],
        end=first["shot_end"],
        section=Section(**first["shot"]) if first.get("shot") else None,
        frame_id=frames[len(frames) // 2]["frame_id"],
        looks=looks_of(frames, source.source),
        events=events_of(movements_of(frames, source)),
        crop=first["crop"],
    )


def shots_from(parts: Iterable[ShotPart], source: Source) -> Iterator[dict[str, Any]]:
    """Join a video's parts into whole shots, and yield their rows of the shots table."""
    parts = sorted(parts, key=lambda part: part.start)
    # These stand in for the sections that some frames do not record.
    inferred = inferred_sections([(part.start, part.end) for part in parts])
    shot_parts: list[ShotPart] = []
    shot_sections: list[Section] = []
    for part, inferred_section in zip(parts, inferred, strict=True):
        section = part.section or inferred_section
        if shot_sections and _starts_a_shot(section, shot_sections[-1], source):
            yield _shot_row(shot_parts, shot_sections, source)
            shot_parts = []
            shot_sections = []
        shot_parts.append(part)
        shot_sections.append(section)
    if shot_parts:
        yield _shot_row(shot_parts, shot_sections, source)


def _starts_a_shot(section: Section, previous: Section, source: Source) -> bool:
    """Tell whether a section starts a new shot: it says so, or it follows a gap, as a piece that failed leaves."""
    if section == previous:  # two parts of one section
        return False
    # Key frames may be far apart, so with only those a gap counts once it is as long as a piece.
    longest_gap = PIECE_SECONDS if source.key_frames_only else SLACK
    return bool(section.begins) or abs(section.start - previous.end) > longest_gap


def _shot_row(parts: list[ShotPart], sections: list[Section], source: Source) -> dict[str, Any]:
    """Return one shot's row of the shots table, from its parts and their sections."""
    looks = [look for part in parts for look in part.looks]
    events = events_of(event for part in parts for event in part.events)
    lefts, tops, rights, bottoms = zip(*(part.crop for part in parts), strict=True)
    return {
        "source_id": source.source_id,
        "source": source.source,
        "start": sections[0].start,
        "end": sections[-1].end,
        "begins": sections[0].begins or "start",
        "clean_start": sections[0].clean_start,
        "clean_end": sections[-1].clean_end,
        **summary_of(looks, has_event=bool(events)),
        "frame_id": parts[len(parts) // 2].frame_id,
        "parts": [part.start for part in parts],
        "events": [event._asdict() for event in events],
        "crop": [max(lefts), max(tops), min(rights), min(bottoms)],
        "looks": looks,
    }


def _rows_of(group: pa.Table) -> Iterator[Frame]:
    """Yield a row group's rows as dicts, with `camera` and `motion` as flat NumPy arrays instead of lists."""
    names = [name for name in _ARRAYS if name in group.column_names]
    arrays = {name: [cell.values.to_numpy() if cell.is_valid else None for cell in group[name]] for name in names}
    for number, row in enumerate(group.drop_columns(names).to_pylist()):
        yield row | {name: values[number] for name, values in arrays.items()}
