"""The labels table, and keeping it true to its images."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.labels.formats.placing import reframed
from flobject_scale.labels.recipes import LabelsRecipe
from flobject_scale.settings import Features
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.detector_files import images_learnt_from
from flobject_scale.store.entries import Source, source_id_of
from flobject_scale.store.folder import File
from flobject_scale.store.label_tables import LABELS, Labels, labelled_images
from flobject_scale.store.log import State


def commit_labels(work: Work, rows: list[dict[str, Any]], **parts: Any) -> None:
    """Replace the labels table with these rows. `parts` are further fields of the commit, such as `classes`.

    The file's recipe is a digest of the rows without their sources' names and ids, so a move retrains nothing.
    """
    table = pa.Table.from_pylist(sorted(rows, key=lambda row: (row["content_hash"], row["source"])), LABELS)
    recipe = hashlib.sha256(tables.encoded(table.drop_columns(["source_id", "source"]))).hexdigest()[:16]
    counts = {"rows": len(rows)}
    new = [work.outbox.put("labels", "parquet", tables.encoded(table), recipe=recipe, counts=counts)] if rows else []
    work.commit(new, work.state.of_kind("labels"), **parts)


def current_detector(state: State, features: Features) -> File | None:
    """Return the file that lists the detectors of the present labels. Each feature set keeps its own."""
    recipe = LabelsRecipe.of(state, features)
    for file in state.of_kind("detector"):
        if file.recipe == recipe.key and all(path in state.files for path in file.inputs):
            return file
    return None


def is_trained(catalogue: Catalogue, features: Features) -> bool:
    """Tell whether there are detectors for the present labels, which have seen every image that can be read."""
    detector_list = current_detector(catalogue.state, features)
    if detector_list is None:
        return False
    images_seen = images_learnt_from(detector_list, features)
    images_labelled = catalogue.state.of_kind("labels")[0].counts["rows"]
    # The first test saves reading the labels.
    return images_seen >= images_labelled or images_seen >= len(readable_labels(catalogue))


def readable_labels(catalogue: Catalogue) -> pa.Table:
    """Return the labels of the images whose frames the store has at present."""
    readable = pa.array([source.source_id for source in labelled_sources(catalogue) if source.frames], pa.string())
    return labelled_images(catalogue).filter(pc.field("source_id").isin(readable))


def labelled_sources(catalogue: Catalogue) -> list[Source]:
    return list(catalogue.sources.get_many(labelled_images(catalogue)["source_id"].to_pylist()).values())


def forget_labels(work: Work, sources: Collection[Source]) -> None:
    """Delete the labels of sources that are being removed."""
    table = labelled_images(work.catalogue)
    is_going = pc.is_in(table["source_id"], pa.array([source.source_id for source in sources], pa.string()))
    if pc.any(is_going).as_py():
        commit_labels(work, table.filter(pc.invert(is_going)).to_pylist())
        work.commit(drop=work.state.of_kind("detector"))  # any class may have learnt from them


def hand_on_labels(work: Work, successors: Mapping[str, Source], lost: Collection[Source]) -> None:
    """Copy each labelled image's labels to its file's new version, if that is the same picture.

    `successors` has the new versions, by the old ones' ids. `lost` are old versions that leave the store: the user is
    told of each whose labels cannot be copied.
    """
    table = labelled_images(work.catalogue)
    predecessors = work.catalogue.sources.get_many(successors.keys() & table["source_id"].to_pylist())
    if not predecessors:
        return
    old_and_new = [*predecessors.values(), *(successors[source_id] for source_id in predecessors)]
    frames: dict[str, dict[str, Any]] = {  # with a digest for each picture, which takes less memory
        frame["source_id"]: frame | {"image": hashlib.sha256(frame["image"]).digest()}
        for frame in frames_of(work.catalogue, old_and_new, ["image", "width", "height", "crop"])
    }
    rows = {row["source_id"]: row for row in table.to_pylist()}
    lost_ids = {source.source_id for source in lost}
    for source_id, source in predecessors.items():
        successor = successors[source_id]
        old = frames.get(source_id)
        new = frames.get(successor.source_id)
        is_same_content = source.content == successor.content
        if old and new and (is_same_content or old["image"] == new["image"]):
            rows.setdefault(new["source_id"], _moved_row(rows[source_id], old, new, work.state.classes))
        elif source_id in lost_ids:
            work.progress.note(f"{source.source} is now another picture and has lost its labels; import them again")
    if len(rows) > len(table):
        commit_labels(work, list(rows.values()))


def _moved_row(
    row: dict[str, Any], old: dict[str, Any], new: dict[str, Any], classes: Mapping[str, int]
) -> dict[str, Any]:
    """Return a row of labels for the `new` frame of an image, from the row for its `old` frame."""
    row = row | {name: new[name] for name in ("source_id", "content_hash", "width", "height")}
    if old["image"] == new["image"]:
        return row
    # It was extracted again, and may be cropped or scaled differently.
    labels = reframed(Labels.of(row), old["crop"], new["crop"], (new["height"], new["width"]))
    return row | labels.row({class_id: name for name, class_id in classes.items()})


def frames_of(catalogue: Catalogue, images: Collection[Source], more: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each image's `source_id` and `content_hash`, and more columns of its frame."""
    for _, table in catalogue.rows_of(images, ["content_hash", *more]):
        for row in table.drop_columns("row").to_pylist():
            yield {"source_id": source_id_of(row.pop("frame_id"))} | row
