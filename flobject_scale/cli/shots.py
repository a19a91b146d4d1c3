"""The list of whole shots."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer

from flobject_scale.cli.options import AsJson, with_filters, with_store
from flobject_scale.cli.show import out_file, show
from flobject_scale.errors import UsageError
from flobject_scale.names import ShotFormat

if TYPE_CHECKING:
    from flobject_scale.api.store import Store

app = Typer()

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
