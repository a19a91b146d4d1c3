"""How much of one extracted piece, or of one image, the stages that come after `run` would work on."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from flobject_scale.encoders.few_frames import representatives, thumbnail_of
from flobject_scale.media import jpeg
from flobject_scale.media.movements import Movement, events_of
from flobject_scale.store.event_frames import with_event_frames
from flobject_scale.tracks.windows import Interval, window_spans

Row = dict[str, Any]


def discovered_frames(rows: list[Row]) -> int:
    """Return how many frames `discover` looks at: one for each event, or else one for each shot."""
    return sum(max(len(with_event_frames(frames, chosen=[])), 1) for frames in _usable_by_shot(rows))


def text_frames(rows: list[Row]) -> int:
    """Return how many frames go through the model for an index by text."""
    count = 0
    for frames in _usable_by_shot(rows):
        count += len(representatives(frames, [thumbnail_of(jpeg.decode(frame["image"])) for frame in frames]))
    return count


def tracked_windows(rows: list[Row]) -> Iterator[Interval]:
    """Yield the spans that `track` follows. Stills have none, and nor have key frames alone."""
    for section, frames in groupby(rows, lambda row: row["shot"]):
        if section:
            movements = (Movement(**movement) for frame in frames for movement in frame["movements"] or ())
            events = [(event.start, event.end) for event in events_of(movements)]
            yield from window_spans(events, (section["clean_start"], section["clean_end"]))


def _usable_by_shot(rows: list[Row]) -> Iterator[list[Row]]:
    """Yield the frames that are not blank, for each part of a shot."""
    usable = (row for row in rows if not row["blank"])
    return (list(frames) for _, frames in groupby(usable, lambda row: row["shot_start"]))
