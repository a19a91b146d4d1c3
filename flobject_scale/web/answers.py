"""The JSON of the API, from which the OpenAPI page is made.

A result that Python also returns is declared once, where it is made. A subclass here adds only what HTTP alone has,
such as addresses. The other classes are envelopes, and answers whose arrays travel as data URLs.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, computed_field

from flobject_scale.copies.duplicates import listing
from flobject_scale.copies.matching.match import Match
from flobject_scale.labels.answers import Detected
from flobject_scale.media import jpeg
from flobject_scale.media.encode import data_url, encode_flo, encode_png
from flobject_scale.motion.prediction import CameraMove
from flobject_scale.objects.groups import Group
from flobject_scale.search import by_text, object_hits, searcher
from flobject_scale.shots.choosing import Shot
from flobject_scale.store import entries
from flobject_scale.vision.picture import scaled

_FLOW_SIDE = 256


class Answer(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Problem(Answer):
    detail: str
    """One line, with the cause and what to do."""


class Health(Answer):
    status: Literal["ok"] = "ok"
    needs_token: bool
    """Whether this request lacks a token that the rest of the API needs."""


class Ready(Answer):
    status: Literal["ready"] = "ready"


class Summary(Answer):
    store: str
    sources: int
    frames: int
    commit: int
    """It grows whenever the store changes."""
    descriptors: list[str]
    default_by: str
    lacks: dict[str, str]
    """For each kind of search and each question that the store cannot serve yet, the command that enables it."""
    unindexed: dict[str, int]
    """For each index, the stored frames that it has yet to take in."""
    labels: list[str]
    """The values that `label` takes."""
    filters: list[str]
    """The parameters that narrow a search or a list of shots."""
    root: str
    """The folder that all sources lie below."""
    upload_bytes: int
    has_token: bool


@dataclass(frozen=True, kw_only=True)
class Hit(searcher.Hit):
    """The best frame of one shot, with the address of its picture."""

    thumbnail: Annotated[str, Field(description="The address of the stored picture.")]

    @classmethod
    def of(cls, hit: searcher.Hit) -> Self:
        """Return a search's hit with the address of its picture added."""
        return cls(**vars(hit), thumbnail=f"/api/frames/{hit.frame_id}/image")


@dataclass(frozen=True, kw_only=True)
class ObjectHit(Hit, object_hits.ObjectHit):
    """A hit with the box of the object that was found."""


@dataclass(frozen=True, kw_only=True)
class TrackHit(Hit, object_hits.TrackHit):
    """A track, with its own `start` and `end`. `time`, `box` and the thumbnail are of its clearest view."""

    @classmethod
    def of(cls, hit: searcher.Hit) -> Self:
        """Return a search's hit with the address of its cut-out added, as its stored frame may not show it."""
        assert isinstance(hit, object_hits.TrackHit)
        return cls(**vars(hit), thumbnail=f"/api/objects/{hit.track_id}/image")


def any_hit(hit: searcher.Hit) -> TrackHit | ObjectHit | Hit:
    """Return a search's hit as the answer of its kind."""
    if isinstance(hit, object_hits.TrackHit):
        return TrackHit.of(hit)
    return ObjectHit.of(hit) if isinstance(hit, object_hits.ObjectHit) else Hit.of(hit)


class Matches(Answer):
    matches: list[Match]
    """Best first, and empty for a stranger."""


@dataclass(frozen=True, kw_only=True)
class Closest(Hit, by_text.Closest):
    """The frame that came closest to a text which nothing fits."""


class Hits(Answer):
    hits: list[TrackHit | ObjectHit | Hit]
    closest: Closest | None = None
    """If nothing fits a text, the frame that came closest."""


@dataclass(frozen=True, kw_only=True)
class Frame(Hit):
    """A stored frame, with the addresses that play it."""

    video: Annotated[
        str | None,
        Field(description="The whole source's address, if it is a video that can be reached and has not changed."),
    ]
    clip: Annotated[str | None, Field(description="The address of this shot alone, encoded anew for any browser.")]

    @computed_field  # type: ignore[prop-decorator]  # so that the JSON has it
    @property
    def source_id(self) -> str:
        return super().source_id


class Source(Answer):
    id: str
    source: str
    kind: Literal["video", "image"]
    frames: int
    thumbnail: str

    @classmethod
    def of(cls, row: entries.Name | entries.Source, name: str) -> Self:
        """Return a row of the catalogue as JSON, under the name to show it by."""
        thumbnail = f"/api/sources/{row.source_id}/image"
        return cls(id=row.source_id, source=name, kind=row.kind, frames=row.frames, thumbnail=thumbnail)


class Sources(Answer):
    total: int
    sources: list[Source]


class Parts(Answer):
    source: str
    shots: list[Hit]
    more: bool


class Shots(Answer):
    shots: list[Shot]
    more: bool


class Groups(Answer):
    groups: list[Group]


@dataclass(frozen=True)
class Duplicate(listing.Duplicate):
    """A span that two sources share. `a` is the one to take it from; of whole copies, `keep` is the group's best."""

    a_id: str
    b_id: str


class Duplicates(Answer):
    pairs: list[Duplicate]
    more: bool


class Playable(Answer):
    source_ids: list[str]


class Playback(Answer):
    video: str | None
    """The address of the source itself, if browsers know its container and its clock starts at 0."""
    clip: str
    """The address of any span of it, given `start` and `end`."""


class Sized(Answer):
    """Maps and overlays are data URLs that cover the whole picture, at 1280 px at most.

    A box is x, y, width and height, in the picture's own pixels.
    """

    width: int
    height: int


class Upload(Sized):
    frame_id: str
    """It serves wherever a stored frame's id does, until newer uploads crowd it out or the server restarts."""
    kind: Literal["picture", "clip"]


@dataclass(frozen=True)
class Object(Detected):
    """An object that the model finds in a picture. Its label is always "object"."""

    topic: int
    outline: list[list[float]]
    """Polygons around it and its holes, each as x, y, x, y and so on."""


class Analysis(Sized):
    objects: list[Object]
    objectness: str
    """A grey PNG, from 0 to 255."""
    topics: str
    """A 16-bit PNG of topic numbers, with 65535 on black bars."""
    instances: str
    """A 16-bit PNG, with 0 for no object and n for the nth."""
    objects_overlay: str
    objectness_overlay: str
    topics_overlay: str


class Alignment(Sized):
    flow: str
    """A .flo file at 256 px at most, from this picture's own pixels to the other's."""
    warped: str
    """The other picture, carried onto this one."""
    energy: float


class ObjectMotion(Answer):
    velocity: tuple[float, float]
    """Against the scene, in the picture's own pixels per 1/25 s."""
    growth: float
    """The share by which its sides grow per 1/25 s."""
    donor: Hit
    mirrored: bool


class MotionField(Answer):
    likelihood: float
    objects: list[ObjectMotion | None]
    """For each of the picture's objects; null if the store has nothing like it."""
    camera_move: CameraMove
    donor: Hit
    flow: str
    """A .flo file at 256 px at most, in the picture's own pixels per 1/25 s."""
    overlay: str


class Motion(Sized):
    objects: list[Detected]
    fields: list[MotionField]
    """Likeliest first."""
    reason: str | None
    """Why there are no fields."""


class Parse(Sized):
    classes: str
    """A 16-bit PNG of class ids, with 65535 for none of them."""
    confidence: str
    """A grey PNG, from 0 to 255."""
    names: dict[int, str]
    shares: dict[str, float]
    voters: list[Hit]
    overlay: str
    colours: dict[str, str]
    """Each class's tint in the overlay."""


class Detections(Sized):
    detections: list[Detected]


def as_jpeg(picture: np.ndarray) -> str:
    """Encode an RGB picture as a JPEG data URL."""
    return data_url(jpeg.encode(picture, jpeg.OVERLAY_QUALITY), "image/jpeg")


def as_png(plane: np.ndarray) -> str:
    """Encode a map as a PNG data URL: floats from 0 to 1 in 8 bits, and integers in 16."""
    pixels = np.rint(255 * plane).astype(np.uint8) if plane.dtype.kind == "f" else plane.astype(np.uint16)
    return data_url(encode_png(pixels), "image/png")


def as_flo(flow: np.ndarray) -> str:
    """Encode a flow field (height, width, 2) as a .flo data URL, on a coarser grid but with the same values."""
    scale = min(_FLOW_SIDE / max(flow.shape[:2]), 1)
    return data_url(encode_flo(scaled(flow, scale)), "application/octet-stream")
