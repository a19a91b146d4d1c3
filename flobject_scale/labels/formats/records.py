"""What every format is read into."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Complain = Callable[[str], None]  # takes one line about a record that is skipped


class MaskCrop(NamedTuple):
    """A mask that covers part of an image."""

    left: int
    top: int
    mask: np.ndarray  # bool


@dataclass
class Shape:
    """One object: polygons, a mask, or a box alone. Coordinates are continuous: pixel (0, 0) spans 0 to 1."""

    name: str
    polygons: list[np.ndarray] = field(default_factory=list)
    patch: Callable[[], MaskCrop] | None = None  # masks are decoded when they are needed, as a file may hold very many
    box: tuple[float, float, float, float] | None = None  # left, top, right, bottom; by default the outline's
    flags: frozenset[str] = frozenset()


@dataclass
class Annotation:
    origin: str  # the file and record, for messages
    image_names: list[str]  # in the order in which they are trusted
    size: tuple[int, int] | None = None  # width and height, where the file states them
    shapes: list[Shape] = field(default_factory=list)
    class_mask: Callable[[], np.ndarray] | None = None  # class ids
    ids: dict[str, int] = field(default_factory=dict)  # the file's own ids for its classes


def is_unicode(text: str) -> bool:
    """Whether text encodes as UTF-8. A path with other bytes does not, nor does half of a JSON surrogate pair."""
    return not re.search(r"[\ud800-\udfff]", text)


def points_of(coordinates: Iterable[object], least: int = 3) -> np.ndarray:
    """Return (n, 2) points from numbers or their texts, flat or in pairs."""
    points = np.array(list(coordinates), float).reshape(-1, 2)
    if len(points) < least or not np.isfinite(points).all():
        raise ValueError(f"it needs {least} finite points or more")
    return points


def box_between(first: Iterable[float], second: Iterable[float]) -> tuple[float, float, float, float]:
    (left, right), (top, bottom) = (sorted(pair) for pair in zip(first, second, strict=True))
    if not all(map(math.isfinite, (left, top, right, bottom))):
        raise ValueError("its box is not finite")
    return left, top, right, bottom
