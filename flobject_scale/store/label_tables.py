"""Labelled images, and what `annotate` found in the corpus."""

import threading
import unicodedata
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.legacy.rows import with_source_ids
from flobject_scale.store.log import State
from flobject_scale.store.object_tables import group_names, objects_in

UNLABELLED = 2**16 - 1
MAX_CLASS_ID = UNLABELLED - 1

HOW_TO_LABEL = "add some with `flobject import-labels`, or search by words with `--text`"

_CACHED_BYTES = 2**26
_PLACE = ("source_id", "time", "shot_start", "shot_end")
_BOX = ("box", pa.list_(pa.float64()))

LABELS = pa.schema(
    [
        ("source_id", pa.string()),
        ("source", pa.string()),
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


def normal_name(name: str) -> str:
    """Return a class's name in the one spelling that the store uses."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def labelled_images(catalogue: Catalogue) -> pa.Table:
    if not (file := catalogue.state.newest("labels")):
        return LABELS.empty_table()
    return with_source_ids(tables.read(catalogue.folder, file)).select(LABELS.names)


def known_classes(state: State, labels: Sequence[str], others: Collection[str] = ()) -> set[str]:
    wanted = {normal_name(label) for label in labels}
    for unknown in wanted - {*state.classes, *others}:
        if not (state.classes or others):
            raise UsageError(f"this store has no labels; {HOW_TO_LABEL}")
        raise UsageError(f"this store has no class {unknown!r}; `flobject labels` lists its classes")
    return wanted


def annotated_labels(catalogue: Catalogue) -> pa.Table:
    """Return a row for each label of each annotated frame, and for each discovered object of a named group."""
    columns = ["frame_id", *_PLACE[1:], "labels"]
    files = catalogue.state.of_kind("annotations")
    parts = [_made_by(tables.read(catalogue.folder, file, columns), file.path.split("/")[1]) for file in files]
    parts += (_made_by(table, "discover") for table in _named_objects(catalogue, columns[:-1]))
    table = pa.concat_tables(
        [_made_by(ANNOTATIONS.empty_table().select(columns), ""), *parts],
        promote_options="permissive",
    )
    return _by_label(table.append_column("source_id", tables.source_ids(table)))


def shots_with(catalogue: Catalogue, labels: Sequence[str]) -> pa.Table:
    """Return the labelled images and annotated shots with all of the classes. Imported labels overrule guesses."""
    return _shots_with(catalogue, frozenset(known_classes(catalogue.state, labels, group_names(catalogue).values())))


def _named_objects(catalogue: Catalogue, columns: list[str]) -> Iterator[pa.Table]:
    names = group_names(catalogue)
    for table in objects_in(catalogue, columns, LIKELY_SCORE) if names else ():
        places = pc.index_in(table["group"], pa.array(names, pa.int32()))
        labels = pa.array([name] for name in names.values()).take(places)
        yield table.select(columns).append_column("labels", labels).filter(places.is_valid())


def _made_by(table: pa.Table, task: str) -> pa.Table:
    return table.append_column("by", pa.repeat(task, len(table)))


def _versions(catalogue: Catalogue, wanted: frozenset[str]) -> Hashable:
    return wanted, tuple(
        file.sha256 for kind in ("labels", "annotations", "objects", "groups") for file in catalogue.state.of_kind(kind)
    )


@cached(LRUCache(_CACHED_BYTES, getsizeof=lambda table: table.nbytes + 1000), _versions, threading.Lock())
def _shots_with(catalogue: Catalogue, wanted: frozenset[str]) -> pa.Table:
    known, guessed = labelled_images(catalogue), annotated_labels(catalogue)
    guessed = guessed.filter(pc.invert(pc.is_in(guessed["source_id"], known["source_id"])))
    places = pa.concat_tables([guessed, _by_label(_made_by(known, "import"))], promote_options="default")
    places = places.filter(pc.is_in(places["label"], pa.array(wanted, pa.string())))
    shots = places.group_by(["source_id", "shot_start", "shot_end"])
    shots = shots.aggregate([("label", "count_distinct"), ("time", "min"), ("by", "distinct")])
    shots = shots.rename_columns({"time_min": "time", "by_distinct": "by"})
    return shots.filter(pc.equal(shots["label_count_distinct"], len(wanted))).select([*_PLACE, "by"])


def _by_label(table: pa.Table) -> pa.Table:
    labels = table["labels"].combine_chunks()
    places = table.select([name for name in (*_PLACE, "by") if name in table.column_names])
    return places.take(labels.value_parent_indices()).append_column("label", labels.flatten())
