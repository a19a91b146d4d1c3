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

from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.encoders.token_cache import LABELLED, TokenCache, token_files
from flobject_scale.labels.label_rows import frames_of, is_trained, readable_labels
from flobject_scale.labels.lookups import forget_lookups
from flobject_scale.labels.recipes import ClassRecipe, LabelsRecipe, feature_space
from flobject_scale.media import jpeg
from flobject_scale.settings import Features, Settings
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import log, tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.label_tables import Labels, objects_of
from flobject_scale.vision.tokens import Tokens

Row = dict[str, Any]

_MOST_IMAGES = 5000  # for the probe, and for the negatives of classic features
_MOST_WITH = 400  # images with a class that its detector learns from
_MOST_WITHOUT = 120  # and images without it
_CLASSES_A_TASK = 8  # with classic features, whose classes share the passes over the images
_SECONDS_A_CLASS = 0.1  # roughly
_SECONDS_AN_IMAGE = 0.01  # for each class


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    labels_key: str  # changes with the readable labels, so that a worker can cache them
    recipes: dict[int, str]  # by class id

    @property
    def features(self) -> Features:
        return self.settings.features


@timed("detector")
def train_detector(work: Work) -> None:
    """Bring the detectors up to date with the labels, and drop the files that are no longer needed.

    Only the classes whose labels have changed, or whose images can be read again, are trained. Each has a file, and one
    more file, the listing, names those that are in force.
    """
    features = work.settings.features
    if is_trained(work.catalogue, features):
        return
    earlier = work.state.of_kind("detector")
    recipe = LabelsRecipe.of(work.state, features)
    class_files: list[File] = []
    new_listing: list[File] = []
    rows = readable_labels(work.catalogue).to_pylist()
    if rows:
        forget_lookups(work)  # the index and cached tokens of earlier labels
        task = _Task(work.outbox, work.settings, labels_key=f"{recipe.labels_version}-{len(rows)}", recipes={})
        class_files = _train_classes(work, task, rows, earlier)
        new_listing = list(work.pool.map(partial(_write_listing, class_files), [task]))

    # Another feature set's detectors of the same labels stay, with the class files that they list.
    other_listings = [file for file in earlier if recipe.differs_only_in_features(file.recipe)]
    needed = {file.path for file in class_files}
    for listing in other_listings:
        needed |= {listing.path, *listing.inputs}
    stale = [file for file in earlier if file.path not in needed]
    if new_listing or stale:
        work.commit(new_listing, stale)


def _train_classes(work: Work, task: _Task, rows: list[Row], earlier: list[File]) -> list[File]:
    """Return a file for each trainable class, in order of id. Those that are not among `earlier` are trained."""
    recipes = {class_id: recipe.key for class_id, recipe in _class_recipes(rows, work.state.classes, task.features)}
    by_recipe = {file.recipe: file for file in earlier}
    files = [by_recipe[recipe] for recipe in recipes.values() if recipe in by_recipe]
    due = [(class_id, recipe) for class_id, recipe in recipes.items() if recipe not in by_recipe]
    classes_a_task = 1 if task.features.feature_set.labels_from_tokens else _CLASSES_A_TASK
    tasks = [task._replace(recipes=dict(run)) for run in runs_of(due, lambda _: 1, classes_a_task)]
    work.pool.expect(len(due) * (_SECONDS_A_CLASS + _SECONDS_AN_IMAGE * min(len(rows), _MOST_WITH)))
    with work.progress.task("detector", len(due), "classes") as advance:
        for trained in work.pool.map(_learn_classes, tasks):
            work.commit(trained)
            files += trained
            advance(len(trained))
    return sorted(files, key=lambda file: file.counts["class"])


def _class_recipes(rows: list[Row], classes: dict[str, int], features: Features) -> Iterator[tuple[int, ClassRecipe]]:
    """Yield the id and recipe of each class that has enough boxes to be trained."""
    from flobject_scale.labels.kinds import is_background, least_boxes, typical_counts  # it loads numba

    digests = defaultdict[int, Any](hashlib.sha256)
    for row in rows:
        for instance in objects_of(row):
            digests[instance.id].update(repr((row["content_hash"], instance)).encode())
    counts = typical_counts(rows)
    version = features.feature_set.detector_version
    for name, class_id in classes.items():
        if counts[class_id] >= least_boxes(features) and not is_background(name):
            boxes_digest = digests[class_id].hexdigest()[:16]
            yield class_id, ClassRecipe(feature_space(features), len(rows).bit_length(), boxes_digest, version)


@lru_cache(maxsize=1)
def _cached_labels(folder: Folder, claim: int, labels_key: str) -> tuple[Catalogue, list[Row]]:
    """Read the labels once in each worker. `claim` and `labels_key` are only the cache's key."""
    catalogue = Catalogue(folder, log.load(folder))
    return catalogue, readable_labels(catalogue).to_pylist()


def _learn_classes(task: _Task) -> list[File]:
    """Train a task's classes, and write a file for each."""
    catalogue, rows = _cached_labels(task.outbox.folder, task.outbox.claim, task.labels_key)
    learn = _train_on_patches if task.features.feature_set.labels_from_tokens else _train_on_gradients
    return [
        task.outbox.put(
            "detector", "npz", tables.packed(arrays), recipe=task.recipes[class_id], counts={"class": class_id}
        )
        for class_id, arrays in learn(task, catalogue, rows)
    ]


def _train_on_patches(task: _Task, catalogue: Catalogue, rows: list[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Train the task's one class on patch tokens, and yield its id and arrays."""
    from flobject_scale.labels.kinds import is_clear, is_typical
    from flobject_scale.labels.methods.class_examples import ClassExample
    from flobject_scale.labels.methods.patch_detector import PatchDetector

    [class_id] = task.recipes
    tokens_of = _token_loader(task, catalogue)

    def picture_of(row: Row) -> np.ndarray:
        [frame] = frames_of(catalogue, catalogue.sources.get_many([row["source_id"]]).values(), ["image"])
        return jpeg.decode(frame["image"])

    def mask_of(row: Row) -> np.ndarray:
        return Labels.of(row).mask == class_id

    examples = []
    for row in _training_rows(rows, class_id):
        instances = [instance for instance in objects_of(row) if instance.id == class_id]
        boxes = np.array([instance.box for instance in instances], np.float32)
        typical = np.array([is_typical(instance) for instance in instances], bool)
        clear = np.array([is_clear(instance) for instance in instances], bool)
        load_picture = cache(partial(picture_of, row))
        load_tokens = cache(partial(tokens_of, row))
        load_mask = cache(partial(mask_of, row))
        examples.append(ClassExample(load_picture, load_tokens, load_mask, boxes.reshape(-1, 4), typical, clear))
    yield class_id, PatchDetector.learn(examples, len(rows), partial(tokens_of_each, settings=task.settings)).arrays()


def _train_on_gradients(task: _Task, catalogue: Catalogue, rows: list[Row]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Train an SVM on gradients and colour for each of the task's classes, and yield their ids and arrays."""
    from flobject_scale.labels.kinds import is_typical
    from flobject_scale.labels.methods.appearance import Example, learn_appearance
    from flobject_scale.labels.methods.boxes import FeatureMap

    def feature_map(image: bytes) -> FeatureMap:
        return FeatureMap(jpeg.decode(image))

    chosen = {row["source_id"]: row for row in rows[:_MOST_IMAGES]}
    for class_id in task.recipes:  # a rare class may have no example among those
        chosen |= {row["source_id"]: row for row in _training_rows(rows, class_id)}
    frames = frames_of(catalogue, catalogue.sources.get_many(chosen).values(), ["image"])
    images = {frame["source_id"]: frame["image"] for frame in frames}
    examples = []
    for source_id, row in chosen.items():
        instances = objects_of(row)
        classes = np.array([instance.id for instance in instances], int)
        boxes = np.array([instance.box for instance in instances], np.float32).reshape(-1, 4)
        typical = np.array([is_typical(instance) for instance in instances], bool)
        examples.append(Example(partial(feature_map, images[source_id]), classes, boxes, typical))
    model = learn_appearance(examples, list(task.recipes))
    for position, class_id in enumerate(task.recipes):
        yield class_id, {name: values[..., [position]] for name, values in vars(model).items()}


def _write_listing(classes: Sequence[File], task: _Task) -> File:
    """Write the file that lists the classes' detector files.

    With learned features it also holds the probe, a classifier of patches for `parse`, which is trained here.
    """
    from flobject_scale.labels.kinds import Positions, task_for
    from flobject_scale.labels.methods.patch_labels import Probe

    catalogue, rows = _cached_labels(task.outbox.folder, task.outbox.claim, task.labels_key)
    arrays = {}
    state = catalogue.state
    sample = rows[:_MOST_IMAGES]
    if task.features.feature_set.labels_from_tokens:
        labels_task = task_for(readable_labels(catalogue), state.classes)
        positions = Positions(state.classes, labels_task)
        tokens_of = _token_loader(task, catalogue)
        masks = [partial(positions.of, row) for row in sample]
        images = [partial(tokens_of, row) for row in sample]
        arrays = vars(Probe.learn(images, masks, len(state.classes) + 1, favours_rare=labels_task == "parse"))
    recipe = LabelsRecipe.of(state, task.features).key
    counts = {"classes": len(classes), "images": len(rows), "version": task.features.feature_set.detector_version}
    return task.outbox.put("detector", "npz", tables.packed(arrays), recipe=recipe, inputs=classes, counts=counts)


def _training_rows(rows: list[Row], class_id: int) -> list[Row]:
    """Return the images that a class's detector learns from: some that have the class, and then some that do not."""
    having = []
    others = []
    for row in rows:
        if any(instance["id"] == class_id for instance in row["objects"]):
            having.append(row)
        else:
            others.append(row)
    return having[:_MOST_WITH] + others[:_MOST_WITHOUT]


def _token_loader(task: _Task, catalogue: Catalogue) -> Callable[[Row], Tokens]:
    """Return a function that gives a labelled image's stored tokens."""
    tokens = TokenCache(catalogue.folder, token_files(catalogue.state, task.features, LABELLED))
    return lambda row: tokens[row["content_hash"]]
