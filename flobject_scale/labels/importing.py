"""Importing labels."""

from dataclasses import dataclass, field
from functools import partial

from flobject_scale.cluster.work import Work, timed
from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import open_cached
from flobject_scale.ingest.extract import extract_inputs
from flobject_scale.ingest.inputs import list_inputs
from flobject_scale.labels.formats.placing import Canvas, place
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.labels.label_rows import commit_labels, frames_of
from flobject_scale.media.images import upright_size
from flobject_scale.progress import Progress
from flobject_scale.store.label_tables import labelled_images

_MAX_NOTES = 20


@dataclass
class Imported:
    images: int = 0
    objects: int = 0
    changed: int = 0  # images whose labels are new or different
    skipped: list[str] = field(default_factory=list)  # one line for each bad record

    def complain(self, progress: Progress, line: str) -> None:
        self.skipped.append(line)
        if len(self.skipped) <= _MAX_NOTES:
            progress.note(f"skipped {line}" + "; --json lists any others" * (len(self.skipped) == _MAX_NOTES))


@timed("labels")
def import_labels(work: Work, given: AnnotatedSet) -> Imported:
    """An image's new labels replace its old ones."""
    result, access = Imported(), work.settings.source
    complain, classes = partial(result.complain, work.progress), given.classes_from(work.state.classes, access)
    listing = list_inputs([given.images], access, store=work.folder.uri).inputs
    images = [uri for uri, source in listing.items() if source.kind == "image" and uri not in work.state.removed]
    annotations = given.by_image(images, access, complain)
    if not annotations:
        raise FlobjectError(
            f"no annotation in {given.annotations} belongs to an image in {given.images}; check both paths"
        )
    extract_inputs(work, [listing[uri] for uri in annotations])

    rows = {row["source"]: row for row in labelled_images(work.folder, work.state).to_pylist()}
    with work.progress.task("labels", len(annotations), "images") as advance:
        for frame in frames_of(work, list(annotations)):
            source, annotation = frame["source"], annotations[frame["source"]]
            try:
                size = upright_size(open_cached(listing[source].file, access))
                labels = place(
                    annotation, Canvas(*size, frame.pop("crop"), (frame["height"], frame["width"])), classes, complain
                )
            except (BadInputError, UnavailableError) as error:
                complain(f"{annotation.origin}: {error}")
            else:
                row = frame | labels.row({number: name for name, number in classes.ids.items()})
                result.images, result.objects = result.images + 1, result.objects + len(labels.objects)
                result.changed += rows.get(source) != row
                rows[source] = row
            advance(1)
    if not result.images:
        raise FlobjectError(
            f"no annotation was usable; {result.skipped[-1] if result.skipped else 'see `flobject status`'}"
        )
    if not any(row["labels"] for row in rows.values()):
        raise FlobjectError(f"nothing in {given.annotations} has a class; check the annotations and --classes")
    if result.changed or classes.ids != work.state.classes:
        commit_labels(work, list(rows.values()), classes=classes.ids)
    return result
