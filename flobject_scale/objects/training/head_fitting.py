"""The last step of training with learned features: fitting the segmentation head to FLDA's results on some pairs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.builtin import load_vocabulary
from flobject_scale.encoders.descriptors import learned_patches
from flobject_scale.encoders.token_cache import TokenCache
from flobject_scale.media import jpeg
from flobject_scale.objects.head import Head, RidgeStatistics, targets_for
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision.tokens import Tokens

_MOST_FRAMES = 512
_FRAMES_A_TASK = 32


class _Task(NamedTuple):
    folder: Folder
    plan: File
    positions: np.ndarray  # of the task's frames in the plan's sample
    objectness: np.ndarray  # (W,): for each visual word, the probability that it is part of an object
    uses_motion: bool


class _Result(NamedTuple):
    first_position: int  # of the task's frames, by which results are put in order
    frame_count: int
    statistics: RidgeStatistics


def learn_head(work: Work, plan: File, objectness: np.ndarray, *, uses_motion: bool) -> Head:
    """Fit a head on some of the plan's frames: every source's first one, then every source's second, and so on.

    `objectness` has a score for each word of the vocabulary. With `uses_motion`, the frames' motion also guides the
    targets.
    """
    ranks = TrainingPlan.load(work.folder, plan).sample.rank
    chosen = np.argsort(ranks, kind="stable")[:_MOST_FRAMES]
    groups = np.array_split(chosen, math.ceil(len(chosen) / _FRAMES_A_TASK))
    tasks = [_Task(work.folder, plan, positions, objectness, uses_motion) for positions in groups]
    by_position = {}
    with work.progress.task("masks", len(chosen), "frames") as advance:
        for result in work.pool.map(_ridge_statistics, tasks):
            by_position[result.first_position] = result.statistics
            advance(result.frame_count)
    with one_thread():
        # They are summed in a fixed order, whichever task finished first.
        return Head.learn([by_position[position] for position in sorted(by_position)])


def _ridge_statistics(task: _Task) -> _Result:
    """On a worker, sum what the head's ridge regression needs to know of a task's frames."""
    statistics = RidgeStatistics.of(_training_frames(task))
    return _Result(first_position=int(task.positions[0]), frame_count=len(task.positions), statistics=statistics)


def _training_frames(task: _Task) -> Iterator[tuple[Tokens, np.ndarray, float]]:
    """Yield the inputs, targets and weight of each of a task's frames, for fitting the head.

    The inputs are the transformer's tokens. The (rows, columns) targets are each patch's share of figure, as estimated
    from the objectness of the frame's visual words, and from its independent motion.
    """
    plan = TrainingPlan.load(task.folder, task.plan)
    sample = plan.sample
    cache = TokenCache(task.folder, plan.tokens)
    vocabulary_file = plan.words.files[0]
    vocabulary = load_vocabulary(task.folder, vocabulary_file)
    for position in task.positions:
        shard = sample.shards[sample.shard[position]]
        [frame] = tables.read_rows(task.folder, shard.file, ["motion", "image"], [sample.row[position]])
        picture = jpeg.decode(frame["image"][0].as_py())
        tokens = cache[int(sample.content_hash[position])]
        words = vocabulary.words(learned_patches(tokens, *picture.shape[:2]))
        objectness = task.objectness[words]
        motion = tables.arrays_in(frame["motion"])[0].reshape(*objectness.shape, 2)
        if not task.uses_motion:
            motion = np.zeros_like(motion)
        rank_in_source = sample.rank[position]
        weight = (1 + rank_in_source) ** -0.5  # a source's later frames say less and less that is new
        yield tokens, targets_for(picture, tokens, objectness, motion), weight
