"""Which pairs a model is trained on, which are held out, and the workers that they take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from flobject_scale.cluster.pool import Pool, one_thread
from flobject_scale.encoders.builtin import load_vocabulary
from flobject_scale.encoders.descriptors import learned_patches
from flobject_scale.encoders.sample import Sample
from flobject_scale.encoders.token_cache import SAMPLED, TokenCache, token_files
from flobject_scale.errors import FlobjectError
from flobject_scale.flda.stills import halves
from flobject_scale.settings import Train
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import Recipe

_FILES = TypeAdapter(tuple[list[Shard], Recipe, list[File]])
_SAMPLE_ARRAYS = Sample._fields[1:]  # all but its shards
_BYTES_A_TOKEN = 12
_TOKENS_A_SECOND = 4e7  # roughly, on one core, and allowing for a chain that settles early
_PAIRS_A_WORKER = 2000  # with fewer, a round is too short to be worth another node
_HELD_OUT_ONE_IN = 20  # pairs
_MAX_HELD_OUT = 64
_MEMORY_SHARE = 0.9  # of the workers' memory, that a suggested number of pairs would fill


class TrainingPlan(NamedTuple):
    """The inputs of one training run. It is stored, so that every worker and any resumed run use the same."""

    sample: Sample  # the pairs to train on, then those held out
    words: Recipe
    tokens: list[File]  # cached tokens, from which learned words are computed; classic words are stored
    held_out: np.ndarray  # the `stills.halves` of the held-out pairs' words

    @classmethod
    def load(cls, folder: Folder, file: File) -> Self:
        """Read the file that `put_plan` wrote."""
        arrays = tables.unpacked(folder.fetch(file))
        shards, words, tokens = _FILES.validate_json(arrays["files"].tobytes())
        return cls(Sample(shards, *(arrays[name] for name in _SAMPLE_ARRAYS)), words, tokens, arrays["held_out"])

    def words_of(self, folder: Folder, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the flat words of the pairs at the `chosen` positions, in the order of `Sample.by_shard`.

        Learned words are computed from cached tokens. Classic words are read from the shards' features.
        """
        cache = TokenCache(folder, self.tokens)
        for number, positions in self.sample.by_shard(chosen):
            shard = self.sample.shards[number]
            rows = self.sample.row[positions]
            if self.tokens:
                vocabulary = load_vocabulary(folder, self.words.files[0])
                for group in tables.read_rows(folder, shard.file, ["content_hash", "height", "width"], rows):
                    for content_hash, height, width in zip(*group.to_pydict().values(), strict=True):
                        yield vocabulary.words(learned_patches(cache[content_hash], height, width)).ravel()
            else:
                for group in tables.read_rows(folder, shard.features[self.words.key], ["words"], rows):
                    yield from tables.arrays_in(group[0])


def put_plan(work: Work, sample: Sample, words: Recipe, place: str, recipe: str) -> File:
    """Write the plan for a sample. Its last pairs are held out, and their words are stored with it.

    `words` is the recipe of the encoder of words, `place` the plan's folder, and `recipe` that of the model to come.
    """
    features = work.settings.features
    vocabulary_size = words.files[0].counts["words"]
    cached_tokens = token_files(work.state, features, SAMPLED) if features.feature_set.has_tokens else []
    all_pairs = len(sample.row)
    training_pairs = all_pairs - min(all_pairs // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)
    held_out_positions = np.arange(training_pairs, all_pairs)
    # Their words are read shard by shard, and are then put back into the sample's order.
    reading_order = (position for _, positions in sample.by_shard(held_out_positions) for position in positions)
    draft = TrainingPlan(sample, words, cached_tokens, held_out=np.empty(0))
    with one_thread():
        held_out = dict(zip(reading_order, draft.words_of(work.folder, held_out_positions), strict=True))

    arrays = {name: getattr(sample, name) for name in _SAMPLE_ARRAYS}
    arrays["files"] = np.frombuffer(_FILES.dump_json((sample.shards, words, cached_tokens)), np.uint8)
    arrays["held_out"] = halves([held_out[position] for position in sorted(held_out)], vocabulary_size)
    counts = {"pairs": training_pairs, "held_out": len(held_out), "words": vocabulary_size}
    return work.outbox.put(place, "npz", tables.packed(arrays), recipe=recipe, counts=counts)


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
    workers = min(max(pool.ready, workers_for_speed, workers_for_memory), settings.partitions)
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
