"""What one command asks to have in a folder of clips."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from flobject_scale.arguments import Filters, checked_filters, listed
from flobject_scale.export.clip_options import ClipOptions
from flobject_scale.files.storage import absolute
from flobject_scale.shots.choosing import Shot, Span
from flobject_scale.shots.expression import normalised

_PATHS = ("sources", "like")
_EXPRESSIONS = ("where", "rank_by")
_GIVEN = "given"  # the key of all spans that callers list themselves; that selection only grows
_SET = "set"  # the key of every split, sample or set of windows, so that two never mix in one folder


@dataclass(frozen=True)
class Selection:
    """The footage that an export starts from, with the options that found it."""

    name: str  # for what the spans are
    spans: Iterable[Span] | None  # None for all of the store's shots
    options: Mapping[str, Any] | None  # None if a caller listed the spans
    is_complete: bool = True  # False if its earlier clips must stay, as when a query failed

    def replaces_set(self, options: ClipOptions) -> bool:
        """Tell whether its clips replace a folder's last training set, whatever chose that one."""
        is_set = bool(options.window or options.sample) and self.options is not None
        return is_set or bool(options.shares) or options.format == "webdataset"

    def key_with(self, filters: Filters, options: ClipOptions) -> str:
        """Return what identifies this choice of clips in a folder, where it replaces what it chose before."""
        if self.replaces_set(options):
            return _SET
        if self.options is None:
            return _GIVEN
        given = _normalised(self.options) | _normalised(filters) | _normalised(options.choices)
        given.pop("margin", None)
        return _key(given)

    def as_options(self, filters: Filters) -> dict[str, Any]:
        """Return its options together with the filters, in the forms that the command line takes."""
        given = _normalised(self.options or {}) | _normalised(filters)
        if "zone" in given:
            given["zone"] = ",".join(f"{number:g}" for number in given["zone"])
        return given


ALL_SHOTS = Selection("shots", spans=None, options={})


def select_given(spans: Iterable[Span]) -> Selection:
    """Return spans that a caller has listed. They are only added to a folder."""
    return Selection("given spans", list(spans), options=None, is_complete=False)


def select_hits(hits: Iterable[Span], options: Mapping[str, Any], *, is_complete: bool) -> Selection:
    """Return a search's hits, less those that are too short. A hit can be a small part of a long shot."""
    shortest = options.get("min_duration") or 0
    return Selection("hits", [hit for hit in hits if _duration(hit) >= shortest], options, is_complete)


def select_events(
    events: Sequence[Span], filters: Filters, zone: Sequence[float] | None, margin: float | None
) -> Selection:
    """Return the events that those filters and that zone gave. Their margin is no part of the key."""
    return Selection("events", events, {**checked_filters(filters), "events": True, "zone": zone, "margin": margin})


def bounds_of(span: Span, clean: bool) -> tuple[float, float]:
    """Return the start and end of a span's clip, without its transitions if `clean`.

    The two are equal for a still, and for a shot that is all transition.
    """
    if clean and isinstance(span, Shot):
        return span.clean_start, max(span.clean_start, span.clean_end)
    return span.start or 0.0, span.end or 0.0


def _duration(span: Span) -> float:
    """Return a span's length in seconds."""
    start, end = bounds_of(span, clean=False)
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
        elif name == "zone":
            given[name] = list(map(float, value))
        elif name in _EXPRESSIONS:
            given[name] = normalised(value)
        elif isinstance(value, Real):
            given[name] = float(value)
        elif values := listed(value):
            given[name] = sorted(set(values))
    return given


def _key(given: dict[str, Any]) -> str:
    """Return a short hash of normalised options. Paths are made absolute, so the working folder does not matter."""
    if given.get("events"):
        given = {"zone": None} | given
    paths = {name: sorted(set(map(absolute, given[name]))) for name in _PATHS if name in given}
    return hashlib.sha256(json.dumps(given | paths, sort_keys=True).encode()).hexdigest()[:16]
