"""The frames that the two heads learn from, and how their work is shared out."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.pool import Result, Task
from flobject_scale.encoders.token_cache import read_tokens
from flobject_scale.media import jpeg
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.stages.runner import Runner
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision import CELL
from flobject_scale.vision.tokens import Tokens


class Frame(NamedTuple):
    """The first frame of a training pair."""

    picture: np.ndarray
    tokens: Tokens
    motion: np.ndarray  # (height // 8, width // 8, 2): its independent motion
    rank: int  # among the sampled frames of its source, from 0


class Masked(NamedTuple):
    """A picture with the masks of its objects."""

    picture: np.ndarray  # (height, width, 3) RGB
    instances: np.ndarray  # (height, width) int16: n for the nth object, 0 for background, and -1 where it is unknown


def frame_groups(folder: Folder, plan: File, most: int, frames_a_task: int) -> list[np.ndarray]:
    """Choose some of a plan's frames: every source's first one, then every source's second, and so on.

    Return their positions in the sample, in a group for each task.
    """
    ranks = TrainingPlan.load(folder, plan).sample.rank
    chosen = np.argsort(ranks, kind="stable")[:most]
    return np.array_split(chosen, math.ceil(len(chosen) / frames_a_task))


def read_frames(folder: Folder, plan: TrainingPlan, positions: np.ndarray) -> Iterator[Frame]:
    """Yield the frames at some positions in a plan's sample."""
    sample = plan.sample
    rows = dict(sample.read(folder, ["motion", "image"], positions))
    all_tokens = read_tokens(folder, plan.tokens, sample.subset(positions).frames())
    for position, tokens in zip(positions, all_tokens, strict=True):
        flat_motion, image = rows[position]
        picture = jpeg.decode(image.as_py())
        motion = flat_motion.values.to_numpy().reshape(len(picture) // CELL, -1, 2)
        yield Frame(picture, tokens, motion, int(sample.rank[position]))


def in_order(runner: Runner, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Run tasks, and return their results in the tasks' order, whichever finished first. Progress counts tasks."""
    by_number: dict[int, Result] = {}

    def collect(results: list[tuple[int, Result]]) -> int:
        by_number.update(results)
        return len(results)

    runner.run(partial(_numbered, function), enumerate(tasks), collect)
    return [by_number[number] for number in range(len(tasks))]


def _numbered(function: Callable[[Task], Result], numbered_task: tuple[int, Task]) -> tuple[int, Result]:
    number, task = numbered_task
    return number, function(task)
