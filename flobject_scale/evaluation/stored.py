"""Stored frames as queries."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.folder import Folder
from flobject_scale.store.ledger import ledger_of
from flobject_scale.store.log import State


def stored_frames(
    folder: Folder, state: State, source: str, count: int, *, moving: bool = False
) -> Iterator[dict[str, Any]]:
    """Up to that many of a source's frames, spread over its length."""
    known, places = ledger_of(folder, state).get(source), []
    receipts = sorted(known.receipts.items()) if known else []
    for path in dict.fromkeys(receipt.shard for _, receipt in receipts if receipt.shard):
        table = tables.read_columns(folder, state.files[path], ["source", "blank", "moving"])
        eligible = pc.and_(pc.equal(table["source"], source), table["moving"] if moving else pc.invert(table["blank"]))
        places += [(path, row) for row in np.flatnonzero(eligible.to_numpy())]
    for part in np.array_split(np.arange(len(places)), min(count, len(places))) if places else ():
        path, row = places[part[len(part) // 2]]
        yield next(tables.read_rows(folder, state.files[path], ["gap", "flow", "image"], [row])).to_pylist()[0]
