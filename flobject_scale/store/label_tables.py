"""Labelled images, and what `annotate` found in the corpus."""

import threading
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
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
from flobject_scale.store.object_tables import group_names, hidden_groups, label_of, objects_in, stored_groups

UNLABELLED = 2**16 - 1
MAX_CLASS_ID = UNLABELLED - 1

HOW_TO_LABEL = "add some with `flobject import-labels`, or search by words with `--text`"

_CACHED_BYTES = 2**26
_TIMES = ("time", "shot_start", "shot_end")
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
    """One labelled object in an image. `id` is its class's."""

    id: int
    box: tuple[float, ...]  # x, y, width and height, in the mask's pixels
    flags: tuple[str, ...]


class Labels(NamedTuple):
    """The labels of one image."""

    mask: np.ndarray  # (height, width) uint16 class ids
    objects: list[Instance]

    def row(self, names: dict[int, str]) -> dict[str, Any]:
        """Return the columns `labels`, `objects` and `mask` of the labels table. `names` has each class's, by id."""
        class_ids = {*np.unique(self.mask).tolist(), *(instance.id for instance in self.objects)} - {UNLABELLED}
        objects = [
            {"label": names[class_id], "id": class_id, "box": list(box), "flags": list(flags)}
            for class_id, box, flags in self.objects
        ]
        _, png = cv2.imencode(".png", self.mask, (cv2.IMWRITE_PNG_COMPRESSION, 6))
        return {"labels": sorted(names[class_id] for class_id in class_ids), "objects": objects, "mask": png.tobytes()}

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Labels":
        """Decode a row of the labels table."""
        return cls(cv2.imdecode(np.frombuffer(row["mask"], np.uint8), cv2.IMREAD_UNCHANGED), objects_of(row))


def objects_of(row: dict[str, Any]) -> list[Instance]:
    """Return the objects in a row of the labels table."""
    return [Instance(item["id"], tuple(item["box"]), tuple(item["flags"])) for item in row["objects"]]


def class_positions(classes: dict[str, int]) -> np.ndarray:
    """Return a lookup table from a class id to its position among the sorted ids. Any other value gives -1."""
    positions = np.full(UNLABELLED + 1, -1, np.int32)
    positions[sorted(classes.values())] = range(len(classes))
    return positions


def normal_name(name: str) -> str:
    """Return a class's name in the one spelling that the store uses."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def is_in_wanted_group(catalogue: Catalogue, labels: Sequence[str]) -> pc.Expression:
    """Return the condition that a row's `group` is not hidden and, if there are `labels`, is called by one of them."""
    if not labels:
        return ~pc.field("group").isin(pa.array(hidden_groups(catalogue), pa.int32()))
    rows = stored_groups(catalogue).select(["group", "name", "hidden"]).to_pylist()
    shown = {row["group"]: label_of(row) for row in rows if not row["hidden"]}
    wanted = set(map(normal_name, labels))
    if unknown := wanted - set(shown.values()):
        raise UsageError(f"no group is named {min(unknown)!r}; `flobject groups` lists them, and names them")
    return pc.field("group").isin(pa.array([group for group, label in shown.items() if label in wanted], pa.int32()))


def labelled_images(catalogue: Catalogue) -> pa.Table:
    """Return the table of imported labels, which has a row for each image and may be empty."""
    if not (file := catalogue.state.newest("labels")):
        return LABELS.empty_table()
    return with_source_ids(tables.read(catalogue.folder, file)).select(LABELS.names)


def known_classes(state: State, labels: Sequence[str], others: Collection[str] = ()) -> set[str]:
    """Return the labels in the store's spelling. Raises for one that is neither a class nor among `others`."""
    wanted = {normal_name(label) for label in labels}
    unknown = wanted - {*state.classes, *others}
    if not unknown:
        return wanted
    if not (state.classes or others):
        raise UsageError(f"this store has no labels; {HOW_TO_LABEL}")
    raise UsageError(f"this store has no class {min(unknown)!r}; `flobject labels` lists its classes")


def annotated_labels(catalogue: Catalogue) -> pa.Table:
    """Return a row for each label of each annotated frame, and for each object and track of a named group.

    It has `source_id`, the frame's times, `label`, and in `by` the task that gave the label.
    """
    columns = ["frame_id", *_TIMES, "labels"]
    parts = [_with_task(ANNOTATIONS.empty_table().select(columns), "")]
    for file in catalogue.state.of_kind("annotations"):
        task = file.path.split("/")[1]
        parts.append(_with_task(tables.read(catalogue.folder, file, columns), task))
    objects = objects_in(catalogue, ["frame_id", *_TIMES], LIKELY_SCORE)
    parts += (_with_task(table, "discover") for table in _named_members(catalogue, objects))
    parts += (_with_task(table, "track") for table in _named_members(catalogue, _tracks_by_part(catalogue)))
    table = pa.concat_tables(parts, promote_options="permissive")
    return _one_row_a_label(table.append_column("source_id", tables.source_ids(table)))


def shots_with(catalogue: Catalogue, labels: Sequence[str]) -> pa.Table:
    """Return the labelled images and annotated shots that have all of the labels: classes, or names of groups."""
    wanted = known_classes(catalogue.state, labels, group_names(catalogue).values())
    return _shots_with(catalogue, frozenset(wanted))


def _tracks_by_part(catalogue: Catalogue) -> Iterator[pa.Table]:
    """Yield tables with a row for each part of a shot that a likely track is in, with the `time` at which it enters."""
    columns = ["frame_id", "start", "parts"]
    for tracks in objects_in(catalogue, columns, LIKELY_SCORE, catalogue.state.of_kind("tracks")):
        parts = pa.Table.from_struct_array(pc.list_flatten(tracks["parts"]))
        rows = tracks.take(pc.list_parent_indices(tracks["parts"]))
        time = pc.max_element_wise(rows["start"], parts["shot_start"])
        bounds = {name: parts[name] for name in parts.column_names}
        yield pa.table({"frame_id": rows["frame_id"], "time": time, **bounds, "group": rows["group"]})


def _named_members(catalogue: Catalogue, members: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the rows of some tables of objects or tracks that are in a group which the user has named.

    Each table has `frame_id`, the times, and `labels`, which is a list of that one name.
    """
    names = group_names(catalogue)
    if not names:
        return
    group_ids = pa.array(names, pa.int32())
    labels = pa.array([name] for name in names.values())
    for table in members:
        positions = pc.index_in(table["group"], group_ids)
        labelled = table.select(["frame_id", *_TIMES]).append_column("labels", labels.take(positions))
        yield labelled.filter(positions.is_valid())


def _with_task(table: pa.Table, task: str) -> pa.Table:
    """Add the column `by`, which names the task that gave the labels."""
    return table.append_column("by", pa.repeat(task, len(table)))


def _cache_key(catalogue: Catalogue, wanted: frozenset[str]) -> Hashable:
    """Return the key under which `_shots_with` is cached: the labels, and the digest of each file that it reads."""
    kinds = ("labels", "annotations", "objects", "tracks", "groups")
    return wanted, tuple(file.sha256 for kind in kinds for file in catalogue.state.of_kind(kind))


@cached(LRUCache(_CACHED_BYTES, getsizeof=lambda table: table.nbytes + 1000), _cache_key, threading.Lock())
def _shots_with(catalogue: Catalogue, wanted: frozenset[str]) -> pa.Table:
    """Return a row for each shot or image that has all of the wanted labels.

    `time` is the earliest at which one is seen, and `by` lists where they came from, such as "import" or "discover".
    For an image that has imported labels, only those count.
    """
    imported = labelled_images(catalogue)
    guessed = annotated_labels(catalogue)
    guessed = guessed.filter(pc.invert(pc.is_in(guessed["source_id"], imported["source_id"])))
    labels = pa.concat_tables([guessed, _one_row_a_label(_with_task(imported, "import"))], promote_options="default")
    labels = labels.filter(pc.is_in(labels["label"], pa.array(wanted, pa.string())))
    shots = labels.group_by(["source_id", "shot_start", "shot_end"])
    shots = shots.aggregate([("label", "count_distinct"), ("time", "min"), ("by", "distinct")])
    shots = shots.rename_columns({"time_min": "time", "by_distinct": "by"})
    return shots.filter(pc.equal(shots["label_count_distinct"], len(wanted))).select(["source_id", *_TIMES, "by"])


def _one_row_a_label(table: pa.Table) -> pa.Table:
    """Explode the list column `labels` into rows with one `label` each, which keep the source, times and task."""
    labels = table["labels"].combine_chunks()
    kept = table.select([name for name in ("source_id", *_TIMES, "by") if name in table.column_names])
    return kept.take(labels.value_parent_indices()).append_column("label", labels.flatten())
