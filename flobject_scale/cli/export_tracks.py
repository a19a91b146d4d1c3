"""`flobject export tracks`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option, Typer

from flobject_scale.arguments import box_in
from flobject_scale.cli.events import Zone
from flobject_scale.cli.options import AsJson, with_filters, with_store
from flobject_scale.cli.show import show
from flobject_scale.files.clouds import SCHEMES
from flobject_scale.names import LIKELY_SCORE, TrackFormat

if TYPE_CHECKING:
    from flobject_scale.api.store import Store

app = Typer()

_FEW = 10  # videos that were left out are listed; the JSON has all


@app.command()
@with_filters
@with_store
def tracks(
    store: "Store",
    filters: dict[str, Any],
    out: Annotated[str, Option(metavar="DIR", help=f"A folder, or an {SCHEMES} prefix.")],
    format: Annotated[
        TrackFormat, Option(help="MOTChallenge lines, DAVIS masks, COCO video instances, or videos with masks drawn.")
    ] = "mot",
    zone: Zone = None,
    min_score: Annotated[float, Option(min=0, max=1, help="Leave out tracks that score less.")] = LIKELY_SCORE,
    as_json: AsJson = False,
) -> None:
    """Save the tracks for every frame of their videos, at the videos' own size."""
    zone_box = None if zone is None else box_in(zone)
    exported = store.export_tracks(out, format, zone=zone_box, min_score=min_score, **filters)
    lines = [f"wrote {exported.tracks:,} tracks of {exported.videos:,} videos to {out}"]
    lines += (f"left out: {video.source}: {video.reason}" for video in exported.failed[:_FEW])
    if len(exported.failed) > _FEW:
        lines.append(f"left out: {len(exported.failed) - _FEW:,} more, which --json lists")
    show(asdict(exported) | {"folder": out}, lines, as_json)
    if exported.failed:
        raise Exit(1)
