"""Similar scenes, on the screen or in a file."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, By, Config, Sets, Uri, for_queries, opening_with, with_filters
from flobject_scale.cli.show import each_input, show_hits
from flobject_scale.names import SHORTLIST

if TYPE_CHECKING:
    from flobject_scale.api import Store
    from flobject_scale.search.searcher import Hit

app = Typer()

Queries = Annotated[list[str], Argument(metavar="IMAGE...", help="Query pictures, or folders of them.")]


class Search(NamedTuple):
    store: "Store"
    hits: Callable[[str], list["Hit"]]

    def queries(self, names: list[str]) -> list[str]:
        from flobject_scale.ingest.inputs import list_queries

        return list_queries(names, self.store.settings().source)


@with_filters
def _for_searches(
    store: Uri,
    filters: dict[str, Any],
    k: Annotated[int, Option("-k", min=1, help="Hits for each query.")] = 10,
    by: By = None,
    rerank: Annotated[bool, Option("--rerank", help="Order the shortlist by SIFT Flow alignment.")] = False,
    shortlist: Annotated[int, Option(min=1, help="Shots to rerank.")] = SHORTLIST,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out hits that score less.")] = 0.0,
    config: Config = None,
    sets: Sets = None,
) -> Search:
    opened = for_queries(store, config, sets)
    return Search(
        opened, partial(opened.search, k=k, by=by, rerank=rerank, shortlist=shortlist, min_score=min_score, **filters)
    )


with_search = opening_with(_for_searches)


@app.command()
@with_search
def search(searching: Search, images: Queries, as_json: AsJson = False) -> None:
    """Find similar scenes: one hit a shot, best first."""
    each_input(
        searching.queries(images), lambda image: show_hits(image, searching.hits(image), as_json), "query", as_json
    )
