"""The arguments that the Python calls share, and their checks."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypedDict

from flobject_scale.errors import UsageError

Name = str | os.PathLike[str]
Names = Name | Iterable[Name]


class ShotLimits(TypedDict, total=False):
    """Filters by what a whole shot is like. Durations are in seconds, and a shot must have all of `flags`."""

    min_duration: float | None
    max_duration: float | None
    min_motion: float | None
    max_motion: float | None
    flags: str | Iterable[str]
    without_flags: str | Iterable[str]


class Filters(ShotLimits, total=False):
    """Those, and filters by classes; by files, folders or globs; by seconds into each video; and of copies."""

    labels: Names
    sources: Names
    start: float | None
    end: float | None
    without_repeats: bool


def listed(names: Names) -> list[str]:
    return [os.fspath(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)]


def require_at_least(least: float, /, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise UsageError(f"{name} cannot be {value}; give {least} or more")


def box_in(text: str) -> tuple[float, ...]:
    """Return the x, y, width and height that a text gives."""
    with suppress(ValueError):
        if len(box := tuple(map(float, text.split(",")))) == 4:
            return box
    raise UsageError("a box is X,Y,WIDTH,HEIGHT in the picture's pixels, as in 40,30,200,120")
