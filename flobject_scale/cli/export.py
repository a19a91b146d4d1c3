"""`flobject export`."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from flobject_scale.cli.options import AsJson, ModelName, with_store
from flobject_scale.cli.search import Queries, Search, with_search
from flobject_scale.cli.show import each_input, out_file, show

if TYPE_CHECKING:
    from flobject_scale.api import Store

app = Typer(help="Write parts of a store as ordinary files.", no_args_is_help=True)


@app.command()
@with_search
def hits(
    searching: Search,
    images: Queries,
    out: Annotated[str, Option(metavar="FILE.csv", help="The file to write.")],
    as_json: AsJson = False,
) -> None:
    """Search, and save the hits as a spreadsheet."""
    from flobject_scale.media.encode import encode_csv
    from flobject_scale.search.searcher import Hit

    folder, name = out_file(out, ".csv", searching.store.settings())
    rows: list[dict[str, Any]] = []

    def answer(image: str) -> None:
        rows.extend({"query": image, "rank": rank, **asdict(hit)} for rank, hit in enumerate(searching.hits(image), 1))

    each_input(images, answer, "query", as_json)
    folder.write(name, encode_csv(rows, ["query", "rank", *(field.name for field in fields(Hit))]))
    show({"hits": len(rows), "file": out}, [f"wrote {len(rows):,} hits to {out}"], as_json)


@app.command()
@with_store
def pairs(
    store: "Store",
    out: Annotated[str, Option(metavar="DIR", help="For a folder of each source's pairs, and pairs.csv.")],
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE...]", help="Only these files, folders or globs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save frame pairs and their dense flow. The store needs extract.keep_pairs."""
    count = store.export_pairs(out, sources or ())
    show({"pairs": count, "folder": out}, [f"wrote {count:,} pairs to {out}"], as_json)


@app.command()
@with_store
def model(
    store: "Store",
    out: Annotated[str, Option(metavar="FILE.npz", help="The file to write.")],
    model: ModelName = "default",
    as_json: AsJson = False,
) -> None:
    """Save a model as one file, which `analyze --model` uses without the store."""
    folder, name = out_file(out, ".npz", store.settings())
    folder.write(name, store.analyzer(model).to_bytes())
    show({"model": model, "file": out}, [f"wrote {out}"], as_json)
