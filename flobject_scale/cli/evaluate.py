"""`flobject evaluate`: the papers' protocols."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from flobject_scale.cli.options import (
    Annotations,
    AsJson,
    By,
    ClassList,
    Config,
    FeatureSet,
    ImageFolder,
    Labels,
    Only,
    Sets,
    Synonyms,
    Threshold,
    Uri,
    open_for_queries,
    with_analyzer,
    with_options_of,
    with_settings,
    with_store,
)
from flobject_scale.cli.show import out_folder, show
from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.evaluation.results import Table
    from flobject_scale.objects.analyzer import Analyzer
    from flobject_scale.settings import Settings

app = Typer(name="evaluate", help="Measure quality on your own data, by the papers' protocols.", no_args_is_help=True)

OnlySources = Annotated[
    list[str] | None, Option(metavar="PATH", help="Only this file, folder or glob; may be repeated.")
]
Queries = Annotated[int, Option(min=1, help="The most queries to ask.")]
Ignore = Annotated[str, Option(metavar="N,N", help="Values that count as neither.")]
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
    model: Annotated[str | None, Option(metavar="FILE.npz", help="Take words and topics from this model.")] = None,
    repeats: Annotated[int, Option(min=1, help="Random splits.")] = 20,
    curves: Annotated[bool, Option(help="Also vary the training size and the flow's noise.")] = True,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Compare image descriptors by classification accuracy."""
    from flobject_scale import evaluate

    tables = evaluate.classify(
        data,
        group=group,
        crop=crop,
        grey=grey,
        root=root,
        test=test,
        learn_from=learn_from,
        model=model,
        repeats=repeats,
        curves=curves,
        settings=settings.flat(),
    )
    _report(tables.values(), out, settings, as_json)


@app.command()
@with_analyzer
def objectness(
    analyzer: "Analyzer",
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Images or videos, or folders of them.")],
    masks: Annotated[
        str | None, Option(metavar="DIR", help="STEM.png for an image; STEM/NUMBER.png for a video's frames.")
    ] = None,
    annotations: Annotated[
        str | None, Option(metavar="PATH", help="In place of masks: COCO, VOC or LabelMe files.")
    ] = None,
    only: Only = None,
    foreground: Annotated[str, Option(metavar="N,N", help="The values that mean an object.")] = "255",
    ignore: Ignore = "",
    frames: Annotated[int, Option(min=1, help="Evenly spaced frames to take from each video.")] = 20,
    threshold: Threshold = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score a model's objectness, masks and boxes against true ones."""
    from flobject_scale import evaluate

    table = evaluate.objectness(
        sources,
        masks=masks,
        annotations=annotations,
        only=only,
        model=analyzer,
        foreground=_numbers(foreground),
        ignore=_numbers(ignore),
        frames=frames,
        threshold=threshold,
    )
    _report([table], out, analyzer.settings, as_json)


@app.command()
@with_store
def tracks(
    store: "Store",
    truth: Annotated[str, Argument(help="A folder with each video's MOT file or folder of DAVIS masks, or one file.")],
    source: OnlySources = None,
    label: Labels = None,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out tracks that score less.")] = LIKELY_SCORE,
    foreground: Annotated[
        str, Option(metavar="N,N", help="The values that mean an object: 255, or 1 to 254 in an indexed mask.")
    ] = "",
    ignore: Ignore = "",
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score tracks against true boxes by IDF1, HOTA and MOTA, and against true masks by IoU."""
    from flobject_scale import evaluate

    tables = evaluate.tracks(
        truth,
        store=store,
        sources=source or (),
        labels=label or (),
        min_score=min_score,
        foreground=_numbers(foreground),
        ignore=_numbers(ignore),
    )
    _report(tables.values(), out, store.settings(), as_json)


@app.command()
@with_settings
def alignment(
    settings: "Settings",
    data: Annotated[str, Argument(help="JSON with each picture's keypoints or, with --masks, annotations.")],
    images: Annotated[
        str | None, Option(metavar="DIR", help="The pictures. For keypoints, DATA's folder by default.")
    ] = None,
    masks: Annotated[bool, Option("--masks", help="Carry each class's mask, in place of keypoints.")] = False,
    classes: ClassList = None,
    only: Only = None,
    pairs: Annotated[int, Option(min=1, help="The most pairs for each folder or class.")] = 20,
    features: FeatureSet = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score `align` by the keypoints or masks that it carries between pictures, beside resizing."""
    from flobject_scale import evaluate

    table = evaluate.alignment(
        data,
        images=images,
        masks=masks,
        classes=classes,
        only=only,
        pairs=pairs,
        features=features,
        settings=settings.flat(),
    )
    _report([table], out, settings, as_json)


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
    from flobject_scale import evaluate

    table = evaluate.retrieval(data, store=store, by=by, queries=queries, rerank=rerank)
    _report([table], out, store.settings(), as_json)


@app.command()
@with_store
def motion(
    store: "Store",
    test_store: Annotated[str | None, Option(metavar="STORE", help="Take the queries from another store.")] = None,
    masks: Annotated[
        str | None, Option(metavar="DIR", help="Score objects' directions, by each video's folder of DAVIS masks.")
    ] = None,
    source: OnlySources = None,
    by: By = None,
    queries: Queries = 100,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Compare predicted motion with the flow of stored pairs."""
    from flobject_scale import evaluate

    table = evaluate.motion(
        store=store, test_store=test_store, masks=masks, sources=source or (), by=by, queries=queries
    )
    _report([table], out, store.settings(), as_json)


def _test_set(
    store: Uri,
    annotations: Annotations,
    images: ImageFolder,
    classes: ClassList = None,
    only: Only = None,
    synonyms: Synonyms = None,
    config: Config = None,
    sets: Sets = None,
) -> dict[str, Any]:
    """Open the store, and return the keyword arguments that `presence`, `parse` and `detect` share."""
    lists = {"classes": classes, "only": only, "synonyms": synonyms}
    return {"store": open_for_queries(store, config, sets), "annotations": annotations, "images": images, **lists}


@app.command()
@with_options_of(_test_set)
def presence(
    test: dict[str, Any],
    least: Annotated[int, Option(min=1, help="Test images that a class must be in to count.")] = 10,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Predict which classes are in a picture, by neighbours' votes and by an SVM."""
    from flobject_scale import evaluate

    table = evaluate.presence(**test, least=least)
    _report([table], out, test["store"].settings(), as_json)


@app.command()
@with_options_of(_test_set)
def parse(
    test: dict[str, Any],
    unaligned: Annotated[bool, Option(help="With classic features, also run with alignment off.")] = True,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score `parse` by pixels, and by class."""
    from flobject_scale import evaluate

    table = evaluate.parse(**test, unaligned=unaligned)
    _report([table], out, test["store"].settings(), as_json)


@app.command()
@with_options_of(_test_set)
def detect(
    test: dict[str, Any],
    label: Labels = None,
    min_side: Annotated[float, Option(min=0, help="True boxes with a shorter side are ignored.")] = 16,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Score `detect` by average precision, with each kind of context."""
    from flobject_scale import evaluate

    table = evaluate.detect(**test, labels=label or (), min_side=min_side)
    _report([table], out, test["store"].settings(), as_json)


def _numbers(text: str) -> list[int]:
    """Parse mask values that are separated by commas or spaces."""
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"{text!r} is not a list of mask values; write it like 85,170") from None


def _report(tables: Iterable["Table"], out: str | None, settings: "Settings", as_json: bool) -> None:
    """Print each table before saving it, so that a folder that cannot be written does not cost the result."""
    for table in tables:
        show({"table": table.name, "rows": table.rows}, [*table.lines(), ""], as_json)
        if out:
            table.save(out_folder(out, settings))
