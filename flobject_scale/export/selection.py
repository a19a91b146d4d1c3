"""What one command asks to have in a folder of clips."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, TypeVar

from flobject_scale.arguments import Filters, checked_filters, listed
from flobject_scale.files.storage import absolute
from flobject_scale.shots.choosing import Shot, Span
from flobject_scale.shots.expression import normalised

AnySpan = TypeVar("AnySpan", bound=Span)

_PATHS = ("sources", "like")


@dataclass(frozen=True)
class Selection(Generic[AnySpan]):
    """Shots, events or hits, with a key for the options that chose them. They replace what it chose before."""

    key: str
    spans: Iterable[AnySpan]
    is_complete: bool = True  # False if a query failed, so that its earlier hits must stay

    def __iter__(self) -> Iterator[AnySpan]:
        return iter(self.spans)


def select_shots(list_shots: Callable[..., Iterable[Shot]], filters: Filters, *, clean: bool) -> Selection[Shot]:
    """Return the shots that pass the filters, with the limits on duration applied to their clips."""
    filters = checked_filters(filters)
    given = _normalised(filters)
    if clean:  # a clip without its transitions can be short enough although its shot is too long
        filters = filters | {"max_duration": None}
    shots = list_shots(**filters)
    shortest = given.get("min_duration", 0)
    longest = given.get("max_duration", math.inf)
    return Selection(_key(given), (shot for shot in shots if shortest <= _duration(shot, clean) <= longest))


def select_hits(hits: Iterable[AnySpan], options: Mapping[str, Any], *, is_complete: bool) -> Selection[AnySpan]:
    """Return a search's hits, less those that are too short. A hit can be a small part of a long shot."""
    given = _normalised(options)
    shortest = given.get("min_duration", 0)
    return Selection(_key(given), [hit for hit in hits if _duration(hit, clean=False) >= shortest], is_complete)


def select_events(events: Iterable[AnySpan], filters: Filters, zone: Sequence[float] | None) -> Selection[AnySpan]:
    """Return the events that those filters and that zone gave. Their margin is no part of the key."""
    given = _normalised(checked_filters(filters)) | {"events": True, "zone": zone and list(map(float, zone))}
    return Selection(_key(given), events)


def bounds_of(span: Span, clean: bool) -> tuple[float, float]:
    """Return the start and end of a span's clip, without its transitions if `clean`.

    The two are equal for a still, and for a shot that is all transition.
    """
    if clean and isinstance(span, Shot):
        return span.clean_start, max(span.clean_start, span.clean_end)
    return span.start or 0.0, span.end or 0.0


def _duration(span: Span, clean: bool) -> float:
    """Return the length of a span's clip in seconds."""
    start, end = bounds_of(span, clean)
    return round(end - start, 4)  # as the filters do


def _normalised(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are given, in one form however they were spelled.

    Options that are None, False or empty are left out. Numbers become floats, and one text or several become a sorted
    list.
    """
    given: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or value is False:
            continue
        if value is True:
            given[name] = value
        elif name == "where":
            given[name] = normalised(value)
        elif isinstance(value, Real):
            given[name] = float(value)
        elif values := listed(value):
            given[name] = sorted(set(values))
    return given


def _key(given: dict[str, Any]) -> str:
    """Return a short hash of normalised options. Paths are made absolute, so the working folder does not matter."""
    paths = {name: sorted(set(map(absolute, given[name]))) for name in _PATHS if name in given}
    return hashlib.sha256(json.dumps(given | paths, sort_keys=True).encode()).hexdigest()[:16]
