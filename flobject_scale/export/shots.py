"""Write shots as a table, JSON lines, a spreadsheet or an edit decision list."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields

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
    """Return a file of shots in one of the formats, as chunks of bytes."""
    if kind == "csv":
        rows = (vars(shot) | {"flags": " ".join(shot.flags)} for shot in shots)
        return iter([encode_csv(rows, [field.name for field in fields(Shot)])])
    if kind == "edl":
        return encoded_edit_list(catalogue, shots, _TITLE)
    lines = _table_lines(shots) if kind == "table" else (json.dumps(vars(shot)) for shot in shots)
    return (f"{line}\n".encode(errors="replace") for line in lines)


def encoded_edit_list(catalogue: Catalogue, spans: Iterable[Span], title: str) -> Iterator[bytes]:
    """Return one EDL of shots or hits, at the first one's frame rate, as chunks. Raise if they do not fit in one."""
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
    texts = _titled_texts(edit_lists(_events(catalogue, shots), by_rate=True))
    names = [name, *(_part_name(name, number) for number in range(2, len(texts) + 1))]
    for file_name in names[1:]:
        check_file(folder, file_name, catalogue.folder, _PART_TITLE)
    for file_name, text in zip(names, texts, strict=True):
        folder.write(file_name, text.encode(errors="replace"))
    stale_number = len(texts) + 1  # an earlier, longer list may have left further parts
    while _is_a_part(folder, _part_name(name, stale_number)):
        folder.delete(_part_name(name, stale_number))
        stale_number += 1
    return names


def _titled_texts(lists: list[EditList]) -> list[str]:
    """Return each EDL's text, numbered in its title if there are several. With none, return one empty EDL."""
    if not lists:
        return [f"TITLE: {_TITLE}\n"]
    if len(lists) == 1:
        return [lists[0].text(_TITLE)]
    return [edit_list.text(f"{_TITLE} {number} of {len(lists)}") for number, edit_list in enumerate(lists, 1)]


def _part_name(name: str, number: int) -> str:
    """Return the name of a further file of an EDL, such as shots.part2.edl."""
    stem, suffix = posixpath.splitext(name)
    return f"{stem}.part{number}{suffix}"


def _is_a_part(folder: Folder, name: str) -> bool:
    """Tell whether a file exists, and has the title of one of several EDLs that an export wrote."""
    with suppress(MissingError):
        return bool(re.match(_PART_TITLE, folder.read(name)))
    return False


def _events(catalogue: Catalogue, spans: Iterable[Span]) -> Iterator[Event]:
    """Yield an EDL event for each shot or hit, skipping stills. Raise if its source is gone or has no timecode."""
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
    """Return the error that explains why a source has no timecode."""
    if source.first_time is None:
        return UsageError(
            f"an earlier release did not record the frame rate or timecode of {source.source}, which an EDL needs; "
            "run `flobject index` on this store while that file is at hand"
        )
    return UsageError(
        f"{source.source} declares no frame rate, which an EDL needs; leave it out, or use the format csv"
    )


def _table_lines(shots: Iterable[Shot]) -> Iterator[str]:
    """Yield a header, and a line for each shot, in aligned columns. A "~" marks an approximate start."""
    layout = "{:<12}{:>9}  {:<13}{:<9}{:>7}{:>8}{:>9}  {:<17} {}"
    yield layout.format("start", "seconds", "timecode", "begins", "motion", "camera", "objects", "flags", "source")
    for shot in shots:
        yield layout.format(
            f"~{clock(shot.start)}" if shot.approximate else clock(shot.start),
            f"{shot.end - shot.start:.2f}",
            shot.start_timecode or "unknown",
            shot.begins,
            f"{shot.motion:.2f}",
            f"{shot.camera_motion:.2f}",
            f"{shot.object_motion:.2f}",
            " ".join(shot.flags),
            printable(shot.source),
        )
