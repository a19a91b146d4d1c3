"""Stored pairs as ordinary files."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.media.drawing import flow_colours
from flobject_scale.media.encode import encode_csv, encode_flo, encode_png
from flobject_scale.progress import Progress
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source, source_id_of
from flobject_scale.store.folder import Folder

_LISTED = ("frame_id", "source", "time", "gap", "moving")
_COLUMNS = (*_LISTED, "width", "height", "image", "next_image", "dense_flow")


def export_pairs(catalogue: Catalogue, sources: Sequence[str], out: Folder, progress: Progress) -> int:
    """Write each pair's two pictures, its flow and a picture of that, and a list for `extract`. Returns how many."""
    if not catalogue.state.settings.get("extract.keep_pairs"):
        raise FlobjectError(
            "this store keeps no second frames; make one that does with "
            "`flobject extract SOURCE --store NEW --set extract.keep_pairs=true`"
        )
    wanted = {source.source_id: source for source in catalogue.chosen_sources(sources) if source.pairs}
    if not wanted:
        raise FlobjectError("there is no frame pair to export; name sources that are videos or listed pairs")
    lines = []
    with progress.task("export", sum(source.pairs for source in wanted.values()), "pairs") as advance:
        for row, flow in _pairs(catalogue, wanted):
            stem = _stem(row)
            files = {
                "image": (f"{stem}.a.jpg", row["image"]),
                "next_image": (f"{stem}.b.jpg", row["next_image"]),
                "flow": (f"{stem}.flo", encode_flo(flow)),
                "flow_picture": (f"{stem}.flow.png", encode_png(flow_colours(flow))),
            }
            for path, data in files.values():
                out.write(path, data)
            lines.append({column: path for column, (path, _) in files.items()} | {name: row[name] for name in _LISTED})
            advance(1)
    out.write("pairs.csv", encode_csv(sorted(lines, key=lambda line: line["image"])))
    return len(lines)


def _pairs(catalogue: Catalogue, sources: Mapping[str, Source]) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    for shard, table in catalogue.rows_of(sources.values(), ["camera"]):
        rows = table["row"].filter(table["camera"].is_valid()).to_numpy()
        for group in tables.read_rows(catalogue.folder, shard.file, _COLUMNS, rows):
            flows = tables.arrays_in(group["dense_flow"])
            for row, flow in zip(group.drop_columns("dense_flow").to_pylist(), flows, strict=True):
                row["source"] = sources[source_id_of(row["frame_id"])].source
                yield row, flow.reshape(row["height"], row["width"], 2)


def _stem(row: dict[str, Any]) -> str:
    """Return a folder for each source, which two sources of one name do not share, and the time in microseconds."""
    name = re.sub(r"\W+", "-", posixpath.splitext(posixpath.basename(row["source"]))[0]).strip("-")[:50]
    identity, time = row["frame_id"].split("-")
    return f"{name or 'source'}-{identity[:12]}/{time}"
