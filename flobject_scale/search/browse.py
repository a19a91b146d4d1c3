"""A store's sources, shots and frames, for a person who looks through them."""

import os
import re
from itertools import groupby
from typing import Any

import pyarrow.compute as pc

from flobject_scale.errors import NotFoundError
from flobject_scale.search.searcher import Hit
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
    found: list[str] = []
    for page in catalogue.names.scan(columns=("name", "frames")):
        chosen = pc.greater(page["frames"], 0)
        if contains:
            chosen = pc.and_(chosen, pc.match_substring(page["name"], contains, ignore_case=True))
        if named:
            # Each letter is written as its code, so that none has a meaning in the regular expression.
            pattern = "".join(f"\\x{{{ord(letter):x}}}" for letter in named) + "[^/]*$"
            chosen = pc.and_(chosen, pc.match_substring_regex(page["name"], pattern, ignore_case=True))
        if len(found) < limit:
            found += page["name"].filter(chosen).slice(max(offset - total, 0), limit - len(found)).to_pylist()
        total += pc.sum(chosen).as_py() or 0
        if len(found) == limit and not (contains or named):
            total = catalogue.names.total("with frames")  # known without reading the other pages
            break
    rows = catalogue.names.get_many(found)
    return total, [rows[name] for name in found]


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
    part = source.model_copy(update={"receipts": receipts[first:stop]})
    rows = (row for _, table in catalogue.rows_of([part], _COLUMNS[1:]) for row in table.to_pylist())
    # A shard may also hold pieces of other pages.
    on_page = sorted((row for row in rows if part.serial_at(row["time"]) >= 0), key=lambda row: row["frame_id"])
    shots = []
    for _, shot in groupby(on_page, lambda row: row["shot_start"]):
        frames = list(shot)
        frames = [row for row in frames if not row["blank"]] or frames
        shots.append(_hit(frames[len(frames) // 2], source))
    return shots, len(receipts) > stop


def cover(catalogue: Catalogue, source_id: str, time: float | None) -> bytes:
    """Return a source's first picture in the seconds after a time, or else that of a middle shot."""
    source = source_by_id(catalogue, source_id)
    if time is not None:
        for row in catalogue.frames_between(source, time, time + _COVER_SECONDS, ["image"]):
            return row["image"]
    found, _ = shots_page(catalogue, source_id)
    return stored_image(catalogue, found[len(found) // 2].frame_id)


def frame_by_id(catalogue: Catalogue, frame_id: str) -> Hit:
    """Return a stored frame as a hit with a score of 1."""
    return _hit(_row(catalogue, frame_id, _COLUMNS), source_by_id(catalogue, source_id_of(frame_id)))


def stored_image(catalogue: Catalogue, frame_id: str) -> bytes:
    """Return a stored frame's JPEG."""
    return _row(catalogue, frame_id, ("image",))["image"]


def _row(catalogue: Catalogue, frame_id: str, columns: tuple[str, ...]) -> dict[str, Any]:
    if not re.fullmatch(r"[0-9a-f]{32}-[0-9]{13}", frame_id):
        raise NotFoundError("that is not a frame's id; a search gives them")
    return catalogue.frames([frame_id], columns)[0]


def _hit(row: dict[str, Any], source: Source) -> Hit:
    return Hit(
        row["frame_id"], source.source, row["time"], row["shot_start"], row["shot_end"], 1.0, source.key_frames_only
    )
