"""Giving a section's rows their movements: what the watcher saw and, where it may have missed some, what flow shows."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from flobject_scale.media.extraction.watching import Watched
from flobject_scale.media.movements import Movement, by_frame, events_of, movements_in
from flobject_scale.media.shot_detection.dividing import Section

Row = dict[str, Any]

_NEAR_SECONDS = 0.1  # from a frame to a movement that makes it `moving`
_LEAST_CAMERA_PIXELS = 0.3
_FOLLOWING_PIXELS = 10  # in a second, at 240 lines
_RESTLESS_PIXELS = 15  # likewise
_FEW_ROWS = 4
_MOSTLY_BLIND = 0.85  # the share of a shot's steps, as when the camera travels through a scene
_LONGEST_BRIDGE = 3  # seconds


def with_camera_path(row: Row, watched: Watched) -> Row:
    """Return a row with its `camera_path`. A restless path is that of dense traffic if the row's flow shows no move."""
    path = watched.path_around(row["time"])
    length = np.linalg.norm(np.diff(path[:, 1:], axis=0), axis=1).sum()
    if length > _RESTLESS_PIXELS and not _camera_moves(row):
        path[:, 1:] = 0
    return row | {"camera_path": path}


def with_movements(rows: Sequence[Row], section: Section, watched: Watched) -> list[Row]:
    """Return a section's rows, each with its `movements` up to the next row, and with `moving` to match."""
    bounds = [section.start, *(row["time"] for row in rows[1:]), section.end]
    movements = [*watched.movements, *_flow_movements(rows, bounds, section, watched)]
    if np.count_nonzero(watched.is_blind) > _MOSTLY_BLIND * len(watched.is_blind):
        movements += _bridges(movements)
    result = []
    for row, own in zip(rows, by_frame(sorted(movements), bounds), strict=True):
        is_near = any(movement.start - _NEAR_SECONDS <= row["time"] < movement.end for movement in own)
        is_moving = is_near and "flow" in row and not row["blank"]
        result.append(row | {"movements": [movement._asdict() for movement in own], "moving": is_moving})
    return result


def _flow_movements(rows: Sequence[Row], bounds: list[float], section: Section, watched: Watched) -> Iterator[Movement]:
    """Yield what each row's flow shows for its period between `bounds`, if the watcher may have missed that."""
    seen = by_frame(watched.movements, bounds)
    boxes = list(_flow_boxes(rows))
    has_signs = [bool(movements or len(regions)) for movements, regions in zip(seen, boxes, strict=True)]
    for number, row in enumerate(rows):
        start = max(bounds[number], section.clean_start)
        end = min(bounds[number + 1], section.clean_end)
        # Flow in a single frame of a long shot is more often rain or a jolt than a thing.
        is_borne_out = len(rows) <= _FEW_ROWS or sum(has_signs[max(number - 1, 0) : number + 2]) > 1
        if not (len(boxes[number]) and is_borne_out and start < end):
            continue
        if watched.is_blind_between(start, end) or (_may_follow(row) and not seen[number]):
            yield from movements_in(boxes[number], start, end, watched.source_size)


def _bridges(movements: list[Movement]) -> list[Movement]:
    """Return movements that fill the short pauses between these. Where little can be seen, a pause proves nothing."""
    spans = events_of(movements, longest_pause=0)
    return [
        earlier._replace(start=earlier.end, end=later.start)
        for earlier, later in pairwise(spans)
        if later.start - earlier.end <= _LONGEST_BRIDGE
    ]


def _flow_boxes(rows: Sequence[Row]) -> Iterator[np.ndarray]:
    """Yield the (n, 4) boxes of the regions that each row's flow shows. A row with no flow goes by the one before."""
    boxes = np.empty((0, 4))
    for row in rows:
        boxes = row.get("flow_boxes", boxes)
        yield boxes[:0] if row["blank"] else boxes


def _may_follow(row: Row) -> bool:
    """Tell whether the camera moves fast enough to follow a thing. The watcher would take that thing for a caption."""
    return bool(np.linalg.norm(np.ptp(row["camera_path"][:, 1:], axis=0)) > _FOLLOWING_PIXELS) and _camera_moves(row)


def _camera_moves(row: Row) -> bool:
    """Tell whether a row's camera takes a corner of the picture elsewhere. A row with no flow cannot rule that out."""
    if "camera" not in row:
        return True
    corners = np.array([[[0, 0], [row["width"], row["height"]]]], np.float64)
    return bool(np.abs(cv2.perspectiveTransform(corners, row["camera"]) - corners).max() > _LEAST_CAMERA_PIXELS)


def unsampled_events(watched: Watched, section: Section, times: Sequence[float]) -> list[Movement]:
    """Return the events of a section that none of its stored frames, at those `times`, would show."""
    unsampled = []
    for event in events_of(watched.movements):
        # The next piece stores its first frame, and so shows an event that runs on into it.
        ends_here = section.clean_start < event.end <= section.clean_end
        if ends_here and not any(map(event.covers, times)):
            unsampled.append(event.within(section.clean_start, section.clean_end))
    return unsampled
