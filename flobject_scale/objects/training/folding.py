"""Folding in the pairs beyond the chain's: each is swept against the chain's counts, and its own are then added.

A pair's result follows from its content alone. So tasks can be cut along the store's files, keep no state, and run
anywhere or twice.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from flobject_scale.encoders.batches import stored_batches
from flobject_scale.encoders.builtin import Words
from flobject_scale.encoders.descriptors import SECONDS_A_GRID
from flobject_scale.encoders.sample import Sample
from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.model import Model
from flobject_scale.flda.partition import Partition, first_counts, split
from flobject_scale.settings import Train
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.log import Recipe

_MOST_SWEEPS = 20  # against fixed counts, ten gave the same perplexity as a hundred
_SECONDS_A_PAIR = 0.002  # roughly, with stored words
_TASKS_A_WORKER = 2
_LEAST_PAIRS_A_TASK = 64
_MOST_PAIRS_A_TASK = 512


class _Task(NamedTuple):
    positions: np.ndarray  # of its pairs, among all that are folded in
    pairs: Sample  # in the store's order


class _Folded(NamedTuple):
    """The counts of some pairs."""

    positions: np.ndarray
    word_counts: np.ndarray  # (W, T)
    moving_counts: np.ndarray  # (W,)


def fold_in(work: Work, settings: Train, model: Model, pairs: Sample, words: Recipe, place: str) -> Model:
    """Return the chain's model with further pairs' counts added. It resumes from a checkpoint in the folder `place`."""
    feature_set = work.settings.features.feature_set
    if checkpoint := work.state.newest(place):
        done = _Folded(**tables.unpacked(work.folder.fetch(checkpoint)))
    else:
        done = _Folded(np.empty(0, int), np.zeros_like(model.word_counts), np.zeros_like(model.moving_counts))
    due = pairs.in_store_order(np.delete(np.arange(len(pairs.row)), done.positions))
    parts = [done]

    def commit(results: list[_Folded]) -> int:
        parts.extend(results)
        if len(parts) > work.settings.faults.checkpoint_every * work.pool.size:
            parts[:] = [_summed(parts)]
            file = work.outbox.put(place, "npz", tables.packed(parts[0]._asdict()))
            work.commit([file], work.state.of_kind(place))
        return sum(len(result.positions) for result in results)

    seconds = len(due) * (SECONDS_A_GRID if feature_set.has_tokens else _SECONDS_A_PAIR)
    with running(work, Stage("fold in", len(due), "pairs", seconds, uses_gpus=feature_set.uses_gpus)) as runner:
        even_share = math.ceil(len(due) / (_TASKS_A_WORKER * work.pool.size))
        size = min(max(even_share, _LEAST_PAIRS_A_TASK), _MOST_PAIRS_A_TASK)
        runs = (due[start : start + size] for start in range(0, len(due), size))
        function = partial(_fold, Words(work.folder, words, work.settings), settings, model.word_counts)
        runner.run(function, (_Task(run, pairs.subset(run)) for run in runs), commit)
    _, word_counts, moving_counts = _summed(parts)
    return model.extended(word_counts, moving_counts)


def folding_sweeps(settings: Train) -> int:
    """Return how often a folded-in pair is swept."""
    return min(settings.sweeps, _MOST_SWEEPS)


def _summed(parts: list[_Folded]) -> _Folded:
    positions, word_counts, moving_counts = zip(*parts, strict=True)
    return _Folded(np.concatenate(positions), reduce(np.add, word_counts), reduce(np.add, moving_counts))


def _fold(encoder: Words, settings: Train, word_counts: np.ndarray, task: _Task) -> _Folded:
    """On a worker, sweep a task's pairs against the chain's (W, T) counts, and count their words."""
    pairs = task.pairs
    priors = priors_of(settings)
    words = _words_of(encoder, pairs)
    flows = (flow.values.to_numpy() for _, [flow] in pairs.read(encoder.folder, [settings.flow_column]))
    partitions = []
    for images in split(len(pairs.row), 1):
        partition = Partition(pairs.tokens[images], priors, seed=settings.seed, number=0)
        for image in range(len(images)):
            partition.fill(image, next(words), next(flows))
        partition.fold_in(word_counts, pairs.content_hash[images], range(folding_sweeps(settings)))
        partitions.append(partition)
    return _Folded(task.positions, *first_counts(partitions, len(word_counts)))


def _words_of(encoder: Words, pairs: Sample) -> Iterator[np.ndarray]:
    """Yield each pair's words. Learned ones are computed, and their tokens are not kept, as they are needed once."""
    if encoder.settings.features.feature_set.has_tokens:
        for number, positions in pairs.by_shard():
            for batch in stored_batches(encoder.folder, pairs.shards[number], pairs.row[positions]):
                yield from encoder.encode(batch.pictures)
    else:
        for _, [words] in pairs.read(encoder.folder, ["words"], features=encoder.recipe.key):
            yield words.values.to_numpy()
