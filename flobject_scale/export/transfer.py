"""Carrying a file of masks, boxes or points from one picture to another. Each result is a file of the same kind."""

import json
import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.alignment.result import Alignment
from flobject_scale.errors import BadInputError, MissingError, MissingInputError, UsageError
from flobject_scale.files.storage import absolute, decoded_text, storage_for
from flobject_scale.files.whole_files import ANNOTATIONS, COORDINATES, read_whole
from flobject_scale.ingest.listing.csv_list import heading
from flobject_scale.labels.formats.classes import Classes
from flobject_scale.labels.formats.coordinates import BOX, Coordinates, coordinates_in_csv, coordinates_in_json
from flobject_scale.labels.formats.pairing import ImageFinder
from flobject_scale.labels.formats.placing import Canvas, has_aspect, place
from flobject_scale.labels.formats.reading import MASK_SUFFIXES, read_annotations
from flobject_scale.labels.formats.records import Annotation
from flobject_scale.media.encode import encode_csv, encode_png
from flobject_scale.media.images import remade_mask
from flobject_scale.progress import Progress
from flobject_scale.settings import Access
from flobject_scale.store.label_tables import UNLABELLED
from flobject_scale.vision.picture import Box

_MOST_BOXES = 10_000


class Source(NamedTuple):
    """The picture that a file describes."""

    name: str
    shape: tuple[int, ...]
    target_name: str  # of the picture that the file is carried onto


class Alignments(NamedTuple):
    """Both directions between the source and the target. Each is computed when it is first called for."""

    from_source: Callable[[], Alignment]  # on the source's pixels; it carries points and boxes
    from_target: Callable[[], Alignment]  # on the target's pixels; it warps masks


def transferred_files(paths: Sequence[str], source: Source, alignments: Alignments, access: Access) -> dict[str, bytes]:
    """Carry what each file marks on the source over to the target. Return the new files, by .STEM.SUFFIX."""
    files = dict[str, bytes]()
    for path in paths:
        stem, _ = posixpath.splitext(posixpath.basename(path))
        for suffix, data in _transferred(absolute(path), source, alignments, access).items():
            ending = f".{stem}{suffix}"
            if ending.casefold() in map(str.casefold, files):
                raise UsageError(f"two transferred files would both be written as F{ending}; rename one")
            files[ending] = data
    return files


def _transferred(uri: str, source: Source, alignments: Alignments, access: Access) -> dict[str, bytes]:
    """Carry one file over, and return the new files by their suffixes."""
    suffix = posixpath.splitext(uri)[1].lower()
    try:
        file = storage_for(uri, access).stat(uri)
        if suffix in MASK_SUFFIXES:
            warp = partial(_warped_mask, source, alignments)
            return {".png": remade_mask(read_whole(file, ANNOTATIONS, access), warp)}
        if suffix in (".csv", ".tsv"):
            coordinates = coordinates_in_csv(decoded_text(read_whole(file, COORDINATES, access)))
            return {".csv": encode_csv(_carried_rows(coordinates, source, alignments))}
        if suffix not in (".json", ".xml", ".txt"):
            raise BadInputError("it should be a mask in PNG, points or boxes in CSV or JSON, or an annotation file")
        if suffix == ".json" and file.size <= COORDINATES.megabytes * 10**6:
            text = decoded_text(read_whole(file, COORDINATES, access))
            if text.lstrip().startswith("["):
                return {".json": _as_json(_carried_rows(coordinates_in_json(text), source, alignments))}
        return _carried_annotation(_annotation_of(uri, source, access), source, alignments)
    except MissingError as error:
        raise MissingInputError(f"{error}; check the path") from None
    except BadInputError as error:
        raise BadInputError(f"{uri}: {error}") from None


def _warped_mask(source: Source, alignments: Alignments, mask: np.ndarray) -> np.ndarray:
    """Warp a mask of the source, which may be a resized one, onto the target."""
    height, width = source.shape[:2]
    if not has_aspect(mask.shape[1::-1], width, height):
        raise BadInputError(
            f"it has {mask.shape[1]}x{mask.shape[0]} pixels, and the second picture {width}x{height}; "
            "give the picture that it marks second"
        )
    rows = ((np.arange(height) + 0.5) * mask.shape[0] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * mask.shape[1] / width).astype(int)
    return alignments.from_target().mask(mask[rows][:, columns])


def _carried_rows(coordinates: Coordinates, source: Source, alignments: Alignments) -> list[dict]:
    """Return the rows with their points or boxes on the target, and a confidence."""
    numbers = coordinates.numbers
    are_boxes = len(coordinates.columns) == len(BOX)
    if are_boxes and len(numbers) > _MOST_BOXES:
        raise BadInputError(f"it has {len(numbers):,} boxes, and the limit is {_MOST_BOXES:,}")
    middles = numbers[:, :2] + numbers[:, 2:] / 2 if are_boxes else numbers
    height, width = source.shape[:2]
    is_outside = ((middles < -1) | (middles > (width, height))).any(axis=1)
    if is_outside.any():
        raise BadInputError(
            f"row {is_outside.argmax() + 1} is outside the second picture, which has {width}x{height} pixels; "
            "give the picture that it marks second"
        )
    alignment = alignments.from_source()
    carried, confidences = alignment.boxes(numbers) if are_boxes else alignment.points(numbers)
    is_name_taken = any(heading(name) == "confidence" for row in coordinates.rows for name in row)
    column = "match_confidence" if is_name_taken else "confidence"
    rows = []
    for row, values, confidence in zip(coordinates.rows, carried.round(1).tolist(), confidences.tolist(), strict=True):
        rows.append(row | dict(zip(coordinates.columns, values, strict=True)) | {column: round(confidence, 3)})
    return rows


def _annotation_of(uri: str, source: Source, access: Access) -> Annotation:
    """Return a file's annotation of the source: the one with its name, or else the only one."""
    try:
        annotations = list(read_annotations(uri, access, _complain))
    except UsageError as error:  # the advice that follows is for a command with --classes
        raise BadInputError(str(error).partition("; name ")[0]) from None
    if named := [annotation for annotation in annotations if _is_of(annotation, source.name)]:
        return named[0]
    if any(_is_of(annotation, source.target_name) for annotation in annotations):
        raise BadInputError(f"it describes {source.target_name}; give the picture that it marks second")
    if len(annotations) != 1:
        raise BadInputError(f"it has no annotation of {source.name}")
    return annotations[0]


def _is_of(annotation: Annotation, image: str) -> bool:
    """Tell whether an annotation names that image."""
    try:
        ImageFinder([image]).find(annotation.image_names)
    except BadInputError:
        return False
    return True


def _carried_annotation(annotation: Annotation, source: Source, alignments: Alignments) -> dict[str, bytes]:
    """Return an annotation on the target: its labelled boxes as JSON, and a mask of its classes, counted from 1."""
    height, width = source.shape[:2]
    classes = Classes({})
    labels = place(annotation, Canvas(width, height, 1, Box(), (height, width)), classes, _complain)
    if not labels.objects:
        raise BadInputError(f"it marks no object in {source.name}")
    names = classes.names_by_id()
    class_ids = sorted({thing.id for thing in labels.objects})
    values = np.zeros(UNLABELLED + 1, np.min_scalar_type(len(class_ids)))  # by class id
    values[class_ids] = range(1, len(class_ids) + 1)
    rows = [{"label": names[thing.id], "mask_value": int(values[thing.id])} for thing in labels.objects]
    boxes = Coordinates(rows, BOX, np.array([thing.box for thing in labels.objects]))
    mask = alignments.from_target().mask(values[labels.mask])
    return {".json": _as_json(_carried_rows(boxes, source, alignments)), ".png": encode_png(mask)}


def _complain(line: str) -> None:
    Progress(quiet=False).warn(f"skipped {line}")


def _as_json(rows: list[dict]) -> bytes:
    return json.dumps(rows, indent=1).encode()
