"""Looking at a store, and looking after it."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from flobject_scale.cli.options import AsJson, with_settings, with_store, with_store_and_workers
from flobject_scale.cli.show import show
from flobject_scale.cli.status import show_status

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.settings import Settings

app = Typer()


@app.command()
@with_store
def status(
    store: "Store",
    check: Annotated[bool, Option("--check", help="Look at every source's path to count those that are gone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a store holds, and which inputs failed."""
    show_status(store.status(check=check), as_json, everything=True)


@app.command()
@with_store
def report(
    store: "Store",
    out: Annotated[str | None, Option(metavar="FILE.html", help="By default, report.html in the store.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML file with a store's figures, timings, topics and sample frames."""
    file = store.report(out)
    show({"report": file}, [f"wrote {file}"], as_json)


@app.command()
@with_store
def serve(
    store: "Store",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, Option(help="Any but a loopback address needs a token, in FLOBJECT_TOKEN.")] = "127.0.0.1",
    as_json: AsJson = False,
) -> None:
    """Serve the web page and the HTTP API."""
    from flobject_scale.web import app as web

    token = os.environ.get("FLOBJECT_TOKEN", "").strip()

    def announce(url: str) -> None:
        show({"url": url}, [f"serving {store.folder.uri} at {url}"], as_json)

    web.serve(store, host, port, token, announce)


@app.command()
@with_store_and_workers
def verify(store: "Store", as_json: AsJson = False) -> None:
    """Check every file, and mark damaged ones for `run` to rebuild."""
    damage = store.verify()
    lines = [f"{file.path} is {file.problem}" for file in damage]
    verdict = "`flobject run` with the same sources rebuilds or clears those" if damage else "the store is whole"
    show({"ok": not damage, "damaged": list(map(asdict, damage))}, [*lines, verdict], as_json)
    raise Exit(1 if damage else 0)


@app.command()
@with_store_and_workers
def remove(
    store: "Store",
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE...]", help="Sources, folders of them, or globs.")
    ] = None,
    only_these: Annotated[
        bool, Option("--only-these", help="Forget just these names. A content stays under its other names.")
    ] = False,
    all_names: Annotated[bool, Option("--all-names", help="Remove each content under all of its names.")] = False,
    gone: Annotated[bool, Option("--gone", help="Only those whose files are gone; they may come back.")] = False,
    with_labels: Annotated[bool, Option("--with-labels", help="With --gone, labelled pictures too.")] = False,
    undo: Annotated[bool, Option("--undo", help="Let later runs take these sources again.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete sources' rows, and keep them out of later runs."""
    names = store.remove(
        sources or (),
        only_these=only_these,
        all_names=all_names,
        gone=gone,
        with_labels=with_labels,
        undo=undo,
        dry_run=dry_run,
    )
    verb = "allowed" if undo else "removed"
    if dry_run:
        verb = "would allow" if undo else "would remove"
    lines = [f"{verb} {name}" for name in names] or ["nothing to remove"]
    show({verb.replace(" ", "_"): names}, lines, as_json)


@app.command()
@with_store
def relocate(
    store: "Store",
    old: Annotated[str, Argument(metavar="OLD", help="The file, folder or bucket's prefix as the store knows it.")],
    new: Annotated[str, Argument(metavar="NEW", help="Where it is now.")],
    no_check: Annotated[bool, Option("--no-check", help="Read no file, and go by names and sizes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Point a store at sources that have moved."""
    result = store.relocate(old, new, check=not no_check)
    lines = [f"relocated {result.moved:,} files"]
    reasons = dict.fromkeys(result.missing, "it cannot be read at the new place")
    reasons |= dict.fromkeys(result.different, "the new place has other content")
    reasons |= dict.fromkeys(result.unproven, "the store has no digest of it; --no-check goes by its size")
    lines += [f"left {name}: {reason}" for name, reason in reasons.items()]
    show(asdict(result), lines, as_json)


@app.command()
@with_settings
def settings(chosen: "Settings", as_json: AsJson = False) -> None:
    """Print every setting with its meaning, as a TOML file."""
    show(chosen.flat(), chosen.as_toml().splitlines(), as_json)
