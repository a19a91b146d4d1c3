"""A worker's part of training. It keeps partitions between rounds, and can rebuild any that it does not have."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.model import sweep_rounds
from flobject_scale.flda.partition import Partition, first_counts, sample_round, split, sweep_constants
from flobject_scale.flda.priors import Priors
from flobject_scale.objects.training.plan import TrainingPlan
from flobject_scale.settings import Train
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox

_PARTITIONS_A_FILE = 8  # of a checkpoint


class Round(NamedTuple):
    """What all of a round's tasks share. Each runs the sweeps of some partitions, between two merges of the counts."""

    outbox: Outbox
    settings: Train
    plan: File
    saved: list[File]  # the last checkpoint's assignments, if there is one
    saved_at: int  # the rounds before that checkpoint
    history: list[np.ndarray]  # merged counts from the checkpoint on
    save_in: str  # the folder for a new checkpoint, if one is due


class Report(NamedTuple):
    change: np.ndarray  # (W, T), of the word-topic counts
    image_terms: list[float]  # of the log joint, for each partition
    saved: list[File]


@dataclass
class _Held:
    """What a worker keeps in memory between rounds."""

    plan: TrainingPlan
    partitions: dict[int, Partition] = field(default_factory=dict)
    rounds_done: dict[int, int] = field(default_factory=dict)  # the rounds that each partition has been through


def count_words(shared: Round, numbers: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbered partitions' random initial word-topic counts, and each word's number of moving tokens."""
    held = _load_partitions(shared, numbers, priors_of(shared.settings), now=0)
    return first_counts(held.partitions.values(), shared.plan.counts["words"])


def run_round(shared: Round, numbers: range) -> Report:
    """Sample the numbered partitions for one round, and report how the counts changed."""
    priors = priors_of(shared.settings)
    now = shared.saved_at + len(shared.history) - 1  # this round's number
    held = _load_partitions(shared, numbers, priors, now)
    partitions = [held.partitions[number] for number in numbers]
    rounds = list(sweep_rounds(shared.settings.sweeps, shared.settings.sync_every))
    for partition in partitions:  # one that is new to this worker replays the rounds since the checkpoint
        reached = held.rounds_done[partition.number]
        held.rounds_done[partition.number] = -1  # unknown, should this round be interrupted
        for past in range(reached, now):
            partition.sample(sweep_constants(shared.history[past - shared.saved_at], priors), rounds[past])
    change, terms = sample_round(partitions, shared.history[-1], priors, rounds[now])
    held.rounds_done |= dict.fromkeys(numbers, now + 1)
    saved = _save_assignments(shared, partitions) if shared.save_in else []
    return Report(change, terms, saved)


def _save_assignments(shared: Round, partitions: list[Partition]) -> list[File]:
    """Write the partitions' topic assignments for a checkpoint."""
    files = []
    for start in range(0, len(partitions), _PARTITIONS_A_FILE):  # a few at a time, as packing copies them
        batch = partitions[start : start + _PARTITIONS_A_FILE]
        data = tables.packed({str(partition.number): partition.tokens.state for partition in batch})
        counts = {"first": batch[0].number, "stop": batch[-1].number + 1}
        files.append(shared.outbox.put(shared.save_in, "npz", data, counts=counts))
    return files


def release_partitions() -> None:
    """Free the partitions that this process holds."""
    _held.cache_clear()


@lru_cache(maxsize=1)
def _held(folder: Folder, plan: File) -> _Held:
    """Return this worker's state for a plan. It lasts until another plan is asked for, or it is released."""
    return _Held(TrainingPlan.load(folder, plan))


def _load_partitions(shared: Round, numbers: range, priors: Priors, now: int) -> _Held:
    """Make this worker hold exactly the numbered partitions, each between the last checkpoint and round `now`.

    One that it lacks is read from the store, with the checkpoint's assignments if there are any.
    """
    folder = shared.outbox.folder
    held = _held(folder, shared.plan)
    held.partitions = {
        number: partition
        for number, partition in held.partitions.items()
        if number in numbers and shared.saved_at <= held.rounds_done[number] <= now
    }
    tokens_by_pair = held.plan.sample.tokens
    pairs_by_partition = split(shared.plan.counts["pairs"], shared.settings.partitions)  # as positions in the sample
    new = {
        number: Partition(tokens_by_pair[pairs_by_partition[number]], priors, seed=shared.settings.seed, number=number)
        for number in numbers
        if number not in held.partitions
    }
    if not new:
        return held
    partition_of_pair = np.repeat(np.arange(len(pairs_by_partition)), list(map(len, pairs_by_partition)))
    positions = np.flatnonzero(np.isin(partition_of_pair, list(new)))
    for position, words, motion in _read_pairs(folder, held.plan, positions, shared.settings):
        number = partition_of_pair[position]
        new[number].fill(position - pairs_by_partition[number].start, words, motion)
    for file in shared.saved:
        wanted = [number for number in new if file.counts["first"] <= number < file.counts["stop"]]
        if wanted:
            states = tables.unpacked(folder.fetch(file))
            for number in wanted:
                new[number].tokens.state[:] = states[str(number)]
    held.partitions |= new
    held.rounds_done |= dict.fromkeys(new, shared.saved_at)
    return held


def _read_pairs(
    folder: Folder, plan: TrainingPlan, chosen: np.ndarray, settings: Train
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the position in the sample, the flat words and the flat motion of each chosen pair."""
    flows = plan.sample.read(folder, [settings.flow_column], chosen)
    for (position, words), (_, [flow]) in zip(plan.words_of(folder, chosen), flows, strict=True):
        yield position, words, flow.values.to_numpy()
