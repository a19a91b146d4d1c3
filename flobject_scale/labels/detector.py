"""What is trained on the labelled images: an SVM for each class and, on learned features, a probe of the patches."""

from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.token_files import LABELLED, Shelf
from flobject_scale.labels.label_rows import shards_of
from flobject_scale.labels.labelled_tokens import drop_unneeded_tokens, shelve_labelled, shelved
from flobject_scale.media import jpeg
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.label_tables import (
    Labels,
    class_positions,
    current_detector,
    labelled_images,
    labels_recipe,
    objects_of,
)

_MOST_IMAGES = 5000


class _Learn(NamedTuple):
    outbox: Outbox
    recipe: str
    labels: File
    classes: dict[str, int]
    shards: list[File]
    tokens: list[File]  # none for classic features


def has_detector(work: Work) -> bool:
    return current_detector(work.state, work.settings.features) is not None


@timed("detector")
def train_detector(work: Work) -> None:
    """Whenever the labels or the feature set have changed."""
    labels = work.state.newest("labels")
    if not labels and work.state.newest("detector"):
        work.commit(drop=work.state.of_kind("detector"))
    if not labels or has_detector(work):
        return
    if work.settings.features.is_learned:
        shelve_labelled(work)
    drop_unneeded_tokens(work)
    work.progress.note(f"detector: learning from {labels.counts['rows']:,} labelled images")
    shards = shards_of(work, labelled_images(work.folder, work.state)["source"].to_pylist())
    recipe = labels_recipe(work.state, work.settings.features)
    task = _Learn(work.writer.outbox, recipe, labels, work.state.classes, shards, shelved(work, LABELLED))
    work.commit(list(work.pool.map(_learn, [task])), work.state.of_kind("detector"))


def _learn(task: _Learn) -> File:
    from flobject_scale.labels.methods.appearance import Example, detectable, learn_appearance
    from flobject_scale.labels.methods.boxes import FeatureMap
    from flobject_scale.labels.methods.patch_labels import Probe, label_shares

    folder = task.outbox.folder
    rows, images = (
        tables.read(folder, task.labels).sort_by("content_hash")[:_MOST_IMAGES].to_pylist(),
        dict[str, bytes](),
    )
    wanted = {row["source"] for row in rows}
    for group in (group for shard in task.shards for group in tables.read_rows(folder, shard, ["source", "image"])):
        images |= {row["source"]: row["image"] for row in group.to_pylist() if row["source"] in wanted}
    rows, positions = [row for row in rows if row["source"] in images], class_positions(task.classes)
    shelf, further = Shelf(folder, task.tokens), dict[int, np.ndarray]()

    def labelled_patches(number: int) -> tuple[np.ndarray, np.ndarray]:
        patches = shelf.get(rows[number]["content_hash"]).patches()
        return patches, label_shares(positions[Labels.of(rows[number]).mask], patches.shape, len(task.classes))

    def feature_map(number: int) -> FeatureMap:
        return FeatureMap(jpeg.decode(images[rows[number]["source"]]), further.get(number))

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
            further[number] = probe.probabilities(shelf.get(row["content_hash"]).patches(), number)[..., channels]
    model = learn_appearance(examples)
    data = tables.packed(vars(model) | arrays)
    return task.outbox.put("detector", "npz", data, recipe=task.recipe, classes=len(model.classes))
