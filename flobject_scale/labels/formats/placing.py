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
_MIN_REGION = 16  # pixels of a class mask, below which a region gets no box


class Canvas(NamedTuple):
    """An image, and the picture that labels are wanted on."""

    width: int  # upright
    height: int
    orientation: int  # EXIF's
    crop: tuple[float, ...]  # left, top, right and bottom, as fractions
    shape: tuple[int, int]  # rows and columns of the result


def place(annotation: Annotation, canvas: Canvas, classes: Classes, complain: Complain) -> Labels:
    """Rasterise an annotation. Smaller objects are painted over larger ones, and a part only where nothing else is."""
    if annotation.class_mask:
        return _from_class_mask(annotation.class_mask(classes.listed.colours), canvas, classes)
    matrix = _transform(annotation.size or (canvas.width, canvas.height), canvas)
    if annotation.is_relative:
        matrix = _from_fractions(canvas.crop, canvas.shape)
    placed = []
    for number, shape in enumerate(annotation.shapes, 1):
        try:
            if not shape.name.strip():
                raise BadInputError("it has no name")
            if not is_unicode(shape.name):
                raise BadInputError("its name is not valid Unicode")
            try:
                covered, box = _cover(shape, matrix, canvas.shape)
            except BadInputError as error:
                if not (shape.box and shape.patch):
                    raise
                covered, box = _cover(replace(shape, patch=None), matrix, canvas.shape)
                complain(f"the outline in {annotation.origin}, object {number} ({shape.name}): {error}")
        except BadInputError as error:
            complain(f"{annotation.origin}, object {number} ({shape.name}): {error}")
        else:
            placed.append((shape, classes.id_of(shape.name, annotation.ids.get(shape.name)), covered, box))
    if annotation.has_objects and not placed:  # or the image would lose its labels, and count as showing nothing
        raise BadInputError("none of its objects is usable")
    mask = np.full(canvas.shape, UNLABELLED, np.uint16)
    for _, class_id, covered, _ in sorted(placed, key=lambda each: ("part" not in each[0].flags, -each[2].sum())):
        mask[covered] = UNLABELLED if class_id is None else class_id
    return Labels(mask, [Instance(i, box, tuple(sorted(shape.flags))) for shape, i, _, box in placed if i is not None])


def reframed(labels: Labels, old: Sequence[float], new: Sequence[float], shape: tuple[int, int]) -> Labels:
    """Move labels from one crop of an image onto another, of that shape. What then lies outside is dropped."""
    there, here = (_from_fractions(*each) for each in ((old, labels.mask.shape), (new, shape)))
    matrix, objects = here @ np.vstack([cv2.invertAffineTransform(there), (0, 0, 1)]), []
    for each in labels.objects:
        near, far = (np.cumsum(np.reshape(each.box, (2, 2)), 0) @ matrix[:, :2].T + matrix[:, 2]).clip(0, shape[::-1])
        if (far > near).all():
            objects.append(each._replace(box=tuple(np.concatenate([near, far - near]).round(2).tolist())))
    return Labels(_warped(labels.mask, matrix, shape, UNLABELLED), objects)


def _from_fractions(crop: Sequence[float], shape: tuple[int, ...]) -> np.ndarray:
    """Return the 2 x 3 map from fractions of an upright image to the pixels of a crop of it."""
    left, top, right, bottom = crop
    across, down = shape[1] / (right - left), shape[0] / (bottom - top)
    return np.array([[across, 0, -left * across], [0, down, -top * down]])


def _transform(size: tuple[int, int], canvas: Canvas) -> np.ndarray:
    """Return the 2 x 3 map onto the canvas from the upright image, or the unturned one if only that fits `size`."""

    def fits(width: int, height: int) -> bool:
        return abs(size[0] * height / (size[1] * width) - 1) < 0.03

    turn = np.eye(3)
    if not fits(canvas.width, canvas.height):
        if canvas.orientation not in _TURNS or not fits(canvas.height, canvas.width):
            raise BadInputError(
                f"it is for {size[0]}x{size[1]} pixels, and its image has {canvas.width}x{canvas.height}"
            )
        turn[:2] = _TURNS[canvas.orientation]
    return _from_fractions(canvas.crop, canvas.shape) @ turn @ np.diag([1 / size[0], 1 / size[1], 1])


def _warped(values: np.ndarray, matrix: np.ndarray, shape: tuple[int, int], fill: int) -> np.ndarray:
    on_centres = np.column_stack([matrix[:, :2], matrix @ (0.5, 0.5, 1) - 0.5])
    return cv2.warpAffine(values, on_centres, shape[::-1], flags=cv2.INTER_NEAREST, borderValue=fill)


def _cover(shape: Shape, matrix: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the pixels that a shape covers, and its box as x, y, width and height."""

    def moved(points: np.ndarray) -> np.ndarray:
        return (points @ matrix[:, :2].T + matrix[:, 2]).clip(-1e6, 1e6)

    covered, extent = np.zeros(size, np.uint8), shape.polygons
    if shape.patch:
        left, top, mask = shape.patch()
        covered = _warped(
            np.ascontiguousarray(mask).view(np.uint8), matrix @ [[1, 0, left], [0, 1, top], [0, 0, 1]], size, 0
        )
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
        extent = [np.array([[x, y], [x + width, y + height]]) + np.array([left, top])]
    for polygon in shape.polygons:
        cv2.fillPoly(covered, [np.rint(16 * (moved(polygon) - 0.5)).astype(np.int32)], 1, shift=4)
    corners = moved(np.reshape(shape.box, (2, 2)) if shape.box else np.concatenate(extent)).clip(0, size[::-1])
    near, far = corners.min(axis=0), corners.max(axis=0)
    if not (far > near).all():
        raise BadInputError("it has no area inside the picture")
    if not (shape.patch or shape.polygons):
        covered[round(near[1]) : round(far[1]), round(near[0]) : round(far[0])] = 1
    return covered.view(bool), tuple(np.concatenate([near, far - near]).round(2).tolist())


def _from_class_mask(values: np.ndarray, canvas: Canvas, classes: Classes) -> Labels:
    present = np.flatnonzero(np.bincount(values.clip(0, UNLABELLED).ravel()))
    lookup = np.full(UNLABELLED + 1, UNLABELLED, np.uint16)
    lookup[present] = [UNLABELLED if (i := classes.id_of_value(value)) is None else i for value in present.tolist()]
    matrix = _transform((values.shape[1], values.shape[0]), canvas)
    mask = _warped(lookup[values.clip(0, UNLABELLED)], matrix, canvas.shape, UNLABELLED)
    instances = []
    for class_id in sorted(set(lookup[present].tolist()) - {UNLABELLED}):
        regions = cv2.connectedComponentsWithStats((mask == class_id).view(np.uint8))[2][1:].tolist()
        instances += [Instance(class_id, tuple(map(float, box)), ()) for *box, area in regions if area >= _MIN_REGION]
    return Labels(mask, instances)
