"""A store's sources, shots and frames, for a person who looks through them."""

import re
from itertools import groupby, islice, takewhile
from typing import Any

import pyarrow.compute as pc

from flobject_scale.errors import NotFoundError
from flobject_scale.search.searcher import Hit
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Name, Source, source_id_of

_COLUMNS = ("frame_id", "time", "shot_start", "shot_end", "blank")
_PIECES_A_PAGE = 5
_COVER_SECONDS = 3


def names_page(catalogue: Catalogue, contains: str, named: str, offset: int, limit: int) -> tuple[int, list[Name]]:
    """Return how many names with frames contain one text, and another in their last part; and some, in order."""
    total, found = 0, list[str]()
    for page in catalogue.names.scan(columns=("name", "frames")):
        chosen = pc.greater(page["frames"], 0)
        if contains:
            chosen = pc.and_(chosen, pc.match_substring(page["name"], contains, ignore_case=True))
        if named:
            pattern = "".join(f"\\x{{{ord(letter):x}}}" for letter in named) + "[^/]*$"
            chosen = pc.and_(chosen, pc.match_substring_regex(page["name"], pattern, ignore_case=True))
        if len(found) < limit:
            found += page["name"].filter(chosen).slice(max(offset - total, 0), limit - len(found)).to_pylist()
        total += pc.sum(chosen).as_py() or 0
        if len(found) == limit and not (contains or named):
            total = catalogue.names.total("with frames")
            break
    rows = catalogue.names.get_many(found)
    return total, [rows[name] for name in found]


def common_folder(catalogue: Catalogue) -> str:
    """Return the folder that all names lie below, with its last slash."""
    ends = [row.name for rows in (catalogue.names.rows(), catalogue.names.backwards()) for row in islice(rows, 1)]
    folders = zip(*(name.split("/")[:-1] for name in ends), strict=False)
    return "".join(f"{same[0]}/" for same in takewhile(lambda own: len(set(own)) == 1, folders))


def source_by_id(catalogue: Catalogue, source_id: str) -> Source:
    if not ((source := catalogue.sources.get(source_id)) and source.frames):
        raise NotFoundError("this store has no such source; it may have been changed or removed")
    return source


def shots_page(catalogue: Catalogue, source_id: str, page: int = 0) -> tuple[list[Hit], bool]:
    """Return the middle frame of each shot in ten minutes of a source, and whether more pages follow."""
    source = source_by_id(catalogue, source_id)
    receipts = [receipt for receipt in source.receipts if receipt.frames]
    part = source.model_copy(update={"receipts": receipts[page * _PIECES_A_PAGE : (page + 1) * _PIECES_A_PAGE]})
    rows = (row for _, table in catalogue.rows_of([part], _COLUMNS[1:]) for row in table.to_pylist())
    own = sorted((row for row in rows if part.serial_at(row["time"]) >= 0), key=lambda row: row["frame_id"])
    shots = []
    for _, shot in groupby(own, lambda row: row["shot_start"]):
        frames = list(shot)
        frames = [row for row in frames if not row["blank"]] or frames
        shots.append(_hit(frames[len(frames) // 2], source))
    return shots, len(receipts) > (page + 1) * _PIECES_A_PAGE


def cover(catalogue: Catalogue, source_id: str, time: float | None) -> bytes:
    """Return a source's first picture in the seconds after a time, or else that of a middle shot."""
    source = source_by_id(catalogue, source_id)
    for row in catalogue.frames_between(source, time, time + _COVER_SECONDS, ["image"]) if time is not None else ():
        return row["image"]
    found, _ = shots_page(catalogue, source_id)
    return stored_image(catalogue, found[len(found) // 2].frame_id)


def frame_by_id(catalogue: Catalogue, frame_id: str) -> Hit:
    return _hit(_row(catalogue, frame_id, _COLUMNS), source_by_id(catalogue, source_id_of(frame_id)))


def stored_image(catalogue: Catalogue, frame_id: str) -> bytes:
    return _row(catalogue, frame_id, ("image",))["image"]


def _row(catalogue: Catalogue, frame_id: str, columns: tuple[str, ...]) -> dict[str, Any]:
    if not re.fullmatch(r"[0-9a-f]{32}-[0-9]{13}", frame_id):
        raise NotFoundError("that is not a frame's id; a search gives them")
    return catalogue.frames([frame_id], columns)[0]


def _hit(row: dict[str, Any], source: Source) -> Hit:
    return Hit(
        row["frame_id"], source.source, row["time"], row["shot_start"], row["shot_end"], 1.0, source.key_frames_only
    )
