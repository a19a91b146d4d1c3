"""Shots as a table, JSON lines, a spreadsheet or an edit decision list."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache

from flobject_scale.errors import NotFoundError
from flobject_scale.media.encode import encode_csv
from flobject_scale.names import ShotFormat
from flobject_scale.progress import clock, printable
from flobject_scale.shots.choosing import Shot, Span
from flobject_scale.shots.timecode import Event, Timecode, edit_list
from flobject_scale.store.catalogue import Catalogue


def encoded_shots(catalogue: Catalogue, shots: Iterable[Shot], kind: ShotFormat) -> Iterator[bytes]:
    """Yield the parts of a file in that format."""
    if kind == "csv":
        rows = (vars(shot) | {"flags": " ".join(shot.flags)} for shot in shots)
        return iter([encode_csv(rows, [field.name for field in fields(Shot)])])
    if kind == "edl":
        return encoded_edit_list(catalogue, shots, "Shots")
    return _encoded(_table(shots) if kind == "table" else map(json.dumps, map(vars, shots)))


def encoded_edit_list(catalogue: Catalogue, spans: Iterable[Span], title: str) -> Iterator[bytes]:
    @lru_cache(maxsize=1)
    def clock_of(source_id: str) -> Timecode:
        if not (source := catalogue.sources.get(source_id)):
            raise NotFoundError("a shot's source has been changed or removed; list the shots again")
        return Timecode.of(source.rate, source.timecode)

    events = (Event(each.source, clock_of(each.source_id), each.start or 0, each.end or 0) for each in spans)
    return _encoded(edit_list(events, title))


def _encoded(lines: Iterable[str]) -> Iterator[bytes]:
    return (f"{line}\n".encode(errors="replace") for line in lines)


def _table(shots: Iterable[Shot]) -> Iterator[str]:
    layout = "{:<12}{:>9}  {:<13}{:<9}{:>7}{:>8}{:>9}  {:<14}{}"
    yield layout.format("start", "seconds", "timecode", "begins", "motion", "camera", "objects", "flags", "source")
    for shot in shots:
        figures = (f"{each:.2f}" for each in (shot.motion, shot.camera_motion, shot.object_motion))
        times = "~" * shot.approximate + clock(shot.start), f"{shot.end - shot.start:.2f}", shot.start_timecode
        yield layout.format(*times, shot.begins, *figures, " ".join(shot.flags), printable(shot.source))
