"""A user's picture, treated exactly as a stored frame was."""

import io
import os
from typing import NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError, MissingError, MissingInputError
from flobject_scale.files.storage import absolute, storage_for
from flobject_scale.media import images
from flobject_scale.media.extraction.rows import working_still
from flobject_scale.settings import Settings
from flobject_scale.vision.inset import inset_boxes
from flobject_scale.vision.picture import Box, checked, is_blank, resized

Query = str | os.PathLike[str] | bytes | np.ndarray

_SAME_BOX = 0.015  # of a side


class Framing(NamedTuple):
    """Where a working picture lies in the picture that it came from."""

    shape: tuple[int, ...]  # of the original, as an array
    box: Box  # inside any black bars

    def restore(self, plane: np.ndarray, fill: float | None = 0, interpolation: int | None = None) -> np.ndarray:
        """Resize a map of the working picture, such as a mask, to the original's pixels.

        The black bars that were cropped get `fill`, or with None, the map's values at its edge.
        """
        rows, columns = self.box.slices(self.shape)
        inside = resized(plane, columns.stop - columns.start, rows.stop - rows.start, interpolation)
        margins = [(kept.start, length - kept.stop) for kept, length in zip((rows, columns), self.shape, strict=False)]
        if not np.any(margins):
            return inside
        margins += [(0, 0)] * (plane.ndim - 2)
        return np.pad(inside, margins, "edge") if fill is None else np.pad(inside, margins, constant_values=fill)

    def restore_box(self, box: np.ndarray, working_shape: tuple[int, ...]) -> tuple[float, ...]:
        """Convert (x, y, width, height) from the working picture's pixels to the original's."""
        rows, columns = self.box.slices(self.shape)
        scale = np.divide((columns.stop - columns.start, rows.stop - rows.start), working_shape[1::-1])
        restored = box * np.tile(scale, 2) + (columns.start, rows.start, 0, 0)
        return tuple(restored.round(1).tolist())


def read_picture(query: Query, settings: Settings, *, at_least: int | None = None) -> np.ndarray:
    """Return a path, bytes or array as upright RGB.

    With `at_least`, a large file may be decoded smaller, as long as each side keeps that many pixels.
    """
    if isinstance(query, np.ndarray):
        picture = checked(query)
        return picture if picture.ndim == 3 else picture[..., None].repeat(3, axis=2)
    try:
        data = query if isinstance(query, bytes) else read_image_file(absolute(query), settings)
        return images.decode_image(data, at_least=at_least)
    except BadInputError as error:
        raise BadInputError(f"{name_of(query)}: {error}") from None


def read_reduced(path: str, settings: Settings, at_least: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return an image file as `read_picture` does with `at_least`, and its full width and height when upright."""
    try:
        data = read_image_file(absolute(path), settings)
        return images.decode_image(data, at_least=at_least), images.upright_size(io.BytesIO(data))[:2]
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from None


def read_query(query: Query, settings: Settings) -> np.ndarray:
    """Read a picture to search for, at a size that leaves enough pixels for a picture inside it too."""
    return read_picture(query, settings, at_least=2 * settings.extract.size)


def framed(picture: np.ndarray, settings: Settings) -> tuple[np.ndarray, Framing]:
    """Crop a picture's black bars and resize it, as extraction does. Return that, and where it lies in the original."""
    working, view = working_still(picture, settings.extract)
    return working, Framing(picture.shape, view.box)


class QueryRegion(NamedTuple):
    """A part of a query's picture to search with: all of it, or an inset."""

    working: np.ndarray  # the region's working picture, without any bars
    box: Box  # where `working` lies in the query's picture
    is_inset: bool


def query_regions(picture: np.ndarray, settings: Settings) -> list[QueryRegion]:
    """Return the whole of a query's picture, and then any picture inside it, such as the video in a screenshot.

    Blank regions are left out, as are those with nearly the box of an earlier one.
    """
    regions: list[QueryRegion] = []
    for box in (Box(), *inset_boxes(picture)):
        working, view = working_still(box.of(picture), settings.extract)
        region = QueryRegion(working, box.inner(view.box), is_inset=box != Box())
        is_new = not any(np.allclose(region.box, other.box, rtol=0, atol=_SAME_BOX) for other in regions)
        if is_new and not is_blank(working):
            regions.append(region)
    return regions


def query_picture(query: Query, settings: Settings) -> np.ndarray:
    """Read a query, and return its working picture. A blank one is refused."""
    return as_scene(read_query(query, settings), query, settings)[0]


def as_scene(picture: np.ndarray, query: Query, settings: Settings) -> tuple[np.ndarray, Framing]:
    """Return what `framed` does, but refuse a blank picture. `query` only names it in the error."""
    working, framing = framed(picture, settings)
    if is_blank(working):
        raise blank_query(query)
    return working, framing


def blank_query(query: Query) -> BadInputError:
    """Return the error for a query that is of one colour."""
    return BadInputError(f"{name_of(query)}: it is blank, and so resembles no scene")


def name_of(query: Query) -> str:
    """Return what to call a query in a message."""
    return "the picture" if isinstance(query, bytes | np.ndarray) else os.fspath(query)


def read_image_file(uri: str, settings: Settings) -> bytes:
    """Read an image's bytes from a disk or a bucket, unless it is over the size limit."""
    storage = storage_for(uri, settings.source)
    try:
        size = storage.stat(uri).size
    except MissingError as error:
        raise MissingInputError(f"{error}; name an image") from None
    if size > images.MAX_BYTES:
        raise BadInputError(f"it is over the limit of {images.MAX_BYTES:,} bytes for an image")
    return storage.read(uri)
