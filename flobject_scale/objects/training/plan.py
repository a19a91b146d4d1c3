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
_BYTES_A_TOKEN = 12
_TOKENS_A_SECOND = 4e7  # roughly, on one core, and allowing for a chain that settles early
_PAIRS_A_WORKER = 2000  # with fewer, a round is too short to be worth another node
_HELD_OUT_SHARE, _MAX_HELD_OUT = 20, 64  # one pair in twenty, up to this many


class Plan(NamedTuple):
    sample: Sample  # the pairs to train on, then those held out
    words: Recipe
    tokens: list[File]  # with learned features, whose words follow from these
    held_out: np.ndarray  # their `stills.halves`

    @classmethod
    def load(cls, folder: Folder, file: File) -> Self:
        arrays = tables.unpacked(folder.fetch(file))
        shards, words, tokens = _FILES.validate_json(arrays["files"].tobytes())
        return cls(Sample(shards, *(arrays[name] for name in Sample._fields[1:])), words, tokens, arrays["held_out"])

    def words_of(self, folder: Folder, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the flat words of the pairs at these positions, in the order of `Sample.by_shard`."""
        cache = TokenCache(folder, self.tokens)
        for number, positions in self.sample.by_shard(chosen):
            shard, rows = self.sample.shards[number], self.sample.row[positions]
            if self.tokens:
                vocabulary = load_vocabulary(folder, self.words.files[0])
                for group in tables.read_rows(folder, shard.file, ["content_hash", "height", "width"], rows):
                    for key, height, width in zip(*group.to_pydict().values(), strict=True):
                        yield vocabulary.words(learned_patches(cache[key], height, width)).ravel()
            else:
                for group in tables.read_rows(folder, shard.features[self.words.key], ["words"], rows):
                    yield from tables.arrays_in(group[0])


def put_plan(work: Work, sample: Sample, words: Recipe, place: str, recipe: str) -> File:
    features, vocabulary_size = work.settings.features, words.files[0].counts["words"]
    tokens = token_files(work.state, features, SAMPLED) if features.feature_set.has_tokens else []
    pairs = len(sample.row) - min(len(sample.row) // _HELD_OUT_SHARE, _MAX_HELD_OUT)
    chosen = np.arange(pairs, len(sample.row))
    order = (position for _, positions in sample.by_shard(chosen) for position in positions)
    with one_thread():
        held_out = dict(zip(order, Plan(sample, words, tokens, np.empty(0)).words_of(work.folder, chosen), strict=True))
    arrays = dict(zip(Sample._fields[1:], sample[1:], strict=True)) | {
        "files": np.frombuffer(_FILES.dump_json((sample.shards, words, tokens)), np.uint8),
        "held_out": halves([held_out[position] for position in sorted(held_out)], vocabulary_size),
    }
    counts = {"pairs": pairs, "held_out": len(held_out), "words": vocabulary_size}
    return work.outbox.put(place, "npz", tables.packed(arrays), recipe=recipe, counts=counts)


@contextmanager
def workers_for(sample: Sample, pool: Pool, settings: Train) -> Iterator[None]:
    """Inside, the pool keeps as many workers as the sample is worth, and they have the memory for it."""
    pool.expect(sample.tokens.sum() * settings.sweeps / _TOKENS_A_SECOND)
    needed = int(sample.tokens.sum()) * _BYTES_A_TOKEN
    worthwhile = max(pool.ready, len(sample.row) // _PAIRS_A_WORKER, math.ceil(needed / pool.reservation))
    with pool.keeping(min(worthwhile, settings.partitions), needed):
        _check_memory(sample, needed, pool.memory)
        yield


def _check_memory(sample: Sample, needed: int, memory: int) -> None:
    if needed > memory:
        fitting = max(int(0.9 * len(sample.row) * memory / needed), 1)
        raise FlobjectError(
            f"training on {len(sample.row):,} pairs needs {needed / 1e9:.3g} GB, and the workers have "
            f"{memory / 1e9:.3g} GB; add nodes, or use `flobject train --set train.max_pairs={fitting}`"
        )
