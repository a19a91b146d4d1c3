"""Filling in the size, rate and timecode of sources whose rows lack them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow.compute as pc

from flobject_scale.errors import BadInputError, StorageError
from flobject_scale.files.clouds import root_of
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.ingest import reservation
from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, image_facts, readable, video_facts
from flobject_scale.media.sandbox.decoder import shared_decoder
from flobject_scale.settings import Settings
from flobject_scale.shots.table import ShotsTable, update_shots
from flobject_scale.shots.timecode import with_first_times
from flobject_scale.stages.table_files import delete_source_rows
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store.entries import Name, Source
from flobject_scale.store.originals import FileState, find_original

_MOST_FILES_A_TASK = 64


class _Probe(NamedTuple):
    """A source whose file is to be opened."""

    source: Source
    names: list[Name]  # that have a file


@timed("probe")
def probe_sources(work: Work) -> None:
    """Fill in the size, rate, timecode and `first_time` of the sources that an older release stored without them.

    The stored shots may tell enough. Otherwise a worker opens the file. If that cannot be found, the source is left for
    a later run.
    """
    total = work.catalogue.sources.total
    if total("probed") >= total("video") + total("image"):
        return
    failed_buckets: set[str] = set()
    for sources in _unprobed(work):
        sources = with_first_times(work.catalogue, sources)
        completed = [source for source in sources if source.first_time is not None]
        incomplete = [source for source in sources if source.first_time is None]
        completed += _run_probes(work, _probes_with_files(work, incomplete, failed_buckets))
        if completed:
            # The boxes of a video's events are in its stored frames' pixels until its own size is known.
            unsized = {source.source_id for source in sources if source.kind == "video" and not source.width}
            sized = [source for source in completed if source.source_id in unsized and source.width]
            with work.writer.transaction():
                delete_source_rows(work, sized, place=ShotsTable.place, due_again=True)
                work.commit(put=completed)
    update_shots(work)


def _unprobed(work: Work) -> Iterator[list[Source]]:
    """Yield the sources that have frames and no `first_time`, a page of the table at a time."""
    for page in work.catalogue.sources.scan(columns=["source_id", "frames", "first_time"]):
        rows = page.filter(pc.field("first_time").is_null() & (pc.field("frames") > 0))
        yield list(work.catalogue.sources.get_many(rows["source_id"].to_pylist()).values())


def _probes_with_files(work: Work, sources: list[Source], failed_buckets: set[str]) -> list[_Probe]:
    """Return a probe for each source that still has a file.

    A bucket that fails is added to `failed_buckets`, and is not asked again: this run may lack its credentials.
    """
    by_bucket = defaultdict[str, list[str]](list)
    for source in sources:
        for name in source.names:
            by_bucket[root_of(name)].append(name)
    files: dict[str, Info] = {}
    for bucket in by_bucket.keys() - failed_buckets:
        names = by_bucket[bucket]
        try:
            files |= storage_for(names[0], work.settings.source).find(names)
        except StorageError:
            failed_buckets.add(bucket)
    rows = work.catalogue.names.get_many(files)
    probes = []
    for source in sources:
        rows_with_files = [rows[name] for name in source.names if name in rows]
        if rows_with_files:
            probes.append(_Probe(source, rows_with_files))
    return probes


def _run_probes(work: Work, probes: list[_Probe]) -> Iterator[Source]:
    """Have the workers open the files, and yield the sources that they could complete."""
    if not probes:
        return
    least_bytes = MAX_TASK_BYTES / _MOST_FILES_A_TASK  # a smaller file counts as this much, to limit a task's files
    tasks = runs_of(probes, lambda probe: max(probe.source.size, least_bytes), MAX_TASK_BYTES)
    with work.progress.task("probe", len(probes), "files") as advance:
        for sources in work.pool.map(partial(_probe_task, work.settings), tasks):
            advance(len(sources))
            yield from sources


def _probe_task(settings: Settings, probes: Iterable[_Probe]) -> list[Source]:
    """Return the sources with their facts filled in, each from the first of its files that is unchanged."""
    completed = []
    for source, names in probes:
        originals = (find_original(row, source, settings.source) for row in names)
        files = (original.file for original in originals if original.state in (FileState.SAME, FileState.UNPROVEN))
        if file := next(files, None):
            with suppress(BadInputError, StorageError):
                completed.append(source.model_copy(update=_facts_of(source, file, settings)))
    return completed


def _facts_of(source: Source, file: Info, settings: Settings) -> dict[str, Any]:
    """Open a file, and return the fields of `Source` that describe it, such as its size and rate."""
    blocks = Blocks(file, settings.source)
    if source.kind == "image":
        return image_facts(*reservation.image_size(blocks.open()))
    pieces = shared_decoder(settings.faults.stall_seconds).survey(readable(blocks))
    return video_facts(pieces[0])
