"""An index shard: vectors in FAISS, and a table that says which frame each one is."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import faiss
import numpy as np
import pyarrow as pa

from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State

FRAME_COLUMNS = ("frame_id", "source", "time", "shot_start", "shot_end")
_FRAMES_A_SHOT = 8  # a first guess at how many neighbours make one hit


@dataclass(frozen=True)
class ShardFiles:
    rows: File  # its inputs are the frames shards that it covers
    vectors: File  # its input is `rows`

    @classmethod
    def all_in(cls, state: State, by: str) -> list[Self]:
        vectors = (file for file in state.of_kind(f"index/{by}") if file.path.endswith(".faiss"))
        return [cls(state.files[file.inputs[0]], file) for file in vectors if file.inputs[0] in state.files]


def put_shard(
    outbox: Outbox,
    by: str,
    recipe: str,
    vectors: np.ndarray,
    bound: float | None,
    rows: pa.Table,
    covers: Iterable[File],
) -> ShardFiles:
    """With a bound on the coordinates, each is stored in one byte."""
    size = vectors.shape[1]
    index: faiss.Index = faiss.IndexFlatL2(size)
    if bound:
        index = faiss.IndexScalarQuantizer(size, faiss.ScalarQuantizer.QT_8bit_uniform)
        index.train(np.full((2, size), [[-bound], [bound]], np.float32))
    index.add(vectors)
    place, data = f"index/{by}", faiss.serialize_index(index).tobytes()
    table = outbox.put(place, "parquet", tables.encoded(rows, None), recipe=recipe, inputs=covers, frames=len(rows))
    return ShardFiles(table, outbox.put(place, "faiss", data, recipe=recipe, inputs=[table]))


class Shard:
    def __init__(self, folder: Folder, files: ShardFiles) -> None:
        self._rows = tables.read(folder, files.rows).combine_chunks()
        self._index = faiss.deserialize_index(np.frombuffer(folder.fetch(files.vectors), np.uint8))

    def best_shots(self, query: np.ndarray, count: int) -> list[tuple[float, dict[str, Any]]]:
        """The distance and row of the nearest frame in each of the nearest shots, up to `count` of them."""
        wanted = count * _FRAMES_A_SHOT
        while True:
            wanted = min(wanted, self._index.ntotal)
            squares, numbers = (found[0] for found in self._index.search(query[None], wanted))
            rows = self._rows.take(numbers[numbers >= 0]).to_pylist()
            shots: dict[tuple[str, float], tuple[float, dict[str, Any]]] = {}
            for square, row in sorted(zip(squares.tolist(), rows, strict=False), key=rank):
                shots.setdefault((row["source"], row["shot_start"]), (square, row))
            best = list(shots.values())[:count]
            # Frames that tie with the last one fetched may be missing, and would make the answer depend on row order.
            if wanted == self._index.ntotal or (len(best) == count and best[-1][0] < squares[-1]):
                return [(square**0.5, row) for square, row in best]
            wanted *= 4


def rank(neighbour: tuple[float, dict[str, Any]]) -> tuple[float, str, float]:
    distance, row = neighbour
    return distance, row["source"], row["time"] or 0.0
