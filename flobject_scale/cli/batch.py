"""The commands that run on Ray."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import (
    SOURCES_HELP,
    AsJson,
    By,
    DryRun,
    Exclude,
    ModelName,
    SomeSources,
    with_store_and_workers,
)
from flobject_scale.cli.show import show
from flobject_scale.cli.status import show_status
from flobject_scale.columns.reference import METAVAR
from flobject_scale.errors import FlobjectError, UsageError

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.ingest.tally import Intake

app = Typer()

Inputs = Annotated[list[str] | None, Argument(metavar="SOURCE...", help=SOURCES_HELP)]
Refresh = Annotated[
    bool, Option("--refresh", help="Extract again what an older extractor made; with no SOURCE, all of it.")
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try quarantined inputs again.")]


@app.command()
@with_store_and_workers
def run(
    store: "Store",
    sources: Inputs = None,
    exclude: Exclude = None,
    retry_failed: RetryFailed = False,
    refresh: Refresh = False,
    by: Annotated[str | None, Option(metavar="ENCODER", help="Build this index too: `text` is for words.")] = None,
    columns: Annotated[
        list[str] | None, Option("--column", metavar=METAVAR, help="Keep this column current; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Extract, index and train. Run again, it does only what is missing."""
    with redirect_stdout(sys.stderr):  # a user's function may print
        intake = store.run(
            sources or (),
            exclude=exclude or (),
            retry_failed=retry_failed,
            refresh=refresh,
            by=by,
            columns=columns or (),
        )
    _conclude(store, intake, as_json)


@app.command()
@with_store_and_workers
def extract(
    store: "Store",
    sources: Inputs = None,
    exclude: Exclude = None,
    retry_failed: RetryFailed = False,
    refresh: Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Store the frames, shots, flow and features of videos and images."""
    intake = store.extract(sources or (), exclude=exclude or (), retry_failed=retry_failed, refresh=refresh)
    _conclude(store, intake, as_json)


@app.command()
@with_store_and_workers
def train(store: "Store", model: ModelName = "default", as_json: AsJson = False) -> None:
    """Train a model on the corpus as it now stands."""
    store.train(model)
    show_status(store.status(), as_json)


@app.command()
@with_store_and_workers
def index(
    store: "Store",
    by: By = None,
    drop: Annotated[bool, Option("--drop", help="Delete that index, so that runs stop keeping it current.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="With --by text, only estimate the cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build an index, or add the frames that it lacks."""
    if dry_run:
        if by != "text" or drop:
            raise UsageError("--dry-run is for building the index --by text")
        cost = store.text_cost()
        show(asdict(cost), [f"it would encode {cost}" if cost.frames else "the index is current"], as_json)
        return
    store.index(by, drop=drop)
    show_status(store.status(), as_json)


@app.command()
@with_store_and_workers
def vocabulary(store: "Store", as_json: AsJson = False) -> None:
    """Learn new visual words from the stored frames."""
    store.vocabulary()
    show_status(store.status(), as_json)


@app.command()
@with_store_and_workers
def compute(
    store: "Store",
    function: Annotated[str, Argument(metavar=METAVAR, help="A function or class. MODULE:NAME works too.")],
    sources: SomeSources = None,
    drop: Annotated[bool, Option("--drop", help="Delete its values instead. The NAME alone will do.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Run your own function over the stored frames, and keep its values as a column."""
    if drop:
        if dry_run:
            raise UsageError("--drop has no dry run; `flobject status` shows how many frames a column has")
        frames = store.drop_column(function, sources or ())
        show({"dropped": frames}, [f"dropped the values of {frames:,} frames"], as_json)
        return
    with redirect_stdout(sys.stderr):  # the function may print
        result = store.compute(function, sources or (), dry_run=dry_run)
    verb = "are due for" if dry_run else "were computed by"
    show(asdict(result), [f"{result.frames:,} frames {verb} {result.name}"], as_json)


@app.command()
@with_store_and_workers
def compact(store: "Store", as_json: AsJson = False) -> None:
    """Join small files into fewer, larger ones."""
    result = store.compact()
    show(asdict(result), [f"{result.files_before:,} files are now {result.files_after:,}"], as_json)


def _conclude(store: "Store", intake: "Intake", as_json: bool) -> None:
    """Show the status, and then fail if all that was new has failed, so that a scheduled job raises its alarm."""
    show_status(store.status(), as_json, intake)
    if intake.has_only_failures:
        raise FlobjectError(f"no new input was usable ({intake.new:,} failed); `flobject status` gives the reasons")
