"""The last step of training with learned features: FLDA teaches a head, on some of the pairs that it was trained on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.builtin import load_vocabulary
from flobject_scale.encoders.descriptors import learned_patches
from flobject_scale.encoders.token_cache import TokenCache
from flobject_scale.media import jpeg
from flobject_scale.objects.head import Head, Lesson, targets_for
from flobject_scale.objects.training.plan import Plan
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.vision.tokens import Tokens

_MOST_FRAMES, _FRAMES_A_TASK = 512, 32


class _Task(NamedTuple):
    folder: Folder
    plan: File
    positions: np.ndarray  # in the plan's sample
    objectness: np.ndarray  # of each word
    uses_motion: bool


def learn_head(work: Work, plan: File, objectness: np.ndarray, *, uses_motion: bool) -> Head:
    ranks = Plan.load(work.folder, plan).sample.rank
    chosen = np.argsort(ranks, kind="stable")[:_MOST_FRAMES]
    groups = np.array_split(chosen, -(-len(chosen) // _FRAMES_A_TASK))
    lessons = {}
    with work.progress.task("masks", len(chosen), "frames") as advance:
        for first, count, lesson in work.pool.map(
            _lesson, [_Task(work.folder, plan, g, objectness, uses_motion) for g in groups]
        ):
            lessons[first] = lesson
            advance(count)
    with one_thread():
        return Head.learn([lesson for _, lesson in sorted(lessons.items())])


def _lesson(task: _Task) -> tuple[int, int, Lesson]:
    plan = Plan.load(task.folder, task.plan)
    cache, vocabulary = TokenCache(task.folder, plan.tokens), load_vocabulary(task.folder, plan.words.files[0])

    def frames() -> Iterator[tuple[Tokens, np.ndarray, float]]:
        for position in task.positions:
            shard, row = plan.sample.shards[plan.sample.shard[position]], plan.sample.row[position]
            [frame] = tables.read_rows(task.folder, shard.file, ["motion", "image"], [row])
            picture, tokens = jpeg.decode(frame["image"][0].as_py()), cache[int(plan.sample.content_hash[position])]
            objectness = task.objectness[vocabulary.words(learned_patches(tokens, *picture.shape[:2]))]
            motion = tables.arrays_in(frame["motion"])[0].reshape(*objectness.shape, 2) * task.uses_motion
            # A source's later frames say less and less that is new.
            yield tokens, targets_for(picture, tokens, objectness, motion), (1 + plan.sample.rank[position]) ** -0.5

    return int(task.positions[0]), len(task.positions), Lesson.of(frames())
