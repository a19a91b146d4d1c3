"""The commands that run on Ray."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, Exclude, ModelName, with_store_and_workers
from flobject_scale.cli.show import show, show_status
from flobject_scale.errors import FlobjectError, UsageError

if TYPE_CHECKING:
    from flobject_scale.api import Store
    from flobject_scale.ingest.extract import Intake

app = Typer()

Inputs = Annotated[
    list[str] | None, Argument(metavar="SOURCE...", help="Files, folders, globs, s3:// prefixes or CSV lists.")
]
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
    as_json: AsJson = False,
) -> None:
    """Extract, index and train. Run again, it does only what is missing."""
    intake = store.run(sources or (), exclude=exclude or (), retry_failed=retry_failed, refresh=refresh, by=by)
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
        return show(asdict(cost), [f"it would encode {cost}" if cost.frames else "the index is current"], as_json)
    store.index(by, drop=drop)
    return show_status(store.status(), as_json)


@app.command()
@with_store_and_workers
def vocabulary(store: "Store", as_json: AsJson = False) -> None:
    """Learn new visual words from the stored frames."""
    store.vocabulary()
    show_status(store.status(), as_json)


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
