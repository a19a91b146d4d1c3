"""Discovered objects as pictures and COCO instances, to train a detector on."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError, UsageError
from flobject_scale.files.storage import Blocks
from flobject_scale.media import jpeg
from flobject_scale.media.decoder import Readable, shared_decoder
from flobject_scale.media.framing import read_picture
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, source_id_of
from flobject_scale.store.folder import Folder
from flobject_scale.store.label_tables import tidy
from flobject_scale.store.object_tables import group_names, object_ids, objects_in, stored_groups
from flobject_scale.vision.picture import Box, resized

_QUALITY = 95
_FRAMES_AT_ONCE = 8  # at full size
_UNGROUPED = "object"

Row = dict[str, Any]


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
    """Write images/FRAME_ID.jpg and instances.json. A category is a name of groups, or one group without."""
    by_source = _chosen(catalogue, sources, labels, min_score)
    kinds = sorted({row["category"] for frames in by_source.values() for rows in frames.values() for row in rows})
    categories = {name: number for number, name in enumerate(kinds, 1)}
    images, annotations, lacking = list[Row](), list[Row](), 0
    with progress.task("export", sum(map(len, by_source.values())), "pictures") as advance:
        for key, source in sorted(catalogue.sources.get_many(by_source).items()):
            frames = by_source[key]
            for frame, original in _frames(catalogue, settings, source, sorted(frames), full_size, progress):
                name, size = f"{frame['frame_id']}.jpg", {"width": frame["width"], "height": frame["height"]}
                if original is not None:
                    size = {"width": original.shape[1], "height": len(original)}
                out.write(f"images/{name}", frame["image"] if original is None else jpeg.encode(original, _QUALITY))
                images.append(
                    {"id": len(images) + 1, "file_name": name, **size, "source": source.source, "time": frame["time"]}
                )
                for row in frames[frame["frame_id"]]:
                    ids = {
                        "id": len(annotations) + 1,
                        "image_id": len(images),
                        "category_id": categories[row["category"]],
                    }
                    annotations.append(ids | _instance(row, **size))
                lacking += full_size and original is None
                advance(1)
    dataset = {
        "info": {"description": "Model-labelled objects, found by Flobject Scale"},
        "licenses": [],
        "categories": [
            {"id": number, "name": name, "supercategory": _UNGROUPED} for name, number in categories.items()
        ],
        "images": images,
        "annotations": annotations,
    }
    out.write("instances.json", json.dumps(dataset).encode())
    return Exported(len(images), len(annotations), lacking)


def _chosen(
    catalogue: Catalogue, sources: Sequence[str], labels: Sequence[str], min_score: float
) -> dict[str, dict[str, list[Row]]]:
    """Return the objects' rows, each with its category, by source and frame."""
    if not catalogue.state.newest("objects"):
        raise FlobjectError(
            f"this store has no objects; find them with `flobject discover --store {catalogue.folder.uri}`"
        )
    names, wanted = group_names(catalogue), set(map(tidy, labels))
    names = {number: f"group {number}" for number in stored_groups(catalogue)["group"].to_pylist()} | names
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
        progress.note(f"{source.source} has moved, changed or is out of reach, so its pictures are at the stored size")
    for start in range(0, len(frame_ids), _FRAMES_AT_ONCE):
        rows = catalogue.frames(
            frame_ids[start : start + _FRAMES_AT_ONCE], ["frame_id", "time", "width", "height", "crop", "image"]
        )
        wholes: Sequence[np.ndarray | None] = [None] * len(rows)
        try:
            if file and source.kind == "image":
                wholes = [read_picture(file.uri, settings)]
            elif file:
                video = Readable(file.size, Blocks(file, settings.source).read)
                wholes = shared_decoder(settings.faults.stall_seconds).frames(video, [row["time"] for row in rows])
        except (BadInputError, UnavailableError) as error:
            progress.note(f"{source.source}: {error}; its pictures are at the stored size")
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
