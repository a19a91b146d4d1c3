"""Which pairs a model is trained on, which are held out, and the workers that they take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from flobject_scale.cluster.pool import Pool
from flobject_scale.cluster.work import Work
from flobject_scale.encoders.sample import Sample
from flobject_scale.errors import FlobjectError
from flobject_scale.flda.stills import halves
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Blob, File, Folder
from flobject_scale.store.log import Recipe

_SHARDS = TypeAdapter(list[Shard])
_BYTES_A_TOKEN = 12
_PAIRS_A_WORKER = 2000  # with fewer, a round is too short to be worth another node
_HELD_OUT_SHARE, _MAX_HELD_OUT = 20, 64  # one pair in twenty, up to this many


class Plan(NamedTuple):
    sample: Sample  # the pairs to train on, then those held out
    features: list[Blob]  # the words of each of the sample's shards
    held_out: np.ndarray  # their `stills.halves`

    @classmethod
    def load(cls, folder: Folder, file: File) -> Self:
        arrays = tables.unpacked(folder.fetch(file))
        shards = _SHARDS.validate_json(arrays["shards"].tobytes())
        features = [shard.features[str(file.notes["words"])] for shard in shards]
        return cls(Sample(shards, *(arrays[name] for name in Sample._fields[1:])), features, arrays["held_out"])


def put_plan(work: Work, sample: Sample, words: Recipe, place: str, recipe: str) -> File:
    features, vocabulary_size = [shard.features[words.key] for shard in sample.shards], words.files[0].counts["words"]
    pairs = len(sample.row) - min(len(sample.row) // _HELD_OUT_SHARE, _MAX_HELD_OUT)
    held_out: dict[int, np.ndarray] = {}
    for number, positions in sample.by_shard(np.arange(pairs, len(sample.row))):
        groups = tables.read_rows(work.folder, features[number], ["words"], sample.row[positions])
        held_out |= zip(positions, (own for group in groups for own in tables.arrays_in(group[0])), strict=True)
    arrays = sample._asdict() | {
        "shards": np.frombuffer(_SHARDS.dump_json(sample.shards), np.uint8),
        "held_out": halves([held_out[position] for position in sorted(held_out)], vocabulary_size),
    }
    counts = {"pairs": pairs, "held_out": len(held_out), "words": vocabulary_size}
    return work.outbox.put(
        place, "npz", tables.packed(arrays), recipe=recipe, counts=counts, notes={"words": words.key}
    )


@contextmanager
def workers_for(sample: Sample, pool: Pool, partitions: int) -> Iterator[None]:
    """Inside, the pool keeps as many workers as the sample is worth, and they have the memory for it."""
    needed = int(sample.tokens.sum()) * _BYTES_A_TOKEN
    worthwhile = max(pool.ready, len(sample.row) // _PAIRS_A_WORKER, math.ceil(needed / pool.reservation))
    with pool.keeping(min(worthwhile, partitions), needed):
        _check_memory(sample, needed, pool.memory)
        yield


def _check_memory(sample: Sample, needed: int, memory: int) -> None:
    if needed > memory:
        fitting = max(int(0.9 * len(sample.row) * memory / needed), 1)
        raise FlobjectError(
            f"training on {len(sample.row):,} pairs needs {needed / 1e9:.3g} GB, and the workers have "
            f"{memory / 1e9:.3g} GB; add nodes, or use `flobject train --set train.max_pairs={fitting}`"
        )
