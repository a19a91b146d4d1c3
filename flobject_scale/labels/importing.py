"""Importing labels."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import Blocks
from flobject_scale.ingest.extract import extract_inputs
from flobject_scale.ingest.identity.linking import Replace
from flobject_scale.ingest.listing.inputs import list_inputs
from flobject_scale.labels.formats.classes import Classes
from flobject_scale.labels.formats.placing import Canvas, place
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.labels.kinds import scarcities
from flobject_scale.labels.label_rows import commit_labels, frames_of
from flobject_scale.media.images import upright_size
from flobject_scale.progress import Progress
from flobject_scale.stages.work import Work, timed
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
            progress.note(f"skipped {line}")
        elif len(self.skipped) == _MAX_NOTES:
            progress.note(f"skipped {line}; --json lists any others")


@timed("labels")
def import_labels(work: Work, given: AnnotatedSet, replace: Replace) -> Imported:
    """Add annotated images, and replace their labels."""
    result = Imported()
    access = work.settings.source
    complain = partial(result.complain, work.progress)
    listing = list_inputs([given.images], access, store=work.folder.uri).inputs
    removed = {row.name for row in work.catalogue.troubles.rows() if row.banned}
    images = [uri for uri, source in listing.items() if source.kind == "image" and uri not in removed]
    annotations, classes = given.read(images, work.state.classes, access, complain)
    if not annotations:
        raise FlobjectError(
            f"no annotation in {given.annotations} belongs to an image in {given.images}; check both paths"
        )
    names, _ = extract_inputs(work, [listing[uri] for uri in annotations], replace)
    uris: dict[str, str] = {}  # by source id
    for uri in annotations:
        if uri not in names or not names[uri].frames or names[uri].refused:
            continue
        if names[uri].kind == "video":
            complain(f"{annotations[uri].origin}: {uri} is an animation or a video, not an image")
        elif (first := uris.setdefault(names[uri].source_id, uri)) != uri:
            complain(f"{annotations[uri].origin}: {uri} is a copy of {first}, which has its own annotation")

    rows = {row["source_id"]: _renamed(row, classes) for row in labelled_images(work.catalogue).to_pylist()}
    lost = Counter[str]()  # for each class, the images that had it and no longer do
    with work.progress.task("labels", len(annotations), "images") as advance:
        for frame in frames_of(work.catalogue, work.catalogue.sources.get_many(uris).values(), _PLACING):
            source = uris[frame["source_id"]]
            annotation = annotations[source]
            try:
                size = upright_size(Blocks(listing[source].file, access).open())
                canvas = Canvas(*size, frame.pop("crop"), (frame["height"], frame["width"]))
                labels = place(annotation, canvas, classes, complain)
            except (BadInputError, UnavailableError) as error:
                complain(f"{annotation.origin}: {error}")
            else:
                row = frame | {"source": source} | labels.row({number: name for name, number in classes.ids.items()})
                result.images += 1
                result.objects += len(labels.objects)
                old_row = rows.get(frame["source_id"], {})
                if old_row | {"source": source} != row:  # another name alone is no change
                    result.changed += 1
                lost.update({*old_row.get("labels", ())} - {*row["labels"]})
                rows[frame["source_id"]] = row
            advance(1)
    if not result.images:
        raise FlobjectError(
            f"no annotation was usable; {result.skipped[-1] if result.skipped else 'see `flobject status`'}"
        )
    if not any(row["labels"] for row in rows.values()):
        raise FlobjectError(f"nothing in {given.annotations} has a class; check the annotations and --classes")
    if result.changed or classes.ids != work.state.classes:
        with work.writer.transaction():
            commit_labels(work, list(rows.values()), classes=classes.ids)
            if classes.renamed and (outdated := work.state.of_kind("annotations")):
                work.commit(drop=outdated)
                result.notes.append("the corpus was annotated with the old names; run `flobject annotate` again")
    if not given.classes and any(annotation.class_mask for annotation in annotations.values()):
        result.notes.append("the masks' classes have their values for names; import again with --classes to name them")
    result.notes += (f"{name} is gone from {n:,} images, as new labels replace old ones" for name, n in lost.items())
    result.notes += scarcities(list(rows.values()), classes.ids, work.settings.features)
    for note in result.notes[:_MAX_NOTES]:
        work.progress.note(note)
    return result


def _renamed(row: dict[str, Any], classes: Classes) -> dict[str, Any]:
    """Return a stored row in which classes that had only numbers have their names, and are merged or dropped."""
    if not classes.renamed:
        return row
    mask, objects = Labels.of(row)
    new_ids = np.arange(UNLABELLED + 1, dtype=np.uint16)
    new_ids[list(classes.renamed)] = [classes.ids.get(name or "", UNLABELLED) for name in classes.renamed.values()]
    objects = [
        instance._replace(id=int(new_ids[instance.id])) for instance in objects if new_ids[instance.id] != UNLABELLED
    ]
    return row | Labels(new_ids[mask], objects).row({number: name for name, number in classes.ids.items()})
