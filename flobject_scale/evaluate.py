"""The Python face of `flobject evaluate`. Each call loads only the libraries that it needs.

`store` is a `Store`, or where one is. With `out`, tables are also written to that folder as CSV, and plots as PNG.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flobject_scale.api.standalone import settings_for
from flobject_scale.api.store import Store, open_store
from flobject_scale.arguments import PathName, PathNames, listed, optional_path, require_at_least
from flobject_scale.errors import UsageError
from flobject_scale.files.storage import absolute
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.progress import Progress
from flobject_scale.settings import Choices, Settings, choices_from
from flobject_scale.store.folder import Folder
from flobject_scale.store.reader import Reader

if TYPE_CHECKING:
    from flobject_scale.evaluation.annotated import Case
    from flobject_scale.evaluation.results import Table
    from flobject_scale.labels.labelled_images import LabelledImages
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.search.searcher import Searcher

__all__ = ["alignment", "classify", "detect", "motion", "objectness", "parse", "presence", "retrieval", "tracks"]


def classify(
    data: PathName,
    *,
    group: str | None = None,
    crop: bool = False,
    grey: bool = False,
    root: PathName | None = None,
    test: PathName | None = None,
    learn_from: PathName | None = None,
    model: Analyzer | PathName | None = None,
    repeats: int = 20,
    curves: bool = True,
    out: PathName | None = None,
    settings: Choices | None = None,
    config: str | Path | None = None,
    quiet: bool = False,
) -> dict[str, Table]:
    """Compare image descriptors by classification accuracy, and return the tables by name.

    Args:
        data: a CSV list with a `label` column, or a folder of class folders.
        group: a column, each of whose values stays on one side of a split.
        crop: take the windows in columns x, y, and size or width, height.
        grey: take the colour out of every picture.
        root: where the list's paths start, if not beside it.
        test: a second set, for cross-dataset tests.
        learn_from: a set to learn words and topics from, in place of the training pictures.
        model: a `store.analyzer()` or a model file, whose features, words and topics are used in place of learning any.
        repeats: the number of random splits.
        curves: also vary the training size and the flow's noise.
        settings, config, quiet: as for `open_store`.
    """
    from flobject_scale.evaluation.classify import evaluate_classify
    from flobject_scale.evaluation.labelled import Reading, read_labelled
    from flobject_scale.objects.analyzer import Analyzer, load_model

    require_at_least(1, repeats=repeats)
    in_force = Settings.of(choices_from(config, settings or {}))
    progress = Progress(quiet)
    if model and learn_from:
        raise UsageError("give --model or --learn-from, not both")
    analyzer = model if isinstance(model, Analyzer | None) else load_model(model)
    if analyzer:
        in_force = in_force.model_copy(update={"features": analyzer.settings.features})
    labelled = read_labelled(os.fspath(data), Reading(group, crop, grey, optional_path(root)), in_force, progress)
    lenient = Reading(group, crop, grey, optional=True)  # the other sets may lack the columns for `group` and `crop`
    other = read_labelled(os.fspath(test), lenient, in_force, progress) if test else None
    teacher = read_labelled(os.fspath(learn_from), lenient, in_force, progress) if learn_from else None
    tables = evaluate_classify(
        labelled, in_force, progress, other=other, teacher=teacher, analyzer=analyzer, repeats=repeats, curves=curves
    )
    return {table.name: _saved(table, out, in_force) for table in tables}


def objectness(
    sources: PathNames,
    *,
    model: Analyzer | PathName,
    masks: PathName | None = None,
    annotations: PathName | None = None,
    only: PathName | None = None,
    foreground: Collection[int] = (255,),
    ignore: Collection[int] = (),
    frames: int = 20,
    threshold: float | None = None,
    out: PathName | None = None,
    quiet: bool = False,
) -> Table:
    """Score a model against masks or annotations: by CorLoc and class-agnostic AP50, and for masks ROC AUC and IoU.

    Args:
        sources: images or videos, or folders of them.
        masks: a folder with STEM.png for an image, and STEM/NUMBER.png for a video's frames.
        annotations: in place of masks, boxes or outlines in any format that `import_labels` reads.
        only: a file that names the annotated images to take.
        model: a `store.analyzer()`, or a model file.
        foreground: the mask values that mean an object.
        ignore: mask values that count as neither object nor background.
        frames: evenly spaced frames to take from each video.
        threshold: the objectness above which a pixel is an object's; by default that of `analyze`.
    """
    from flobject_scale.evaluation.annotated import annotated_pictures
    from flobject_scale.evaluation.localisation import evaluate_boxes
    from flobject_scale.evaluation.objectness import evaluate_objectness, masked_pictures
    from flobject_scale.labels.formats.sets import AnnotatedSet
    from flobject_scale.objects.analyzer import Analyzer, load_model
    from flobject_scale.objects.segmentation import THRESHOLD

    require_at_least(1, frames=frames)
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"threshold cannot be {threshold}; give a value from 0 to 1")
    if threshold is None:
        threshold = THRESHOLD
    analyzer = model if isinstance(model, Analyzer) else load_model(model)
    analyze = partial(analyzer.analyze, threshold=threshold)
    if annotations and not masks and len(listed(sources)) == 1:
        given = AnnotatedSet(os.fspath(annotations), listed(sources)[0], only=optional_path(only))
        annotated = annotated_pictures(given, {}, analyzer.settings, Progress(quiet))
        pictures = ((picture, truth) for _name, picture, truth, _classes in annotated)
        return _saved(evaluate_boxes(analyze, pictures), out, analyzer.settings)
    if annotations or only or not masks:
        raise UsageError("give --masks, or else --annotations and one folder of images")
    table = evaluate_objectness(
        analyze,
        masked_pictures(listed(sources), os.fspath(masks), analyzer.settings, Progress(quiet), frames=frames),
        foreground=foreground,
        ignore=ignore,
        threshold=threshold,
    )
    return _saved(table, out, analyzer.settings)


def tracks(
    truth: PathName,
    *,
    store: Store | PathName,
    sources: PathNames = (),
    labels: str | Iterable[str] = (),
    min_score: float = LIKELY_SCORE,
    foreground: Collection[int] = (),
    ignore: Collection[int] = (),
    out: PathName | None = None,
) -> dict[str, Table]:
    """Score a store's tracks, and return the table "identities" for MOT files and "masks" for DAVIS masks.

    Args:
        truth: a folder that has STEM.gt.txt, STEM.txt, STEM/gt/gt.txt or STEM/NUMBER.png for each video, or one file.
        sources: only these videos.
        labels: only the tracks of groups with these names.
        min_score: leave out tracks that score less.
        foreground: the mask values that mean an object; by default white, or 1 to 254 in an indexed mask.
        ignore: mask values that count as neither object nor background.
    """
    from flobject_scale.evaluation.tracks import evaluate_tracks

    store = _as_store(store)
    settings = store.settings()
    tables = evaluate_tracks(
        store.reader.catalogue(),
        settings,
        os.fspath(truth),
        store.progress,
        sources=listed(sources),
        labels=listed(labels),
        min_score=min_score,
        foreground=foreground,
        ignore=ignore,
    )
    return {table.name: _saved(table, out, settings) for table in tables}


def alignment(
    data: PathName,
    *,
    images: PathName | None = None,
    masks: bool = False,
    classes: PathName | None = None,
    only: PathName | None = None,
    pairs: int = 20,
    features: str | None = None,
    out: PathName | None = None,
    settings: Choices | None = None,
    config: str | Path | None = None,
    quiet: bool = False,
) -> Table:
    """Score `align` by the keypoints or the masks that it carries between pictures, beside resizing.

    Args:
        data: a JSON object of each picture's [x, y] keypoints, in which pictures of one folder are paired.
        images: where the pictures are. For keypoints, the default is the folder of `data`.
        masks: `data` has annotations in any format that `import_labels` reads. Pictures of one class are paired.
        classes, only: as for `import_labels`.
        pairs: the most pairs for each folder or class.
        features, settings, config, quiet: as for `open_store`.
    """
    from flobject_scale.evaluation.alignment import evaluate_keypoints, evaluate_masks
    from flobject_scale.labels.formats.sets import AnnotatedSet

    require_at_least(1, pairs=pairs)
    in_force = settings_for(config, settings, features)
    if not masks:
        if classes or only:
            raise UsageError("--classes and --only go with --masks")
        table = evaluate_keypoints(os.fspath(data), optional_path(images), pairs, in_force, Progress(quiet))
    elif images:
        given = AnnotatedSet(os.fspath(data), os.fspath(images), optional_path(classes), optional_path(only))
        table = evaluate_masks(given, pairs, in_force, Progress(quiet))
    else:
        raise UsageError("--masks needs --images, the folder of the annotated pictures")
    return _saved(table, out, in_force)


def retrieval(
    data: PathName,
    *,
    store: Store | PathName,
    by: str | None = None,
    queries: int = 200,
    rerank: bool = True,
    out: PathName | None = None,
) -> Table:
    """Measure how often hits have their query's label, as precision at 1, 5 and 10.

    `data` labels the store's sources and the queries: it is a CSV list, or a folder of class folders. `rerank` adds
    rows for reranking with SIFT Flow and with zero flow.
    """
    from flobject_scale.evaluation.retrieval import evaluate_retrieval

    require_at_least(1, queries=queries)
    store = _as_store(store)
    evaluate = partial(evaluate_retrieval, by=by, queries=queries, rerank=rerank)
    table = store.searching(lambda searcher: evaluate(searcher, os.fspath(data), store.progress))
    return _saved(table, out, store.settings())


def motion(
    *,
    store: Store | PathName,
    test_store: PathName | None = None,
    masks: PathName | None = None,
    sources: PathNames = (),
    by: str | None = None,
    queries: int = 100,
    out: PathName | None = None,
) -> Table:
    """Compare predicted motion with the flow of stored pairs or, given their `masks`, with their objects' directions.

    The queries are from `test_store` if that is given, and from its `sources` if any are named.
    """
    from flobject_scale.evaluation.motion import MotionTest

    require_at_least(1, queries=queries)
    store = _as_store(store)
    settings = store.settings()
    query_reader = Reader(Folder(absolute(test_store), settings.store)) if test_store else store.reader
    query_catalogue = query_reader.catalogue()

    def scored(searcher: Searcher) -> Table:
        test = MotionTest(searcher, store.choices, by, query_catalogue, listed(sources), store.progress)
        return test.directions(os.fspath(masks), queries) if masks else test.fields(queries)

    return _saved(store.searching(scored), out, settings)


def presence(
    annotations: PathName,
    images: PathName,
    *,
    store: Store | PathName,
    classes: PathName | None = None,
    only: PathName | None = None,
    synonyms: PathName | None = None,
    least: int = 10,
    out: PathName | None = None,
) -> Table:
    """Score predictions of which classes a picture has, by ROC AUC, for classes in `least` test images or more.

    The test set is named as for `Store.import_labels`.
    """
    from flobject_scale.evaluation.recognition import evaluate_presence

    require_at_least(1, least=least)
    labelled, cases = _test_set(store, annotations, images, classes=classes, only=only, synonyms=synonyms)
    return _saved(evaluate_presence(labelled, cases, least=least), out, labelled.settings)


def parse(
    annotations: PathName,
    images: PathName,
    *,
    store: Store | PathName,
    classes: PathName | None = None,
    only: PathName | None = None,
    synonyms: PathName | None = None,
    unaligned: bool = True,
    out: PathName | None = None,
) -> Table:
    """Score `Store.parse` by pixel accuracy, overall and by class.

    The test set is named as for `Store.import_labels`. With classic features, `unaligned` adds a run without SIFT Flow.
    """
    from flobject_scale.evaluation.recognition import evaluate_parse

    labelled, cases = _test_set(store, annotations, images, classes=classes, only=only, synonyms=synonyms)
    return _saved(evaluate_parse(labelled, cases, unaligned=unaligned), out, labelled.settings)


def detect(
    annotations: PathName,
    images: PathName,
    *,
    store: Store | PathName,
    classes: PathName | None = None,
    only: PathName | None = None,
    synonyms: PathName | None = None,
    labels: str | Iterable[str] = (),
    min_side: float = 16,
    out: PathName | None = None,
) -> Table:
    """Score `Store.detect` by average precision with each kind of context, for `labels` or for all classes.

    The test set is named as for `Store.import_labels`. True boxes with a side under `min_side` pixels are ignored.
    """
    from flobject_scale.evaluation.detection import evaluate_detect

    require_at_least(0, min_side=min_side)
    labelled, cases = _test_set(store, annotations, images, classes=classes, only=only, synonyms=synonyms)
    return _saved(evaluate_detect(labelled, cases, listed(labels), min_side=min_side), out, labelled.settings)


def _test_set(
    store: Store | PathName,
    annotations: PathName,
    images: PathName,
    *,
    classes: PathName | None,
    only: PathName | None,
    synonyms: PathName | None,
) -> tuple[LabelledImages, Iterable[Case]]:
    """Return the labelled images that a store predicts from, and the test cases to score its predictions on.

    The other arguments are the paths of the annotated test set, as for `Store.import_labels`.
    """
    from flobject_scale.evaluation.annotated import cases
    from flobject_scale.labels.formats.sets import AnnotatedSet

    store = _as_store(store)
    labelled = store.searching(store.labelled)  # calls `labelled` with a searcher of the current commit
    test_set = AnnotatedSet(
        annotations=os.fspath(annotations),
        images=os.fspath(images),
        classes=optional_path(classes),
        only=optional_path(only),
        synonyms=optional_path(synonyms),
    )
    return labelled, cases(labelled, test_set, store.progress)


def _as_store(store: Store | PathName) -> Store:
    return store if isinstance(store, Store) else open_store(store)


def _saved(table: Table, out: PathName | None, settings: Settings) -> Table:
    """Return a table, after saving it in the folder `out` if there is one."""
    if out:
        table.save(Folder(absolute(out), settings.store))
    return table
