"""`flobject export`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, Typer

from flobject_scale.cli import clips, export_tracks
from flobject_scale.cli.options import AsJson, Labels, ModelName, SomeSources, with_store
from flobject_scale.cli.search import Queries, Searches, with_searches
from flobject_scale.cli.show import out_file, show
from flobject_scale.names import LIKELY_SCORE

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.search.searcher import Hit

app = Typer(name="export", help="Write parts of a store as ordinary files.", no_args_is_help=True)
app.add_typer(clips.app)
app.add_typer(export_tracks.app)

# How the files that these commands write begin. Only such a file is overwritten.
_HITS_SIGNATURE = rb"\xef\xbb\xbfquery,rank,frame_id,"
_MODEL_SIGNATURE = rb"PK\x03\x04.{26}format\.npy"


@app.command()
@with_searches
def hits(
    searches: Searches,
    out: Annotated[str, Option(metavar="FILE.csv", help="The file to write.")],
    images: Queries = None,
    as_json: AsJson = False,
) -> None:
    """Search, and save the hits as a spreadsheet."""
    from flobject_scale.export.hits import save_hits
    from flobject_scale.export.places import check_file

    folder, name = out_file(out, ".csv", searches.store.settings())
    check_file(folder, name, searches.store.folder, _HITS_SIGNATURE)
    answers: list[tuple[str, list[Hit]]] = []
    searches.run(images, lambda query, query_hits, _column: answers.append((query, query_hits)), as_json)
    count = save_hits(folder, name, answers)
    show({"hits": count, "file": out}, [f"wrote {count:,} hits to {out}"], as_json)


@app.command()
@with_store
def pairs(
    store: "Store",
    out: Annotated[str, Option(metavar="DIR", help="For a folder of each source's pairs, and pairs.csv.")],
    sources: SomeSources = None,
    as_json: AsJson = False,
) -> None:
    """Save frame pairs and their dense flow. The store needs extract.keep_pairs."""
    count = store.export_pairs(out, sources or ())
    show({"pairs": count, "folder": out}, [f"wrote {count:,} pairs to {out}"], as_json)


@app.command()
@with_store
def objects(
    store: "Store",
    out: Annotated[str, Option(metavar="DIR", help="For images/ and instances.json.")],
    sources: SomeSources = None,
    label: Labels = None,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out objects that score less.")] = LIKELY_SCORE,
    full_size: Annotated[bool, Option("--full-size", help="Take the pictures from the sources.")] = False,
    from_tracks: Annotated[
        bool, Option("--from-tracks", help="Take the masks from `track`, in one source frame a second.")
    ] = False,
    polygons: Annotated[bool, Option("--polygons", help="Write outlines, and not run lengths.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save the discovered objects, or views of tracks, as pictures and COCO instances."""
    exported = store.export_objects(
        out,
        sources or (),
        labels=label or (),
        min_score=min_score,
        full_size=full_size,
        from_tracks=from_tracks,
        polygons=polygons,
    )
    line = f"wrote {exported.objects:,} objects in {exported.images:,} pictures to {out}"
    if exported.left_out:
        line += f"; left out {exported.left_out:,} pictures whose sources could not be read"
    show(asdict(exported) | {"folder": out}, [line], as_json)
    if exported.left_out:
        raise Exit(1)


@app.command()
@with_store
def model(
    store: "Store",
    out: Annotated[str, Option(metavar="FILE.npz", help="The file to write.")],
    model: ModelName = "default",
    as_json: AsJson = False,
) -> None:
    """Save a model as one file, which `analyze --model` uses without the store."""
    from flobject_scale.export.places import check_file

    folder, name = out_file(out, ".npz", store.settings())
    check_file(folder, name, store.folder, _MODEL_SIGNATURE)
    folder.write(name, store.analyzer(model).to_bytes())
    show({"model": model, "file": out}, [f"wrote {out}"], as_json)
