"""A store's sources, shots and frames, for a person who looks through them."""

import os
import re
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import NotFoundError
from flobject_scale.search.object_hits import track_hits
from flobject_scale.search.searcher import Hit
from flobject_scale.search.track_paths import is_track_id, track_by_id
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name, Source, source_id_of

_COLUMNS = ("frame_id", "time", "shot_start", "shot_end", "blank")
_PIECES_PER_PAGE = 5
_COVER_SECONDS = 3


def names_page(catalogue: Catalogue, contains: str, named: str, offset: int, limit: int) -> tuple[int, list[Name]]:
    """Return how many names match, and one page of them in order. Only names that have frames count.

    `contains` is looked for in the whole path, and `named` in the file's own name, both in any letter case.
    """
    total = 0
    names: list[str] = []
    for table in catalogue.names.scan(columns=("name", "frames")):
        matches = _matching_names(table, contains, named)
        if len(names) < limit:
            still_to_skip = max(offset - total, 0)
            names += table["name"].filter(matches).slice(still_to_skip, limit - len(names)).to_pylist()
        total += pc.sum(matches).as_py() or 0
        if len(names) == limit and not (contains or named):
            total = catalogue.names.total("with frames")  # known without reading the rest
            break
    rows = catalogue.names.get_many(names)
    return total, [rows[name] for name in names]


def _matching_names(table: pa.Table, contains: str, named: str) -> pa.ChunkedArray:
    """Return a mask of the rows of a table of names that `names_page` counts."""
    matches = pc.greater(table["frames"], 0)
    if contains:
        matches = pc.and_(matches, pc.match_substring(table["name"], contains, ignore_case=True))
    if named:
        # Each letter is written as its code, so that none has a meaning in the regular expression.
        escaped = "".join(f"\\x{{{ord(letter):x}}}" for letter in named)
        matches = pc.and_(matches, pc.match_substring_regex(table["name"], f"{escaped}[^/]*$", ignore_case=True))
    return matches


def common_folder(catalogue: Catalogue) -> str:
    """Return the folder that all names lie below, with its last slash."""
    first = next(iter(catalogue.names.rows()), None)
    last = next(iter(catalogue.names.backwards()), None)
    if first is None or last is None:
        return ""
    # The names are sorted, so all of them share what the first and the last do.
    prefix = os.path.commonprefix([first.name, last.name])  # noqa: RUF071, as commonpath would mangle "s3://"
    return prefix[: prefix.rfind("/") + 1]


def source_by_id(catalogue: Catalogue, source_id: str) -> Source:
    """Return a source that has frames, or raise `NotFoundError`."""
    source = catalogue.sources.get(source_id)
    if not (source and source.frames):
        raise NotFoundError("this store has no such source; it may have been changed or removed")
    return source


def shots_page(catalogue: Catalogue, source_id: str, page: int = 0) -> tuple[list[Hit], bool]:
    """Return the middle frame of each shot in ten minutes of a source, and whether more pages follow."""
    source = source_by_id(catalogue, source_id)
    receipts = [receipt for receipt in source.receipts if receipt.frames]
    first = page * _PIECES_PER_PAGE
    stop = first + _PIECES_PER_PAGE
    rows = _rows_of_pieces(catalogue, source.model_copy(update={"receipts": receipts[first:stop]}))
    hits = []
    for _, shot in groupby(rows, lambda row: row["shot_start"]):
        frames = list(shot)
        frames = [row for row in frames if not row["blank"]] or frames
        hits.append(_hit(frames[len(frames) // 2], source))
    return hits, len(receipts) > stop


def _rows_of_pieces(catalogue: Catalogue, source: Source) -> list[dict[str, Any]]:
    """Return the frames of just those pieces that `source` has receipts for, in order of time."""
    rows = []
    for _, table in catalogue.rows_of([source], _COLUMNS[1:]):
        # A shard may also hold other pieces of the source. For their times, `serial_at` gives -1.
        rows += [row for row in table.to_pylist() if source.serial_at(row["time"]) >= 0]
    return sorted(rows, key=lambda row: row["frame_id"])


def cover(catalogue: Catalogue, source_id: str, time: float | None) -> bytes:
    """Return a JPEG that stands for a source: its first frame in the seconds after `time`, or that of a middle shot."""
    source = source_by_id(catalogue, source_id)
    if time is not None:
        rows = catalogue.frames_between(source, time, time + _COVER_SECONDS, ["image"])
        if rows:
            return rows[0]["image"]
    shots, _ = shots_page(catalogue, source_id)
    return stored_image(catalogue, shots[len(shots) // 2].frame_id)


def frame_by_id(catalogue: Catalogue, frame_id: str) -> Hit:
    """Return a stored frame as a hit with a score of 1."""
    return _hit(_row(catalogue, frame_id, _COLUMNS), source_by_id(catalogue, source_id_of(frame_id)))


def hit_by_id(catalogue: Catalogue, key: str) -> Hit:
    """Return a stored frame or a track as a hit with a score of 1."""
    if not is_track_id(key):
        return frame_by_id(catalogue, key)
    _, track = track_by_id(catalogue, key)
    return track_hits(catalogue, [track], [1.0])[0]


def stored_image(catalogue: Catalogue, frame_id: str) -> bytes:
    """Return a stored frame's JPEG."""
    return _row(catalogue, frame_id, ("image",))["image"]


def _row(catalogue: Catalogue, frame_id: str, columns: tuple[str, ...]) -> dict[str, Any]:
    """Return some columns of a stored frame. The id comes from a request, and so its form is checked first."""
    if not re.fullmatch(r"[0-9a-f]{32}-[0-9]{13}", frame_id):
        raise NotFoundError("that is not a frame's id; a search gives them")
    return catalogue.frames([frame_id], columns)[0]


def _hit(row: dict[str, Any], source: Source) -> Hit:
    """Return a row of the frames table as a hit with a score of 1."""
    return Hit(
        row["frame_id"], source.source, row["time"], row["shot_start"], row["shot_end"], 1.0, source.key_frames_only
    )
