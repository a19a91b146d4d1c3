"""Stored pairs as ordinary files."""

import csv
import io
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from flobject_scale.errors import FlobjectError
from flobject_scale.export.folder import Layout, Row, begin_replacing, export_folder
from flobject_scale.media.drawing import flow_colours
from flobject_scale.media.encode import encode_csv, encode_flo, encode_png
from flobject_scale.progress import Progress
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import Folder

_LISTED = ("frame_id", "source", "time", "gap", "moving")
_COLUMNS = (*_LISTED, "width", "height", "image", "next_image", "dense_flow")
_SUFFIXES = {"image": ".a.jpg", "next_image": ".b.jpg", "flow": ".flo", "flow_picture": ".flow.png"}  # by column


def _read_list(data: bytes) -> dict[str, Row] | None:
    with suppress(UnicodeDecodeError, csv.Error):
        lines = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""), restval="")
        if lines.fieldnames == [*_SUFFIXES, *_LISTED]:
            return {
                line[column]: {"source": line["source"], "source_id": source_id_of(line["frame_id"])}
                for line in lines
                for column in _SUFFIXES
            }
    return None


_NAMES = re.compile(rf"[\w-]+-(?P<id>[0-9a-f]{{12}})/\d{{13}}(?:{'|'.join(map(re.escape, _SUFFIXES.values()))})")
_PAIRS = Layout("pairs", "pairs.csv", _NAMES, _read_list)


def export_pairs(catalogue: Catalogue, sources: Sequence[str], out: Folder, progress: Progress) -> int:
    """Write each pair's two pictures, its flow and a picture of that, and a list for `extract`. Returns how many.

    They replace the folder's last export of pairs.
    """
    if not catalogue.state.settings.get("extract.keep_pairs"):
        raise FlobjectError(
            "this store keeps no second frames; make one that does with "
            "`flobject extract SOURCE --store NEW --set extract.keep_pairs=true`"
        )
    wanted = {source.source_id: source for source in catalogue.chosen_sources(sources) if source.pairs}
    if not wanted:
        raise FlobjectError("there is no frame pair to export; name sources that are videos or listed pairs")
    places, files = _locate(catalogue, wanted)
    lines = []
    with export_folder(catalogue.folder, out, _PAIRS, progress) as folder:
        begin_replacing(folder, files)
        with progress.task("export", sum(len(rows) for _, rows in places), "pairs") as advance:
            for row, flow in _pairs(catalogue, places):
                source = wanted[source_id_of(row["frame_id"])]
                paths = _paths(source, row["frame_id"])
                out.write(paths["image"], row["image"])
                out.write(paths["next_image"], row["next_image"])
                out.write(paths["flow"], encode_flo(flow))
                out.write(paths["flow_picture"], encode_png(flow_colours(flow)))
                lines.append(paths | {name: row[name] for name in _LISTED} | {"source": source.source})
                advance(1)
        folder.publish(encode_csv(sorted(lines, key=lambda line: line["image"])))
    return len(lines)


def _locate(
    catalogue: Catalogue, sources: Mapping[str, Source]
) -> tuple[list[tuple[Shard, np.ndarray]], dict[str, Row]]:
    """Return each shard with its rows that are pairs, and the source of each file that they will give."""
    origins = {key: {"source": source.source, "source_id": key} for key, source in sources.items()}
    places = []
    files = {}
    for shard, table in catalogue.rows_of(sources.values(), ["camera"]):
        pairs = table.filter(table["camera"].is_valid())
        places.append((shard, pairs["row"].to_numpy()))
        for frame_id in pairs["frame_id"].to_pylist():
            key = source_id_of(frame_id)
            files.update(dict.fromkeys(_paths(sources[key], frame_id).values(), origins[key]))
    return places, files


def _pairs(catalogue: Catalogue, places: list[tuple[Shard, np.ndarray]]) -> Iterator[tuple[Row, np.ndarray]]:
    for shard, rows in places:
        for group in tables.read_rows(catalogue.folder, shard.file, _COLUMNS, rows):
            flows = tables.arrays_in(group["dense_flow"])
            for row, flow in zip(group.drop_columns("dense_flow").to_pylist(), flows, strict=True):
                yield row, flow.reshape(row["height"], row["width"], 2)


def _paths(source: Source, frame_id: str) -> dict[str, str]:
    """Return a pair's paths by column: a folder that only its source has, and the time in microseconds."""
    name = re.sub(r"\W+", "-", posixpath.splitext(posixpath.basename(source.source))[0]).strip("-")[:50]
    identity, time = frame_id.split("-")
    return {column: f"{name or 'source'}-{identity[:12]}/{time}{suffix}" for column, suffix in _SUFFIXES.items()}
