"""Giving a section's rows their movements: what the watcher saw or, where it was blind, what their own flow shows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flobject_scale.media.extraction.watching import Watched
from flobject_scale.media.movements import Movement, by_frame, events_of, movements_in
from flobject_scale.media.shot_detection.dividing import Section

_NEAR_SECONDS = 0.1  # from a frame to a movement that makes it `moving`


def with_movements(rows: Sequence[dict[str, Any]], section: Section, watched: Watched) -> list[dict[str, Any]]:
    """Return a section's rows, each with its `movements` up to the next row, and with `moving` to match."""
    bounds = [section.start, *(row["time"] for row in rows[1:]), section.end]
    result = []
    flow_boxes = np.empty((0, 4))
    for number, (row, movements) in enumerate(zip(rows, by_frame(watched.movements, bounds), strict=True)):
        start = max(bounds[number], section.clean_start)
        end = min(bounds[number + 1], section.clean_end)
        flow_boxes = row.get("flow_boxes", flow_boxes)  # a frame with no partner goes by the one before
        if start < end and not row["blank"] and watched.is_blind_between(start, end):
            movements += movements_in(flow_boxes, start, end, watched.source_size)
        is_near = any(movement.start <= row["time"] + _NEAR_SECONDS for movement in movements)
        is_near &= any(movement.end > row["time"] for movement in movements)
        is_moving = is_near and "flow" in row and not row["blank"]
        result.append(row | {"movements": [movement._asdict() for movement in movements], "moving": is_moving})
    return result


def unsampled_events(watched: Watched, section: Section, times: Sequence[float]) -> list[Movement]:
    """Return the events of a section that none of its stored frames, at those `times`, would show."""
    unsampled = []
    for event in events_of(watched.movements):
        # The next piece stores its first frame, and so shows an event that runs on into it.
        ends_here = section.clean_start < event.end <= section.clean_end
        if ends_here and not any(map(event.covers, times)):
            unsampled.append(event.within(section.clean_start, section.clean_end))
    return unsampled
