"""The answers of `parse`, `detect` and `labels`, in an image's own pixels and a store's own names."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import UsageError
from flobject_scale.labels.formats.classes import tidy
from flobject_scale.labels.labelled_images import LabelledImages
from flobject_scale.media.framing import Framing
from flobject_scale.names import CONTEXTS
from flobject_scale.search.searcher import Hit
from flobject_scale.store.folder import Folder
from flobject_scale.store.label_tables import ANNOTATIONS, annotated_frames, labelled_images
from flobject_scale.store.log import State

_PLACE = ("source", "time", "shot_start", "shot_end")


@dataclass(frozen=True)
class Parse:
    """At the image's upright size.

    Attributes:
        classes: uint16 class ids. On black bars they repeat the nearest pixel's, with a confidence of 0.
        confidence: float32; the chosen class's share of the votes.
        names: of the store's classes, by id.
        voters: the labelled images that counted most; each one's score is its share of the say.
    """

    classes: np.ndarray
    confidence: np.ndarray
    names: dict[int, str]
    voters: list[Hit]

    def shares(self) -> dict[str, float]:
        """Of the picture, by class, largest first."""
        counts = np.bincount(self.classes[self.confidence > 0])
        return {
            self.names[i]: round(float(counts[i] / counts.sum()), 4) for i in np.argsort(-counts).tolist() if counts[i]
        }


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
    from flobject_scale.labels.parsing import label_pixels

    classes, confidence, voters = label_pixels(labelled, picture, without, aligned=aligned)
    restored = framing.restore(classes, None, cv2.INTER_NEAREST_EXACT)
    return Parse(restored, framing.restore(confidence, 0, cv2.INTER_LINEAR), labelled.names, voters)


def detect(
    labelled: LabelledImages,
    picture: np.ndarray,
    framing: Framing,
    context: str,
    without: Collection[str] = (),
    *,
    prune: bool = True,
) -> tuple[list[Detected], float]:
    """Best first; and the share of the candidate boxes that were scored."""
    if context not in CONTEXTS:
        raise UsageError(f"there is no context {context!r}; choose from {', '.join(CONTEXTS)}")
    found, share = labelled.detect(picture, context, without, prune=prune)
    names = [labelled.names[class_id] for class_id in labelled.appearance.classes.tolist()]
    return [Detected(names[k], score, framing.restore_box(box, picture.shape)) for k, score, box in found], share


@dataclass(frozen=True)
class ClassCount:
    label: str
    id: int
    images: int  # labelled images that have it
    objects: int
    shots: int  # in which `annotate` found it


def class_counts(folder: Folder, state: State) -> list[ClassCount]:
    table = labelled_images(folder, state)
    images = Counter(pc.list_flatten(table["labels"]).to_pylist())
    objects = Counter(pc.struct_field(pc.list_flatten(table["objects"]), "label").to_pylist())
    shots = Counter(
        _long(_annotated(folder, state))
        .select(["source", "shot_start", "label"])
        .group_by(["source", "shot_start", "label"])
        .aggregate([])["label"]
        .to_pylist()
    )
    counts = [ClassCount(name, i, images[name], objects[name], shots[name]) for name, i in state.classes.items()]
    return sorted(counts, key=lambda count: (-count.images, count.label))


def known_classes(state: State, labels: Sequence[str]) -> set[str]:
    wanted = {tidy(label) for label in labels}
    for unknown in wanted - state.classes.keys():
        raise UsageError(f"this store has no class {unknown!r}; `flobject labels` lists its classes")
    return wanted


def shots_with(folder: Folder, state: State, labels: Sequence[str]) -> pa.Table:
    """The labelled images, and the annotated shots, that have all of the classes. Imported labels overrule guesses."""
    wanted = known_classes(state, labels)
    known, guessed = labelled_images(folder, state), _annotated(folder, state)
    guessed = guessed.filter(pc.invert(pc.is_in(guessed["source"], known["source"])))
    places = _long(pa.concat_tables([guessed, known.select(["source", "labels"])], promote_options="default"))
    places = places.filter(pc.is_in(places["label"], pa.array(wanted, pa.string())))
    shots = places.group_by(["source", "shot_start", "shot_end"]).aggregate(
        [("label", "count_distinct"), ("time", "min")]
    )
    shots = shots.filter(pc.equal(shots["label_count_distinct"], len(wanted))).rename_columns({"time_min": "time"})
    return shots.select(_PLACE).sort_by([("source", "ascending"), ("shot_start", "ascending")])


def _annotated(folder: Folder, state: State) -> pa.Table:
    parts = [ANNOTATIONS.empty_table(), *annotated_frames(folder, state)]
    return pa.concat_tables(part.select([*_PLACE, "labels"]) for part in parts)


def _long(table: pa.Table) -> pa.Table:
    """A row for each label of each row."""
    labels = table["labels"].combine_chunks()
    return table.select(_PLACE).take(labels.value_parent_indices()).append_column("label", labels.flatten())
