"""Shots or hits as clips, on the workers. A clip that is already there is kept, so an export resumes."""

import os
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from flobject_scale.cluster.pool import Pool
from flobject_scale.cluster.work import runs_of
from flobject_scale.errors import BadInputError, MissingError, UnavailableError, UsageError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.media.decoder import Readable, shared_decoder
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.shots.choosing import Span
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder

MANIFEST = "manifest.parquet"
_COLUMNS = pa.schema(
    [
        *((name, pa.string()) for name in ("file", "source", "source_id")),
        *((name, pa.float64()) for name in ("start", "end")),
        *((name, pa.int32()) for name in ("frames", "width", "height")),
        ("has_sound", pa.bool_()),
        ("size", pa.int64()),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("score", pa.float64()),
    ]
)
_NAME_BYTES = 80
_SECONDS_A_TASK = 30  # of video
# Pixels by one core, and the cores that one encoder keeps busy. They only decide whether workers are worth starting.
_ENCODED_A_SECOND, _ENCODER_THREADS = 100e6, 4

Row = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    source: str
    reason: str
    clips: int


@dataclass
class ExportedClips:
    written: int = 0
    kept: int = 0  # that were there already
    failed: list[Failure] = field(default_factory=list)


class _Task(NamedTuple):
    out: Folder
    settings: Settings
    file: Info
    rows: list[Row]
    driver: int  # its process id
    pieces: tuple[Piece, ...] = ()  # once the source has been surveyed


class _Done(NamedTuple):
    rows: list[Row]
    failed: list[tuple[Row, str]]
    deferred: list[_Task]


def export_clips(
    catalogue: Catalogue,
    settings: Settings,
    spans: Iterable[Span],
    out: Folder,
    pool_for: Callable[[list[Info]], AbstractContextManager[Pool]],
    progress: Progress,
    *,
    clean: bool,
) -> ExportedClips:
    """Write the clips that the folder lacks, and a manifest of all that it has."""
    if f"{out.uri}/".startswith(f"{catalogue.folder.uri}/"):
        raise UsageError(
            f"{out.uri} is in the store, whose tables would then have a stranger among them; choose another folder"
        )
    sizes = {info.uri.removeprefix(f"{out.uri}/"): info.size for info in out.storage.glob(out.uri, "*.mp4")}
    manifest = {row["file"]: row for row in _earlier_rows(out) if sizes.get(row["file"]) == row["size"]}
    wanted, result = _by_source(spans, clean), ExportedClips()
    sources, queue, pixels = catalogue.sources.get_many(wanted), deque[_Task](), 0.0
    failures = defaultdict[tuple[str, str], int](int)
    for key, rows in wanted.items():
        manifest |= {name: manifest[name] | row for name, row in rows.items() if name in manifest}
        due = [row | {"size": sizes.get(name)} for name, row in sorted(rows.items()) if name not in manifest]
        result.kept += len(rows) - len(due)
        if due and (source := sources.get(key)) and (file := catalogue.unchanged_file(source, settings.source)):
            queue.append(_Task(out, settings, file, due, os.getpid()))
            pixels += _pixels_a_second(source) * _seconds(due)
        elif due:
            failures[
                str(due[0]["source"]), "it is missing, changed or out of reach; `flobject relocate` follows a move"
            ] += len(due)
    names = {row["file"] for task in queue for row in task.rows}
    for left in out.storage.glob(out.uri, ".*.mp4.*.tmp", hidden=True):  # by an export that was killed
        if posixpath.basename(left.uri)[1:].rsplit(".", 2)[0] in names:
            out.storage.delete(left.uri)
    total = sum(len(task.rows) for task in queue)
    _write_manifest(out, manifest)
    try:
        with (
            pool_for([task.file for task in list(queue)[:4]]) as pool,
            progress.task("export", total, "clips") as advance,
        ):
            pool.expect(pixels / _ENCODED_A_SECOND, _ENCODER_THREADS)
            for done in (done for wave in pool.waves(_export, queue) for done in wave):
                queue += done.deferred
                manifest |= {row["file"]: row for row in done.rows}
                result.kept += (kept := sum(row["file"] in sizes for row in done.rows))
                result.written += len(done.rows) - kept
                for row, reason in done.failed:
                    failures[row["source"], reason] += 1
                advance(len(done.rows) + len(done.failed))
    finally:
        _write_manifest(out, manifest)
    result.failed = [Failure(*key, count) for key, count in sorted(failures.items())]
    return result


def clip_name(source: str, source_id: str, start: float, end: float) -> str:
    """Return a name that is unique, sorts by time, and means nothing to a shell or any file system."""
    stem = re.sub(r"[\W_]+", "-", posixpath.splitext(posixpath.basename(source))[0])
    stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore").strip("-") or "clip"
    return f"{stem}_{source_id[:10]}_{round(1000 * start):08d}-{round(1000 * end):08d}.mp4"


def _by_source(spans: Iterable[Span], clean: bool) -> dict[str, dict[str, Row]]:
    wanted = defaultdict[str, dict[str, Row]](dict)
    for span in spans:
        if span.start is None or span.end is None:
            continue  # a still
        row = {name: getattr(span, name) for name in _COLUMNS.names if hasattr(span, name)}
        if clean and getattr(span, "clean_start", 0) < getattr(span, "clean_end", 0):
            row |= {name: getattr(span, f"clean_{name}") for name in ("start", "end")}
        name = clip_name(span.source, span.source_id, row["start"], row["end"])
        wanted[span.source_id].setdefault(name, row | {"file": name})
    return wanted


def _pixels_a_second(source: Source) -> float:
    return (source.width or 1280) * (source.height or 720) * (source.rate or 25)


def _seconds(rows: Iterable[Row]) -> float:
    return sum(row["end"] - row["start"] for row in rows)


def _earlier_rows(out: Folder) -> list[Row]:
    with suppress(MissingError):
        with suppress(pa.ArrowException):
            if (table := pq.read_table(pa.BufferReader(out.read(MANIFEST)))).schema.names == _COLUMNS.names:
                return table.to_pylist()
        raise UsageError(f"{out.uri}/{MANIFEST} is not a manifest of clips; move it, or choose another folder")
    return []


def _write_manifest(out: Folder, rows: dict[str, Row]) -> None:
    table = pa.Table.from_pylist(list(rows.values()), _COLUMNS).sort_by("file")
    out.write(MANIFEST, tables.encoded(table, row_group=None))


def _export(task: _Task) -> _Done:
    done, settings = _Done([], [], []), task.settings
    decoder, blocks = shared_decoder(settings.faults.stall_seconds), Blocks(task.file, settings.source)
    video = Readable(task.file.size, blocks.read)
    try:
        pieces = task.pieces or tuple(decoder.survey(video))
    except (BadInputError, UnavailableError) as error:
        return done._replace(failed=[(row, str(error)) for row in task.rows])
    own, *others = runs_of(task.rows, lambda row: _seconds([row]), _SECONDS_A_TASK)
    if others and not task.pieces:  # so that all workers can start on a long film
        return done._replace(deferred=[task._replace(rows=rows, pieces=_of(pieces, rows)) for rows in (own, *others)])
    for row in task.rows:
        try:
            facts, size = _described(task, row) if row["size"] else _written(task, row, video, _of(pieces, [row])[0])
            done.rows.append(row | facts._asdict() | {"size": size})
        except (BadInputError, UnavailableError) as error:
            done.failed.append((row, str(error)))
    return done


def _of(pieces: Iterable[Piece], rows: list[Row]) -> tuple[Piece, ...]:
    """Return the pieces that the clips start in."""
    return tuple(piece for piece in pieces if any(piece.span[0] <= row["start"] < piece.span[1] for row in rows))


def _written(task: _Task, row: Row, video: Readable, piece: Piece) -> tuple[ClipFacts, int]:
    threads, settings = 0 if os.getpid() == task.driver else 1, task.settings  # 0 is as many as there are cores
    with task.out.storage.writing(f"{task.out.uri}/{row['file']}") as path:
        clip = Clip(row["start"], row["end"], path, threads)
        facts = shared_decoder(settings.faults.stall_seconds).clip(video, piece, clip, settings.clips)
        if storage_for(task.file.uri, settings.source).stat(task.file.uri).version != task.file.version:
            raise UnavailableError("it changed while it was read")
        return facts, os.path.getsize(path)


def _described(task: _Task, row: Row) -> tuple[ClipFacts, int]:
    """Read the header of a clip that an interrupted export left out of the manifest."""
    clip = Blocks(Info(f"{task.out.uri}/{row['file']}", row["size"], ""), task.out.access)
    try:
        return shared_decoder(task.settings.faults.stall_seconds).clip_facts(Readable(row["size"], clip.read)), row[
            "size"
        ]
    except BadInputError:
        raise BadInputError(f"{clip.file.uri} is in the way, and is no clip; delete it") from None
