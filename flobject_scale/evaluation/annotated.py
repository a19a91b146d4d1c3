"""An annotated test set, with its truth in the images' own pixels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, MissingInputError
from flobject_scale.files.storage import Blocks
from flobject_scale.ingest.listing.inputs import list_inputs
from flobject_scale.labels.formats.placing import Canvas, place
from flobject_scale.labels.formats.sets import AnnotatedSet
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.media.extraction.rows import row_of
from flobject_scale.media.framing import Framing, framed, query_picture, read_picture
from flobject_scale.media.images import upright_size
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.store.label_tables import Labels
from flobject_scale.vision.picture import Box


class Case(NamedTuple):
    """A test image."""

    picture: np.ndarray
    framing: Framing
    truth: Labels
    twins: list[str]  # ids of sources in the store; they are never its neighbours


def cases(labelled: LabelledImages, given: AnnotatedSet, progress: Progress) -> Iterator[Case]:
    """Yield each usable image of an annotated set as a test case for a store's labels.

    An image that is itself labelled in the store is recognised by name or content hash, so that it cannot vote.
    """
    settings = labelled.settings
    for image, whole, truth, _ in annotated_pictures(given, labelled.state.classes, settings, progress):
        try:
            as_stored = row_of(query_picture(image, settings), Box(), None, None, settings.extract)
        except BadInputError as error:
            progress.warn(f"skipped {error}")
        else:
            picture, framing = framed(whole, settings)
            yield Case(picture, framing, truth, labelled.twins(image, as_stored["content_hash"]))


def annotated_pictures(
    given: AnnotatedSet, known: dict[str, int], settings: Settings, progress: Progress
) -> Iterator[tuple[str, np.ndarray, Labels, dict[int, str]]]:
    """Yield each usable image's name, picture and truth, with the names of the classes so far."""
    listing = list_inputs([given.images], settings.source).inputs

    def complain(line: str) -> None:
        progress.warn(f"skipped {line}")

    images = [uri for uri, source in listing.items() if source.kind == "image"]
    annotations, classes = given.read(images, known, settings.source, complain)
    usable = 0
    with progress.task("evaluate", len(annotations), "images") as advance:
        for image, annotation in annotations.items():
            try:
                whole = read_picture(image, settings)
                width, height, orientation = upright_size(Blocks(listing[image].file, settings.source).open())
                canvas = Canvas(width, height, orientation, Box(), (len(whole), whole.shape[1]))
                truth = place(annotation, canvas, classes, complain)
            except (BadInputError, MissingInputError) as error:
                complain(f"{annotation.origin}: {error}")
            else:
                usable += 1
                yield image, whole, truth, classes.names_by_id()
            advance(1)
    if not usable:
        raise FlobjectError(f"no annotation in {given.annotations} fits an image in {given.images}; check both paths")
