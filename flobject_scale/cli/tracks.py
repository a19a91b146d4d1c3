"""`flobject track` and `flobject tracks`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option, Typer

from flobject_scale.arguments import box_in
from flobject_scale.cli.events import Zone, note_approximate
from flobject_scale.cli.options import AsJson, DryRun, SomeSources, with_filters, with_store, with_store_and_workers
from flobject_scale.cli.show import show
from flobject_scale.errors import UsageError
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.progress import clock

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.tracks.counting import Count
    from flobject_scale.tracks.listing import Track

app = Typer()

_FEW = 10  # videos that could not be tracked are listed; the JSON has all


@app.command()
@with_store_and_workers
def track(store: "Store", sources: SomeSources = None, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Follow each moving thing through its shot, with a mask, a box and one id."""
    result = store.track(sources or (), dry_run=dry_run)
    outcome = "are due" if dry_run else "were followed; `flobject tracks` lists what moved"
    lines = [f"{result.windows:,} windows of footage {outcome}"]
    if not (result.windows or result.failed or dry_run):
        lines = ["no footage was due: the videos are tracked already, or nothing moves in them"]
    lines += (f"not tracked: {video.source}: {video.reason}" for video in result.failed[:_FEW])
    if len(result.failed) > _FEW:
        lines.append(f"not tracked: {len(result.failed) - _FEW:,} more, which --json lists")
    show(asdict(result), lines, as_json)
    note_approximate(store, sources)
    if result.failed and not (result.videos or dry_run):
        raise Exit(1)


@app.command()
@with_filters
@with_store
def tracks(
    store: "Store",
    filters: dict[str, Any],
    zone: Zone = None,
    line: Annotated[
        str | None, Option(metavar="X1,Y1,X2,Y2", help="Count the crossings of this line, by direction and group.")
    ] = None,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out tracks that score less.")] = LIKELY_SCORE,
    as_json: AsJson = False,
) -> None:
    """List the tracks by source and time, or count those that cross a line."""
    results: Sequence[Count | Track]
    if line is None:
        results = store.tracks(zone=None if zone is None else box_in(zone), min_score=min_score, **filters)
        lines = _track_lines(results)
    elif zone is None:
        results = store.count_crossings(_numbers(line), min_score=min_score, **filters)
        lines = _count_lines(results)
    else:
        raise UsageError("give --zone or --line, not both; a line counts only between its two ends")
    if as_json:
        for result in results:
            # A track's path is left out, as it is from its repr.
            show({field.name: getattr(result, field.name) for field in fields(result) if field.repr}, (), as_json)
    else:
        show({}, lines, as_json)
    note_approximate(store, filters["sources"])


def _numbers(text: str) -> list[float]:
    """Parse numbers with commas between them. Anything else gives none, which the call refuses in its own words."""
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return []


def _track_lines(tracks: Sequence["Track"]) -> Iterator[str]:
    """Yield a table of tracks, with the centres of their first and last boxes."""
    if not tracks:
        yield "no tracks"
        return
    rows: list[tuple[str, ...]] = [("start", "seconds", "score", "group", "from", "to", "id", "source")]
    for track in tracks:
        ends = (f"{x + width // 2},{y + height // 2}" for x, y, width, height in (track.first_box, track.last_box))
        seconds = f"{track.end - track.start:.1f}"
        rows.append(
            (clock(track.start), seconds, f"{track.score:.2f}", _group(track), *ends, track.track_id, track.source)
        )
    yield from _aligned(rows)


def _count_lines(counts: Sequence["Count"]) -> Iterator[str]:
    """Yield a table of counts, and their sum in each direction."""
    if not counts:
        yield "no chosen track crosses that line"
        return
    rows = [("count", "direction", "group", "source")]
    rows += ((f"{count.count:,}", count.direction, _group(count), count.source) for count in counts)
    yield from _aligned(rows)
    sums = Counter[str]()
    for count in counts:
        sums[count.direction] += count.count
    yield "in all: " + ", ".join(f"{total:,} {direction}" for direction, total in sorted(sums.items()))


def _group(result: "Count | Track") -> str:
    """Return a group's number, with its name if it has one."""
    return "none" if result.group is None else f"{result.group} {result.name}".rstrip()


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield rows of cells as lines, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        yield "  ".join([*map(str.ljust, cells, widths), last])
