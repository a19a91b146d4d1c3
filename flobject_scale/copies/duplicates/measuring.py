"""A worker's part in comparing two files. Two videos take an overview of the whole files, and then spans of time."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from flobject_scale.copies.duplicates.losses import Verdict, still_verdict, video_verdict
from flobject_scale.copies.duplicates.spans import Pair
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.storage import Blocks, Info, storage_for
from flobject_scale.media.comparison.alignment import FileAlignment
from flobject_scale.media.comparison.measures import Interval, Overview, SpanMeasures
from flobject_scale.media.sandbox.decoder import Readable, shared_decoder
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings

_SPAN_SECONDS = 30  # of video

Measures = TypeVar("Measures")


class Job(NamedTuple):
    """Two files to compare. Where a step of that fails, the reason takes the place of its result."""

    batch: int
    pair: Pair
    files: tuple[Info, Info]
    alignment: FileAlignment
    length: float | None  # of the first video; None for stills
    core_seconds: float  # an estimate

    @property
    def spans(self) -> list[Interval]:
        """Equal spans that cover the first video. Stills have none."""
        length = self.length or 0
        return list(pairwise(np.linspace(0, length, math.ceil(length / _SPAN_SECONDS) + 1).tolist()))


def compare(settings: Settings, job: Job) -> Verdict | str:
    """Take all steps of a comparison."""
    if job.length is None:
        decoder = shared_decoder(settings.faults.stall_seconds)
        files = _readable_files(settings, job)
        return _checked(settings, job, lambda: still_verdict(*decoder.compare_stills(files, job.alignment.view)))
    overview = take_overview(settings, job)
    if isinstance(overview, str):
        return overview
    return combine_spans({span: measure_span(settings, job, overview, span) for span in job.spans}, overview)


def take_overview(settings: Settings, job: Job) -> Overview | str:
    decoder = shared_decoder(settings.faults.stall_seconds)
    first, second = (Video(file, decoder) for file in _readable_files(settings, job))
    return _checked(settings, job, lambda: first.overview(second, job.alignment.clock))


def measure_span(settings: Settings, job: Job, overview: Overview, span: Interval) -> SpanMeasures | str:
    decoder = shared_decoder(settings.faults.stall_seconds)
    files = zip(_readable_files(settings, job), overview.pieces, strict=True)
    first, second = (Video(file, decoder, pieces) for file, pieces in files)
    return _checked(settings, job, lambda: first.compare_span(second, job.alignment, span))


def combine_spans(results: Mapping[Interval, SpanMeasures | str], overview: Overview) -> Verdict | str:
    """Return two videos' verdict from the measures of all their spans, or the first span's error if any failed."""
    measures = []
    for _, result in sorted(results.items()):
        if isinstance(result, str):
            return result
        measures.append(result)
    return video_verdict(measures, overview)


def _readable_files(settings: Settings, job: Job) -> list[Readable]:
    return [Readable(file.size, Blocks(file, settings.source).read) for file in job.files]


def _checked(settings: Settings, job: Job, measure: Callable[[], Measures]) -> Measures | str:
    """Return what a step measures, unless a file cannot be read or has changed meanwhile."""
    try:
        measures = measure()
        if any(storage_for(file.uri, settings.source).stat(file.uri).version != file.version for file in job.files):
            raise UnavailableError("a file changed while it was read")
    except (BadInputError, UnavailableError) as error:
        return str(error)
    return measures
