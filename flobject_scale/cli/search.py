"""Similar scenes, on the screen or in a file."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, Config, Labels, Sets, Uri, for_queries, opening_with, seconds
from flobject_scale.cli.show import each_input, show_hits
from flobject_scale.names import SHORTLIST

if TYPE_CHECKING:
    from flobject_scale.api import Store
    from flobject_scale.search.searcher import Hit

app = Typer()

Queries = Annotated[list[str], Argument(metavar="IMAGE...", help="Query pictures.")]


class Search(NamedTuple):
    store: "Store"
    hits: Callable[[str], list["Hit"]]


def _for_searches(
    store: Uri,
    k: Annotated[int, Option("-k", min=1, help="Hits for each query.")] = 10,
    by: By = None,
    rerank: Annotated[bool, Option("--rerank", help="Order the shortlist by SIFT Flow alignment.")] = False,
    shortlist: Annotated[int, Option(min=1, help="Shots to rerank.")] = SHORTLIST,
    label: Labels = None,
    source: Annotated[
        list[str] | None, Option(metavar="PATH", help="Only this file, folder or glob; may be repeated.")
    ] = None,
    start: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="Only from here in each video: 90 or 1:30.")
    ] = None,
    end: Annotated[float | None, Option(parser=seconds, metavar="TIME", help="Only up to here.")] = None,
    config: Config = None,
    sets: Sets = None,
) -> Search:
    opened = for_queries(store, config, sets)

    def hits(image: str) -> list["Hit"]:
        return opened.search(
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

    return Search(opened, hits)


with_search = opening_with(_for_searches)


@app.command()
@with_search
def search(searching: Search, images: Queries, as_json: AsJson = False) -> None:
    """Find similar scenes: one hit a shot, best first."""
    each_input(images, lambda image: show_hits(image, searching.hits(image), as_json), "query", as_json)
