"""The answers of `parse`, `detect` and `labels`, in an image's own pixels and a store's own names."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import pyarrow.compute as pc

from flobject_scale.errors import FlobjectError, UsageError
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.media.framing import Framing, Query, framed, read_picture
from flobject_scale.names import CONTEXTS
from flobject_scale.search.searcher import Hit
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.label_tables import UNLABELLED, annotated_labels, known_classes, labelled_images, shots_with
from flobject_scale.store.object_tables import group_names


@dataclass(frozen=True)
class Parse:
    """A class for each pixel of an image, at its upright size.

    Attributes:
        classes: uint16 class ids, and 65535 for none of them. Black bars have that, with a confidence of 0.
        confidence: float32; the chosen class's share of the votes.
        names: of the store's classes, by id.
        voters: the labelled images that counted most; each one's score is its share of the votes.
    """

    classes: np.ndarray
    confidence: np.ndarray
    names: dict[int, str]
    voters: list[Hit]

    def shares(self) -> dict[str, float]:
        """Return each class's share of the picture's pixels, largest first. The remainder is of no class."""
        counts = np.bincount(self.classes[self.confidence > 0])
        present = np.flatnonzero(counts[:UNLABELLED]).tolist()
        largest_first = sorted(present, key=lambda class_id: -counts[class_id])
        return {self.names[class_id]: round(float(counts[class_id] / counts.sum()), 4) for class_id in largest_first}


@dataclass(frozen=True)
class Detected:
    label: str
    score: float  # from 0 to 1
    box: tuple[float, ...]  # x, y, width and height, in the image's pixels


def parse(
    labelled: LabelledImages,
    picture: np.ndarray,
    framing: Framing,
    without: Collection[str] = (),
    *,
    aligned: bool = True,
) -> Parse:
    """Label a working picture's pixels, and map them back onto its image. The sources in `without` do not vote."""
    from flobject_scale.labels.parsing import label_pixels

    classes, confidence, voters = label_pixels(labelled, picture, without, aligned=aligned)
    restored = framing.restore(classes, UNLABELLED, cv2.INTER_NEAREST_EXACT)
    return Parse(restored, framing.restore(confidence, 0, cv2.INTER_LINEAR), labelled.names, voters)


def detect(
    labelled: LabelledImages,
    picture: np.ndarray,
    framing: Framing,
    context: str | None = None,
    without: Collection[str] = (),
    *,
    prune: bool = False,
) -> tuple[list[Detected], float]:
    """Detect objects in a working picture, and map their boxes back onto its image.

    Return them best first, with the share of the candidate boxes that were scored, which `prune` makes less than 1.
    The labelled sources in `without` are not used as context.
    """
    if context not in (*CONTEXTS, None):
        raise UsageError(f"there is no context {context!r}; choose from {', '.join(CONTEXTS)}")
    detections, scored_share = labelled.detect(picture, context, without, prune=prune)
    names = [labelled.names[class_id] for class_id in labelled.trained.classes]
    detected = [
        Detected(names[position], score, framing.restore_box(box, picture.shape)) for position, score, box in detections
    ]
    return detected, scored_share


@dataclass(frozen=True)
class ClassCount:
    label: str
    id: int | None  # none for a name that only a group of discovered objects has
    images: int  # labelled images that have it
    objects: int
    shots: int  # in which `annotate` or `discover` found it


def class_counts(catalogue: Catalogue) -> list[ClassCount]:
    """Return how common each class is among labels and results, with the most labelled first."""
    table = labelled_images(catalogue)
    images = Counter(pc.list_flatten(table["labels"]).to_pylist())
    objects = Counter(pc.struct_field(pc.list_flatten(table["objects"]), "label").to_pylist())
    is_labelled = pc.field("source_id").isin(table["source_id"].combine_chunks())
    annotated = annotated_labels(catalogue).filter(~is_labelled)  # labels overrule earlier results
    once_a_shot = annotated.group_by(["source_id", "shot_start", "label"]).aggregate([])
    shots = Counter(once_a_shot["label"].to_pylist())
    ids = dict.fromkeys(group_names(catalogue).values()) | catalogue.state.classes  # a group's name has no id
    counts = [ClassCount(name, class_id, images[name], objects[name], shots[name]) for name, class_id in ids.items()]
    return sorted(counts, key=lambda count: (-count.images, count.label))


def places_with(catalogue: Catalogue, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the labelled images and annotated shots that have all of the classes, in order of source and time.

    Each one's `by` lists where its labels came from: "import", "parse", "detect" or "discover".
    """
    shots = shots_with(catalogue, labels).to_pylist()
    names = catalogue.current_names(shot["source_id"] for shot in shots)
    places = [
        {
            "source": names[shot["source_id"]],
            "time": shot["time"],
            "start": shot["shot_start"],
            "end": shot["shot_end"],
            "by": sorted(shot["by"]),
        }
        for shot in shots
    ]
    return sorted(places, key=lambda place: (place["source"], place["start"] or 0))


def parse_image(labelled: LabelledImages, image: Query) -> Parse:
    """Read an image, and label each of its pixels."""
    picture, framing = framed(read_picture(image, labelled.settings), labelled.settings)
    return parse(labelled, picture, framing)


def detect_image(
    labelled: LabelledImages, image: Query, context: str | None, labels: Sequence[str], min_score: float
) -> list[Detected]:
    """Read an image, and return its detections of `labels`, or of any class if there are none."""
    wanted = known_classes(labelled.state, labels) or labelled.state.classes
    if labels:
        trained = {labelled.names[class_id] for class_id in labelled.trained.classes}
        if untrained := set(wanted) - trained:
            raise FlobjectError(f"{min(untrained)} has no detector, for lack of clear boxes; import more of them")
    picture, framing = framed(read_picture(image, labelled.settings), labelled.settings)
    detections, _ = detect(labelled, picture, framing, context)
    return [detection for detection in detections if detection.label in wanted and detection.score >= min_score]
