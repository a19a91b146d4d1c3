"""Which pairs a model is trained on, which are held out, and the workers that they take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from flobject_scale.cluster.pool import Pool, one_thread
from flobject_scale.encoders.builtin import load_vocabulary
from flobject_scale.encoders.descriptors import learned_words
from flobject_scale.encoders.sample import Sample
from flobject_scale.encoders.token_cache import SAMPLED, token_files
from flobject_scale.encoders.vocabulary import cached_tokens
from flobject_scale.errors import FlobjectError
from flobject_scale.flda.configured import priors_of
from flobject_scale.flda.stills import halves
from flobject_scale.settings import Features, Train
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import Recipe

_VERSION = 2  # of how a pair gets its words, which must be those that a checkpoint has counted
_FILES = TypeAdapter(tuple[list[Shard], Recipe, list[File]])
_SAMPLE_ARRAYS = Sample._fields[1:]  # all but its shards
_BYTES_A_TOKEN = 12
_TOKENS_A_SECOND = 4e7  # roughly, on one core, and allowing for a chain that settles early
_PAIRS_A_WORKER = 2000  # with fewer, a round is too short to be worth another node
_LARGE_POOL = 2  # workers for each partition
_LEAST_CHAIN_PAIRS = 5000
_CHAIN_PAIRS_A_COUNT = 0.5  # for each cell of the table of words and topics
_HELD_OUT_ONE_IN = 20  # pairs
_MAX_HELD_OUT = 64
_MEMORY_SHARE = 0.9  # of the workers' memory, that a suggested number of pairs would fill


class TrainingPlan(NamedTuple):
    """The inputs of one training run. It is stored, so that every worker and any resumed run use the same."""

    sample: Sample  # the chain's pairs, then those held out
    words: Recipe
    tokens: list[File]  # cached tokens, from which learned words are computed; classic words are stored
    held_out: np.ndarray  # the `stills.halves` of the held-out pairs' words

    @staticmethod
    @lru_cache(maxsize=1)
    def load(folder: Folder, file: File) -> "TrainingPlan":
        """Read the file that `put_plan` wrote."""
        arrays = tables.unpacked(folder.fetch(file))
        shards, words, tokens = _FILES.validate_json(arrays["files"].tobytes())
        sample = Sample(shards, *(arrays[name] for name in _SAMPLE_ARRAYS))
        return TrainingPlan(sample, words, tokens, arrays["held_out"])

    def words_of(self, folder: Folder, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the positions and the flat words of the `chosen` pairs, in the store's order.

        Learned words are computed from cached tokens. Classic words are read from the shards' features.
        """
        if self.tokens:
            vocabulary = load_vocabulary(folder, self.words.files[0])
            for position, tokens, height, width in cached_tokens(folder, self.sample, self.tokens, chosen):
                yield position, learned_words(tokens, height, width, vocabulary).ravel()
        else:
            for position, [words] in self.sample.read(folder, ["words"], chosen, self.words.key):
                yield position, words.values.to_numpy()


def most_chain_pairs(features: Features, settings: Train) -> int:
    """Return how many pairs the chain of Gibbs sweeps takes, with those held out. Any further ones are folded in."""
    counts = features.words * priors_of(settings).topics
    return max(round(_CHAIN_PAIRS_A_COUNT * counts), _LEAST_CHAIN_PAIRS)


def put_plan(work: Work, sample: Sample, further_pairs: int, words: Recipe, place: str, recipe: str) -> File:
    """Write the plan for the chain's sample. Its last pairs are held out, and their words are stored with it.

    `words` is the recipe of the encoder of words, `place` the plan's folder, and `recipe` that of the model to come.
    """
    features = work.settings.features
    files = token_files(work.state, features, SAMPLED) if features.feature_set.has_tokens else []
    all_pairs = len(sample.row)
    training_pairs = all_pairs - min(all_pairs // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)
    held_out = sample.subset(np.arange(training_pairs, all_pairs))

    arrays = {name: getattr(sample, name) for name in _SAMPLE_ARRAYS}
    arrays["files"] = np.frombuffer(_FILES.dump_json((sample.shards, words, files)), np.uint8)
    arrays["held_out"] = _halves_of(work.folder, TrainingPlan(held_out, words, files, np.empty(0)))
    counts = {"pairs": training_pairs, "held_out": len(held_out.row), "words": words.files[0].counts["words"]}
    notes = {"further_pairs": further_pairs, "version": _VERSION}
    return work.outbox.put(place, "npz", tables.packed(arrays), recipe=recipe, counts=counts, notes=notes)


def can_resume(plan: File, recipe: str) -> bool:
    """Tell whether an interrupted run's plan and checkpoints are of use for a model of that recipe."""
    return plan.recipe == recipe and plan.notes.get("version") == _VERSION


def _halves_of(folder: Folder, plan: TrainingPlan) -> np.ndarray:
    """Return the `stills.halves` of the words of all of a plan's pairs."""
    positions = np.arange(len(plan.sample.row))
    with one_thread():
        words = dict(plan.words_of(folder, positions))
    return halves([words[position] for position in sorted(words)], plan.words.files[0].counts["words"])


@contextmanager
def workers_for(sample: Sample, pool: Pool, settings: Train) -> Iterator[None]:
    """Within the block, keep as many workers as training on the sample is worth, and at most one for each partition.

    Raise if they do not have enough memory between them to hold the sample.
    """
    pair_count = len(sample.row)
    token_count = int(sample.tokens.sum())
    pool.expect(seconds=token_count * settings.sweeps / _TOKENS_A_SECOND)
    needed_bytes = token_count * _BYTES_A_TOKEN
    bytes_a_worker = pool.reservation
    workers_for_speed = pair_count // _PAIRS_A_WORKER
    workers_for_memory = math.ceil(needed_bytes / bytes_a_worker)
    # Asking a pool starts all the workers that fit, and waits for them. A large one need not be asked.
    ready = settings.partitions if pool.peak >= _LARGE_POOL * settings.partitions else pool.ready
    workers = min(max(ready, workers_for_speed, workers_for_memory), settings.partitions)
    with pool.keeping(workers, needed_bytes):  # it first gives a cluster time to grow to that much memory
        _check_memory(pair_count, needed_bytes, pool.memory)
        yield


def _check_memory(pair_count: int, needed_bytes: int, available_bytes: int) -> None:
    """Raise if training needs more bytes than the workers have, and say how many pairs would fit."""
    if needed_bytes > available_bytes:
        pairs_that_fit = max(int(_MEMORY_SHARE * pair_count * available_bytes / needed_bytes), 1)
        raise FlobjectError(
            f"training on {pair_count:,} pairs needs {needed_bytes / 1e9:.3g} GB, and the workers have "
            f"{available_bytes / 1e9:.3g} GB; add nodes, or use `flobject train --set train.max_pairs={pairs_that_fit}`"
        )
