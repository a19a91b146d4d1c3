"""Shots as a table, JSON lines, a spreadsheet or an edit decision list."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import count, takewhile

from flobject_scale.errors import MissingError, NotFoundError, UsageError
from flobject_scale.export.edit_list import MOST_EVENTS, EditList, Event, edit_lists
from flobject_scale.export.places import check_file
from flobject_scale.media.encode import encode_csv
from flobject_scale.names import ShotFormat
from flobject_scale.progress import clock, printable
from flobject_scale.shots.choosing import Shot, Span
from flobject_scale.shots.timecode import timecodes_of
from flobject_scale.stages.work import runs_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder

_AT_ONCE = 4096
_TITLE = "Shots"
_PART_TITLE = rb"TITLE: Shots \d+ of \d+, "


def encoded_shots(catalogue: Catalogue, shots: Iterable[Shot], kind: ShotFormat) -> Iterator[bytes]:
    """Yield the parts of a file in that format."""
    if kind == "csv":
        rows = (vars(shot) | {"flags": " ".join(shot.flags)} for shot in shots)
        return iter([encode_csv(rows, [field.name for field in fields(Shot)])])
    if kind == "edl":
        return encoded_edit_list(catalogue, shots, _TITLE)
    return _encoded(_table(shots) if kind == "table" else map(json.dumps, map(vars, shots)))


def encoded_edit_list(catalogue: Catalogue, spans: Iterable[Span], title: str) -> Iterator[bytes]:
    """Return the parts of one EDL of shots or hits, at the first one's rate."""
    lists = edit_lists(_events(catalogue, spans), by_rate=False)
    if len(lists) > 1:
        raise UsageError(
            f"an EDL holds {MOST_EVENTS} shots and 24 hours; choose fewer, or give --out FILE.edl to get several files"
        )
    text = lists[0].text(title) if lists else f"TITLE: {title}\n"
    return iter([text.encode(errors="replace")])


def write_shots(catalogue: Catalogue, shots: Iterable[Shot], kind: ShotFormat, folder: Folder, name: str) -> list[str]:
    """Write shots to a file, and return the names written. An EDL may go on in NAME.part2.edl, and so on."""
    if kind != "edl":
        folder.write(name, b"".join(encoded_shots(catalogue, shots, kind)))
        return [name]
    lists = edit_lists(_events(catalogue, shots), by_rate=True)
    titles = [f"{_TITLE} {number} of {len(lists)}" for number in range(1, len(lists) + 1)] if lists[1:] else [_TITLE]
    texts = list(map(EditList.text, lists, titles)) or [f"TITLE: {_TITLE}\n"]
    stem, suffix = posixpath.splitext(name)
    names = [name, *(f"{stem}.part{number}{suffix}" for number in range(2, len(texts) + 1))]
    for part in names[1:]:
        check_file(folder, part, catalogue.folder, _PART_TITLE)
    for part, text in zip(names, texts, strict=True):
        folder.write(part, text.encode(errors="replace"))
    later = (f"{stem}.part{number}{suffix}" for number in count(len(texts) + 1))
    for stale in takewhile(partial(_is_a_part, folder), later):  # of an earlier, longer list
        folder.delete(stale)
    return names


def _is_a_part(folder: Folder, name: str) -> bool:
    with suppress(MissingError):
        return bool(re.match(_PART_TITLE, folder.read(name)))
    return False


def _events(catalogue: Catalogue, spans: Iterable[Span]) -> Iterator[Event]:
    """Yield an event for each span that is no still."""
    for batch in runs_of(spans, lambda _: 1, _AT_ONCE):
        sources = catalogue.sources.get_many(span.source_id for span in batch)
        timecodes = timecodes_of(catalogue, sources.values())
        for span in batch:
            if span.start is None or span.end is None:
                continue
            if span.source_id not in sources:
                raise NotFoundError("a shot's source has been changed or removed; list the shots again")
            if span.source_id not in timecodes:
                raise _no_timecode(sources[span.source_id])
            yield Event(span.source, timecodes[span.source_id], span.start, span.end)


def _no_timecode(source: Source) -> UsageError:
    if source.first_time is None:
        return UsageError(
            f"an earlier release did not record the frame rate or timecode of {source.source}, which an EDL needs; "
            "run `flobject index` on this store while that file is at hand"
        )
    return UsageError(
        f"{source.source} declares no frame rate, which an EDL needs; leave it out, or use the format csv"
    )


def _encoded(lines: Iterable[str]) -> Iterator[bytes]:
    return (f"{line}\n".encode(errors="replace") for line in lines)


def _table(shots: Iterable[Shot]) -> Iterator[str]:
    layout = "{:<12}{:>9}  {:<13}{:<9}{:>7}{:>8}{:>9}  {:<14}{}"
    yield layout.format("start", "seconds", "timecode", "begins", "motion", "camera", "objects", "flags", "source")
    for shot in shots:
        figures = (f"{each:.2f}" for each in (shot.motion, shot.camera_motion, shot.object_motion))
        times = "~" * shot.approximate + clock(shot.start), f"{shot.end - shot.start:.2f}"
        timecode = shot.start_timecode or "unknown"
        yield layout.format(*times, timecode, shot.begins, *figures, " ".join(shot.flags), printable(shot.source))
