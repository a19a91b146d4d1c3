"""`flobject export clips`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import BadParameter, Exit, Option, Typer

from flobject_scale.arguments import Filters, box_in, limits_whole_shots
from flobject_scale.cli.events import Zone, note_approximate
from flobject_scale.cli.options import (
    AsJson,
    seconds,
    with_filters,
    with_options_of,
    with_search_options,
    with_store_and_workers,
)
from flobject_scale.cli.search import BoxOption, ObjectIds, Searches, Texts
from flobject_scale.cli.show import show
from flobject_scale.errors import UsageError
from flobject_scale.files.clouds import SCHEMES
from flobject_scale.names import SHARD_MEGABYTES

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.export.funnel import Step
    from flobject_scale.export.selection import Selection
    from flobject_scale.search.searcher import Hit

app = Typer()  # joins `flobject export`

_MARGIN = 1  # seconds


def _rate(text: str) -> float:
    """Parse a frame rate such as 10, 29.97 or 30000/1001."""
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError):
        raise BadParameter("write frames a second, as in 10, 29.97 or 30000/1001") from None


def _clip_options(
    clean: Annotated[bool, Option("--clean", help="Leave out the shots' dissolves, fades and wipes.")] = False,
    window: Annotated[
        float | None,
        Option(
            parser=seconds, metavar="SECONDS", help="Divide the footage into clips of this length, and filter those."
        ),
    ] = None,
    stride: Annotated[
        float | None,
        Option(parser=seconds, metavar="SECONDS", help="From one window's start to the next; by default their length."),
    ] = None,
    per_shot: Annotated[int | None, Option(min=1, metavar="N", help="Keep the best N clips of each shot.")] = None,
    per_source: Annotated[int | None, Option(min=1, metavar="N", help="Keep the best N clips of each source.")] = None,
    rank_by: Annotated[
        str | None, Option(metavar="EXPRESSION", help="A number that is highest for the best, as in `sharpness`.")
    ] = None,
    split: Annotated[
        str | None,
        Option(
            metavar="NAME=SHARE,...",
            help="As in `train=0.9,val=0.1`; no footage gets on two sides.",
        ),
    ] = None,
    sample: Annotated[int | None, Option(min=1, metavar="N", help="Keep N of the clips, at random.")] = None,
    balance: Annotated[bool, Option("--balance", help="Sample evenly over scenes and sources.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="Of the split and the sample; 0 by default.")] = None,
    size: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="Of every clip, without black bars. One number is a square.")
    ] = None,
    fit: Annotated[
        Literal["crop", "pad"] | None, Option(help="How a picture of another shape gets that size; by default `crop`.")
    ] = None,
    fps: Annotated[float | None, Option(parser=_rate, metavar="RATE", help="Every clip's frames a second.")] = None,
    format: Annotated[
        Literal["mp4", "webdataset"], Option(help="A file for each clip, or tar shards of clips and their JSON rows.")
    ] = "mp4",
    shard_size: Annotated[
        float | None, Option(metavar="MB", help=f"About how large each shard is; {SHARD_MEGABYTES} by default.")
    ] = None,
) -> dict[str, Any]:
    """Return the arguments of `ClipOptions`."""
    return locals()


@app.command()
@with_filters
@with_search_options("k", "min_score", "by")
@with_options_of(_clip_options, "clip_options")
@with_store_and_workers
def clips(
    store: "Store",
    *,
    out: Annotated[
        str | None, Option(metavar="DIR", help=f"A folder or {SCHEMES} prefix, for clips and manifest.parquet.")
    ] = None,
    clip_options: dict[str, Any],
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what each filter removes.")] = False,
    filters: dict[str, Any],
    like: Annotated[
        list[str] | None, Option(metavar="IMAGE", help="Take a search's hits, not whole shots; may be repeated.")
    ] = None,
    text: Texts = None,
    box: BoxOption = None,
    objects: ObjectIds = None,
    options: dict[str, Any],
    events: Annotated[bool, Option("--events", help="Take the spans in which something moves on its own.")] = False,
    margin: Annotated[
        float | None, Option(metavar="SECONDS", help=f"Kept before and after each event; {_MARGIN} by default.")
    ] = None,
    zone: Zone = None,
    as_json: AsJson = False,
) -> None:
    """Save shots, or windows of them, as MP4 files or a training set. Run again, it brings the folder up to date."""
    if out and not dry_run:
        _start_decoder(store, is_sized=bool(clip_options["size"]))
    from flobject_scale.api.clips import export_selection, funnel_of
    from flobject_scale.arguments import checked_filters
    from flobject_scale.export.clip_options import ClipOptions
    from flobject_scale.export.selection import ALL_SHOTS, select_events
    from flobject_scale.export.shares import side_lines

    how = ClipOptions(**clip_options)
    is_search = bool(like or text or box or objects)
    if not (out or dry_run):
        raise UsageError("give --out DIR, or --dry-run")
    if not events and (margin is not None or zone is not None):
        raise UsageError("--margin and --zone are for --events")
    if events and (is_search or how.clean):
        raise UsageError("--events goes with neither a search nor --clean")
    if is_search and how.clean:
        raise UsageError("--clean is for whole shots, and not for a search's hits")

    # Windows are filtered themselves. Without windows, the search or the list of events applies the filters.
    span_filters = _without_limits_on_shots(filters) if how.window else filters
    clip_filters = checked_filters(filters if how.window or not (events or is_search) else {})
    selection = ALL_SHOTS
    if events:
        zone_box = None if zone is None else box_in(zone)
        found = store.events(zone=zone_box, margin=_MARGIN if margin is None else margin, **span_filters)
        selection = select_events(found, cast(Filters, span_filters), zone_box, margin)
        note_approximate(store, filters["sources"])
    elif is_search:
        videos_only = span_filters | {"start": filters["start"] or 0}  # any bound on time leaves out stills
        selection = _search_hits(Searches(store, text or [], box, objects or [], videos_only | options), like or [])

    if dry_run or not out:
        steps = funnel_of(store, selection, clip_filters, how).steps
        lines = [*_step_lines(steps), *side_lines(steps[-1].sides, how.shares)]
        show({"steps": list(map(asdict, steps))}, lines, as_json)
        return
    exported = export_selection(store, out, selection, clip_filters, how)
    lines = [*exported.summary(out), *side_lines(exported.steps[-1].sides, how.shares)]
    show(asdict(exported) | {"folder": out}, lines, as_json)
    if exported.failed:
        raise Exit(1)


def _start_decoder(store: "Store", *, is_sized: bool) -> None:
    """Have the decoder's process load its libraries while this one loads its own, unless workers will do the work."""
    from flobject_scale.media.sandbox.decoder import shared_decoder

    if not (store.workers or store.address):
        shared_decoder(store.settings().faults.stall_seconds).start_for_clips(are_sized=is_sized)


def _without_limits_on_shots(filters: dict[str, Any]) -> dict[str, Any]:
    """Unset the filters that would judge a window by its whole shot."""
    return {name: None if name == "where" or limits_whole_shots(name) else value for name, value in filters.items()}


def _search_hits(searches: Searches, images: list[str]) -> "Selection":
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


def _step_lines(steps: Sequence["Step"]) -> Iterator[str]:
    """Yield a table of what each step removes and leaves."""
    yield f"{'removed':>10}{'hours':>10}{'left':>12}{'hours':>10}  step"
    for step in steps:
        removed = f"{step.removed_clips:>10,}{step.removed_hours:>10,.3f}"
        yield f"{removed}{step.clips:>12,}{step.hours:>10,.3f}  {step.name}"
