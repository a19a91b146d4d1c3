"""Export shots or hits as clips, on the workers. A clip that is already right is kept, so an export resumes."""

import hashlib
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from flobject_scale.cluster.pool import Pool
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.export.choosing import ChosenClips
from flobject_scale.export.clip_folder import CLIPS, ClipFolder, version_of
from flobject_scale.export.folder import LedgerEntry, Row, export_folder
from flobject_scale.export.funnel import Step
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.media.video.handle import Video
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings
from flobject_scale.stages.work import runs_of
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder, versioned

MANIFEST = CLIPS.index
_VERSION = 2  # raise it when what is inside a clip changes, and folders get their clips anew
_SECONDS_PER_TASK = 30  # of footage that is decoded
_CLIPS_PER_TASK = 32  # which are all open at once
# These two only decide whether workers are worth starting.
_PIXELS_PER_SECOND = 100e6  # that one core encodes
_ENCODER_THREADS = 4  # that one encoder keeps busy
_CHECKPOINT_SHARE = 0.05  # of the time, at most, goes to rewriting the manifest on the way
_PROBED_FILES = 4  # sources that each node must be able to read

PoolFor = Callable[[list[Info]], AbstractContextManager[Pool]]
Failed = list[tuple[Row, str]]  # clips, each with the reason


@dataclass(frozen=True)
class Failure:
    """How many clips of one source failed for one reason."""

    source: str
    reason: str
    clips: int


@dataclass
class ExportedClips:
    """What an export did, in numbers of clips."""

    written: int = 0
    kept: int = 0  # that were there already
    failed: list[Failure] = field(default_factory=list)
    removed: int = 0  # that were stale
    others: int = 0  # in the folder, from other selections or stores
    steps: list[Step] = field(default_factory=list, compare=False)  # what each filter removed

    def summary(self, out: str) -> Iterator[str]:
        """Yield a line about what the export did, and one for each source that failed."""
        parts = [f"wrote {self.written:,} clips to {out}"]
        if self.kept:
            parts.append(f"{self.kept:,} were there already")
        if self.removed:
            parts.append(f"deleted {self.removed:,} stale ones")
        if self.others:
            parts.append(f"the folder also has {self.others:,} from other exports")
        yield "; ".join(parts)
        for failure in self.failed:
            yield f"failed: {failure.clips:,} clips of {failure.source}: {failure.reason}"


class _Task(NamedTuple):
    """Some clips to cut from one source's file."""

    out: Folder
    settings: Settings
    file: Info
    rows: list[Row]
    driver: int  # its process id
    pieces: tuple[Piece, ...] = ()  # once the source has been surveyed


class _Done(NamedTuple):
    """What a task returns."""

    written: dict[str, LedgerEntry]  # by name
    failed: Failed
    deferred: list[_Task]  # smaller tasks to run in its place


def export_clips(
    catalogue: Catalogue,
    settings: Settings,
    selection: ChosenClips,
    out: Folder,
    pool_for: PoolFor,
    progress: Progress,
) -> ExportedClips:
    """Write the clips that the folder lacks, delete the store's stale ones, and list all in the manifest.

    `pool_for` opens a pool of workers that can read the files which it is given.
    """
    with export_folder(catalogue.folder, out, CLIPS, progress) as folder:
        clips = ClipFolder(folder)
        wanted, failed = _exportable(folder.catalogue, clips, clips.rows_for(selection.table))
        clips.add(selection.key, wanted)
        due = clips.due(wanted, _recipe(settings))
        tasks, pixels, unreachable = _plan(folder.catalogue, settings, out, due)
        failed += unreachable
        clips.begin_writing(row["file"] for task in tasks for row in task.rows)
        try:
            with pool_for([task.file for task in tasks[:_PROBED_FILES]]) as pool:
                pool.expect(pixels / _PIXELS_PER_SECOND, _ENCODER_THREADS)
                written, failed_to_write = _run(pool, tasks, clips, progress)
            failed += failed_to_write
            if selection.is_complete:
                clips.release_others(selection.key, wanted, [row for row, _ in failed])
        finally:
            clips.publish()
    failures = Counter((row["source"], reason) for row, reason in failed)
    return ExportedClips(
        written=written,
        kept=len(wanted.keys() - due.keys()),
        failed=[Failure(source, reason, count) for (source, reason), count in sorted(failures.items())],
        removed=clips.removed,
        others=len(set(clips.listed()) - wanted.keys() - due.keys()),
    )


def _recipe(settings: Settings) -> str:
    """Return the settings and the version of the code that a clip's contents depend on, as text."""
    unused = set() if settings.clips.size else {"fit"}
    return versioned(settings.clips.model_dump_json(exclude=unused, exclude_none=True), _VERSION)


def _exportable(catalogue: Catalogue, clips: ClipFolder, rows: dict[str, Row]) -> tuple[dict[str, Row], Failed]:
    """Split the clips into those that can be exported, and those whose source has gone or whose name is taken."""
    sources = catalogue.current_names(row["source_id"] for row in rows.values())
    blocked = clips.names_in_the_way(rows)
    exportable = {}
    failed = []
    for name, row in rows.items():
        if row["source_id"] not in sources:
            failed.append((row, "it has been replaced or removed since its shots were listed"))
        elif name in blocked:
            failed.append((row, f"{name} is in the way, and is not as an export wrote it; move it"))
        else:
            exportable[name] = row
    return exportable, failed


def _plan(
    catalogue: Catalogue, settings: Settings, out: Folder, due: dict[str, Row]
) -> tuple[list[_Task], float, Failed]:
    """Plan the writing of the `due` clips, which are manifest rows by file name.

    Return a task for each source whose file is readable, the total pixels to encode, and the clips of the other sources
    as failures.
    """
    by_source = defaultdict[str, list[Row]](list)
    for name, row in due.items():
        by_source[row["source_id"]].append(row | {"file": name})
    sources = catalogue.sources.get_many(by_source)
    tasks = []
    pixels = 0.0
    failed = []
    for source_id, rows in by_source.items():
        rows.sort(key=itemgetter("start", "end"))
        if file := catalogue.unchanged_file(sources[source_id], settings.source):
            tasks.append(_Task(out, settings, file, rows, os.getpid()))
            pixels += _pixels_per_second(sources[source_id]) * _seconds(rows)
        else:
            reason = "it is missing, changed or out of reach; `flobject relocate` follows a move"
            failed += [(row, reason) for row in rows]
    return tasks, pixels, failed


def _run(pool: Pool, tasks: list[_Task], clips: ClipFolder, progress: Progress) -> tuple[int, Failed]:
    """Have the workers write the clips, saving the manifest now and then. Return the count, and the failures."""
    queue = deque(tasks)
    written = 0
    failed = []
    next_checkpoint = time.monotonic()
    with progress.task("export", sum(len(task.rows) for task in tasks), "clips") as advance:
        for wave in pool.waves(_export, queue):
            for done in wave:
                queue += done.deferred  # a long task may have split itself into smaller ones
                for name, entry in done.written.items():
                    clips.record(name, entry)
                written += len(done.written)
                failed += done.failed
                advance(len(done.written) + len(done.failed))
            now = time.monotonic()
            if now >= next_checkpoint:
                # The longer the manifest takes to write, the longer it is until the next time.
                clips.publish()
                seconds_taken = time.monotonic() - now
                next_checkpoint = now + seconds_taken / _CHECKPOINT_SHARE
    return written, failed


def _pixels_per_second(source: Source) -> float:
    """Return the pixels in one second of a source, assuming 720p at 25 fps for what is unknown."""
    return (source.width or 1280) * (source.height or 720) * (source.rate or 25)


def _seconds(rows: Iterable[Row]) -> float:
    """Return the clips' total length."""
    return sum(row["end"] - row["start"] for row in rows)


def _export(task: _Task) -> _Done:
    """Write a task's clips, on a worker. A source's first task is split up instead if it has much to write."""
    done = _Done(written={}, failed=[], deferred=[])
    try:
        video = Video.open(task.file, task.settings, task.pieces)
    except (BadInputError, UnavailableError) as error:
        return done._replace(failed=[(row, str(error)) for row in task.rows])
    batches = _batches(task.rows)
    is_first_task = not task.pieces  # the smaller ones carry their pieces of the video's survey
    if len(batches) > 1 and is_first_task:  # so that all workers can start on a long film
        subtasks = [task._replace(rows=rows, pieces=_pieces_for(video, rows)) for rows in batches]
        return done._replace(deferred=subtasks)
    return _write_clips(task, video)


def _batches(rows: list[Row]) -> list[list[Row]]:
    """Divide a source's clips, which are in order of time, among tasks. Footage that clips share counts once."""
    seconds = {}
    decoded_until = 0.0
    for row in rows:
        new_seconds = row["end"] - max(row["start"], decoded_until)
        seconds[row["file"]] = max(new_seconds, _SECONDS_PER_TASK / _CLIPS_PER_TASK)
        decoded_until = max(decoded_until, row["end"])
    return list(runs_of(rows, lambda row: seconds[row["file"]], _SECONDS_PER_TASK))


def _pieces_for(video: Video, rows: list[Row]) -> tuple[Piece, ...]:
    """Return the pieces that the clips start in, in order."""
    numbers = {video.piece_at(row["start"]).number for row in rows}
    return tuple(piece for piece in video.pieces if piece.number in numbers)


def _write_clips(task: _Task, video: Video) -> _Done:
    """Encode a task's clips into the folder in one pass. A clip that fails leaves no file."""
    done = _Done(written={}, failed=[], deferred=[])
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
                    entry = _entry_for(path, result, task.settings)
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


def _entry_for(path: str, facts: ClipFacts, settings: Settings) -> LedgerEntry:
    """Return the ledger's entry for a clip that has been written to a local file."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return LedgerEntry(facts=facts._asdict() | {"size": os.path.getsize(path)}, recipe=_recipe(settings), sha256=digest)
