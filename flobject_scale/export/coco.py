"""Export discovered objects as pictures and COCO instances, to train a detector on."""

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
_FRAME_COLUMNS = ("frame_id", "time", "width", "height", "crop", "image")
_UNGROUPED = "object"
_INFO = {"description": "Model-labelled objects, found by Flobject Scale"}
_END_OF_JPEG = b"\xff\xd9"


def _read_instances(data: bytes) -> dict[str, Row] | None:
    """Return the source of each picture in an instances.json, by path. None if no export wrote these bytes."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        dataset = json.loads(data)
        if dataset["info"] != _INFO:
            return None
        sources = {}
        for image in dataset["images"]:
            name = image["file_name"]
            sources[f"images/{name}"] = {"source": str(image["source"]), "source_id": source_id_of(name)}
        return sources
    return None


_OBJECTS = Layout("objects", "instances.json", re.compile(r"images/(?P<id>[0-9a-f]{32})-\d{13}\.jpg"), _read_instances)


@dataclass(frozen=True)
class Exported:
    """What an export of objects wrote."""

    images: int
    objects: int
    at_stored_size: int  # pictures for which full size was asked, but whose source could not be read


def export_objects(
    catalogue: Catalogue,
    settings: Settings,
    out: Folder,
    progress: Progress,
    *,
    sources: Sequence[str],
    labels: Sequence[str],
    min_score: float,
    from_tracks: bool,
    polygons: bool,
    full_size: bool,
) -> Exported:
    """Write images/FRAME_ID.jpg and instances.json, in place of the folder's last export of objects.

    Groups that have the same name are one category, and each unnamed group is a category of its own. `sources` are
    patterns of file names, and `labels` are names of groups; none means all. `full_size` takes each picture from its
    source's file, and not from the store.
    """
    objects_by_source = _chosen_objects(catalogue, sources, labels, min_score)
    chosen_sources = catalogue.sources.get_many(objects_by_source)
    files = {
        _path_of(frame_id): {"source": source.source, "source_id": source_id}
        for source_id, source in chosen_sources.items()
        for frame_id in objects_by_source[source_id]
    }
    dataset = _Dataset(_category_ids(catalogue))
    at_stored_size = 0
    with export_folder(catalogue.folder, out, _OBJECTS, progress) as folder:
        begin_replacing(folder, files)
        with progress.task("export", len(files), "pictures") as advance:
            for source_id, source in sorted(chosen_sources.items()):
                objects_by_frame = objects_by_source[source_id]
                for frame, original in _frames(
                    catalogue, settings, source, sorted(objects_by_frame), full_size, progress
                ):
                    size = None
                    if full_size and original is None:  # the source is unreadable, but an earlier export may have it
                        size = _earlier_full_size(out, frame)
                        if not size:
                            at_stored_size += 1
                    size = size or _write_picture(out, frame, original)
                    dataset.add(source, frame, size, objects_by_frame[frame["frame_id"]])
                    advance(1)
        folder.publish(dataset.encode())
    return Exported(len(dataset.images), len(dataset.annotations), at_stored_size)


class _Dataset:
    """The contents of instances.json, built up picture by picture."""

    def __init__(self, category_ids: dict[str, int]) -> None:
        self._category_ids = category_ids
        self.images: list[Row] = []
        self.annotations: list[Row] = []

    def add(self, source: Source, frame: Row, size: dict[str, int], objects: list[Row]) -> None:
        """Add a picture and its objects. `size` has the `width` and `height` at which the picture was written."""
        image = {"id": len(self.images) + 1, "file_name": f"{frame['frame_id']}.jpg"}
        self.images.append(image | size | {"source": source.source, "time": frame["time"]})
        for row in objects:
            category_id = self._category_ids[row["category"]]
            ids = {"id": len(self.annotations) + 1, "image_id": image["id"], "category_id": category_id}
            self.annotations.append(ids | _annotation(row, **size))

    def encode(self) -> bytes:
        """Return the JSON, which lists only the categories that are used."""
        used = {annotation["category_id"] for annotation in self.annotations}
        categories = [
            {"id": category_id, "name": name, "supercategory": _UNGROUPED}
            for name, category_id in self._category_ids.items()
            if category_id in used
        ]
        header = {"info": _INFO, "licenses": [], "categories": categories}
        return json.dumps(header | {"images": self.images, "annotations": self.annotations}).encode()


def _path_of(frame_id: str) -> str:
    """Return the path of a frame's picture within the export's folder."""
    return f"images/{frame_id}.jpg"


def _category_ids(catalogue: Catalogue) -> dict[str, int]:
    """Return each category's id by name. It is 1 more than the number of the first group that has that name.

    Naming or filtering one group therefore changes no other's id. Objects of no group have 1, since trainers keep 0 for
    the background.
    """
    ids = {_UNGROUPED: 1}
    for row in stored_groups(catalogue).select(["group", "name"]).sort_by("group").to_pylist():
        ids.setdefault(row["name"] or _unnamed(row["group"]), row["group"] + 1)
    return ids


def _unnamed(group: int) -> str:
    """Return the category of a group that has no name."""
    return f"group {group}"


def _write_picture(out: Folder, frame: Row, original: np.ndarray | None) -> dict[str, int]:
    """Write the original, or else the stored picture, and return its width and height."""
    if original is None:
        out.write(_path_of(frame["frame_id"]), frame["image"])
        return {"width": frame["width"], "height": frame["height"]}
    out.write(_path_of(frame["frame_id"]), jpeg.encode(original, _QUALITY))
    return {"width": original.shape[1], "height": original.shape[0]}


def _earlier_full_size(out: Folder, frame: Row) -> dict[str, int] | None:
    """Return the size of a frame's picture that is already in the folder, if it is whole and above the stored size."""
    with suppress(MissingError):
        data = out.read(_path_of(frame["frame_id"]))
        if data.endswith(_END_OF_JPEG):
            height, width = jpeg.decode(data).shape[:2]
            if height > frame["height"]:
                return {"width": width, "height": height}
    return None


def _chosen_objects(
    catalogue: Catalogue, sources: Sequence[str], labels: Sequence[str], min_score: float
) -> dict[str, dict[str, list[Row]]]:
    """Return the rows of the objects to export, each with its `category`, by source id and then by frame id."""
    if not catalogue.state.newest("objects"):
        raise FlobjectError(
            f"this store has no objects; find them with `flobject discover --store {catalogue.folder.uri}`"
        )
    groups = stored_groups(catalogue).select(["group", "hidden"]).to_pylist()
    categories = {row["group"]: _unnamed(row["group"]) for row in groups} | group_names(catalogue)
    hidden = {row["group"] for row in groups if row["hidden"]}
    wanted = set(map(normal_name, labels))
    if unknown := wanted - set(categories.values()):
        raise UsageError(f"no group is named {min(unknown)!r}; `flobject groups` lists them, and names them")
    source_ids = catalogue.source_ids(catalogue.matching(sources)) if sources else None

    chosen = defaultdict[str, dict[str, list[Row]]](lambda: defaultdict(list))
    for table in objects_in(catalogue, ["frame_id", "width", "height", "moved", "mask"], min_score):
        for row in table.append_column("object_id", [object_ids(table)]).to_pylist():
            source_id = source_id_of(row["frame_id"])
            category = categories.get(row["group"], _UNGROUPED)
            is_source_wanted = source_ids is None or source_id in source_ids
            is_category_wanted = not wanted or category in wanted
            if is_source_wanted and is_category_wanted and row["group"] not in hidden:
                chosen[source_id][row["frame_id"]].append(row | {"category": category})
    return chosen


def _frames(
    catalogue: Catalogue, settings: Settings, source: Source, frame_ids: list[str], full_size: bool, progress: Progress
) -> Iterator[tuple[Row, np.ndarray | None]]:
    """Yield each frame's row with its picture at the source's size, or with None if that is not wanted or fails."""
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
        rows = catalogue.frames(frame_ids[start : start + _FRAMES_AT_ONCE], _FRAME_COLUMNS)
        originals: Sequence[np.ndarray | None] = [None] * len(rows)
        try:
            if file and source.kind == "image":
                originals = [read_picture(file.uri, settings)]
            elif video:
                originals = [video.frame_at(row["time"]) for row in rows]
        except (BadInputError, UnavailableError) as error:
            note_failure(error)
        for row, original in zip(rows, originals, strict=True):
            yield row, None if original is None else Box(*row["crop"]).of(original)


def _annotation(row: Row, width: int, height: int) -> Row:
    """Return an object as a COCO annotation without its ids, with its run-length mask resized to the picture's size."""
    mask = {"size": [row["height"], row["width"]], "counts": row["mask"]}
    if (width, height) != (row["width"], row["height"]):
        soft = resized(255 * rle.decode(mask), width, height, cv2.INTER_LINEAR)
        threshold = min(128, soft.max())  # half of 255, or less if a thin mask would otherwise vanish
        counts = rle.encode(np.asfortranarray(soft >= threshold))["counts"]
        mask = {"size": [height, width], "counts": counts.decode()}
    return {
        "bbox": rle.toBbox(mask).tolist(),
        "area": int(rle.area(mask)),
        "iscrowd": 0,
        "segmentation": mask,
        "score": round(row["score"], 4),
        "moved": row["moved"],
        "object_id": row["object_id"],
    }
