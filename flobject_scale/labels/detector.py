"""What is trained on the labelled images: an SVM for each class and, on learned features, a probe of the patches."""

from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.token_cache import LABELLED, TokenCache, token_files
from flobject_scale.labels.label_rows import current_detector, detector_recipe, labelled_sources, labels_version
from flobject_scale.labels.lookups import forget_lookups
from flobject_scale.media import jpeg
from flobject_scale.store import log, tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import Labels, class_positions, labelled_images, objects_of

_MOST_IMAGES = 5000


class _Learn(NamedTuple):
    outbox: Outbox
    recipe: str
    classes: dict[str, int]
    tokens: list[File]  # none for classic features


@timed("detector")
def train_detector(work: Work) -> None:
    """Train the detector, if the labels or the feature set have changed."""
    labels, features = work.state.newest("labels"), work.settings.features
    stale = [file for file in work.state.of_kind("detector") if f"{labels_version(work.state)}-" not in file.recipe]
    new = []
    if (
        labels
        and not current_detector(work.state, features)
        and any(s.frames for s in labelled_sources(work.catalogue))
    ):
        forget_lookups(work)
        work.progress.note(f"detector: learning from {labels.counts['rows']:,} labelled images")
        tokens = token_files(work.state, features, LABELLED) if features.is_learned else []
        task = _Learn(work.outbox, detector_recipe(work.state, features), work.state.classes, tokens)
        new = list(work.pool.map(_learn, [task]))
    if new or stale:
        work.commit(new, stale)


def _learn(task: _Learn) -> File:
    from flobject_scale.labels.methods.appearance import Example, detectable, learn_appearance
    from flobject_scale.labels.methods.boxes import FeatureMap
    from flobject_scale.labels.methods.patch_labels import Probe, label_shares

    folder = task.outbox.folder
    catalogue = Catalogue(folder, log.load(folder))
    rows = labelled_images(catalogue).sort_by("content_hash")[:_MOST_IMAGES].to_pylist()
    sources, images = catalogue.sources.get_many(row["source_id"] for row in rows).values(), dict[str, bytes]()
    for _, table in catalogue.rows_of(sources, ["image"]):
        images |= zip(map(source_id_of, table["frame_id"].to_pylist()), table["image"].to_pylist(), strict=True)
    rows, positions = [row for row in rows if row["source_id"] in images], class_positions(task.classes)
    tokens, further = TokenCache(folder, task.tokens), dict[int, np.ndarray]()

    def labelled_patches(number: int) -> tuple[np.ndarray, np.ndarray]:
        patches = tokens[rows[number]["content_hash"]].patches()
        return patches, label_shares(positions[Labels.of(rows[number]).mask], patches.shape, len(task.classes))

    def feature_map(number: int) -> FeatureMap:
        return FeatureMap(jpeg.decode(images[rows[number]["source_id"]]), further.get(number))

    examples = []
    for number, objects in enumerate(map(objects_of, rows)):
        classes, boxes = np.array([o.id for o in objects], int), np.array([o.box for o in objects], np.float32)
        is_typical = np.array([not {"crowd", "difficult"} & {*each.flags} for each in objects], bool)
        examples.append(Example(partial(feature_map, number), classes, boxes.reshape(-1, 4), is_typical))
    arrays = {}
    if task.tokens:
        probe = Probe.learn([partial(labelled_patches, number) for number in range(len(rows))])
        arrays, channels = vars(probe), positions[detectable(examples)[0]]
        for number, row in enumerate(rows):
            further[number] = probe.probabilities(tokens[row["content_hash"]].patches(), number)[..., channels]
    model = learn_appearance(examples)
    data = tables.packed(vars(model) | arrays)
    return task.outbox.put("detector", "npz", data, recipe=task.recipe, counts={"classes": len(model.classes)})
