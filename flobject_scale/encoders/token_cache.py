"""Stored tokens, so that no picture goes through the model twice: labelled images', and a vocabulary's sample's."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.work import Work, timed
from flobject_scale.encoders.batches import stored_batches
from flobject_scale.settings import Features, Settings
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.vision.tokens import Tokens

LABELLED, SAMPLED = "tokens/labelled", "tokens/sampled"
_SCHEMA = pa.schema([("content_hash", pa.int64()), ("rows", pa.int32()), ("whole", pa.binary()), ("grid", pa.binary())])
_FOOTER_KEY = b"flobject.hashes"
_IN_MEMORY = 512  # about 100 MB
_PICTURES_A_FILE = 64


class TokenCache(Mapping[int, Tokens]):
    """The tokens in some files, by content hash."""

    def __init__(self, folder: Folder, files: Iterable[File]) -> None:
        self._folder, self._get = folder, lru_cache(_IN_MEMORY)(self._read)
        self.hashes: dict[File, list[int]] = {f: json.loads(tables.footer(folder, f)[_FOOTER_KEY]) for f in files}
        self._places = {key: (file, group) for file, keys in self.hashes.items() for group, key in enumerate(keys)}

    def __getitem__(self, content_hash: int) -> Tokens:
        return self._get(content_hash)

    def __contains__(self, content_hash: object) -> bool:
        return content_hash in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def _read(self, content_hash: int) -> Tokens:
        [row] = tables.read_group(self._folder, *self._places[content_hash], _SCHEMA.names).to_pylist()
        whole, grid = (np.frombuffer(row[name], np.int8) for name in ("whole", "grid"))
        return Tokens(whole, grid.reshape(row["rows"], -1, len(whole)))


class _Task(NamedTuple):
    outbox: Outbox
    settings: Settings
    place: str
    shard: Shard
    rows: list[int]


def token_files(state: State, features: Features, place: str = "tokens") -> list[File]:
    return [file for file in state.of_kind(place) if file.recipe == features.weights]


@timed("features")
def cache_tokens(work: Work, place: str, shards: Iterable[Shard], hashes: Set[int]) -> None:
    """Store the tokens of those pictures of the shards, unless they are there already."""
    files = token_files(work.state, work.settings.features, LABELLED if place == LABELLED else "tokens")
    lacking, queue = hashes - TokenCache(work.folder, files).keys(), deque[_Task]()
    for shard in shards if lacking else ():
        there = tables.read_columns(work.folder, shard.file, ["content_hash"])["content_hash"].to_numpy()
        rows = np.flatnonzero(np.isin(there, list(lacking))).tolist()
        lacking -= set(there.tolist())
        for start in range(0, len(rows), _PICTURES_A_FILE):
            queue.append(_Task(work.outbox, work.settings, place, shard, rows[start : start + _PICTURES_A_FILE]))
    if queue:
        with work.pool.on_gpus(), work.progress.task("tokens", sum(len(t.rows) for t in queue), "frames") as advance:
            for new in work.pool.waves(_cache, queue):
                work.commit(new)
                advance(sum(file.counts["rows"] for file in new))


def put_tokens(outbox: Outbox, place: str, weights: str, tokens: Mapping[int, Tokens], span: tuple | None) -> File:
    """Write a file with a row group for each picture, so that a query fetches its neighbours alone."""
    rows = [
        {"content_hash": key, "rows": len(each.grid), "whole": each.whole.tobytes(), "grid": each.grid.tobytes()}
        for key, each in tokens.items()
    ]
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({_FOOTER_KEY: json.dumps(list(tokens))}))
    data = tables.encoded(table, row_group=1)
    return outbox.put(place, "parquet", data, recipe=weights, span=span, counts={"rows": len(rows)})


def _cache(task: _Task) -> File:
    tokens: dict[int, Tokens] = {}
    for _, pictures in stored_batches(task.outbox.folder, task.shard, task.rows):
        tokens |= zip(pictures.hashes, pictures.tokens(task.settings), strict=True)
    return put_tokens(task.outbox, task.place, task.settings.features.weights, tokens, task.shard.span)
