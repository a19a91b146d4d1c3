"""Export stored frame pairs and their flow as ordinary files."""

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
_MAX_STEM_LENGTH = 50
_SUFFIXES = {"image": ".a.jpg", "next_image": ".b.jpg", "flow": ".flo", "flow_picture": ".flow.png"}  # by column


def _read_list(data: bytes) -> dict[str, Row] | None:
    """Return the source of each file in a pairs.csv, by path. None if no export wrote these bytes."""
    with suppress(UnicodeDecodeError, csv.Error):
        lines = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""), restval="")
        if lines.fieldnames == [*_SUFFIXES, *_LISTED]:
            return {
                line[column]: {"source": line["source"], "source_id": source_id_of(line["frame_id"])}
                for line in lines
                for column in _SUFFIXES
            }
    return None


_ANY_SUFFIX = "|".join(map(re.escape, _SUFFIXES.values()))
_NAMES = re.compile(rf"[\w-]+-(?P<id>[0-9a-f]{{12}})/\d{{13}}(?:{_ANY_SUFFIX})")  # as `_paths` makes them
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
    shard_rows, files = _locate(catalogue, wanted)
    lines = []
    with export_folder(catalogue.folder, out, _PAIRS, progress) as folder:
        begin_replacing(folder, files)
        with progress.task("export", sum(len(rows) for _, rows in shard_rows), "pairs") as advance:
            for row, flow in _read_pairs(catalogue, shard_rows):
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
    """Return each shard with the numbers of its rows that are pairs, and the source of each file to write, by path."""
    origins = {source_id: {"source": source.source, "source_id": source_id} for source_id, source in sources.items()}
    shard_rows = []
    files = {}
    for shard, table in catalogue.rows_of(sources.values(), ["camera"]):
        pairs = table.filter(table["camera"].is_valid())  # only a pair has camera motion
        shard_rows.append((shard, pairs["row"].to_numpy()))
        for frame_id in pairs["frame_id"].to_pylist():
            source_id = source_id_of(frame_id)
            for path in _paths(sources[source_id], frame_id).values():
                files[path] = origins[source_id]
    return shard_rows, files


def _read_pairs(catalogue: Catalogue, shard_rows: list[tuple[Shard, np.ndarray]]) -> Iterator[tuple[Row, np.ndarray]]:
    """Yield each pair's row with its dense flow, which is (height, width, 2) in pixels."""
    for shard, rows in shard_rows:
        for group in tables.read_rows(catalogue.folder, shard.file, _COLUMNS, rows):
            flows = tables.arrays_in(group["dense_flow"])
            for row, flow in zip(group.drop_columns("dense_flow").to_pylist(), flows, strict=True):
                yield row, flow.reshape(row["height"], row["width"], 2)


def _paths(source: Source, frame_id: str) -> dict[str, str]:
    """Return the paths of a pair's four files, by column. Each is STEM-ID/MICROSECONDS with a suffix."""
    stem = posixpath.splitext(posixpath.basename(source.source))[0]
    safe_stem = re.sub(r"\W+", "-", stem).strip("-")[:_MAX_STEM_LENGTH] or "source"
    source_id, time = frame_id.split("-")
    return {column: f"{safe_stem}-{source_id[:12]}/{time}{suffix}" for column, suffix in _SUFFIXES.items()}
