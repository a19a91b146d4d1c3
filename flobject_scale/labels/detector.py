"""What is trained on the labelled images: a detector for each class and, on learned features, a probe of the patches.

Each class has a file of its own, which lasts until its boxes change or the labelled images double. One more file lists
those that are in force, and holds the probe.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from flobject_scale.encoders.token_cache import LABELLED, TokenCache, token_files
from flobject_scale.labels.label_rows import is_trained, labels_recipe, labels_version, readable_labels, space_of
from flobject_scale.labels.lookups import forget_lookups
from flobject_scale.media import jpeg
from flobject_scale.settings import Features
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import log, tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import source_id_of
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.label_tables import Labels, objects_of

Row = dict[str, Any]

_MOST_IMAGES = 5000  # for the probe, and for the negatives of classic features
_MOST_WITH, _MOST_WITHOUT = 400, 120  # images, for one class
_CLASSES_A_TASK = 8  # with classic features, whose classes share the passes over the images
_SECONDS_A_CLASS, _SECONDS_AN_IMAGE = 0.1, 0.01  # roughly, for each class


class _Task(NamedTuple):
    outbox: Outbox
    features: Features
    labels: str  # a name for the readable labels, by which a worker remembers them
    recipes: dict[int, str]  # by class id


@timed("detector")
def train_detector(work: Work) -> None:
    """Train the classes whose labels have changed, or whose images can be read again."""
    features, files = work.settings.features, work.state.of_kind("detector")
    if is_trained(work.catalogue, features):
        return
    new, kept = [], []
    if rows := readable_labels(work.catalogue).to_pylist():
        forget_lookups(work)
        recipes, known = dict(_recipes(rows, work.state.classes, features)), {file.recipe: file for file in files}
        kept = [known[recipe] for recipe in recipes.values() if recipe in known]
        due = [item for item in recipes.items() if item[1] not in known]
        task = _Task(work.outbox, features, f"{labels_version(work.state)}-{len(rows)}", {})
        runs = runs_of(due, lambda _: 1, 1 if features.feature_set.labels_from_tokens else _CLASSES_A_TASK)
        work.pool.expect(len(due) * (_SECONDS_A_CLASS + _SECONDS_AN_IMAGE * min(len(rows), _MOST_WITH)))
        with work.progress.task("detector", len(due), "classes") as advance:
            for trained in work.pool.map(_learn_classes, [task._replace(recipes=dict(run)) for run in runs]):
                work.commit(trained)
                kept += trained
                advance(len(trained))
        kept.sort(key=lambda file: file.counts["class"])
        new = list(work.pool.map(partial(_learn_probe, kept), [task]))
    version, own = f"{labels_version(work.state)}-", labels_recipe(work.state, features)
    others = [file for file in files if file.recipe.startswith(version) and file.recipe != own]  # feature sets'
    needed = {*(file.path for file in (*kept, *others)), *(path for file in others for path in file.inputs)}
    if (stale := [file for file in files if file.path not in needed]) or new:
        work.commit(new, stale)


def _recipes(rows: list[Row], classes: dict[str, int], features: Features) -> Iterator[tuple[int, str]]:
    """Yield the id of each class that can be trained, with a name for all that its detector follows from."""
    from flobject_scale.labels.kinds import is_background, least_boxes, typical_counts  # it loads numba

    digests, counts = defaultdict[int, Any](hashlib.sha256), typical_counts(rows)
    for row in rows:
        for each in objects_of(row):
            digests[each.id].update(repr((row["content_hash"], each)).encode())
    for name, number in classes.items():
        if counts[number] >= least_boxes(features) and not is_background(name):
            yield number, f"{space_of(features)}:{len(rows).bit_length()}:{digests[number].hexdigest()[:16]}"


@lru_cache(maxsize=1)
def _labels(folder: Folder, claim: int, labels: str) -> tuple[Catalogue, list[Row]]:
    catalogue = Catalogue(folder, log.load(folder))
    return catalogue, readable_labels(catalogue).to_pylist()


def _learn_classes(task: _Task) -> list[File]:
    catalogue, rows = _labels(task.outbox.folder, task.outbox.claim, task.labels)
    learn = _on_patches if task.features.feature_set.labels_from_tokens else _on_gradients
    return [
        task.outbox.put("detector", "npz", tables.packed(arrays), recipe=task.recipes[number], counts={"class": number})
        for number, arrays in learn(task, catalogue, rows)
    ]


def _on_patches(task: _Task, catalogue: Catalogue, rows: list[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    from flobject_scale.labels.kinds import is_typical
    from flobject_scale.labels.methods.patch_detector import Example, PatchDetector

    [number], grid_of = task.recipes, _grids(task, catalogue)
    examples = []
    for row in _with_and_without(rows, number):
        own = [each for each in objects_of(row) if each.id == number]
        boxes, typical = np.array([each.box for each in own], np.float32), np.array(list(map(is_typical, own)), bool)
        mask = cache(partial(lambda row: Labels.of(row).mask == number, row))
        examples.append(Example(cache(partial(grid_of, row)), mask, boxes.reshape(-1, 4), typical))
    yield number, PatchDetector.learn(examples, len(rows)).arrays()


def _on_gradients(task: _Task, catalogue: Catalogue, rows: list[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    from flobject_scale.labels.kinds import is_typical
    from flobject_scale.labels.methods.appearance import Example, learn_appearance
    from flobject_scale.labels.methods.boxes import FeatureMap

    rare = (row for number in task.recipes for row in _with_and_without(rows, number))
    chosen, images = {row["source_id"]: row for row in (*rows[:_MOST_IMAGES], *rare)}, dict[str, bytes]()
    for _, table in catalogue.rows_of(catalogue.sources.get_many(chosen).values(), ["image"]):
        images |= zip(map(source_id_of, table["frame_id"].to_pylist()), table["image"].to_pylist(), strict=True)
    examples = []
    for key, objects in zip(chosen, map(objects_of, chosen.values()), strict=True):
        classes, boxes = np.array([o.id for o in objects], int), np.array([o.box for o in objects], np.float32)
        features = partial(lambda image: FeatureMap(jpeg.decode(image)), images[key])
        examples.append(
            Example(features, classes, boxes.reshape(-1, 4), np.array(list(map(is_typical, objects)), bool))
        )
    model = learn_appearance(examples, list(task.recipes))
    for position, number in enumerate(task.recipes):
        yield number, {name: values[..., [position]] for name, values in vars(model).items()}


def _learn_probe(classes: Sequence[File], task: _Task) -> File:
    from flobject_scale.labels.kinds import Positions, task_for
    from flobject_scale.labels.methods.patch_labels import Probe

    (catalogue, rows), arrays = _labels(task.outbox.folder, task.outbox.claim, task.labels), {}
    state, some = catalogue.state, rows[:_MOST_IMAGES]
    if task.features.feature_set.labels_from_tokens:
        positions, grid_of = (
            Positions(state.classes, task_for(readable_labels(catalogue), state.classes)),
            _grids(task, catalogue),
        )
        masks = [partial(positions.of, row) for row in some]
        arrays = vars(Probe.learn([partial(grid_of, row) for row in some], masks, len(state.classes) + 1))
    recipe, counts = labels_recipe(state, task.features), {"classes": len(classes), "images": len(rows)}
    return task.outbox.put("detector", "npz", tables.packed(arrays), recipe=recipe, inputs=classes, counts=counts)


def _with_and_without(rows: list[Row], number: int) -> list[Row]:
    having, others = list[Row](), list[Row]()
    for row in rows:
        (having if any(each["id"] == number for each in row["objects"]) else others).append(row)
    return having[:_MOST_WITH] + others[:_MOST_WITHOUT]


def _grids(task: _Task, catalogue: Catalogue) -> Callable[[Row], np.ndarray]:
    tokens = TokenCache(catalogue.folder, token_files(catalogue.state, task.features, LABELLED))
    return lambda row: tokens[row["content_hash"]].grid
