"""Hits that have a box: an object in a shot's frame, or a track."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from flobject_scale.search.searcher import Hit
from flobject_scale.search.track_paths import TrackPath
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.shown_size import shown_size
from flobject_scale.vision.picture import Box

Rectangle = tuple[float, float, float, float]  # x, y, width and height

_FRAMING = ("width", "height", "crop")


@dataclass(frozen=True, kw_only=True)
class ObjectHit(Hit):
    box: Annotated[Rectangle, Field(description="The object's x, y, width and height in the source as it is shown.")]
    stored_box: Annotated[
        Rectangle, Field(description="In the stored picture's, as a search by `frame_id` takes them.")
    ]


@dataclass(frozen=True, kw_only=True)
class TrackHit(ObjectHit):
    """A track, with its own `start` and `end`. `time` and `box` are those of its clearest view.

    `frame_id` is of the stored frame nearest to that time, and `stored_box` is where the track is in that frame.
    """

    track_id: Annotated[str, Field(description="It serves as an `object_id`.")]
    shot_start: Annotated[float, Field(description="Of the shot, or the part of a long one, that has `frame_id`.")]

    @property
    def shot(self) -> tuple[str, float | None]:
        return self.source_id, self.shot_start


def object_hits(catalogue: Catalogue, boxes: Mapping[Hit, Box]) -> list[ObjectHit]:
    """Return the hits with their boxes in pixels, of both the source and the stored picture."""
    sources = catalogue.sources.get_many(hit.source_id for hit in boxes)
    frames = catalogue.frames([hit.frame_id for hit in boxes], _FRAMING)
    hits = []
    for (hit, box), frame in zip(boxes.items(), frames, strict=True):
        source_box = Box(*frame["crop"]).inner(box).pixels(*shown_size(sources[hit.source_id], frame))
        hits.append(ObjectHit(**vars(hit), box=source_box, stored_box=box.pixels(frame["width"], frame["height"])))
    return hits


def track_hits(catalogue: Catalogue, tracks: Sequence[TrackPath], scores: Sequence[float]) -> list[TrackHit]:
    """Return tracks as hits, in their order."""
    sources = catalogue.sources.get_many(source_id_of(track.frame_id) for track in tracks)
    frames = catalogue.frames([track.frame_id for track in tracks], ["time", "shot_start", *_FRAMING])
    hits = []
    for track, score, frame in zip(tracks, scores, frames, strict=True):
        source = sources[source_id_of(track.frame_id)]
        in_source = Box.from_pixels(track.box_at(frame["time"]), *shown_size(source, frame))
        in_stored_picture = Box(*frame["crop"]).relative(in_source)
        hit = TrackHit(
            frame_id=track.frame_id,
            source=source.source,
            time=track.time,
            start=track.start,
            end=track.end,
            score=round(score, 6),
            box=tuple(np.round(track.box, 1).tolist()),
            stored_box=Box(*np.clip(in_stored_picture, 0, 1).tolist()).pixels(frame["width"], frame["height"]),
            track_id=track.track_id,
            shot_start=frame["shot_start"],
        )
        hits.append(hit)
    return hits
