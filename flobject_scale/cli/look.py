"""The commands that start no Ray."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from flobject_scale.cli.options import AsJson, By, seconds, with_settings, with_store
from flobject_scale.cli.show import each_input, show, show_hits, show_status

if TYPE_CHECKING:
    from flobject_scale.api import Store
    from flobject_scale.settings import Settings

app = Typer()


@app.command()
@with_store
def search(
    store: "Store",
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Query pictures.")],
    k: Annotated[int, Option("-k", min=1, help="Hits for each query.")] = 10,
    by: By = None,
    rerank: Annotated[bool, Option("--rerank", help="Order the shortlist by SIFT Flow alignment.")] = False,
    shortlist: Annotated[int, Option(min=1, help="Shots to rerank.")] = 20,
    label: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Only what has this class; may be repeated.")
    ] = None,
    source: Annotated[
        list[str] | None, Option(metavar="PATH", help="Only this file, folder or glob; may be repeated.")
    ] = None,
    start: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="Only from here in each video: 90 or 1:30.")
    ] = None,
    end: Annotated[float | None, Option(parser=seconds, metavar="TIME", help="Only up to here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find similar scenes: one hit a shot, best first."""

    def answer(image: str) -> None:
        hits = store.search(
            image,
            k,
            by=by,
            rerank=rerank,
            shortlist=shortlist,
            labels=label or (),
            sources=source or (),
            start=start,
            end=end,
        )
        show_hits(image, hits, as_json)

    each_input(images, answer, "query", as_json)


@app.command()
@with_store
def status(store: "Store", as_json: AsJson = False) -> None:
    """Say what a store holds, and which inputs failed."""
    show_status(store.status(), as_json, everything=True)


@app.command()
@with_store
def verify(store: "Store", as_json: AsJson = False) -> None:
    """Check every file, and mark damaged ones for `run` to rebuild."""
    damage = store.verify()
    lines = [f"{found.path} is {found.problem}" for found in damage]
    verdict = "`flobject run` with the same sources rebuilds what is damaged" if damage else "the store is whole"
    show({"ok": not damage, "damaged": list(map(asdict, damage))}, [*lines, verdict], as_json)
    raise Exit(1 if damage else 0)


@app.command()
@with_store
def remove(
    store: "Store",
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Sources, folders of them, or globs.")],
    undo: Annotated[bool, Option("--undo", help="Let later runs take these sources again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete sources' rows, and keep them out of later runs."""
    names, verb = store.remove(sources, undo=undo), "allowed" if undo else "removed"
    show({verb: names}, [f"{verb} {name}" for name in names], as_json)


@app.command()
@with_settings
def settings(chosen: "Settings", as_json: AsJson = False) -> None:
    """Print every setting with its meaning, as a TOML file."""
    show(chosen.flat(), chosen.as_toml().splitlines(), as_json)
