"""A worker's part of training. It keeps partitions between rounds, and can rebuild any that it does not have."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.model import sweep_rounds
from flobject_scale.flda.partition import Partition, first_counts, sample_round, split, weights_for
from flobject_scale.flda.priors import Priors
from flobject_scale.objects.training.plan import Plan
from flobject_scale.settings import Train
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox


class Round(NamedTuple):
    outbox: Outbox
    settings: Train
    plan: File
    partitions: range
    saved: list[File]  # the last checkpoint's assignments, if there is one
    saved_at: int  # merges before that checkpoint
    history: list[np.ndarray]  # merged counts from the checkpoint on
    save_in: str  # the folder for a new checkpoint, if one is due


class Report(NamedTuple):
    change: np.ndarray
    image_terms: list[float]
    saved: list[File]


@dataclass
class _Held:
    plan: Plan
    partitions: dict[int, Partition] = field(default_factory=dict)
    merges: dict[int, int] = field(default_factory=dict)  # how far each has come


def count_words(task: Round) -> tuple[np.ndarray, np.ndarray]:
    """Before the first round: the partitions' random N_wt, and their words' moving tokens."""
    held = _loaded(task, priors_of(task.settings), now=0)
    return first_counts(held.partitions.values(), task.plan.counts["words"])


def run_round(task: Round) -> Report:
    priors, now = priors_of(task.settings), task.saved_at + len(task.history) - 1
    held = _loaded(task, priors, now)
    partitions = [held.partitions[number] for number in task.partitions]
    rounds = list(sweep_rounds(task.settings.sweeps, task.settings.sync_every))
    for partition in partitions:  # one that is new to this worker replays the rounds since the checkpoint
        reached, held.merges[partition.number] = held.merges[partition.number], -1  # unknown, if this is interrupted
        for past in range(reached, now):
            partition.sample(weights_for(task.history[past - task.saved_at], priors), rounds[past])
    change, terms = sample_round(partitions, task.history[-1], priors, rounds[now])
    held.merges |= dict.fromkeys(task.partitions, now + 1)
    saved = []
    if task.save_in:
        for start in range(0, len(partitions), 8):  # a few at a time, as packing copies them
            some = partitions[start : start + 8]
            data = tables.packed({str(partition.number): partition.tokens.state for partition in some})
            counts = {"first": some[0].number, "stop": some[-1].number + 1}
            saved.append(task.outbox.put(task.save_in, "npz", data, counts=counts))
    return Report(change, terms, saved)


def let_go() -> None:
    _held.cache_clear()


@lru_cache(maxsize=1)
def _held(folder: Folder, plan: File) -> _Held:
    return _Held(Plan.load(folder, plan))


def _loaded(task: Round, priors: Priors, now: int) -> _Held:
    """Exactly the task's partitions, each at the last checkpoint or later."""
    folder = task.outbox.folder
    held = _held(folder, task.plan)
    held.partitions = {
        number: partition
        for number, partition in held.partitions.items()
        if number in task.partitions and task.saved_at <= held.merges[number] <= now
    }
    sizes, runs = held.plan.sample.tokens, split(task.plan.counts["pairs"], task.settings.partitions)
    new = {
        number: Partition(sizes[runs[number]], priors, seed=task.settings.seed, number=number)
        for number in task.partitions
        if number not in held.partitions
    }
    if not new:
        return held
    owners = np.repeat(np.arange(len(runs)), list(map(len, runs)))
    for position, words, motion in _pairs(folder, held.plan, np.flatnonzero(np.isin(owners, list(new))), task.settings):
        new[owners[position]].fill(position - runs[owners[position]].start, words, motion)
    for file in task.saved:
        if wanted := [number for number in new if file.counts["first"] <= number < file.counts["stop"]]:
            states = tables.unpacked(folder.fetch(file))
            for number in wanted:
                new[number].tokens.state[:] = states[str(number)]
    held.partitions |= new
    held.merges |= dict.fromkeys(new, task.saved_at)
    return held


def _pairs(
    folder: Folder, plan: Plan, chosen: np.ndarray, settings: Train
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each one's position in the sample, its words and its motion."""
    words = plan.words_of(folder, chosen)
    for number, positions in plan.sample.by_shard(chosen):
        rows, order = plan.sample.row[positions], iter(positions.tolist())
        frames = tables.read_rows(folder, plan.sample.shards[number].file, [settings.flow_column], rows)
        for flow in (flow for group in frames for flow in tables.arrays_in(group[0])):
            yield next(order), next(words), flow
