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


class Plan(NamedTuple):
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
    """Write the plan for a sample. Its last pairs are held out, and their words are stored with it."""
    features = work.settings.features
    vocabulary_size = words.files[0].counts["words"]
    tokens = token_files(work.state, features, SAMPLED) if features.feature_set.has_tokens else []
    pairs = len(sample.row) - min(len(sample.row) // _HELD_OUT_ONE_IN, _MAX_HELD_OUT)

    held_out_positions = np.arange(pairs, len(sample.row))
    reading_order = (position for _, positions in sample.by_shard(held_out_positions) for position in positions)
    unfinished = Plan(sample, words, tokens, held_out=np.empty(0))
    with one_thread():
        held_out = dict(zip(reading_order, unfinished.words_of(work.folder, held_out_positions), strict=True))

    arrays = {name: getattr(sample, name) for name in _SAMPLE_ARRAYS}
    arrays["files"] = np.frombuffer(_FILES.dump_json((sample.shards, words, tokens)), np.uint8)
    arrays["held_out"] = halves([held_out[position] for position in sorted(held_out)], vocabulary_size)
    counts = {"pairs": pairs, "held_out": len(held_out), "words": vocabulary_size}
    return work.outbox.put(place, "npz", tables.packed(arrays), recipe=recipe, counts=counts)


@contextmanager
def workers_for(sample: Sample, pool: Pool, settings: Train) -> Iterator[None]:
    """Within the block, keep as many workers as the sample is worth, and check that they have the memory for it."""
    pool.expect(sample.tokens.sum() * settings.sweeps / _TOKENS_A_SECOND)
    needed = int(sample.tokens.sum()) * _BYTES_A_TOKEN
    worthwhile = max(pool.ready, len(sample.row) // _PAIRS_A_WORKER, math.ceil(needed / pool.reservation))
    with pool.keeping(min(worthwhile, settings.partitions), needed):
        _check_memory(sample, needed, pool.memory)
        yield


def _check_memory(sample: Sample, needed: int, memory: int) -> None:
    """Raise if training needs more bytes than the workers have, and say how many pairs would fit."""
    if needed > memory:
        fitting = max(int(0.9 * len(sample.row) * memory / needed), 1)
        raise FlobjectError(
            f"training on {len(sample.row):,} pairs needs {needed / 1e9:.3g} GB, and the workers have "
            f"{memory / 1e9:.3g} GB; add nodes, or use `flobject train --set train.max_pairs={fitting}`"
        )
