"""The stored frames that stand for events, where only a few frames of a shot are looked at."""

from collections.abc import Sequence
from typing import Any

from flobject_scale.media.movements import Movement, events_of

EVENT_COLUMNS = ("time", "moving", "movements")
_UNRECORDED_SECONDS = 2  # that a `moving` frame stands for, if extraction recorded no movements


def with_event_frames(frames: Sequence[dict[str, Any]], chosen: Sequence[int]) -> list[int]:
    """Add the middle frame of each event that none of the `chosen` frames shows, and return all positions in order.

    `frames` are those of one part of a shot, with the `EVENT_COLUMNS`, and `chosen` are positions among them.
    """
    unseen = [numbers for numbers in _frames_by_event(frames) if set(numbers).isdisjoint(chosen)]
    return sorted([*chosen, *(numbers[len(numbers) // 2] for numbers in unseen)])


def _frames_by_event(frames: Sequence[dict[str, Any]]) -> list[list[int]]:
    """Return the positions of each event's `moving` frames."""
    if frames[0]["time"] is None:  # a pair of stills
        return []
    movements = [Movement(**movement) for frame in frames for movement in frame.get("movements") or ()]
    # A frame can be `moving` a moment before its movement starts, so each adds a movement of its own.
    for frame in frames:
        if frame["moving"]:
            seconds = 0 if frame.get("movements") else _UNRECORDED_SECONDS
            movements.append(Movement(frame["time"], frame["time"] + seconds, 0, 0, 0, 0))
    by_event = (
        [number for number, frame in enumerate(frames) if frame["moving"] and start <= frame["time"] <= end]
        for start, end, *_ in events_of(movements)
    )
    return [numbers for numbers in by_event if numbers]
