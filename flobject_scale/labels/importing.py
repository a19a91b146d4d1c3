"""Importing labels."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import Blocks, as_unicode
from flobject_scale.ingest.extract import extract_inputs
from flobject_scale.ingest.identity.linking import Replace
from flobject_scale.ingest.listing.inputs import Input, list_inputs
from flobject_scale.labels.formats.classes import Classes
from flobject_scale.labels.formats.placing import Canvas, place
from flobject_scale.labels.formats.records import Annotation, Complain
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.labels.kinds import scarcities
from flobject_scale.labels.label_rows import commit_labels, frames_of
from flobject_scale.media.images import upright_size
from flobject_scale.progress import Progress
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.entries import Name
from flobject_scale.store.label_tables import UNLABELLED, Labels, labelled_images

_MAX_NOTES = 20
_PLACING = ("width", "height", "crop")


@dataclass
class Imported:
    images: int = 0
    objects: int = 0
    changed: int = 0  # images whose labels are new or different
    skipped: list[str] = field(default_factory=list)  # one line for each bad record
    notes: list[str] = field(default_factory=list)  # such as the classes with too few examples

    def complain(self, progress: Progress, line: str) -> None:
        """Record a skipped record, and print the first few."""
        self.skipped.append(line)
        if len(self.skipped) < _MAX_NOTES:
            progress.warn(f"skipped {line}")
        elif len(self.skipped) == _MAX_NOTES:
            progress.warn(f"skipped {line}; --json lists any others")


@timed("labels")
def import_labels(work: Work, given: AnnotatedSet, replace: Replace) -> Imported:
    """Add a set's annotated images to the store, and give them its labels in place of any that they had.

    A bad record is skipped, and listed in the result. Extraction calls `replace` for files that have changed.
    """
    imported = Imported()
    complain = partial(imported.complain, work.progress)
    listing = list_inputs([given.images], work.settings.source, store=work.folder.uri).inputs
    removed = {row.name for row in work.catalogue.troubles.rows() if row.banned}
    images = [uri for uri, source in listing.items() if source.kind == "image" and uri not in removed]
    annotations, classes = given.read(images, work.state.classes, work.settings.source, complain)
    if not annotations:
        raise FlobjectError(
            f"no annotation in {given.annotations} belongs to an image in {given.images}; check both paths"
        )
    extract_inputs(work, [listing[uri] for uri in annotations], replace)
    names = work.catalogue.names.get_many(map(as_unicode, annotations))
    uris = _stored_images(annotations, names, complain)

    rows = {row["source_id"]: _renamed(row, classes) for row in labelled_images(work.catalogue).to_pylist()}
    lost = Counter[str]()  # for each class, the images that had it and no longer do
    for row in _new_rows(work, uris, listing, annotations, classes, complain):
        old_row = rows.get(row["source_id"], {})
        rows[row["source_id"]] = row
        imported.images += 1
        imported.objects += len(row["objects"])
        old_under_new_name = old_row | {"source": row["source"]}  # another name alone is no change
        if old_under_new_name != row:
            imported.changed += 1
        lost.update(set(old_row.get("labels", ())) - set(row["labels"]))
    if not imported.images:
        reason = imported.skipped[-1] if imported.skipped else "see `flobject status`"
        raise FlobjectError(f"no annotation was usable; {reason}")
    if not any(row["labels"] for row in rows.values()):
        raise FlobjectError(f"nothing in {given.annotations} has a class; check the annotations and --classes")

    if imported.changed or classes.ids != work.state.classes:
        with work.writer.transaction():
            commit_labels(work, list(rows.values()), classes=classes.ids)
            outdated = work.state.of_kind("annotations")
            if classes.renamed and outdated:
                work.commit(drop=outdated)
                imported.notes.append("the corpus was annotated with the old names; run `flobject annotate` again")

    if not given.classes and any(annotation.class_mask for annotation in annotations.values()):
        imported.notes.append(
            "the masks' classes have their values for names; import again with --classes to name them"
        )
    imported.notes += (f"{name} is gone from {n:,} images, as new labels replace old ones" for name, n in lost.items())
    imported.notes += scarcities(list(rows.values()), classes.ids, work.settings.features)
    for note in imported.notes[:_MAX_NOTES]:
        work.progress.note(note)
    return imported


def _stored_images(
    annotations: Mapping[str, Annotation], names: Mapping[str, Name], complain: Complain
) -> dict[str, str]:
    """Return the path of each annotated image that was extracted, by source id. Of copies, the first is taken."""
    uris: dict[str, str] = {}
    for uri, annotation in annotations.items():
        name = names.get(uri)
        if name is None or not name.frames or name.refused:
            continue
        if name.kind == "video":
            complain(f"{annotation.origin}: {uri} is an animation or a video, not an image")
        elif name.source_id in uris:
            complain(f"{annotation.origin}: {uri} is a copy of {uris[name.source_id]}, which has its own annotation")
        else:
            uris[name.source_id] = uri
    return uris


def _new_rows(
    work: Work,
    uris: Mapping[str, str],
    listing: Mapping[str, Input],
    annotations: Mapping[str, Annotation],
    classes: Classes,
    complain: Complain,
) -> Iterator[dict[str, Any]]:
    """Draw each image's annotation on its stored picture, and yield its row for the labels table.

    `uris` has the images' paths by source id. `listing` and `annotations` go by those paths.
    """
    with work.progress.task("labels", len(annotations), "images") as advance:
        for frame in frames_of(work.catalogue, work.catalogue.sources.get_many(uris).values(), _PLACING):
            uri = uris[frame["source_id"]]
            try:
                width, height, orientation = upright_size(Blocks(listing[uri].file, work.settings.source).open())
                canvas = Canvas(width, height, orientation, frame.pop("crop"), (frame["height"], frame["width"]))
                labels = place(annotations[uri], canvas, classes, complain)
            except (BadInputError, UnavailableError) as error:
                complain(f"{annotations[uri].origin}: {error}")
            else:
                yield frame | {"source": uri} | labels.row(classes.names_by_id())
            advance(1)


def _renamed(row: dict[str, Any], classes: Classes) -> dict[str, Any]:
    """Apply `classes.renamed` to a stored row: classes that had only numbers are named, merged or dropped."""
    if not classes.renamed:
        return row
    new_ids = np.arange(UNLABELLED + 1, dtype=np.uint16)  # by old id
    for old_id, name in classes.renamed.items():
        new_ids[old_id] = UNLABELLED if name is None else classes.ids.get(name, UNLABELLED)
    mask, objects = Labels.of(row)
    kept = [instance for instance in objects if new_ids[instance.id] != UNLABELLED]
    renumbered = [instance._replace(id=int(new_ids[instance.id])) for instance in kept]
    return row | Labels(new_ids[mask], renumbered).row(classes.names_by_id())
