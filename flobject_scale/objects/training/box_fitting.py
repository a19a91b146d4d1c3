"""Teaching the box head without labels: by the objects that the segmentation head finds, and by collages of them."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.descriptors import tokens_of_each
from flobject_scale.objects.box_head import BoxHead
from flobject_scale.objects.box_learning import BoxExample, fit_box_head
from flobject_scale.objects.box_network import Inputs
from flobject_scale.objects.head import Head
from flobject_scale.objects.training.collages import Collage, Collager
from flobject_scale.objects.training.cut_outs import CutOut, View, views_of
from flobject_scale.objects.training.frames import Masked, frame_groups, in_order, read_frames
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.settings import Settings
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.folder import File, Folder

_MOST_FRAMES = 160
_MOST_COLLAGES = 288
_PIXELS_A_COLLAGE = 24_000  # of the frames; a small corpus gets few collages, and is quick to learn from
_LEAST_PICTURES_A_TASK = 4
_MOST_PICTURES_A_TASK = 16
_EPOCHS = 12
_MOST_STEPS = 1700


class _FramesTask(NamedTuple):
    folder: Folder
    plan: File
    positions: np.ndarray  # of the task's frames in the plan's sample
    head: Head
    settings: Settings
    uses_motion: bool


class _CollagesTask(NamedTuple):
    collages: list[Collage]
    head: Head
    settings: Settings


class _Findings(NamedTuple):
    """What some pictures contribute."""

    examples: list[BoxExample]
    backgrounds: list[Masked]
    cut_outs: list[CutOut]


def learn_box_head(work: Work, plan: File, head: Head, *, uses_motion: bool, seed: int = 0) -> BoxHead | None:
    """Train a box head on some of the plan's frames, and on collages of their objects.

    With `uses_motion`, only what moved is cut out. Return None if nothing could be.
    """
    settings = work.settings
    groups = frame_groups(work.folder, plan, _MOST_FRAMES, _pictures_a_task(work, _MOST_FRAMES))
    tasks = [_FramesTask(work.folder, plan, positions, head, settings, uses_motion) for positions in groups]
    with running(work, Stage("cut-outs", len(tasks), "batches", uses_gpus=True)) as runner:
        findings = in_order(runner, _find_in_frames, tasks)
    examples = [example for found in findings for example in found.examples]
    backgrounds = [background for found in findings for background in found.backgrounds]
    cut_outs = [cut_out for found in findings for cut_out in found.cut_outs]
    if not cut_outs:
        return None

    pixels = sum(background.instances.size for background in backgrounds)
    collages = _collages(backgrounds, cut_outs, seed, min(pixels // _PIXELS_A_COLLAGE, _MOST_COLLAGES))
    runs = runs_of(collages, lambda _: 1, _pictures_a_task(work, len(collages)))
    collage_tasks = [_CollagesTask(run, head, settings) for run in runs]
    with running(work, Stage("collages", len(collage_tasks), "batches", uses_gpus=True)) as runner:
        examples += [example for some in in_order(runner, _collage_examples, collage_tasks) for example in some]
    return _fitted(examples, head, seed, min(_EPOCHS * len(examples), _MOST_STEPS))


def _pictures_a_task(work: Work, pictures: int) -> int:
    """Return the size of task that shares so many pictures out over the pool. No result depends on it."""
    return min(max(math.ceil(pictures / work.pool.size), _LEAST_PICTURES_A_TASK), _MOST_PICTURES_A_TASK)


def _collages(backgrounds: list[Masked], cut_outs: list[CutOut], seed: int, count: int) -> list[Collage]:
    with one_thread():
        collager = Collager(backgrounds, cut_outs, seed)
        return [collager.collage() for _ in range(count)]


def _fitted(examples: list[BoxExample], head: Head, seed: int, steps: int) -> BoxHead:
    with one_thread():
        return fit_box_head(examples, steps, head, seed)


def _find_in_frames(task: _FramesTask) -> _Findings:
    """On a worker, find the objects in a task's frames."""
    frames = read_frames(task.folder, TrainingPlan.load(task.folder, task.plan), task.positions)
    views = [
        view for frame in frames for view in views_of(frame, task.head, task.settings, uses_motion=task.uses_motion)
    ]
    return _findings(views, task.head)


def _findings(views: list[View], head: Head) -> _Findings:
    """Make an example of each view that has an object, and gather the backgrounds and cut-outs."""
    examples = []
    for (_, instances), tokens, _, _ in views:
        masks = (instances == number for number in range(1, instances.max() + 1))
        if boxes := [cv2.boundingRect(mask.view(np.uint8)) for mask in masks]:
            examples.append(BoxExample.of(Inputs.of(tokens, head), instances, np.array(boxes)))
    backgrounds = [view.masked for view in views if not view.is_close_up]
    return _Findings(examples, backgrounds, [cut_out for view in views for cut_out in view.cut_outs])


def _collage_examples(task: _CollagesTask) -> list[BoxExample]:
    """On a worker, run collages through the transformer."""
    all_tokens = tokens_of_each([collage.masked.picture for collage in task.collages], task.settings)
    return [
        BoxExample.of(Inputs.of(tokens, task.head), masked.instances, boxes)
        for (masked, boxes), tokens in zip(task.collages, all_tokens, strict=True)
    ]
