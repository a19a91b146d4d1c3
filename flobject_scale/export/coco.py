"""Export discovered objects, or the masks of tracks, as pictures and COCO instances, to train a detector on."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import FlobjectError
from flobject_scale.export.categories import Categories
from flobject_scale.export.folder import Layout, Row, begin_replacing, export_folder
from flobject_scale.export.object_pictures import Originals, path_of, write_full_size, write_stored
from flobject_scale.export.polygons import polygons_of
from flobject_scale.export.tracked_objects import TRACK_COLUMNS, objects_by_time
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, frame_id, source_id_of
from flobject_scale.store.folder import Folder
from flobject_scale.store.label_tables import is_in_wanted_group
from flobject_scale.store.object_tables import object_ids, objects_in
from flobject_scale.tracks.listing import chosen_tracks
from flobject_scale.vision.picture import resized

_FRAME_COLUMNS = ("frame_id", "time", "width", "height", "crop", "image")
_INFO = {"description": "Model-labelled objects, found by Flobject Scale"}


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
    left_out: int  # pictures of tracks whose source could not be read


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
    source's file, and not from the store, as `from_tracks` always does.
    """
    if from_tracks:
        objects_by_source = _chosen_tracks(catalogue, settings, sources, labels, min_score)
    else:
        objects_by_source = _chosen_objects(catalogue, sources, labels, min_score)
    chosen_sources = catalogue.sources.get_many(objects_by_source)
    files = {
        path_of(key): {"source": source.source, "source_id": source_id}
        for source_id, source in chosen_sources.items()
        for key in objects_by_source[source_id]
    }
    dataset = _Dataset(Categories(catalogue), polygons=polygons)
    at_stored_size = 0
    with export_folder(catalogue.folder, out, _OBJECTS, progress) as folder:
        begin_replacing(folder, files)
        with progress.task("export", len(files), "pictures") as advance:
            for source_id, source in sorted(chosen_sources.items()):
                originals = Originals(catalogue, settings, source, progress) if full_size or from_tracks else None
                for key, objects in sorted(objects_by_source[source_id].items()):
                    if from_tracks:  # its frame is not a stored one
                        frame = {"frame_id": key, "time": objects[0]["time"], "crop": objects[0]["crop"]}
                    else:
                        [frame] = catalogue.frames([key], _FRAME_COLUMNS)
                    size = write_full_size(out, frame, originals) if originals else None
                    if not (size or from_tracks):
                        size = write_stored(out, frame)
                        at_stored_size += int(full_size)
                    if size:
                        dataset.add(source, frame, size, objects)
                    advance(1)
        folder.publish(dataset.encode())
    return Exported(len(dataset.images), len(dataset.annotations), at_stored_size, len(files) - len(dataset.images))


class _Dataset:
    """The contents of instances.json, built up picture by picture."""

    def __init__(self, categories: Categories, *, polygons: bool) -> None:
        self._categories = categories
        self._polygons = polygons
        self.images: list[Row] = []
        self.annotations: list[Row] = []

    def add(self, source: Source, frame: Row, size: dict[str, int], objects: list[Row]) -> None:
        """Add a picture and its objects. `size` has the `width` and `height` at which the picture was written."""
        image = {"id": len(self.images) + 1, "file_name": f"{frame['frame_id']}.jpg"}
        self.images.append(image | size | {"source": source.source, "time": frame["time"]})
        for row in objects:
            category_id = self._categories.id_of(row["group"])
            ids = {"id": len(self.annotations) + 1, "image_id": image["id"], "category_id": category_id}
            self.annotations.append(ids | _annotation(row, **size, polygons=self._polygons))

    def encode(self) -> bytes:
        """Return the JSON, which lists only the categories that are used."""
        used = {annotation["category_id"] for annotation in self.annotations}
        header = {"info": _INFO, "licenses": [], "categories": self._categories.listed(used)}
        return json.dumps(header | {"images": self.images, "annotations": self.annotations}).encode()


def _chosen_objects(
    catalogue: Catalogue, sources: Sequence[str], labels: Sequence[str], min_score: float
) -> dict[str, dict[str, list[Row]]]:
    """Return the rows of the objects to export, by source id and then by frame id."""
    if not catalogue.state.newest("objects"):
        remedy = f"find them with `flobject discover --store {catalogue.folder.uri}`"
        alternative = ", or give --from-tracks" if catalogue.state.newest("tracks") else ""
        raise FlobjectError(f"this store has no objects; {remedy}{alternative}")
    is_wanted = is_in_wanted_group(catalogue, labels)
    source_ids = catalogue.source_ids(catalogue.matching(sources)) if sources else None

    chosen = defaultdict[str, dict[str, list[Row]]](lambda: defaultdict(list))
    for table in objects_in(catalogue, ["frame_id", "width", "height", "moved", "mask"], min_score):
        for row in table.append_column("object_id", [object_ids(table)]).filter(is_wanted).to_pylist():
            source_id = source_id_of(row["frame_id"])
            if source_ids is None or source_id in source_ids:
                chosen[source_id][row["frame_id"]].append(row)
    return chosen


def _chosen_tracks(
    catalogue: Catalogue, settings: Settings, sources: Sequence[str], labels: Sequence[str], min_score: float
) -> dict[str, dict[str, list[Row]]]:
    """Return views of tracks as `_chosen_objects` returns objects. Each has the `time` of its frame."""
    tracks = chosen_tracks(catalogue, {"sources": sources, "labels": labels}, settings.source, TRACK_COLUMNS, min_score)
    by_source = defaultdict[str, list[Row]](list)
    for track in tracks.to_pylist():
        by_source[track["source_id"]].append(track)
    chosen = defaultdict[str, dict[str, list[Row]]](dict)
    for source_id, video in catalogue.sources.get_many(by_source).items():
        for time, objects in objects_by_time(catalogue, video, by_source[source_id]).items():
            chosen[source_id][frame_id(source_id, time)] = [row | {"time": time} for row in objects]
    return chosen


def _annotation(row: Row, width: int, height: int, *, polygons: bool) -> Row:
    """Return an object as a COCO annotation without its ids, with its mask resized to the picture's size."""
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
        "segmentation": polygons_of(rle.decode(mask)) if polygons else mask,
        "score": round(row["score"], 4),
        **{name: row[name] for name in ("moved", "object_id", "track_id") if name in row},
    }
