"""What one command asks to have in a folder of clips."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    """Shots or hits, with a key for the request that chose them. They replace what that request chose before."""

    key: str
    spans: Iterable[AnySpan]
    is_complete: bool = True  # False if a query failed, so that its earlier hits must stay

    def __iter__(self) -> Iterator[AnySpan]:
        return iter(self.spans)


def select_shots(list_shots: Callable[..., Iterable[Shot]], filters: Filters, *, clean: bool) -> Selection[Shot]:
    """Return the shots that pass the filters, where the limits on duration are limits on the clips."""
    filters = checked_filters(filters)
    request = _normalised(filters)
    # A clean clip can be short enough where its shot is not.
    shots = list_shots(**filters | {"max_duration": None} if clean else filters)
    least = request.get("min_duration", 0)
    most = request.get("max_duration", math.inf)
    return Selection(_key(request), (shot for shot in shots if least <= _duration(shot, clean) <= most))


def select_hits(hits: Iterable[AnySpan], options: Mapping[str, Any], *, is_complete: bool) -> Selection[AnySpan]:
    """Return a search's hits, less those that are too short. A hit can be a small part of a long shot."""
    request = _normalised(options)
    least = request.get("min_duration", 0)
    return Selection(_key(request), [hit for hit in hits if _duration(hit, clean=False) >= least], is_complete)


def bounds_of(span: Span, clean: bool) -> tuple[float, float]:
    """Return the start and end of a span's clip. It is empty for a still, and for a shot that is all transition."""
    if clean and isinstance(span, Shot):
        return span.clean_start, max(span.clean_start, span.clean_end)
    return span.start or 0.0, span.end or 0.0


def _duration(span: Span, clean: bool) -> float:
    start, end = bounds_of(span, clean)
    return round(end - start, 4)  # as the filters do


def _normalised(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are given, in one form however they were spelled."""
    request: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or value is False:
            continue
        if value is True:
            request[name] = value
        elif name == "where":
            request[name] = normalised(value)
        elif isinstance(value, Real):
            request[name] = float(value)
        elif values := listed(value):
            request[name] = sorted(set(values))
    return request


def _key(request: dict[str, Any]) -> str:
    paths = {name: sorted(set(map(absolute, request[name]))) for name in _PATHS if name in request}
    return hashlib.sha256(json.dumps(request | paths, sort_keys=True).encode()).hexdigest()[:16]
