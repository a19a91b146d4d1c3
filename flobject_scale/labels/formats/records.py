"""What every format is read into."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.media.images import MAX_PIXELS

Complain = Callable[[str], None]  # takes one line about a record that is skipped
Corners = tuple[float, float, float, float]  # left, top, right and bottom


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
    load_mask: Callable[[], MaskCrop] | None = None  # a mask is decoded when needed, as a file may hold very many
    box: Corners | None = None  # by default the outline's
    flags: frozenset[str] = frozenset()

    def turn(self, degrees: float) -> None:
        """Rotate the shape clockwise about its middle. A box becomes a polygon."""
        if degrees % 360 == 0:
            return
        if self.polygons:
            outline = self.polygons[0]
        elif self.box:
            left, top, right, bottom = self.box
            outline = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        else:
            return
        middle = (outline.min(axis=0) + outline.max(axis=0)) / 2
        angle = np.radians(degrees)
        rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        self.polygons = [(outline - middle) @ rotation + middle]
        self.box = None


@dataclass
class Annotation:
    """What a file says about one image: shapes, or else a class mask."""

    origin: str  # the file and record, for messages
    image_names: list[str]  # in the order in which they are trusted
    size: tuple[int, int] | None = None  # width and height, where the file states them
    shapes: list[Shape] = field(default_factory=list)
    class_mask: Callable[[Mapping[int, int]], np.ndarray] | None = None  # gives values, from those of packed colours
    ids: dict[str, int] = field(default_factory=dict)  # the file's own ids for its classes
    is_relative: bool = False  # coordinates are fractions of the upright image
    has_objects: bool = False  # in its file, even if none could be read


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn a parsing error in the block into a `BadInputError` that names `what`, the part of the record at fault."""
    try:
        yield
    except KeyError as error:
        raise BadInputError(f"it lacks {error.args[0]}") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError):
        raise BadInputError(f"its {what} is malformed") from None


@contextmanager
def skipping(complain: Complain, origin: str) -> Iterator[None]:
    """Report a record that the block cannot read, and go on."""
    try:
        with reading("entry"):
            yield
    except BadInputError as error:
        complain(f"{origin}: {error}")


def is_unicode(text: str) -> bool:
    """Whether text encodes as UTF-8. A path with other bytes does not, nor does half of a JSON surrogate pair."""
    return not re.search(r"[\ud800-\udfff]", text)


def numbers_in(values: Iterable[Any], what: str) -> np.ndarray:
    """Convert numbers or their texts to an array of finite floats. A decimal comma is allowed. Errors name `what`."""
    with reading(what):
        numbers = np.array([value.replace(",", ".") if isinstance(value, str) else value for value in values], float)
    if not np.isfinite(numbers).all():
        raise BadInputError(f"its {what} lacks a number")
    return numbers


def points_of(coordinates: Iterable[Any], least: int = 3) -> np.ndarray:
    """Return (n, 2) points from numbers or their texts, flat or in pairs."""
    numbers = numbers_in(coordinates, "outline")
    if numbers.size % 2 or numbers.size < 2 * least:
        raise BadInputError(f"its outline needs {least} whole points or more")
    return numbers.reshape(-1, 2)


def box_around(points: np.ndarray) -> Corners:
    """Return the bounding box of points."""
    left, top = points.reshape(-1, 2).min(axis=0)
    right, bottom = points.reshape(-1, 2).max(axis=0)
    return left, top, right, bottom


def ellipse(middle: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    """Return (64, 2) points around an ellipse with upright axes."""
    turns = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return middle + radii * np.column_stack([np.cos(turns), np.sin(turns)])


def mask_of_runs(counts: Iterable[Any], lines: int, length: int) -> np.ndarray:
    """Decode run lengths, which start with background, into a (lines, length) bool mask."""
    runs = numbers_in(counts, "run-length mask")
    has_valid_size = lines > 0 and 0 < lines * length <= MAX_PIXELS
    if not (has_valid_size and runs.sum() == lines * length and (runs % 1 == 0).all() and runs.min() >= 0):
        raise BadInputError("the runs of its mask do not add up to its size")
    is_foreground = np.arange(runs.size) % 2 == 1
    return np.repeat(is_foreground, runs.astype(int).ravel()).reshape(lines, length)
