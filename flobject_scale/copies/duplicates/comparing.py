"""The batch stage that decodes likely whole copies side by side, to learn what deleting either would lose."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates.evidence import Comparison, Evidence
from flobject_scale.copies.duplicates.keeping import CopyGroups
from flobject_scale.copies.duplicates.losses import Verdict, still_verdict, video_verdict
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.media.comparison.alignment import FileAlignment
from flobject_scale.media.comparison.measures import Interval, Overview, SpanMeasures
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.stages.table_files import merge_small_files
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import COMPARISONS, RECIPE
from flobject_scale.store.entries import Source

_SPAN_SECONDS = 30  # of video, in one task
_PIXELS_PER_SECOND = 100e6  # that one core compares, roughly, to judge whether workers are worth starting
_PAIRS_PER_COMMIT = 256
_SPANS_PER_COMMIT = 20
_SAME_SPEED = 0.005  # by which a speed may differ from 1
_MIN_UPRIGHT_SCALE = 0.1
_FRAMES_PER_STILL = 10  # that cost as much to compare as one still


class _Task(NamedTuple):
    """One step in comparing a pair. Two stills take one task, and two videos take an overview and then one a span."""

    pair: Pair
    files: tuple[Info, ...]
    alignment: FileAlignment
    settings: Settings
    spans: list[Interval] | None  # that cover the first video; None for stills
    overview: Overview | None = None  # only in the task of a span
    span: Interval = (0, 0)


def compare_copies(work: Work, evidence: Evidence) -> bool:
    """Make the comparisons that groups of whole copies need, and return whether all the files could be read.

    The results go into the store and into `evidence`. Each round's results decide what the next round compares. Files
    that have been deleted do not count as unreadable.
    """
    failed: dict[Pair, str] = {}
    while due := CopyGroups(evidence).due(failed):
        tasks = []
        for pair, alignment in due.items():
            task = _first_task(work, evidence, pair, alignment)
            if task:
                tasks.append(task)
            else:
                failed[pair] = "a file has just gone or changed"
        pixels = sum(_pixels(evidence.sources[source_id]) for pair in due for source_id in pair)
        work.pool.expect(pixels / _PIXELS_PER_SECOND)
        failed |= _run(work, tasks, evidence)
        merge_small_files(work, "comparisons")
    if failed:
        pair, reason = min(failed.items())
        names = " and ".join(evidence.sources[source_id].source for source_id in pair)
        work.progress.note(f"pairs that could not be compared: {len(failed):,}, such as {names}: {reason}")
    return not failed and all(merit.is_readable or merit.is_gone for merit in evidence.merits.values())


def _first_task(work: Work, evidence: Evidence, pair: Pair, alignment: FileAlignment) -> _Task | None:
    """Return the task that starts a pair's comparison, or None if either file is missing or has changed."""
    first, second = (evidence.sources[source_id] for source_id in pair)
    first_file = work.catalogue.unchanged_file(first, work.settings.source)
    second_file = work.catalogue.unchanged_file(second, work.settings.source)
    if not (first_file and second_file):
        return None
    spans = _equal_spans(evidence.lengths[first.source_id]) if first.kind == "video" else None
    return _Task(pair, (first_file, second_file), alignment, work.settings, spans)


def _equal_spans(length: float) -> list[Interval]:
    """Divide a video of that many seconds into equal spans, each short enough for one task."""
    bounds = np.linspace(0, length, math.ceil(length / _SPAN_SECONDS) + 1).tolist()
    return list(pairwise(bounds))


def _run(work: Work, tasks: list[_Task], evidence: Evidence) -> dict[Pair, str]:
    """Compare the tasks' pairs, committing the results in batches. Return the pairs that failed, with the reasons."""
    failed = {}
    uncommitted: dict[Pair, Comparison] = {}
    uncommitted_spans = 0
    with work.progress.task("comparing copies", len(tasks), "pairs") as advance:
        for task, outcome in _outcomes(work, deque(tasks)):
            advance(1)
            if isinstance(outcome, str):
                failed[task.pair] = outcome
                continue
            is_altered = outcome.is_altered or _is_turned_or_retimed(task.alignment)
            uncommitted[task.pair] = Comparison(task.alignment, outcome._replace(is_altered=is_altered))
            uncommitted_spans += len(task.spans or ())
            if len(uncommitted) >= _PAIRS_PER_COMMIT or uncommitted_spans >= _SPANS_PER_COMMIT:
                _commit(work, evidence, uncommitted)
                uncommitted = {}
                uncommitted_spans = 0
    _commit(work, evidence, uncommitted)
    return failed


def _is_turned_or_retimed(alignment: FileAlignment) -> bool:
    """Tell whether one file is the other mirrored, rotated, or played at another speed."""
    # On the transform's diagonal, mirroring makes a scale negative, and a quarter turn makes both scales 0.
    is_turned = bool(min(np.diag(alignment.view)) < _MIN_UPRIGHT_SCALE)
    return is_turned or abs(alignment.clock.speed - 1) > _SAME_SPEED


def _outcomes(work: Work, queue: deque[_Task]) -> Iterator[tuple[_Task, Verdict | str]]:
    """Run the tasks on the workers, and yield each pair's verdict, or the reason why it has none.

    Two stills take one task. Two videos first take an overview of the whole files, and then one task for each span of
    time. Those go to the front of the queue, so that all workers share a long pair.
    """
    results_by_span = defaultdict[Pair, dict[Interval, SpanMeasures | str]](dict)
    for wave in work.pool.waves(_measure, queue):
        for task, result in wave:
            spans = task.spans or []
            if isinstance(result, Overview):
                queue.extendleft(task._replace(overview=result, span=span) for span in reversed(spans))
            elif task.overview is None:  # two stills, or two videos whose overview failed
                assert not isinstance(result, SpanMeasures)
                yield task, result
            else:
                assert not isinstance(result, Verdict)
                results_by_span[task.pair][task.span] = result
                if len(results_by_span[task.pair]) == len(spans):
                    yield task, _combine_spans(results_by_span.pop(task.pair), task.overview)


def _combine_spans(results: Mapping[Interval, SpanMeasures | str], overview: Overview) -> Verdict | str:
    """Return two videos' verdict from the measures of all their spans, or the first span's error if any failed."""
    measures = []
    for _, result in sorted(results.items()):
        if isinstance(result, str):
            return result
        measures.append(result)
    return video_verdict(measures, overview)


def _measure(task: _Task) -> tuple[_Task, Verdict | Overview | SpanMeasures | str]:
    """Run one task on a worker. Return it with its result, or with the reason why the files could not be compared.

    A task compares two stills, or takes an overview of two whole videos, or, once it has that, compares one span.
    """
    access = task.settings.source
    decoder = shared_decoder(task.settings.faults.stall_seconds)
    files = [Readable(file.size, Blocks(file, access).read) for file in task.files]
    result: Verdict | Overview | SpanMeasures
    try:
        if task.spans is None:
            result = still_verdict(*decoder.compare_stills(files, task.alignment.view))
        elif task.overview is None:
            first, second = (Video(file, decoder) for file in files)
            result = first.overview(second, task.alignment.clock)
        else:
            first = Video(files[0], decoder, task.overview.pieces[0])
            second = Video(files[1], decoder, task.overview.pieces[1])
            result = first.compare_span(second, task.alignment, task.span)
        if any(storage_for(file.uri, access).stat(file.uri).version != file.version for file in task.files):
            raise UnavailableError("a file changed while it was read")
    except (BadInputError, UnavailableError) as error:
        return task, str(error)
    return task, result


def _commit(work: Work, evidence: Evidence, finished: Mapping[Pair, Comparison]) -> None:
    """Write finished comparisons to the store, and add them to the evidence."""
    if finished:
        rows = [comparison.as_row(pair) for pair, comparison in finished.items()]
        data = tables.encoded(pa.Table.from_pylist(rows, COMPARISONS), row_group=None)
        work.commit([work.outbox.put("comparisons", "parquet", data, recipe=RECIPE, counts={"rows": len(rows)})])
        evidence.comparisons.update(finished)


def _pixels(source: Source) -> float:
    """Estimate the cost of comparing a source, as the number of pixels in all of its frames."""
    frames = (source.duration or 0) * (source.rate or 0) if source.kind == "video" else _FRAMES_PER_STILL
    return (source.width or 0) * (source.height or 0) * frames
