"""Whole shots, as a list or as clips."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Exit, Option, Typer

from flobject_scale.arguments import Filters, box_in
from flobject_scale.cli.events import Zone, note_approximate
from flobject_scale.cli.options import AsJson, with_filters, with_search_options, with_store, with_store_and_workers
from flobject_scale.cli.search import BoxOption, ObjectIds, Searches, Texts
from flobject_scale.cli.show import out_file, show
from flobject_scale.errors import UsageError
from flobject_scale.files.clouds import SCHEMES
from flobject_scale.names import ShotFormat

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.export.clips import ExportedClips
    from flobject_scale.export.selection import Selection
    from flobject_scale.search.searcher import Hit

app = Typer()
exports = Typer()  # joins `flobject export`

_MARGIN = 1  # seconds
_BY_SUFFIX: dict[str, ShotFormat] = {"csv": "csv", "edl": "edl", "json": "json", "jsonl": "json", "txt": "table"}
# How a list of shots begins, in each of those formats.
_SIGNATURE = (
    rb'\xef\xbb\xbfsource,start,end,begins,|TITLE: +Shots|\{"source": ".*?", "start": |start +seconds +timecode'
)


@app.command()
@with_filters
@with_store
def shots(
    store: "Store",
    filters: dict[str, Any],
    kind: Annotated[ShotFormat | None, Option("--format", help="`edl` is CMX 3600. By default, a table.")] = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Write a .csv, .edl, .json or .txt file.")] = None,
    as_json: AsJson = False,
) -> None:
    """List whole shots, by source and time."""
    from flobject_scale.export.places import check_file
    from flobject_scale.export.shots import encoded_shots, write_shots

    suffix = (out or "").rpartition(".")[2].lower()
    kind = kind or _BY_SUFFIX.get(suffix)
    if out and not kind:
        raise UsageError(f"--out {out} should name a .csv, .edl, .json or .txt file, or have a --format")
    kind = kind or ("json" if as_json else "table")
    catalogue = store.reader.catalogue()
    chosen = store.iter_shots(**filters)
    if out:
        folder, name = out_file(out, suffix, store.settings())
        check_file(folder, name, store.folder, _SIGNATURE)
        written_names = write_shots(catalogue, chosen, kind, folder, name)
        files = [out.removesuffix(name) + written for written in written_names]  # in the folder as the user wrote it
        show({"file": out, "files": files}, [f"wrote {file}" for file in files], as_json)
    else:
        sys.stdout.buffer.writelines(encoded_shots(catalogue, chosen, kind))


@exports.command()
@with_filters
@with_search_options("k", "min_score", "by")
@with_store_and_workers
def clips(
    store: "Store",
    filters: dict[str, Any],
    options: dict[str, Any],
    out: Annotated[str, Option(metavar="DIR", help=f"A folder or {SCHEMES} prefix, for clips and manifest.parquet.")],
    like: Annotated[
        list[str] | None, Option(metavar="IMAGE", help="Take a search's hits, not whole shots; may be repeated.")
    ] = None,
    text: Texts = None,
    box: BoxOption = None,
    objects: ObjectIds = None,
    clean: Annotated[bool, Option("--clean", help="Leave out the shots' dissolves, fades and wipes.")] = False,
    events: Annotated[bool, Option("--events", help="Take the spans in which something moves on its own.")] = False,
    margin: Annotated[
        float | None, Option(metavar="SECONDS", help=f"Kept before and after each event; {_MARGIN} by default.")
    ] = None,
    zone: Zone = None,
    as_json: AsJson = False,
) -> None:
    """Save shots as MP4 files, exact to the frame and with their sound. Run again, it brings the folder up to date."""
    from flobject_scale.export.selection import select_events, select_shots

    selection: Selection[Any]
    is_search = bool(like or text or box or objects)
    if not events and (margin is not None or zone is not None):
        raise UsageError("--margin and --zone are for --events")
    if events:
        if is_search or clean:
            raise UsageError("--events goes with neither a search nor --clean")
        zone_box = None if zone is None else box_in(zone)
        found = store.events(zone=zone_box, margin=_MARGIN if margin is None else margin, **filters)
        selection = select_events(found, cast(Filters, filters), zone_box)
        note_approximate(store, filters["sources"])
    elif is_search:
        if clean:
            raise UsageError("--clean is for whole shots, and not for a search's hits")
        videos_only = filters | {"start": filters["start"] or 0}  # any bound on time leaves out stills
        searches = Searches(store, text or [], box, objects or [], videos_only | options)
        selection = _search_hits(searches, like or [])
    else:
        selection = select_shots(store.iter_shots, cast(Filters, filters), clean=clean)
    exported = store.export_clips(out, selection, clean=clean)
    show(asdict(exported) | {"folder": out}, _summary(exported, out), as_json)
    if exported.failed:
        raise Exit(1)


def _search_hits(searches: Searches, images: list[str]) -> "Selection[Hit]":
    """Run the searches, and return their hits as an export's selection, which is incomplete if a query failed."""
    from flobject_scale.export.selection import select_hits
    from flobject_scale.ingest.listing.inputs import list_queries

    answers: list[list[Hit]] = []
    searches.run(images, lambda _query, hits, _column: answers.append(hits), as_json=False)
    pictures = list_queries(images, searches.store.settings().source)
    query_count = len(pictures) + len(searches.texts) + len(searches.object_ids)
    queries = {"like": images, "text": searches.texts, "box": searches.box, "objects": searches.object_ids}
    all_hits = (hit for hits in answers for hit in hits)
    return select_hits(all_hits, searches.options | queries, is_complete=len(answers) == query_count)


def _summary(exported: "ExportedClips", out: str) -> Iterator[str]:
    """Yield a line about what an export of clips did, and one for each source that failed."""
    parts = [f"wrote {exported.written:,} clips to {out}"]
    if exported.kept:
        parts.append(f"{exported.kept:,} were there already")
    if exported.removed:
        parts.append(f"deleted {exported.removed:,} stale ones")
    if exported.others:
        parts.append(f"the folder also has {exported.others:,} from other exports")
    yield "; ".join(parts)
    for failure in exported.failed:
        yield f"failed: {failure.clips:,} clips of {failure.source}: {failure.reason}"
