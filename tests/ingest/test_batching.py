from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from flobject_scale.files.storage import Info
from flobject_scale.ingest.batching import Batch, batches, piece_batches, total_bytes
from flobject_scale.ingest.dispatch import _Queues
from flobject_scale.ingest.extract_task import MAX_TASK_BYTES, Job
from flobject_scale.ingest.listing.inputs import Input
from flobject_scale.media.pieces import Piece


def jobs_of(sizes):
    return [Job(Input(Info(f"/{number:06d}.mp4", int(size), "1"), "video")) for number, size in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(8))
def test_each_job_is_in_one_batch_and_small_files_of_one_size_share_it(seed):
    random = np.random.default_rng(seed)
    sizes = random.choice([0, *10 ** random.uniform(0, 10, 200)], random.integers(1, 400))
    jobs = jobs_of(sizes)
    made = batches(jobs, int(random.integers(1, 40)))
    assert sorted(job for batch in made for job in batch.jobs) == jobs
    sizes_by_batch = [{job.input.file.size for job in batch.jobs if job.may_be_a_copy} for batch in made]
    assert set(Counter(size for sizes in sizes_by_batch for size in sizes).values()) <= {1}


def test_batches_start_full_and_end_small():
    made = batches(jobs_of(3_000_000 + np.arange(5000)), workers=4)
    assert total_bytes(made[0].jobs) > 0.95 * MAX_TASK_BYTES
    assert total_bytes(made[-1].jobs) < MAX_TASK_BYTES / 7


@pytest.mark.parametrize(("pieces_after", "counts"), [(1000, [8, 8, 4]), (0, [5, 3, 3, 2, 1, 1, 1, 1, 1, 1, 1])])
def test_only_the_last_films_are_divided_finely(pieces_after, counts):
    [job] = jobs_of([10**9])
    film = job._replace(pieces=tuple(Piece(number, 20) for number in range(20)))
    assert [len(batch.jobs[0].pieces) for batch in piece_batches(film, pieces_after, workers=2)] == counts


def test_tasks_that_come_later_join_the_queue_by_rank():
    work = SimpleNamespace(outbox=None, settings=None, pool=SimpleNamespace(reservation=1, size=2))
    queues = _Queues(work, jobs_of([1]))
    ranks = np.random.default_rng(0).integers(1, 9, (20, 3)) / 8
    for some in ranks:
        queues._add([Batch([], rank) for rank in some], memory=2)
    assert [task.rank for task in queues.by_memory[2]] == sorted(ranks.flat, reverse=True)
