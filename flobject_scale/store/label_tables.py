"""Labelled images, and what `annotate` found in the corpus."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa

from flobject_scale.settings import Features
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State

UNLABELLED = 2**16 - 1
MAX_CLASS_ID = UNLABELLED - 1

_BOX = ("box", pa.list_(pa.float64()))

LABELS = pa.schema(
    [
        ("source", pa.string()),
        ("version", pa.string()),
        ("content_hash", pa.int64()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("labels", pa.list_(pa.string())),
        (
            "objects",
            pa.list_(pa.struct([("label", pa.string()), ("id", pa.int32()), _BOX, ("flags", pa.list_(pa.string()))])),
        ),
        ("mask", pa.binary()),
    ]
)

ANNOTATIONS = pa.schema(
    [
        *(tables.FRAMES.field(name) for name in ("frame_id", "source", "time", "shot_start", "shot_end")),
        ("labels", pa.list_(pa.string())),
        ("found", pa.list_(pa.struct([("label", pa.string()), ("score", pa.float32()), _BOX]))),
    ]
)


class Instance(NamedTuple):
    id: int
    box: tuple[float, ...]  # x, y, width and height, in the mask's pixels
    flags: tuple[str, ...]


class Labels(NamedTuple):
    mask: np.ndarray  # uint16 class ids
    objects: list[Instance]

    def row(self, names: dict[int, str]) -> dict[str, Any]:
        present = {*np.unique(self.mask).tolist(), *(each.id for each in self.objects)} - {UNLABELLED}
        objects = [
            {"label": names[i], "id": i, "box": list(box), "flags": list(flags)} for i, box, flags in self.objects
        ]
        mask = cv2.imencode(".png", self.mask, (cv2.IMWRITE_PNG_COMPRESSION, 6))[1].tobytes()
        return {"labels": sorted(names[i] for i in present), "objects": objects, "mask": mask}

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Labels":
        return cls(cv2.imdecode(np.frombuffer(row["mask"], np.uint8), cv2.IMREAD_UNCHANGED), objects_of(row))


def objects_of(row: dict[str, Any]) -> list[Instance]:
    return [Instance(each["id"], tuple(each["box"]), tuple(each["flags"])) for each in row["objects"]]


def class_positions(classes: dict[str, int]) -> np.ndarray:
    """From class id to its position among the ids, and -1 for unlabelled."""
    positions = np.full(UNLABELLED + 1, -1, np.int32)
    positions[sorted(classes.values())] = range(len(classes))
    return positions


def labelled_images(folder: Folder, state: State) -> pa.Table:
    file = state.newest("labels")
    return tables.read(folder, file) if file else LABELS.empty_table()


def annotated_frames(folder: Folder, state: State, place: str = "annotations") -> Iterator[pa.Table]:
    return (tables.read(folder, file) for file in state.of_kind(place))


def labels_recipe(state: State, features: Features) -> str:
    """Names what follows from the labels under a feature set."""
    return "-".join(
        [*(file.recipe for file in state.of_kind("labels")), str(len(state.classes)), features.weights or features.set]
    )


def current_detector(state: State, features: Features) -> File | None:
    """None unless it was trained on the present labels, with these features."""
    file = state.newest("detector")
    return file if file and file.recipe == labels_recipe(state, features) else None
