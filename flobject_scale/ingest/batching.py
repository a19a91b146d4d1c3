"""Dividing extraction into tasks: large ones, whose shards need no merging, and smaller ones toward the end.

The rule is guided self-scheduling: a task gets a fixed share of the work that is still to be handed out.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, MAX_TASK_INPUTS, Job

TASKS_A_WORKER = 4  # at least
_SHARES_A_WORKER = 2  # so that a worker at half speed still ends with the others
_SMALLEST_BATCH = 1 / 8  # of the largest
_MAX_TASK_PIECES = 8
_SURVEY_RANK = 2.0


class Batch(NamedTuple):
    """The jobs of one task."""

    jobs: list[Job]
    rank: float  # the highest go first. It is the task's size, as a share of the largest


def total_bytes(jobs: Iterable[Job]) -> int:
    return sum(job.input.file.size for job in jobs)


def batches(jobs: list[Job], workers: int) -> list[Batch]:
    """Divide jobs that have not been surveyed into batches, in the order in which they should run.

    Neighbours by name share a batch. So do small files of equal size, so that one worker can see that they are copies.
    """
    task_count = workers * TASKS_A_WORKER
    most_bytes = max(min(total_bytes(jobs) / task_count, MAX_TASK_BYTES), 1)
    most_inputs = min(math.ceil(len(jobs) / task_count), MAX_TASK_INPUTS)
    least_bytes = most_bytes / most_inputs  # a smaller file counts as this much, so `most_inputs` of them fill a batch

    groups = defaultdict[int | str, list[Job]](list)
    for job in sorted(jobs, key=lambda job: job.input.file.uri):
        groups[job.input.file.size if job.may_be_a_copy else job.input.file.uri].append(job)
    # A file too large to share a task goes first: it may be a long film, whose pieces then fill the queue.
    result = [Batch(group, _SURVEY_RANK) for group in groups.values() if group[0].input.file.size > most_bytes]
    sharing = [group for group in groups.values() if group[0].input.file.size <= most_bytes]
    weights = [len(group) * max(group[0].input.file.size, least_bytes) / most_bytes for group in sharing]
    result += _guided(sharing, weights, workers)
    random.Random(0).shuffle(result)  # the run's speed and failure rate are judged from the first ones
    return sorted(result, key=lambda batch: -batch.rank)


def _guided(groups: list[list[Job]], weights: list[float], workers: int) -> Iterator[Batch]:
    """Join groups of jobs, in order, into ever smaller batches. A weight is a share of the largest batch."""
    weight_left = sum(weights)
    batch = Batch([], 0)
    room = 0.0
    for group, weight in zip(groups, weights, strict=True):
        if weight > room + 1e-9 or not batch.jobs:
            if batch.jobs:
                yield batch
            room = _size_for(weight_left, workers)
            batch = Batch([], room)
        batch.jobs.extend(group)
        room -= weight
        weight_left -= weight
    if batch.jobs:
        yield batch


def piece_batches(job: Job, pieces_after: float, workers: int) -> Iterator[Batch]:
    """Divide a surveyed video into batches of a few pieces. About `pieces_after` pieces of other videos will follow."""
    start = 0
    while start < len(job.pieces):
        pieces_left = pieces_after + len(job.pieces) - start
        count = math.floor(_size_for(pieces_left / _MAX_TASK_PIECES, workers) * _MAX_TASK_PIECES)
        pieces = job.pieces[start : start + count]
        yield Batch([job._replace(pieces=pieces)], count / _MAX_TASK_PIECES)
        start += count


def _size_for(work_left: float, workers: int) -> float:
    """Return the size of the next task. Both it and the work that is left are in units of the largest task."""
    return min(max(work_left / (_SHARES_A_WORKER * workers), _SMALLEST_BATCH), 1)
