"""Stored tokens, by content hash: the labelled images', and for a while those of a vocabulary's sample."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa

from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.vision.tokens import Tokens

LABELLED, SAMPLED = "tokens/labelled", "tokens/sampled"
_SCHEMA = pa.schema([("content_hash", pa.int64()), ("rows", pa.int32()), ("whole", pa.binary()), ("grid", pa.binary())])
_FOOTER_KEY = b"flobject.hashes"
_CACHED = 512  # about 100 MB


def put_tokens(outbox: Outbox, place: str, weights: str, tokens: Mapping[int, Tokens], shard: str) -> File:
    """Each picture is a row group, and the footer lists them, so that a query fetches its neighbours alone."""
    rows = [
        {"content_hash": key, "rows": len(each.grid), "whole": each.whole.tobytes(), "grid": each.grid.tobytes()}
        for key, each in tokens.items()
    ]
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({_FOOTER_KEY: json.dumps(list(tokens))}))
    file = outbox.put(place, "parquet", tables.encoded(table, row_group=1), recipe=weights, rows=len(rows))
    return file.model_copy(update={"notes": {"shard": shard}})


class Shelf:
    def __init__(self, folder: Folder, files: Iterable[File]) -> None:
        self._folder, self.get = folder, lru_cache(_CACHED)(self._read)
        self.hashes: dict[File, list[int]] = {f: json.loads(tables.footer(folder, f)[_FOOTER_KEY]) for f in files}
        self._places = {key: (file, group) for file, keys in self.hashes.items() for group, key in enumerate(keys)}

    def __contains__(self, content_hash: int) -> bool:
        return content_hash in self._places

    def _read(self, content_hash: int) -> Tokens:
        [row] = tables.read_group(self._folder, *self._places[content_hash], _SCHEMA.names).to_pylist()
        whole, grid = (np.frombuffer(row[name], np.int8) for name in ("whole", "grid"))
        return Tokens(whole, grid.reshape(row["rows"], -1, len(whole)))
