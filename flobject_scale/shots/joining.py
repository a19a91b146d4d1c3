"""Whole shots from stored frames: each shard's parts of shots, and then those parts joined by source."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.media.pieces import PIECE_SECONDS
from flobject_scale.media.shot_detection.dividing import MAX_PART_SECONDS, SLACK, Section
from flobject_scale.shots.looks import Look, look_of
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import Folder

_PLAIN = ("frame_id", "time", "shot_start", "shot_end", "width", "height", "gap", "moving", "image")
_ARRAYS = ("camera", "motion")
_STATIC_CAMERA = 0.1  # pixels per 1/25 s
_STATIC_CHANGE = 0.002  # of the picture, between stored frames


class Part(NamedTuple):
    """The frames that share a `shot_start`."""

    start: float
    end: float
    section: Section | None  # an older extractor recorded none
    frame_id: str  # of the middle one
    looks: list[Look]
    is_moving: bool


def parts_in(folder: Folder, shard: Shard, source_ids: Collection[str]) -> dict[str, list[Part]]:
    """Return the parts that some videos have in a shard, by source."""
    frames = tables.read_columns(folder, shard.file, ["frame_id"])
    is_wanted = tables.is_of(frames, pa.array(list(source_ids), pa.string()))
    groups = tables.read_rows(folder, shard.file, [*_PLAIN, *_ARRAYS, "shot"], np.flatnonzero(is_wanted))
    parts, rows = defaultdict(list), (row for group in groups for row in _rows_of(group))
    for (key, start), frames in groupby(rows, lambda row: (source_id_of(row["frame_id"]), row["shot_start"])):
        own, looks, cells = list(frames), [], None
        for row in own:
            look, cells = look_of(row, cells)
            looks.append(look)
        first, middle, is_moving = own[0], own[len(own) // 2]["frame_id"], any(row["moving"] for row in own)
        section = Section(**first["shot"]) if first.get("shot") else None
        parts[key].append(Part(start, first["shot_end"], section, middle, looks, is_moving))
    return parts


def shots_from(parts: Iterable[Part], source: Source) -> Iterator[dict[str, Any]]:
    """Yield a source's rows of the shots table."""
    parts = sorted(parts, key=lambda part: part.start)
    shot: list[tuple[Part, Section]] = []
    for part, section in zip(parts, _sections(parts), strict=True):
        last = shot[-1][1] if shot else None
        # A piece that could not be read leaves a gap.
        if last and section != last and (section.begins or abs(section.start - last.end) > _most_apart(source)):
            yield _row(shot, source)
            shot = []
        shot.append((part, section))
    if shot:
        yield _row(shot, source)


def _most_apart(source: Source) -> float:
    return PIECE_SECONDS if source.key_frames_only else SLACK


def _sections(parts: Sequence[Part]) -> Iterator[Section]:
    """Yield each part's section. For an older extractor's, undo its divisions: by piece, and into equal parts."""
    runs = [[parts[0]]] if parts else []
    for earlier, part in pairwise(parts):
        is_equal = abs(part.end - part.start - earlier.end + earlier.start) < SLACK
        runs += [] if is_equal and part.start // PIECE_SECONDS == earlier.start // PIECE_SECONDS else [[]]
        runs[-1].append(part)
    last_piece = None
    for run in runs:
        is_divided = math.ceil((run[-1].end - run[0].start - SLACK) / MAX_PART_SECONDS) == len(run)
        for part in run:
            start, end = (run[0].start, run[-1].end) if is_divided else (part.start, part.end)
            if not is_divided or part is run[0]:
                piece = start // PIECE_SECONDS
                begins: Any = "start" if last_piece is None else "cut" if piece == last_piece else None
                last_piece = piece
            yield part.section or Section(begins, start, end, start, end)


def _row(shot: list[tuple[Part, Section]], source: Source) -> dict[str, Any]:
    parts, first, last = [part for part, _ in shot], shot[0][1], shot[-1][1]
    looks = [look for part in parts for look in part.looks]
    camera, objects = map(fmean, zip(*([look.speeds for look in looks if look.speeds] or [(0, 0)]), strict=True))
    is_black = all(look.is_black for look in looks)
    is_still = not any(part.is_moving for part in parts) and fmean(look.changed for look in looks) < _STATIC_CHANGE
    flags = {
        "static": is_black or (is_still and camera < _STATIC_CAMERA),
        "black": is_black,
        "title": fmean(look.is_title for look in looks) > 0.5,
    }
    return {
        "source_id": source.source_id,
        "source": source.source,
        "start": first.start,
        "end": last.end,
        "begins": first.begins or "start",
        "clean_start": first.clean_start,
        "clean_end": last.clean_end,
        "motion": round(camera + objects, 3),
        "camera_motion": round(camera, 3),
        "object_motion": round(objects, 3),
        "flags": [name for name, is_set in flags.items() if is_set],
        "frame_id": parts[len(parts) // 2].frame_id,
        "parts": [part.start for part in parts],
    }


def _rows_of(group: pa.Table) -> Iterator[dict[str, Any]]:
    arrays = {name: [cell.values.to_numpy() if cell.is_valid else None for cell in group[name]] for name in _ARRAYS}
    for number, row in enumerate(group.drop_columns(list(_ARRAYS)).to_pylist()):
        yield row | {name: values[number] for name, values in arrays.items()}
