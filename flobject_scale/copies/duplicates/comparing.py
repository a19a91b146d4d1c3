"""The batch stage that decodes likely whole copies side by side, to learn what deleting either would lose."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.copies.duplicates.evidence import Comparison, Evidence, Pair
from flobject_scale.copies.duplicates.keeping import Groups
from flobject_scale.copies.duplicates.losses import Verdict, still_verdict, video_verdict
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.media.comparison.alignment import Alignment
from flobject_scale.media.comparison.measures import Frames, Interval, Overview
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.stages.table_files import merge_small_files
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.copy_tables import COMPARISONS, RECIPE
from flobject_scale.store.entries import Source

_SPAN_SECONDS = 30  # of video, in one task
_PIXELS_A_SECOND = 100e6  # that one core compares, roughly, to judge whether workers are worth starting
_PAIRS_A_COMMIT = 256
_SPANS_A_COMMIT = 20
_SAME_SPEED = 0.005


class _Task(NamedTuple):
    """A pair of stills, or the overview of two videos, or with that at hand, a span of them."""

    pair: Pair
    files: tuple[Info, ...]
    alignment: Alignment
    settings: Settings
    length: float | None  # of the first video
    overview: Overview | None = None
    span: Interval = (0, 0)


def compare_copies(work: Work, evidence: Evidence) -> bool:
    """Make the comparisons that groups of whole copies need, and return whether all the files could be read.

    They go into the store and into the evidence.
    """
    failed: dict[Pair, str] = {}
    while due := Groups(evidence).due(failed):
        tasks = []
        for pair, alignment in due.items():
            sources = [evidence.sources[key] for key in pair]
            files = tuple(filter(None, (work.catalogue.unchanged_file(one, work.settings.source) for one in sources)))
            if len(files) < 2:
                failed[pair] = "a file has just gone or changed"
            else:
                length = evidence.lengths[pair[0]] if sources[0].kind == "video" else None
                tasks.append(_Task(pair, files, alignment, work.settings, length))
        work.pool.expect(sum(_pixels(evidence.sources[key]) for pair in due for key in pair) / _PIXELS_A_SECOND)
        _run(work, tasks, evidence, failed)
        merge_small_files(work, "comparisons")
    if failed:
        pair, reason = min(failed.items())
        names = " and ".join(evidence.sources[key].source for key in pair)
        work.progress.note(f"pairs that could not be compared: {len(failed):,}, such as {names}: {reason}")
    return not failed and all(merit.is_readable or merit.is_gone for merit in evidence.merits.values())


def _run(work: Work, tasks: list[_Task], evidence: Evidence, failed: dict[Pair, str]) -> None:
    finished: dict[Pair, Comparison] = {}
    spans = 0
    with work.progress.task("comparing copies", len(tasks), "pairs") as advance:
        for task, outcome in _outcomes(work, deque(tasks)):
            advance(1)
            if isinstance(outcome, str):
                failed[task.pair] = outcome
                continue
            is_turned = min(np.diag(task.alignment.view)) < 0.1
            is_retimed = abs(task.alignment.clock.speed - 1) > _SAME_SPEED
            verdict = outcome._replace(is_altered=outcome.is_altered or bool(is_turned) or is_retimed)
            finished[task.pair] = Comparison(task.alignment, verdict)
            spans += len(_spans(task.length)) if task.length else 0
            if len(finished) >= _PAIRS_A_COMMIT or spans >= _SPANS_A_COMMIT:
                _commit(work, evidence, finished)
                finished = {}
                spans = 0
    _commit(work, evidence, finished)


def _outcomes(work: Work, queue: deque[_Task]) -> Iterator[tuple[_Task, Verdict | str]]:
    """Yield each pair's verdict, or why there is none. All workers share the spans of a long pair."""
    measured = defaultdict[Pair, dict[Interval, Frames | str]](dict)
    for wave in work.pool.waves(_measure, queue):
        for task, result in wave:
            if isinstance(result, Overview):
                queue.extendleft(_span_tasks(task, result))
            elif isinstance(result, Verdict) or (isinstance(result, str) and not task.overview):
                yield task, result
            else:
                assert task.length is not None
                assert task.overview is not None
                measured[task.pair][task.span] = result
                if len(measured[task.pair]) == len(_spans(task.length)):
                    results = [result for _, result in sorted(measured.pop(task.pair).items())]
                    errors = [result for result in results if isinstance(result, str)]
                    frames = [result for result in results if isinstance(result, Frames)]
                    yield task, errors[0] if errors else video_verdict(frames, task.overview)


def _spans(length: float) -> list[Interval]:
    """Return equal spans of the first video."""
    bounds = np.linspace(0, length, math.ceil(length / _SPAN_SECONDS) + 1).tolist()
    return list(pairwise(bounds))


def _span_tasks(task: _Task, overview: Overview) -> list[_Task]:
    assert task.length is not None
    return [task._replace(overview=overview, span=span) for span in reversed(_spans(task.length))]


def _measure(task: _Task) -> tuple[_Task, Verdict | Overview | Frames | str]:
    """Return the task with its result, or with the reason why the files could not be compared."""
    access = task.settings.source
    decoder = shared_decoder(task.settings.faults.stall_seconds)
    files = [Readable(file.size, Blocks(file, access).read) for file in task.files]
    result: Verdict | Overview | Frames
    try:
        if task.length is None:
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
    if finished:
        rows = [comparison.as_row(pair) for pair, comparison in finished.items()]
        data = tables.encoded(pa.Table.from_pylist(rows, COMPARISONS), row_group=None)
        work.commit([work.outbox.put("comparisons", "parquet", data, recipe=RECIPE, counts={"rows": len(rows)})])
        evidence.comparisons.update(finished)


def _pixels(source: Source) -> float:
    frames = (source.duration or 0) * (source.rate or 0) if source.kind == "video" else 10  # a still is costlier
    return (source.width or 0) * (source.height or 0) * frames
