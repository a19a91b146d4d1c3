"""Cutting clips out of their sources, on the workers. Each becomes one MP4 file in an export's folder."""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from flobject_scale.cluster.pool import Pool
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.export.folder import LedgerEntry, Row, entry_for, version_of
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.media.video.handle import Video
from flobject_scale.progress import Advance, Progress
from flobject_scale.settings import Clips, Settings
from flobject_scale.stages.work import runs_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder, versioned

_VERSION = 2  # raise it when what is inside a clip changes, and folders get their clips anew
_SECONDS_PER_TASK = 30  # of footage that is decoded
_SIZED_SECONDS_PER_TASK = 120  # as sized clips are several times as quick to encode
_CLIPS_PER_TASK = 32  # which are all open at once
# These three only decide whether workers are worth starting.
_DECODED_PIXELS = 500e6  # in a second, on one core
_ENCODED_PIXELS = 80e6
_ENCODER_THREADS = 4  # that one encoder keeps busy
_CHECKPOINT_SHARE = 0.05  # of the time, at most, goes to rewriting the manifest on the way
_PROBED_FILES = 4  # sources that each node must be able to read

PoolFor = Callable[[list[Info]], AbstractContextManager[Pool]]
Failed = list[tuple[Row, str]]  # clips, each with the reason


class Done(NamedTuple):
    """What some tasks have written."""

    written: dict[str, LedgerEntry]  # by path
    failed: Failed
    deferred: list[Any]  # smaller tasks to run in their place


class Receiver(Protocol):
    """A folder that workers write files into."""

    def record(self, name: str, written: LedgerEntry) -> None:
        """Note that a file has been written."""

    def save(self) -> None:
        """Store what has been noted, so that a later export need not write those files again."""


class _Task(NamedTuple):
    """Some clips to cut from one source's file."""

    out: Folder
    settings: Settings
    file: Info
    rows: list[Row]  # in order of time, each with its path as `file`
    fps: float | None  # that the clips will have
    driver: int  # its process id
    pieces: tuple[Piece, ...] = ()  # once the source has been surveyed


class Cuts:
    """A plan to write some clips, with a task for each source whose file is readable."""

    def __init__(self, catalogue: Catalogue, settings: Settings, out: Folder, due: dict[str, Row]) -> None:
        """Plan the writing of the `due` clips, which are manifest rows by path."""
        by_source = defaultdict[str, list[Row]](list)
        for name, row in due.items():
            by_source[row["source_id"]].append(row | {"file": name})
        sources = catalogue.sources.get_many(by_source)
        self._tasks = []
        self._core_seconds = 0.0
        self._unreachable: Failed = []
        for source_id, rows in by_source.items():
            source = sources[source_id]
            if file := catalogue.unchanged_file(source, settings.source):
                rows.sort(key=itemgetter("start", "end"))
                self._tasks.append(_Task(out, settings, file, rows, settings.clips.fps or source.rate, os.getpid()))
                self._core_seconds += _core_seconds(source, rows, settings.clips)
            else:
                reason = "it is missing, changed or out of reach; `flobject relocate` follows a move"
                self._unreachable += [(row, reason) for row in rows]

    @property
    def names(self) -> list[str]:
        """The paths of the files that it will write."""
        return [row["file"] for task in self._tasks for row in task.rows]

    @property
    def probed_files(self) -> list[Info]:
        """A few of the sources, which each node must be able to read."""
        return [task.file for task in self._tasks[:_PROBED_FILES]]

    def run(self, pool: Pool, receiver: Receiver, progress: Progress) -> tuple[int, Failed]:
        """Have the workers write the clips. Return their number, and the failures."""
        pool.expect(self._core_seconds, _ENCODER_THREADS)
        count = len(self.names)
        with progress.task("export", count, "clips") as advance:
            failed = run_tasks(pool, _export, self._tasks, receiver, advance)
        return count - len(failed), self._unreachable + failed


def recipe_of(settings: Settings) -> str:
    """Return the settings and the version of the code that a clip's contents depend on, as text."""
    unused = set() if settings.clips.size else {"fit"}
    return versioned(settings.clips.model_dump_json(exclude=unused, exclude_none=True), _VERSION)


def without_lost_sources(catalogue: Catalogue, rows: dict[str, Row]) -> tuple[dict[str, Row], Failed]:
    """Split the clips into those whose source the store still has, and failures."""
    sources = catalogue.current_names(row["source_id"] for row in rows.values())
    reason = "it has been replaced or removed since its shots were listed"
    failed = [(row, reason) for row in rows.values() if row["source_id"] not in sources]
    return {name: row for name, row in rows.items() if row["source_id"] in sources}, failed


def run_tasks(
    pool: Pool, function: Callable[[Any], Done], tasks: Sequence[Any], receiver: Receiver, advance: Advance
) -> Failed:
    """Have the workers write files, and save the receiver's record of them now and then. Return the failures."""
    queue = deque(tasks)
    failed = []
    next_checkpoint = time.monotonic()
    for wave in pool.waves(function, queue):
        for done in wave:
            queue += done.deferred  # a long task may have split itself into smaller ones
            for name, entry in done.written.items():
                receiver.record(name, entry)
            failed += done.failed
            advance(len(done.written) + len(done.failed))
        now = time.monotonic()
        if now >= next_checkpoint and any(done.written for done in wave):
            # The longer it takes to save, the longer it is until the next time.
            receiver.save()
            seconds_taken = time.monotonic() - now
            next_checkpoint = now + seconds_taken / _CHECKPOINT_SHARE
    return failed


def _core_seconds(source: Source, rows: list[Row], shape: Clips) -> float:
    """Estimate one core's time for a source's clips, assuming 720p at 25 fps for what is unknown."""
    size = (source.width or 1280, source.height or 720)
    rate = source.rate or 25
    decoded = math.prod(size) * rate * sum(_new_seconds(rows))
    encoded = math.prod(shape.dimensions or size) * (shape.fps or rate) * sum(row["end"] - row["start"] for row in rows)
    return decoded / _DECODED_PIXELS + encoded / _ENCODED_PIXELS


def _new_seconds(rows: list[Row]) -> Iterator[float]:
    """Yield the seconds of each clip that no earlier one has, and that so must be decoded for it."""
    decoded_until = 0.0
    for row in rows:
        yield max(row["end"] - max(row["start"], decoded_until), 0)
        decoded_until = max(decoded_until, row["end"])


def _export(task: _Task) -> Done:
    """Write a task's clips, on a worker. A source's first task is split up instead if it has much to write."""
    done = Done(written={}, failed=[], deferred=[])
    try:
        video = Video.open(task.file, task.settings, task.pieces)
    except (BadInputError, UnavailableError) as error:
        return done._replace(failed=[(row, str(error)) for row in task.rows])
    batches = _batches(task.rows, _SIZED_SECONDS_PER_TASK if task.settings.clips.size else _SECONDS_PER_TASK)
    is_first_task = not task.pieces  # the smaller ones carry their pieces of the video's survey
    if len(batches) > 1 and is_first_task:  # so that all workers can start on a long film
        subtasks = [task._replace(rows=rows, pieces=_pieces_for(video, rows)) for rows in batches]
        return done._replace(deferred=subtasks)
    return _write_clips(task, video)


def _batches(rows: list[Row], seconds: float) -> list[list[Row]]:
    """Divide a source's clips, which are in order of time, among tasks that each decode so many seconds."""
    least = seconds / _CLIPS_PER_TASK
    weights = {row["file"]: max(new, least) for row, new in zip(rows, _new_seconds(rows), strict=True)}
    return list(runs_of(rows, lambda row: weights[row["file"]], seconds))


def _pieces_for(video: Video, rows: list[Row]) -> tuple[Piece, ...]:
    """Return the pieces that the clips start in, in order."""
    numbers = {video.piece_at(row["start"]).number for row in rows}
    return tuple(piece for piece in video.pieces if piece.number in numbers)


def _write_clips(task: _Task, video: Video) -> Done:
    """Encode a task's clips into the folder in one pass. A clip that fails leaves no file."""
    done = Done(written={}, failed=[], deferred=[])
    # A worker has one core. Without workers, the driver runs this itself, and 0 lets the encoder use every core.
    threads = 0 if os.getpid() == task.driver else 1
    storage = task.out.storage
    uris = [f"{task.out.uri}/{row['file']}" for row in task.rows]
    with ExitStack() as all_files:
        files = [all_files.enter_context(ExitStack()) for _ in uris]  # closing one without an error publishes it
        paths = [file.enter_context(storage.writing(uri)) for file, uri in zip(files, uris, strict=True)]
        clips = [_clip(row, path, threads) for row, path in zip(task.rows, paths, strict=True)]
        for row, uri, file, path, result in zip(task.rows, uris, files, paths, _cut(task, video, clips), strict=True):
            try:
                with file:
                    if isinstance(result, str):
                        raise BadInputError(result)
                    entry = entry_for(path, result._asdict() | {"fps": task.fps}, recipe_of(task.settings))
                entry.version = version_of(storage.stat(uri))
                done.written[row["file"]] = entry
            except (BadInputError, UnavailableError) as error:
                done.failed.append((row, str(error)))
    return done


def _clip(row: Row, path: str, threads: int) -> Clip:
    clip = Clip(row["start"], row["end"], path, threads)
    return clip._replace(crop=tuple(row["crop"])) if row.get("crop") else clip


def _cut(task: _Task, video: Video, clips: list[Clip]) -> list[ClipFacts | str]:
    """Write the clips, and return each one's facts or why it failed. All fail if the source changed meanwhile."""
    try:
        results = video.write_clips(clips, task.settings.clips)
        if storage_for(task.file.uri, task.settings.source).stat(task.file.uri).version != task.file.version:
            raise UnavailableError("it changed while it was read")
    except (BadInputError, UnavailableError) as error:
        return [str(error)] * len(clips)
    return results
