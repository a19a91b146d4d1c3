"""Discovered objects as pictures and COCO instances, to train a detector on."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import BadInputError, FlobjectError, MissingError, UnavailableError, UsageError
from flobject_scale.export.folder import Layout, Row, begin_replacing, export_folder
from flobject_scale.media import jpeg
from flobject_scale.media.framing import read_picture
from flobject_scale.media.video.handle import Video
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, source_id_of
from flobject_scale.store.folder import Folder
from flobject_scale.store.label_tables import normal_name
from flobject_scale.store.object_tables import group_names, object_ids, objects_in, stored_groups
from flobject_scale.vision.picture import Box, resized

_QUALITY = 95
_FRAMES_AT_ONCE = 8  # at full size
_UNGROUPED = "object"
_INFO = {"description": "Model-labelled objects, found by Flobject Scale"}
_END_OF_JPEG = b"\xff\xd9"


def _read_instances(data: bytes) -> dict[str, Row] | None:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        dataset = json.loads(data)
        if dataset["info"] == _INFO:
            return {
                f"images/{image['file_name']}": {
                    "source": str(image["source"]),
                    "source_id": source_id_of(image["file_name"]),
                }
                for image in dataset["images"]
            }
    return None


_OBJECTS = Layout("objects", "instances.json", re.compile(r"images/(?P<id>[0-9a-f]{32})-\d{13}\.jpg"), _read_instances)


@dataclass(frozen=True)
class Exported:
    images: int
    objects: int
    at_stored_size: int  # pictures for which full size was asked, but whose source is not at hand


def export_objects(
    catalogue: Catalogue,
    settings: Settings,
    out: Folder,
    progress: Progress,
    *,
    sources: Sequence[str],
    labels: Sequence[str],
    min_score: float,
    full_size: bool,
) -> Exported:
    """Write images/FRAME_ID.jpg and instances.json, in place of the folder's last export of objects.

    A category is a name of groups, or one group without.
    """
    by_source = _chosen(catalogue, sources, labels, min_score)
    chosen_sources = catalogue.sources.get_many(by_source)
    category_ids = _category_ids(catalogue)
    files = {
        _path_of(frame_id): {"source": source.source, "source_id": key}
        for key, source in chosen_sources.items()
        for frame_id in by_source[key]
    }
    images: list[Row] = []
    annotations: list[Row] = []
    at_stored_size = 0
    with export_folder(catalogue.folder, out, _OBJECTS, progress) as folder:
        begin_replacing(folder, files)
        with progress.task("export", len(files), "pictures") as advance:
            for key, source in sorted(chosen_sources.items()):
                frames = by_source[key]
                for frame, original in _frames(catalogue, settings, source, sorted(frames), full_size, progress):
                    larger = _earlier_full_size(out, frame) if full_size and original is None else None
                    size = larger or _write_picture(out, frame, original)
                    if full_size and original is None and not larger:
                        at_stored_size += 1
                    image = {"id": len(images) + 1, "file_name": f"{frame['frame_id']}.jpg"}
                    images.append(image | size | {"source": source.source, "time": frame["time"]})
                    for row in frames[frame["frame_id"]]:
                        ids = {"id": len(annotations) + 1, "image_id": image["id"]}
                        ids["category_id"] = category_ids[row["category"]]
                        annotations.append(ids | _instance(row, **size))
                    advance(1)
        folder.publish(_encode_instances(category_ids, images, annotations))
    return Exported(len(images), len(annotations), at_stored_size)


def _path_of(frame_id: str) -> str:
    return f"images/{frame_id}.jpg"


def _category_ids(catalogue: Catalogue) -> dict[str, int]:
    """Return each category's id: 1 more than that of its first group, so that no name or filter changes another's.

    Objects of no group have 1, since trainers keep 0 for the background.
    """
    ids = {_UNGROUPED: 1}
    for row in stored_groups(catalogue).select(["group", "name"]).sort_by("group").to_pylist():
        ids.setdefault(row["name"] or _unnamed(row["group"]), row["group"] + 1)
    return ids


def _unnamed(group: int) -> str:
    return f"group {group}"


def _encode_instances(category_ids: dict[str, int], images: list[Row], annotations: list[Row]) -> bytes:
    used = {annotation["category_id"] for annotation in annotations}
    categories = [
        {"id": number, "name": name, "supercategory": _UNGROUPED}
        for name, number in category_ids.items()
        if number in used
    ]
    dataset = {"info": _INFO, "licenses": [], "categories": categories, "images": images, "annotations": annotations}
    return json.dumps(dataset).encode()


def _write_picture(out: Folder, frame: Row, original: np.ndarray | None) -> dict[str, int]:
    """Write the original, or else the stored picture, and return its width and height."""
    if original is None:
        out.write(_path_of(frame["frame_id"]), frame["image"])
        return {"width": frame["width"], "height": frame["height"]}
    out.write(_path_of(frame["frame_id"]), jpeg.encode(original, _QUALITY))
    return {"width": original.shape[1], "height": original.shape[0]}


def _earlier_full_size(out: Folder, frame: Row) -> dict[str, int] | None:
    """Return the width and height of the frame's picture in the folder, if it is whole and larger than the stored."""
    with suppress(MissingError):
        data = out.read(_path_of(frame["frame_id"]))
        shape = jpeg.decode(data).shape if data.endswith(_END_OF_JPEG) else ()
        if shape and shape[0] > frame["height"]:
            return {"width": shape[1], "height": shape[0]}
    return None


def _chosen(
    catalogue: Catalogue, sources: Sequence[str], labels: Sequence[str], min_score: float
) -> dict[str, dict[str, list[Row]]]:
    """Return the objects' rows, each with its category, by source and frame."""
    if not catalogue.state.newest("objects"):
        raise FlobjectError(
            f"this store has no objects; find them with `flobject discover --store {catalogue.folder.uri}`"
        )
    names, wanted = group_names(catalogue), set(map(normal_name, labels))
    names = {number: _unnamed(number) for number in stored_groups(catalogue)["group"].to_pylist()} | names
    for unknown in wanted - {*names.values()}:
        raise UsageError(f"no group is named {unknown!r}; `flobject groups` lists them, and names them")
    hidden = {row["group"] for row in stored_groups(catalogue).select(["group", "hidden"]).to_pylist() if row["hidden"]}
    ids = catalogue.source_ids(catalogue.matching(sources)) if sources else None
    chosen = defaultdict[str, dict[str, list[Row]]](lambda: defaultdict(list))
    for table in objects_in(catalogue, ["frame_id", "width", "height", "moved", "mask"], min_score):
        for row in table.append_column("object_id", [object_ids(table)]).to_pylist():
            key = source_id_of(row["frame_id"])
            category = names.get(row["group"], _UNGROUPED)
            if row["group"] not in hidden and (ids is None or key in ids) and (not wanted or category in wanted):
                chosen[key][row["frame_id"]].append(row | {"category": category})
    return chosen


def _frames(
    catalogue: Catalogue, settings: Settings, source: Source, frame_ids: list[str], full_size: bool, progress: Progress
) -> Iterator[tuple[Row, np.ndarray | None]]:
    """Yield each frame's row, and the same picture at the source's size if that is asked for and can be had."""
    file = catalogue.unchanged_file(source, settings.source) if full_size else None
    if full_size and not file:
        progress.note(
            f"{source.source} has moved, changed or is out of reach, so it gives no new pictures at full size"
        )

    def note_failure(error: FlobjectError) -> None:
        progress.note(f"{source.source}: {error}; it gives no new pictures at full size")

    video = None
    if file and source.kind != "image":
        try:
            video = Video.open(file, settings)
        except (BadInputError, UnavailableError) as error:
            note_failure(error)
    for start in range(0, len(frame_ids), _FRAMES_AT_ONCE):
        rows = catalogue.frames(
            frame_ids[start : start + _FRAMES_AT_ONCE], ["frame_id", "time", "width", "height", "crop", "image"]
        )
        wholes: Sequence[np.ndarray | None] = [None] * len(rows)
        try:
            if file and source.kind == "image":
                wholes = [read_picture(file.uri, settings)]
            elif video:
                wholes = [video.frame_at(row["time"]) for row in rows]
        except (BadInputError, UnavailableError) as error:
            note_failure(error)
        for row, whole in zip(rows, wholes, strict=True):
            yield row, None if whole is None else Box(*row["crop"]).of(whole)


def _instance(row: Row, width: int, height: int) -> Row:
    encoded = {"size": [row["height"], row["width"]], "counts": row["mask"]}
    if (width, height) != (row["width"], row["height"]):
        soft = resized(255 * rle.decode(encoded), width, height, cv2.INTER_LINEAR)
        counts = rle.encode(np.asfortranarray(soft >= min(128, soft.max())))["counts"]
        encoded = {"size": [height, width], "counts": counts.decode()}
    figures = {"bbox": rle.toBbox(encoded).tolist(), "area": int(rle.area(encoded)), "iscrowd": 0}
    extras = {"score": round(row["score"], 4), "moved": row["moved"], "object_id": row["object_id"]}
    return figures | {"segmentation": encoded} | extras
