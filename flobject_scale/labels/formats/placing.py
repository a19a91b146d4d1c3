"""From the annotator's pixels to the working picture's: through scaling, EXIF rotation and the cropping of bars."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.labels.formats.classes import Classes
from flobject_scale.labels.formats.records import Annotation, Complain, Shape, is_unicode
from flobject_scale.store.label_tables import UNLABELLED, Instance, Labels

# By EXIF orientation: where the file's point (x, y) is shown, all as fractions. Only these swap the sides.
_TURNS = {
    5: [[0, 1, 0], [1, 0, 0]],
    6: [[0, -1, 1], [1, 0, 0]],
    7: [[0, -1, 1], [-1, 0, 1]],
    8: [[0, 1, 0], [-1, 0, 1]],
}
_ASPECT_TOLERANCE = 0.03  # by which an annotation's aspect ratio may differ from its image's
_MIN_REGION = 16  # pixels of a class mask, below which a region gets no box
_SUBPIXEL_BITS = 4  # of the fixed-point coordinates in which OpenCV fills polygons


class Canvas(NamedTuple):
    """An image, and the picture that labels are wanted on."""

    width: int  # upright
    height: int
    orientation: int  # EXIF's
    crop: tuple[float, ...]  # left, top, right and bottom, as fractions
    shape: tuple[int, int]  # rows and columns of the result


class _PlacedShape(NamedTuple):
    class_id: int | None  # None if its class is ignored
    pixels: np.ndarray  # bool, of the canvas's shape
    box: tuple[float, ...]  # x, y, width and height
    flags: frozenset[str]


def place(annotation: Annotation, canvas: Canvas, classes: Classes, complain: Complain) -> Labels:
    """Draw an annotation on the canvas, and return its mask of class ids and its objects. A bad shape is skipped.

    Smaller objects are painted over larger ones. A part of another object, such as a wheel, lies under them all.
    """
    if annotation.class_mask:
        return _from_class_mask(annotation.class_mask(classes.listed.colours), canvas, classes)
    matrix = _onto_canvas(annotation.size or (canvas.width, canvas.height), canvas)
    if annotation.is_relative:
        matrix = _from_fractions(canvas.crop, canvas.shape)
    placed = []
    for number, shape in enumerate(annotation.shapes, 1):
        origin = f"{annotation.origin}, object {number} ({shape.name})"
        try:
            _check_name(shape.name)
            pixels, box = _rasterised_or_boxed(shape, matrix, canvas.shape, origin, complain)
        except BadInputError as error:
            complain(f"{origin}: {error}")
        else:
            class_id = classes.id_of(shape.name, annotation.ids.get(shape.name))
            placed.append(_PlacedShape(class_id, pixels, box, shape.flags))
    if annotation.has_objects and not placed:  # empty labels would wrongly say that the image shows nothing
        raise BadInputError("none of its objects is usable")
    return _painted(placed, canvas.shape)


def _rasterised_or_boxed(
    shape: Shape, matrix: np.ndarray, size: tuple[int, int], origin: str, complain: Complain
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Rasterise a shape. If its mask is bad and it has a box, complain and rasterise it without the mask."""
    try:
        return _rasterised(shape, matrix, size)
    except BadInputError as error:
        if not (shape.box and shape.load_mask):
            raise
        without_mask = _rasterised(replace(shape, load_mask=None), matrix, size)
        complain(f"the outline in {origin}: {error}")
        return without_mask


def _check_name(name: str) -> None:
    if not name.strip():
        raise BadInputError("it has no name")
    if not is_unicode(name):
        raise BadInputError("its name is not valid Unicode")


def _painted(shapes: Sequence[_PlacedShape], size: tuple[int, int]) -> Labels:
    """Paint shapes into one mask: those flagged as parts of other objects first, and then the rest, largest first."""
    mask = np.full(size, UNLABELLED, np.uint16)
    for shape in sorted(shapes, key=lambda shape: ("part" not in shape.flags, -shape.pixels.sum())):
        mask[shape.pixels] = UNLABELLED if shape.class_id is None else shape.class_id
    instances = [
        Instance(shape.class_id, shape.box, tuple(sorted(shape.flags)))
        for shape in shapes
        if shape.class_id is not None
    ]
    return Labels(mask, instances)


def reframed(labels: Labels, old: Sequence[float], new: Sequence[float], shape: tuple[int, int]) -> Labels:
    """Move labels from the `old` crop of an image onto the `new` one, which has that shape in pixels.

    A crop is left, top, right and bottom, as fractions. What lies outside the new one is dropped.
    """
    onto_old = _from_fractions(old, labels.mask.shape)
    onto_new = _from_fractions(new, shape)
    matrix = onto_new @ np.vstack([cv2.invertAffineTransform(onto_old), (0, 0, 1)])
    objects = []
    for instance in labels.objects:
        corners = np.cumsum(np.reshape(instance.box, (2, 2)), 0)
        top_left, bottom_right = (corners @ matrix[:, :2].T + matrix[:, 2]).clip(0, shape[::-1])
        if (bottom_right > top_left).all():
            objects.append(
                instance._replace(box=tuple(np.concatenate([top_left, bottom_right - top_left]).round(2).tolist()))
            )
    return Labels(_warped(labels.mask, matrix, shape, UNLABELLED), objects)


def _from_fractions(crop: Sequence[float], shape: tuple[int, ...]) -> np.ndarray:
    """Return the 2 x 3 map from fractions of an upright image to the pixels of a crop of it."""
    left, top, right, bottom = crop
    across = shape[1] / (right - left)
    down = shape[0] / (bottom - top)
    return np.array([[across, 0, -left * across], [0, down, -top * down]])


def has_aspect(size: tuple[int, ...], width: int, height: int) -> bool:
    """Tell whether an annotation with that (width, height) can be of a resized copy of a picture with these sides."""
    return abs(size[0] * height / (size[1] * width) - 1) < _ASPECT_TOLERANCE


def _onto_canvas(size: tuple[int, int], canvas: Canvas) -> np.ndarray:
    """Return the 2 x 3 map onto the canvas from an annotation's pixels, of which there are `size` (width, height).

    The annotation is taken to be of the upright image, unless only the image before its EXIF rotation has that aspect.
    """
    turn = np.eye(3)
    if not has_aspect(size, canvas.width, canvas.height):
        if canvas.orientation not in _TURNS or not has_aspect(size, canvas.height, canvas.width):
            raise BadInputError(
                f"it is for {size[0]}x{size[1]} pixels, and its image has {canvas.width}x{canvas.height}"
            )
        turn[:2] = _TURNS[canvas.orientation]
    return _from_fractions(canvas.crop, canvas.shape) @ turn @ np.diag([1 / size[0], 1 / size[1], 1])


def _warped(values: np.ndarray, matrix: np.ndarray, shape: tuple[int, int], fill: int) -> np.ndarray:
    """Resample a mask through a 2 x 3 map of continuous coordinates. OpenCV's are those of pixels' centres."""
    on_centres = np.column_stack([matrix[:, :2], matrix @ (0.5, 0.5, 1) - 0.5])
    return cv2.warpAffine(values, on_centres, shape[::-1], flags=cv2.INTER_NEAREST, borderValue=fill)


def _rasterised(shape: Shape, matrix: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return a mask of the pixels that a shape covers on the canvas, and its box as x, y, width and height.

    `matrix` is the 2 x 3 map from the annotation's coordinates, and `size` the canvas's rows and columns.
    """

    def moved(points: np.ndarray) -> np.ndarray:
        return (points @ matrix[:, :2].T + matrix[:, 2]).clip(-1e6, 1e6)

    covered = np.zeros(size, np.uint8)
    extent = shape.polygons  # points that span it, in case it has no box
    if shape.load_mask:
        left, top, mask = shape.load_mask()
        mask = np.ascontiguousarray(mask).view(np.uint8)
        covered = _warped(mask, matrix @ [[1, 0, left], [0, 1, top], [0, 0, 1]], size, 0)
        x, y, width, height = cv2.boundingRect(mask)
        extent = [np.array([[x, y], [x + width, y + height]]) + np.array([left, top])]
    for polygon in shape.polygons:
        on_centres = moved(polygon) - 0.5  # OpenCV's coordinates are those of pixels' centres
        fixed_point = np.rint(2**_SUBPIXEL_BITS * on_centres).astype(np.int32)
        cv2.fillPoly(covered, [fixed_point], 1, shift=_SUBPIXEL_BITS)
    points = np.reshape(shape.box, (2, 2)) if shape.box else np.concatenate(extent)
    corners = moved(points).clip(0, size[::-1])
    top_left = corners.min(axis=0)
    bottom_right = corners.max(axis=0)
    if not (bottom_right > top_left).all():
        raise BadInputError("it has no area inside the picture")
    if not (shape.load_mask or shape.polygons):  # it has only a box, which is filled
        covered[round(top_left[1]) : round(bottom_right[1]), round(top_left[0]) : round(bottom_right[0])] = 1
    return covered.view(bool), tuple(np.concatenate([top_left, bottom_right - top_left]).round(2).tolist())


def _from_class_mask(values: np.ndarray, canvas: Canvas, classes: Classes) -> Labels:
    """Turn a mask's values into class ids on the canvas, with a box for each connected region."""
    present_values = np.flatnonzero(np.bincount(values.clip(0, UNLABELLED).ravel()))
    id_by_value = np.full(UNLABELLED + 1, UNLABELLED, np.uint16)
    for value in present_values.tolist():
        class_id = classes.id_of_value(value)
        if class_id is not None:
            id_by_value[value] = class_id
    matrix = _onto_canvas((values.shape[1], values.shape[0]), canvas)
    mask = _warped(id_by_value[values.clip(0, UNLABELLED)], matrix, canvas.shape, UNLABELLED)
    instances = []
    for class_id in sorted(set(id_by_value[present_values].tolist()) - {UNLABELLED}):
        _, _, stats, _ = cv2.connectedComponentsWithStats((mask == class_id).view(np.uint8))
        regions = stats[1:].tolist()  # the first is the background
        instances += [Instance(class_id, tuple(map(float, box)), ()) for *box, area in regions if area >= _MIN_REGION]
    return Labels(mask, instances)
