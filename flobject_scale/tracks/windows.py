"""Which footage is followed: the windows that cover a video's events."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flobject_scale.shots.events import event_spans
from flobject_scale.shots.table import stored_shots
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.tracks.tracklet import WINDOW_SECONDS

_MARGIN_SECONDS = 1  # on each side of an event
_PAUSE_SECONDS = 5  # between two events, that are followed too, as a thing may have stopped

Interval = tuple[float, float]


class Window(NamedTuple):
    """A span of one shot that is decoded and followed at once."""

    source_id: str
    shot_start: float  # of the whole shot
    shot_end: float
    start: float
    end: float

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    def id_under(self, recipe: str) -> str:
        """Return the id of what following it by that recipe gives."""
        digest = hashlib.sha256(f"{recipe} {self.start:.6f} {self.end:.6f}".encode()).hexdigest()
        return f"{self.source_id}-w{digest[:12]}"


def windows_of(catalogue: Catalogue, source_ids: Collection[str]) -> dict[str, list[Window]]:
    """Return the windows of those videos that have any, by source id and in order of time."""
    events = defaultdict[str, list[Interval]](list)
    for event in event_spans(catalogue, source_ids).to_pylist():
        events[event["source_id"]].append((event["start"], event["end"]))
    middles = {source_id: np.mean(spans, axis=1) for source_id, spans in events.items()}

    shots = stored_shots(catalogue, source_ids=list(events)).sort_by("start")
    windows = defaultdict[str, list[Window]](list)
    for shot in shots.select(["source_id", "start", "end", "clean_start", "clean_end"]).to_pylist():
        source_id = shot["source_id"]
        first, stop = np.searchsorted(middles[source_id], [shot["start"], shot["end"]])
        for span in window_spans(events[source_id][first:stop], (shot["clean_start"], shot["clean_end"])):
            windows[source_id].append(Window(source_id, shot["start"], shot["end"], *span))
    return dict(windows)


def window_spans(events: Iterable[Interval], bounds: Interval) -> Iterator[Interval]:
    """Yield the windows that cover one shot's events, with their margins and short pauses, within some bounds."""
    joined: list[Interval] = []
    for start, end in events:
        if joined and start - joined[-1][1] < _PAUSE_SECONDS:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    for start, end in joined:
        start = max(start - _MARGIN_SECONDS, bounds[0])
        end = min(end + _MARGIN_SECONDS, bounds[1])
        if start < end:
            count = math.ceil((end - start) / WINDOW_SECONDS)
            yield from pairwise(np.linspace(start, end, count + 1).tolist())


def nearest_frame(times: Sequence[float] | np.ndarray, time: float, shot: Interval) -> int:
    """Return the position among stored frames' ascending `times` of the nearest to a time, in its shot if it can."""
    after = int(np.searchsorted(times, time))
    neighbours = [position for position in (after - 1, after) if 0 <= position < len(times)]
    in_shot = [position for position in neighbours if shot[0] <= times[position] < shot[1]]
    return min(in_shot or neighbours, key=lambda position: abs(times[position] - time))


def unknown_events(video: Source) -> str:
    """Return why a video's events are not all known yet, so that it cannot be tracked, or "" if they are."""
    if video.key_frames_only:
        return "only its key frames were extracted; `flobject run` extracts the rest"
    if video.outcome in ("unfinished", "skipped"):
        return "its extraction is unfinished; `flobject run` resumes it"
    return ""
