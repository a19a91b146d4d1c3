"""Movements, which stored frames record, and the events that they join into."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

LONGEST_PAUSE = 1.5  # seconds without movement, within one event


class Movement(NamedTuple):
    """Something moves on its own in a box, for some seconds. The box is in the pixels that a player shows."""

    start: float
    end: float
    left: int
    top: int
    right: int
    bottom: int

    def covers(self, time: float) -> bool:
        return self.start <= time < self.end

    def within(self, start: float, end: float) -> "Movement":
        """Return it, cut down to a span of time. It may then end before it starts."""
        return self._replace(start=max(self.start, start), end=min(self.end, end))


def events_of(movements: Iterable[Movement], longest_pause: float = LONGEST_PAUSE) -> list[Movement]:
    """Join one shot's movements across short pauses. Each result has the box around all that it joins."""
    events: list[Movement] = []
    for new in sorted(movements):
        if events and new.start - events[-1].end <= longest_pause:
            old = events.pop()
            corners = min(old.left, new.left), min(old.top, new.top), max(old.right, new.right)
            new = Movement(old.start, max(old.end, new.end), *corners, max(old.bottom, new.bottom))
        events.append(new)
    return events


def by_frame(movements: Iterable[Movement], bounds: Sequence[float]) -> list[list[Movement]]:
    """Divide movements among the periods between ascending `bounds`. One that crosses a bound is cut in two."""
    periods: list[list[Movement]] = [[] for _ in bounds[1:]]
    for movement in movements:
        for number in range(max(bisect_right(bounds, movement.start) - 1, 0), len(periods)):
            part = movement.within(bounds[number], bounds[number + 1])
            if part.start >= part.end:
                break
            periods[number].append(part)
    return periods


def region_boxes(cells: np.ndarray, least_cells: int = 1) -> np.ndarray:
    """Return the left, top, right and bottom of each connected region of a bool grid, (n, 4), in its fractions."""
    rows, columns = cells.shape
    regions = cv2.connectedComponentsWithStats(np.ascontiguousarray(cells).view(np.uint8))[2][1:]  # 0 is the ground
    corners = regions[regions[:, cv2.CC_STAT_AREA] >= least_cells, :4].astype(np.float64)
    corners[:, 2:] += corners[:, :2]
    return corners / (columns, rows, columns, rows)


def movements_in(boxes: np.ndarray, start: float, end: float, size: tuple[int, int]) -> list[Movement]:
    """Return a movement for each of (n, 4) boxes in fractions of a picture, whose width and height are `size`."""
    return [Movement(start, end, *box) for box in np.rint(boxes * (*size, *size)).astype(int).tolist()]
