"""Shots that are like a picture, fit a description or show an object: on the screen or in a file."""

import os
import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option, Typer

from flobject_scale.arguments import box_in
from flobject_scale.cli.options import (
    Address,
    AsJson,
    Command,
    Config,
    Sets,
    Uri,
    Workers,
    open_for_batches,
    with_filters,
    with_metrics,
    with_options_of,
    with_search_options,
)
from flobject_scale.cli.show import for_each_input, show_hits
from flobject_scale.errors import FlobjectError, MissingError, UsageError

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.search.searcher import Hit
    from flobject_scale.settings import Access

app = Typer()

Queries = Annotated[list[str] | None, Argument(metavar="[IMAGE...]", help="Query pictures, or folders of them.")]
Texts = Annotated[list[str] | None, Option(metavar="WORDS", help="Search by a description; may be repeated.")]
TextList = Annotated[str | None, Option(metavar="LIST", help="A file of descriptions to search by, one a line.")]
BoxOption = Annotated[str | None, Option(metavar="X,Y,W,H", help="Search for the object in these pixels of IMAGE.")]
ObjectIds = Annotated[
    list[str] | None, Option("--object", metavar="ID", help="Search for an object or a track; may be repeated.")
]


class _Query(NamedTuple):
    name: str  # the text, the object's id, or the picture's path
    column: str  # that its kind adds to a table of hits; see `show_hits`
    arguments: dict[str, Any]  # of `Store.search`

    def __str__(self) -> str:
        return self.name


class Searches(NamedTuple):
    """A command's queries other than pictures, with the store and the options that all of them share."""

    store: "Store"
    texts: list[str]
    box: str | None
    object_ids: list[str]
    options: dict[str, Any]

    def run(self, images: list[str] | None, on_hits: Callable[[str, list["Hit"], str], None], as_json: bool) -> None:
        """Search for each query, and call `on_hits` with its name, its hits and the extra column of its kind."""
        queries = self._queries(images)
        answers = self.store.search_many((query.arguments for query in queries), **self.options)

        def answer(query: _Query) -> None:
            hits = next(answers)
            if isinstance(hits, FlobjectError):
                raise hits
            on_hits(query.name, hits, query.column)

        for_each_input(queries, answer, "query", as_json)

    def _queries(self, images: list[str] | None) -> list[_Query]:
        """Return a query for each text, object and picture, after checking that the options go together."""
        box = None if self.box is None else box_in(self.box)
        if images and not any(map(_may_be_path, images)):
            raise UsageError(f"there is no picture {images[0]}; for words, give --text {shlex.quote(' '.join(images))}")
        pictures = self._pictures_in(images) if images else []
        if box and len(pictures) != 1:
            raise UsageError("--box needs the one picture that it is in")
        if not (pictures or self.texts or self.object_ids):
            raise UsageError("give a picture to search for, or --text WORDS")
        queries = [_Query(text, "", {"text": text}) for text in self.texts]
        queries += [_Query(object_id, "box", {"object_id": object_id}) for object_id in self.object_ids]
        queries += [_Query(name, "box" if box else "picture", {"image": name, "box": box}) for name in pictures]
        return queries

    def _pictures_in(self, images: list[str]) -> list[str]:
        """Return the pictures in some files and folders, and start to load the model if it is to describe them."""
        from flobject_scale.encoders.descriptors import start_loading_model
        from flobject_scale.ingest.listing.inputs import list_queries

        settings = self.store.settings()
        pictures = list_queries(images, settings.source)
        if (self.options["by"] or settings.features.scene_kind) == "learned":
            start_loading_model(settings)
        return pictures


def _may_be_path(text: str) -> bool:
    """Tell a path from a word of a description that was given without `--text`."""
    return bool(re.search(r"[./*]", text)) or os.path.exists(text)


@with_filters
@with_search_options()
def _prepare_searches(
    store: Uri,
    filters: dict[str, Any],
    options: dict[str, Any],
    text: Texts = None,
    box: BoxOption = None,
    text_list: TextList = None,
    objects: ObjectIds = None,
    config: Config = None,
    sets: Sets = None,
    workers: Workers = None,
    address: Address = None,
) -> Searches:
    """Open the store, and gather the options that `search` and `export hits` share."""
    opened = open_for_batches(store, config, sets, workers=workers, address=address)
    texts = [*(text or ()), *(_lines_of(text_list, opened.settings().source) if text_list else ())]
    return Searches(opened, texts, box, objects or [], options | filters)


def _lines_of(name: str, access: "Access") -> list[str]:
    """Return the lines of a text file that are not blank."""
    from flobject_scale.files.storage import absolute, decoded_text, storage_for
    from flobject_scale.files.whole_files import LIST, read_whole

    uri = absolute(name)
    try:
        content = read_whole(storage_for(uri, access).stat(uri), LIST, access)
    except MissingError:
        raise UsageError(f"there is no file {name}; --text-list takes a file with a description on each line") from None
    lines = [line.strip() for line in decoded_text(content).splitlines() if line.strip()]
    if not lines:
        raise UsageError(f"{name} is empty; --text-list takes a file with a description on each line")
    return lines


def with_searches(command: Command) -> Command:
    """Add the options of a batch of queries, and pass its `Searches` as the command's first parameter."""
    return with_metrics(with_options_of(_prepare_searches)(command))


@app.command()
@with_searches
def search(searches: Searches, images: Queries = None, as_json: AsJson = False) -> None:
    """Find shots and tracks by a picture, by words or by an object: one hit for each, best first."""
    searches.run(images, lambda query, hits, column: show_hits(query, hits, column, as_json), as_json)
