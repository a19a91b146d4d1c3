"""Stand-ins for the tasks of `duplicates`. One video in ten is a whole copy of another."""

import pickle
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.simulation.extraction import pieces_in
from benchmarks.simulation.stand_ins import StandIn
from benchmarks.simulation.tables import MadeUpTable
from flobject_scale.copies.duplicates import comparing, reviewing
from flobject_scale.copies.duplicates.batches import Batch, linked_batches
from flobject_scale.copies.duplicates.comparing import _Long, _Short, _Step
from flobject_scale.copies.duplicates.finding import Links
from flobject_scale.copies.duplicates.losses import Verdict
from flobject_scale.copies.duplicates.measuring import Job, take_overview
from flobject_scale.files.storage import Info
from flobject_scale.media.comparison import measures
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap
from flobject_scale.media.pieces import PIECE_SECONDS, Piece
from flobject_scale.stages.table import Choice, Context, Result
from flobject_scale.store.copy_tables import LINKS

_ONE_IN = 10
_COPIES = "each copy's original, and each original's copy"
_PIXELS_A_SECOND = 1280 * 720 * 25
_SAMPLES_A_SPAN = 3


def _partners(world):
    if _COPIES not in world.contents:
        shards = [path for path in world.contents if path.startswith("frames/")]
        ids = sorted({piece[0] for path in shards for piece in pickle.loads(world.contents[path])})
        copies = dict(zip(ids[1::_ONE_IN], ids[::_ONE_IN], strict=False))
        world.contents[_COPIES] = copies | {original: copy for copy, original in copies.items()}
    return world.contents[_COPIES]


class MadeUpLinks(MadeUpTable):
    """Its rows are real ones, since the driver reads them."""

    stage = command = Links.stage
    trial_groups = 4

    @staticmethod
    def of(work):
        return Links()

    def choose(self, context, request):
        return Choice([list(rows) for _, _, rows in self._pieces(request.shard)])

    def compute(self, context, shard, rows):
        partners = _partners(self.world)
        chosen = set(rows)
        links = []
        for source_id, number, piece_rows in self._pieces(shard):
            if piece_rows[0] in chosen:
                piece = {"a_id": source_id, "piece": number}
                links.append(piece | {"filled": 1, "lacked_video": False})
                if source_id in partners:
                    end = min((number + 1) * PIECE_SECONDS, float(self.world.corpus.seconds[0]))
                    span = {"a_start": number * PIECE_SECONDS, "a_end": end, "score": 1, "offset": 0, "speed": 1}
                    links.append(piece | span | {"b_id": partners[source_id], "view": [1, 0, 0, 0, 1, 0]})
        return Result(pa.Table.from_pylist(links, LINKS))

    def counts(self, rows):
        return self.real.counts(rows)

    def put_rows(self, outbox, place, rows, *more):
        file = super().put_rows(outbox, place, rows, *more)
        self.world.contents[file.path] = [rows]
        return file

    def _pieces(self, shard):
        first_row = 0
        for source_id, number, _, frames in pieces_in(self.world, shard):
            yield source_id, number, range(first_row, first_row + frames)
            first_row += frames


def _job(batch, pair, files, length):
    seconds = reviewing._LEAST_SECONDS + 2 * length * _PIXELS_A_SECOND / reviewing._PIXELS_PER_SECOND
    return Job(batch, pair, files, FileAlignment(TimeMap(), np.eye(3)), length, seconds)


def _made_up_review(batch):
    """Each pair needs one comparison."""
    links = batch.links.select(["a_id", "b_id", "a_end"]).drop_null()
    ends = links.group_by(["a_id", "b_id"]).aggregate([("a_end", "max")]).to_pylist()
    lengths = {(row["a_id"], row["b_id"]): row["a_end_max"] for row in ends if row["a_id"] < row["b_id"]}
    names = {source_id: f"s3://footage/corpus/{source_id}.mp4" for pair in lengths for source_id in pair}
    if not batch.comparisons:
        files = {source_id: Info(name, 10**7, source_id) for source_id, name in names.items()}
        jobs = [_job(batch.number, (a, b), (files[a], files[b]), length) for (a, b), length in lengths.items()]
        return reviewing.Review(batch.number, jobs, None, True)
    rows = []
    for (a, b), length in lengths.items():
        sides = {"a": names[a], "b": names[b], "a_id": a, "b_id": b, "keep": names[a], "keep_id": a}
        times = {"a_start": 0, "a_end": length, "b_start": 0, "b_end": length}
        rows.append(sides | times | {"kind": "whole", "is_repeat": True, reviewing.GROUP_NAME: names[a]})
    return reviewing.Review(batch.number, [], pa.Table.from_pylist(rows, reviewing.PAIRS), True)


def _made_up_overview(job):
    total = int(job.length // PIECE_SECONDS) + 1
    pieces = [[Piece(number, total, last_time=job.length) for number in range(total)] for _ in job.files]
    return measures.Overview(pieces, (measures.SoundLoss(),) * 2, [measures.Extras()] * 2)


def _made_up_measures(span):
    """Those of two equal videos. Each array is a new one, so that pickling them costs what it would."""
    ones = partial(np.ones, 2)
    zeros = partial(np.zeros, 2)
    samples = []
    for _ in range(_SAMPLES_A_SPAN):
        spectra = measures.Spectra(np.ones((2, 3)), np.ones((2, 3)), np.ones(3), ones(), ones())
        samples.append(measures.MomentMeasures(spectra, ones(), ones(), 1, 0, 0, zeros(), zeros(), zeros() > 0, False))
    counts = [zeros() > 0, 750 * ones(), ones(), zeros(), zeros(), zeros(), zeros() > 0]
    return measures.SpanMeasures(samples, [span, span], *counts, [], False, False, None, False)


class Reviewing(StandIn):
    """The driver's own reviews, of a few batches."""

    name = "reviewing.review"
    command = "duplicates"
    work = ("links",)

    def amounts(self, function, task, result):
        return {"links": len(task.links)}

    def result(self, world, function, task):
        return _made_up_review(task)

    def trials(self, work):
        return [(partial(reviewing.review, Context(work.catalogue, work.settings)), _real_batches(work))]


def _real_batches(work):
    return (linked_batches(work.catalogue, ())[:1] or [Batch(0, LINKS.empty_table(), 0)]) * 2


def _job_against_itself(work, video):
    file = work.catalogue.unchanged_file(video, work.settings.source)
    return _job(0, (video.source_id,) * 2, (file, file), video.duration)


class Comparing(StandIn):
    name = "comparing._run_task"
    command = "duplicates"
    work = ("links", "overviews", "overview_seconds", "span_seconds")

    def amounts(self, function, task, result):
        amounts = dict.fromkeys(self.work, 0)
        if isinstance(task, Batch):
            return amounts | {"links": len(task.links)}
        if isinstance(task, _Short):
            seconds = sum(job.length for job in task.jobs)
            return amounts | {"overviews": len(task.jobs), "overview_seconds": seconds, "span_seconds": seconds}
        if task.overview:
            return amounts | {"span_seconds": sum(end - start for start, end in task.spans)}
        return amounts | {"overviews": 1, "overview_seconds": task.job.length}

    def result(self, world, function, task):
        if isinstance(task, Batch):
            return _made_up_review(task)
        if isinstance(task, _Short):
            return [_Step(job.pair, Verdict(([], ["has less detail"]))) for job in task.jobs]
        if task.overview:
            return [_Step(task.job.pair, {span: _made_up_measures(span) for span in task.spans})]
        return [_Step(task.job.pair, _made_up_overview(task.job))]

    def trials(self, work):
        """The real footage has no whole copies, so its shortest and longest videos are compared with themselves."""
        videos = sorted(work.catalogue.sources.rows(), key=lambda video: (video.duration, video.source))
        clip, film = (_job_against_itself(work, video) for video in (videos[0], videos[-1]))
        span = _Long(film, take_overview(work.settings, film), film.spans[:1])
        tasks = [_Long(clip), _Long(clip), _Long(film), _Short([clip]), span, *_real_batches(work)]
        return [(partial(comparing._run_task, Context(work.catalogue, work.settings)), tasks)]
