"""`flobject evaluate`: the papers' protocols."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option, Typer

from flobject_scale.cli.options import (
    Annotations,
    AsJson,
    By,
    ClassList,
    Config,
    ImageFolder,
    Labels,
    Only,
    Sets,
    Synonyms,
    Threshold,
    Uri,
    assignments,
    opening_with,
    with_analyzer,
    with_settings,
    with_store,
)
from flobject_scale.cli.show import out_folder, show
from flobject_scale.errors import UsageError
from flobject_scale.progress import Progress

if TYPE_CHECKING:
    from flobject_scale.api import Store
    from flobject_scale.evaluation.annotated import Case
    from flobject_scale.evaluation.results import Plot, Table
    from flobject_scale.labels.labelled_images import LabelledImages
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.settings import Settings

app = Typer(help="Measure quality on your own data, by the papers' protocols.", no_args_is_help=True)

Queries = Annotated[int, Option(min=1, help="The most queries to ask.")]
Out = Annotated[str | None, Option(metavar="DIR", help="Also write the tables as CSV files, and any plots, here.")]


@app.command()
@with_settings
def classify(
    settings: "Settings",
    data: Annotated[str, Argument(help="A CSV list with a `label` column, or a folder of class folders.")],
    group: Annotated[str | None, Option(metavar="COLUMN", help="Keep each value on one side of a split.")] = None,
    crop: Annotated[
        bool, Option("--crop", help="Take the windows in columns x, y, and size or width, height.")
    ] = False,
    grey: Annotated[bool, Option("--grey", help="Take the colour out of every picture.")] = False,
    root: Annotated[str | None, Option(metavar="DIR", help="Where DATA's paths start, if not beside it.")] = None,
    test: Annotated[str | None, Option(metavar="DATA", help="A second set, for cross-dataset tests.")] = None,
    learn_from: Annotated[str | None, Option(metavar="DATA", help="Learn words and topics from this set.")] = None,
    repeats: Annotated[int, Option(min=1, help="Random splits.")] = 20,
    curves: Annotated[bool, Option(help="Also vary the training size and the flow's noise.")] = True,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Compare image descriptors by classification accuracy."""
    from flobject_scale.evaluation.classify import evaluate_classify
    from flobject_scale.evaluation.labelled import Reading, read_labelled
    from flobject_scale.evaluation.results import save_curves

    progress = Progress()
    labelled = read_labelled(data, Reading(group, crop, grey, root), settings, progress)
    other, teacher = (
        read_labelled(name, Reading(group, crop, grey, optional=True), settings, progress) if name else None
        for name in (test, learn_from)
    )
    tables = evaluate_classify(
        labelled, settings, progress, other=other, teacher=teacher, repeats=repeats, curves=curves
    )
    _report(tables, out, settings, as_json)
    for table in tables:
        if out and table.name in ("training-size", "flow-noise"):
            save_curves(table, out_folder(out, settings), "accuracy, %")


@app.command()
@with_analyzer
def objectness(
    analyzer: "Analyzer",
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Images or videos, or folders of them.")],
    masks: Annotated[str, Option(metavar="DIR", help="STEM.png for an image; STEM/NUMBER.png for a video's frames.")],
    foreground: Annotated[str, Option(metavar="N,N", help="The values that mean an object.")] = "255",
    ignore: Annotated[str, Option(metavar="N,N", help="Values that count as neither.")] = "",
    frames: Annotated[int, Option(min=1, help="Evenly spaced frames to take from each video.")] = 20,
    threshold: Threshold = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score a model's objectness against masks."""
    from flobject_scale.evaluation.objectness import evaluate_objectness, masked_pictures
    from flobject_scale.objects.analyzer import THRESHOLD

    table = evaluate_objectness(
        lambda picture: analyzer.analyze(picture).objectness,
        masked_pictures(sources, masks, analyzer.settings, Progress(), frames=frames),
        foreground=_numbers(foreground),
        ignore=_numbers(ignore),
        threshold=THRESHOLD if threshold is None else threshold,
    )
    _report([table], out, analyzer.settings, as_json)


@app.command()
@with_store
def retrieval(
    store: "Store",
    data: Annotated[
        str, Argument(help="Labels of the store's sources and of the queries: a CSV list, or class folders.")
    ],
    by: By = None,
    queries: Queries = 200,
    rerank: Annotated[bool, Option(help="Also rerank, with SIFT Flow and with zero flow.")] = True,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Measure how often hits have their query's label."""
    from flobject_scale.evaluation.retrieval import evaluate_retrieval
    from flobject_scale.store.reader import current_state

    state = current_state(store.folder)
    table = evaluate_retrieval(store.searcher, state, data, store.progress, by=by, queries=queries, rerank=rerank)
    _report([table], out, store.searcher.settings(state), as_json)


@app.command()
@with_store
def motion(
    store: "Store",
    test_store: Annotated[str | None, Option(metavar="STORE", help="Take the queries from another store.")] = None,
    by: By = None,
    queries: Queries = 100,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Compare predicted motion with the flow of stored pairs."""
    from flobject_scale.evaluation.motion import evaluate_motion
    from flobject_scale.store.reader import current_state

    state = current_state(store.folder)
    settings = store.searcher.settings(state)
    asked = out_folder(test_store, settings) if test_store else store.folder
    table = evaluate_motion(
        store.searcher, state, (asked, current_state(asked)), store.progress, by=by, queries=queries
    )
    _report([table], out, settings, as_json)


def _test_set(
    store: Uri,
    annotations: Annotations,
    images: ImageFolder,
    classes: ClassList = None,
    only: Only = None,
    synonyms: Synonyms = None,
    config: Config = None,
    sets: Sets = None,
) -> "_TestSet":
    from flobject_scale.api import open_store
    from flobject_scale.evaluation.annotated import cases
    from flobject_scale.labels.formats.sets import AnnotatedSet
    from flobject_scale.store.reader import current_state

    opened = open_store(store, config=config, settings=assignments(sets))
    labelled, given = (
        opened.labelled(current_state(opened.folder)),
        AnnotatedSet(annotations, images, classes, only, synonyms),
    )
    return _TestSet(labelled, cases(labelled, given, opened.progress), opened.settings())


class _TestSet(NamedTuple):
    labelled: "LabelledImages"
    cases: Iterable["Case"]
    settings: "Settings"


@app.command()
@opening_with(_test_set)
def presence(
    test: _TestSet,
    least: Annotated[int, Option(min=1, help="Test images that a class must be in to count.")] = 10,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Predict which classes are in a picture, by neighbours' votes and by an SVM."""
    from flobject_scale.evaluation.recognition import evaluate_presence

    table, plots = evaluate_presence(test.labelled, test.cases, least=least)
    _report([table], out, test.settings, as_json, plots)


@app.command()
@opening_with(_test_set)
def parse(
    test: _TestSet,
    unaligned: Annotated[bool, Option(help="With classic features, also run with alignment off.")] = True,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score `parse` by pixels, and by class."""
    from flobject_scale.evaluation.recognition import evaluate_parse

    _report([evaluate_parse(test.labelled, test.cases, unaligned=unaligned)], out, test.settings, as_json)


@app.command()
@opening_with(_test_set)
def detect(
    test: _TestSet,
    label: Labels = None,
    min_side: Annotated[float, Option(min=0, help="True boxes with a shorter side are ignored.")] = 16,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score `detect` by average precision, with each kind of context."""
    from flobject_scale.evaluation.detection import evaluate_detect

    table, plots = evaluate_detect(test.labelled, test.cases, label or (), min_side=min_side)
    _report([table], out, test.settings, as_json, plots)


def _numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"{text!r} is not a list of mask values; write it like 85,170") from None


def _report(
    tables: Iterable["Table"], out: str | None, settings: "Settings", as_json: bool, plots: Sequence["Plot"] = ()
) -> None:
    from flobject_scale.evaluation.results import save_plots

    for table in tables:
        show({"table": table.name, "rows": table.rows}, [*table.lines(), ""], as_json)
        if out:
            table.save(out_folder(out, settings))
        if out and plots:
            save_plots(plots, out_folder(out, settings), table.name)
