"""Fitting the segmentation head to FLDA's results on some of the training pairs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.builtin import load_vocabulary
from flobject_scale.encoders.descriptors import learned_words
from flobject_scale.objects.head import Head, RidgeStatistics, targets_for
from flobject_scale.objects.training.frames import frame_groups, in_order, read_frames
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision.tokens import Tokens

_MOST_FRAMES = 512
_FRAMES_A_TASK = 32  # fixed, since a task's sums are rounded


class _Task(NamedTuple):
    folder: Folder
    plan: File
    positions: np.ndarray  # of the task's frames in the plan's sample
    objectness: np.ndarray  # (W,): for each visual word, the probability that it is part of an object
    uses_motion: bool


def learn_head(work: Work, plan: File, objectness: np.ndarray, *, uses_motion: bool) -> Head:
    """Fit a head on some of the plan's frames.

    `objectness` has a score for each word of the vocabulary. With `uses_motion`, the frames' motion also guides the
    targets.
    """
    groups = frame_groups(work.folder, plan, _MOST_FRAMES, _FRAMES_A_TASK)
    tasks = [_Task(work.folder, plan, positions, objectness, uses_motion) for positions in groups]
    with running(work, Stage("masks", len(tasks), "batches")) as runner:
        statistics = in_order(runner, _ridge_statistics, tasks)
    with one_thread():
        return Head.learn(statistics)


def _ridge_statistics(task: _Task) -> RidgeStatistics:
    """On a worker, sum what the head's ridge regression needs to know of a task's frames."""
    return RidgeStatistics.of(_training_frames(task))


def _training_frames(task: _Task) -> Iterator[tuple[Tokens, np.ndarray, float]]:
    """Yield the inputs, targets and weight of each of a task's frames, for fitting the head.

    The inputs are the transformer's tokens. The (rows, columns) targets are each patch's share of figure, as estimated
    from the objectness of the frame's visual words, and from its independent motion.
    """
    plan = TrainingPlan.load(task.folder, task.plan)
    vocabulary = load_vocabulary(task.folder, plan.words.files[0])
    for picture, tokens, motion, rank in read_frames(task.folder, plan, task.positions):
        words = learned_words(tokens, len(picture), picture.shape[1], vocabulary)
        known_motion = motion if task.uses_motion else np.zeros_like(motion)
        weight = (1 + rank) ** -0.5  # a source's later frames say less and less that is new
        yield tokens, targets_for(picture, tokens, task.objectness[words], known_motion), weight
