"""Shots that are like a picture, fit a description or show an object: on the screen or in a file."""

import os
import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option, Typer

from flobject_scale.arguments import box_in
from flobject_scale.cli.options import (
    AsJson,
    Config,
    Sets,
    Uri,
    for_queries,
    opening_with,
    with_filters,
    with_search_options,
)
from flobject_scale.cli.show import each_input, show_hits
from flobject_scale.errors import UsageError

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.search.searcher import Hit

app = Typer()

Queries = Annotated[list[str] | None, Argument(metavar="[IMAGE...]", help="Query pictures, or folders of them.")]
Texts = Annotated[list[str] | None, Option(metavar="WORDS", help="Search by a description; may be repeated.")]
BoxOption = Annotated[str | None, Option(metavar="X,Y,W,H", help="Search for the object in these pixels of IMAGE.")]
ObjectIds = Annotated[
    list[str] | None, Option("--object", metavar="ID", help="Search for a discovered object; may be repeated.")
]


class _Query(NamedTuple):
    name: str
    column: str  # that its kind adds to a table of hits
    arguments: dict[str, Any]  # of `Store.search`

    def __str__(self) -> str:
        return self.name


class Search(NamedTuple):
    """A command's queries other than pictures, with the store and the options that all of them share."""

    store: "Store"
    texts: list[str]
    box: str | None
    object_ids: list[str]
    options: dict[str, Any]

    def run(self, images: list[str] | None, take: Callable[[str, list["Hit"], str], None], as_json: bool) -> None:
        """Search for each query, and call `take` with its name, its hits and the extra column of its kind."""
        from flobject_scale.ingest.listing.inputs import list_queries

        box = None if self.box is None else box_in(self.box)
        if images and not any(map(_may_be_path, images)):
            raise UsageError(f"there is no picture {images[0]}; for words, give --text {shlex.quote(' '.join(images))}")
        pictures = list_queries(images, self.store.settings().source) if images else []
        if box and len(pictures) != 1:
            raise UsageError("--box needs the one picture that it is in")
        if not (pictures or self.texts or self.object_ids):
            raise UsageError("give a picture to search for, or --text WORDS")
        queries = [_Query(text, "", {"text": text}) for text in self.texts]
        queries += [_Query(key, "box", {"object_id": key}) for key in self.object_ids]
        queries += [_Query(name, "box" if box else "picture", {"image": name, "box": box}) for name in pictures]

        def answer(query: _Query) -> None:
            take(query.name, self.store.search(**query.arguments, **self.options), query.column)

        each_input(queries, answer, "query", as_json)


def _may_be_path(text: str) -> bool:
    """Tell a path from a word of a description that was given without `--text`."""
    return bool(re.search(r"[./*]", text)) or os.path.exists(text)


@with_filters
@with_search_options()
def _for_searches(
    store: Uri,
    filters: dict[str, Any],
    options: dict[str, Any],
    text: Texts = None,
    box: BoxOption = None,
    objects: ObjectIds = None,
    config: Config = None,
    sets: Sets = None,
) -> Search:
    return Search(for_queries(store, config, sets), text or [], box, objects or [], options | filters)


with_search = opening_with(_for_searches)


@app.command()
@with_search
def search(searching: Search, images: Queries = None, as_json: AsJson = False) -> None:
    """Find shots by a picture, by words or by an object: one hit a shot, best first."""
    searching.run(images, lambda query, hits, column: show_hits(query, hits, column, as_json), as_json)
