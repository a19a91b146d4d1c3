"""`flobject events`."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from flobject_scale.arguments import box_in
from flobject_scale.cli.options import AsJson, with_filters, with_store
from flobject_scale.progress import clock, printable

if TYPE_CHECKING:
    from flobject_scale.api.store import Store
    from flobject_scale.shots.events import Event

app = Typer()

Zone = Annotated[
    str | None, Option(metavar="X,Y,WIDTH,HEIGHT", help="Only movement in this box, in the source's pixels.")
]


@app.command()
@with_filters
@with_store
def events(store: "Store", filters: dict[str, Any], zone: Zone = None, as_json: AsJson = False) -> None:
    """List the spans in which something moves on its own, by source and time."""
    found = store.events(zone=None if zone is None else box_in(zone), **filters)
    lines = (json.dumps(vars(event)) for event in found) if as_json else _table_lines(found)
    sys.stdout.buffer.writelines(f"{line}\n".encode(errors="replace") for line in lines)
    sys.stdout.flush()
    note_approximate(store, filters["sources"])


def note_approximate(store: "Store", sources: Sequence[str] | None) -> None:
    """Say how to get exact events, if some of the `sources`, or of all, have only those that stored frames give."""
    from flobject_scale.shots.stored_movements import count_without_movements

    key_frames, older = count_without_movements(store.reader.catalogue(), sources or ())
    if key_frames:
        store.progress.note(
            f"the events of {key_frames:,} videos are from their key frames alone; "
            "`flobject extract` on the same files finds them in all frames"
        )
    if older:
        store.progress.note(
            f"the events of {older:,} videos are from an earlier release's stored frames, and may miss brief or small "
            "things; `flobject run --refresh` finds them in the videos"
        )


def _table_lines(found: list["Event"]) -> Iterator[str]:
    """Yield a header, and a line for each event, in aligned columns. A "~" marks an approximate start."""
    if not found:
        yield "no events"
        return
    layout = "{:<12}{:>9}  {:<21}{}"
    yield layout.format("start", "seconds", "box", "source")
    for event in found:
        start = f"~{clock(event.start)}" if event.approximate else clock(event.start)
        box = ",".join(map(str, event.box))
        yield layout.format(start, f"{event.end - event.start:.2f}", box, printable(event.source))
