"""A worker's part of training. It keeps partitions between rounds, and can rebuild any that it does not have."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from flobject_scale.flda.model import sweep_rounds
from flobject_scale.flda.partition import Partition, sample_round, split, weights_for
from flobject_scale.flda.priors import Priors
from flobject_scale.settings import Train
from flobject_scale.stages.sample import Sample
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import independent_motion

_FILES = TypeAdapter(list[File])


class Round(NamedTuple):
    outbox: Outbox
    settings: Train
    vocabulary_size: int
    plan: File
    partitions: range
    saved: list[File]  # the last checkpoint's assignments, if there is one
    saved_at: int  # merges before that checkpoint
    history: list[np.ndarray]  # merged counts from the checkpoint on. With none, the task only counts its words.
    save: bool


class Report(NamedTuple):
    change: np.ndarray
    image_terms: list[float]
    saved: list[File]


@dataclass
class _Held:
    sample: Sample
    features: list[File]
    partitions: dict[int, Partition] = field(default_factory=dict)
    merges: dict[int, int] = field(default_factory=dict)  # how far each has come


def priors_of(settings: Train) -> Priors:
    return Priors.anchored(
        settings.scene_topics,
        settings.object_topics,
        settings.components,
        alpha=settings.alpha,
        beta=settings.beta,
        scene_variance=settings.scene_variance,
    )


def put_plan(outbox: Outbox, sample: Sample, features: list[File], recipe: str) -> File:
    files = np.frombuffer(_FILES.dump_json(sample.shards + features), np.uint8)
    data = tables.packed({"files": files, "shard": sample.shard, "row": sample.row})
    return outbox.put("checkpoints/plan", "npz", data, recipe=recipe, pairs=len(sample.row))


def run_round(task: Round) -> Report:
    held, priors = _held(task.outbox.folder, task.plan), priors_of(task.settings)
    now = task.saved_at + max(len(task.history) - 1, 0)
    held.partitions = {
        number: partition
        for number, partition in held.partitions.items()
        if number in task.partitions and task.saved_at <= held.merges[number] <= now
    }
    _load(held, task, priors)
    partitions = [held.partitions[number] for number in task.partitions]
    if not task.history:
        return Report(np.sum([partition.word_counts(task.vocabulary_size) for partition in partitions], axis=0), [], [])

    rounds = list(sweep_rounds(task.settings.sweeps, task.settings.sync_every))
    for partition in partitions:  # one that is new to this worker replays the rounds since the checkpoint
        for past in range(held.merges[partition.number], now):
            partition.sample(weights_for(task.history[past - task.saved_at], priors), rounds[past])
        held.merges[partition.number] = -1  # until the round is done, should it be interrupted
    change, terms = sample_round(partitions, task.history[-1], priors, rounds[now])
    held.merges |= dict.fromkeys(task.partitions, now + 1)
    if not task.save:
        return Report(change, terms, [])
    data = tables.packed({str(partition.number): partition.tokens.state for partition in partitions})
    first, stop = task.partitions.start, task.partitions.stop
    return Report(change, terms, [task.outbox.put("checkpoints/state", "npz", data, first=first, stop=stop)])


@lru_cache(maxsize=1)
def _held(folder: Folder, plan: File) -> _Held:
    arrays = tables.unpacked(folder.fetch(plan))
    files = _FILES.validate_json(arrays["files"].tobytes())
    half = len(files) // 2
    return _Held(Sample(files[:half], arrays["shard"], arrays["row"]), files[half:])


def let_go() -> None:
    _held.cache_clear()


def _load(held: _Held, task: Round, priors: Priors) -> None:
    runs = split(len(held.sample.row), task.settings.partitions)
    missing = [number for number in task.partitions if number not in held.partitions]
    if not missing:
        return
    pairs = _read_pairs(task.outbox.folder, held, np.concatenate([runs[number] for number in missing]))
    for number in missing:
        words, flow = zip(*(pairs.pop(position) for position in runs[number]), strict=True)
        held.partitions[number] = Partition(words, flow, priors, seed=task.settings.seed, number=number)
        held.merges[number] = task.saved_at
    for file in task.saved:
        if wanted := [number for number in missing if file.counts["first"] <= number < file.counts["stop"]]:
            states = tables.unpacked(task.outbox.folder.fetch(file))
            for number in wanted:
                held.partitions[number].tokens.state[:] = states[str(number)]


def _read_pairs(folder: Folder, held: _Held, chosen: np.ndarray) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Words and independent motion, by position in the sample."""
    pairs = {}
    for number, positions in held.sample.by_shard(chosen):
        rows, order = held.sample.row[positions], iter(positions)
        frames = tables.read_rows(folder, held.sample.shards[number], ["height", "gap", "camera", "flow"], rows)
        for group, described in zip(
            frames, tables.read_rows(folder, held.features[number], ["words"], rows), strict=True
        ):
            arrays = map(tables.arrays_in, (described["words"], group["flow"], group["camera"]))
            for words, flow, camera, row in zip(*arrays, group.select(["height", "gap"]).to_pylist(), strict=True):
                grid = flow.reshape(row["height"] // CELL, -1, 2)
                pairs[next(order)] = words.copy(), independent_motion(grid, camera.reshape(3, 3), row["gap"])
    return pairs
