"""An index shard: vectors in FAISS, and a table that says which frame each one is. Large ones are memory-mapped."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import faiss
import numpy as np
import pyarrow as pa

from flobject_scale.search import index_rows
from flobject_scale.search.build import FLAT_ROWS, Built, residuals
from flobject_scale.search.index_rows import Among, Found, best_of_each, nearest_of_shots, rows_at
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State
from flobject_scale.store.mirror import local_path

_FRAMES_A_SHOT = 8  # a first guess at how many neighbours make one hit


@dataclass(frozen=True)
class ShardFiles:
    rows: File  # its inputs are the frames shards that it covers
    vectors: File  # its input is `rows`

    @classmethod
    def all_in(cls, state: State, by: str) -> list[Self]:
        vectors = (file for file in state.of_kind(f"index/{by}") if file.path.endswith(".faiss"))
        return [cls(state.files[file.inputs[0]], file) for file in vectors if file.inputs[0] in state.files]

    @property
    def is_mapped(self) -> bool:
        return self.rows.counts["frames"] >= FLAT_ROWS

    @property
    def both(self) -> tuple[File, File]:
        return self.rows, self.vectors


def put_shard(
    outbox: Outbox, by: str, recipes: tuple[str, str], built: Built, rows: pa.Table, covers: Iterable[File]
) -> ShardFiles:
    """The recipes name the space, and the type of index."""
    place = f"index/{by}"
    table = outbox.put(place, "arrow", index_rows.encoded(rows), recipe=recipes[0], inputs=covers, frames=len(rows))
    vectors = outbox.put(place, "faiss", built.data, recipe=recipes[1], inputs=[table])
    return ShardFiles(table, vectors.model_copy(update={"notes": built.notes}))


class Shard:
    def __init__(self, folder: Folder, files: ShardFiles) -> None:
        self._notes = files.vectors.notes
        if not files.is_mapped:
            self._rows = index_rows.decoded(pa.BufferReader(folder.fetch(files.rows)))
            self._index = faiss.deserialize_index(np.frombuffer(folder.fetch(files.vectors), np.uint8))
            return
        rows, vectors = (local_path(folder, file) for file in files.both)
        try:
            self._rows = index_rows.decoded(pa.memory_map(rows))
        except (OSError, pa.ArrowException):
            raise folder.damage(files.rows, "damaged") from None
        try:
            self._index = faiss.read_index(vectors, faiss.IO_FLAG_MMAP_IFC)
        except RuntimeError:
            raise folder.damage(files.vectors, "damaged") from None

    def nearest(self, query: np.ndarray, count: int, among: Among) -> list[Found]:
        """The `best_of_each` of the nearest `count` shots or videos."""
        allowed = among.allows(self._rows)
        available = len(self._rows) if allowed is None else int(allowed.sum())
        if not available:
            return []
        # A filter leaves fewer rows in each list, and so needs more of them.
        wanted, widening = count * _FRAMES_A_SHOT, len(self._rows) / available
        while True:
            wanted = min(wanted, available)
            distances, numbers, is_exhaustive = self.search(query, wanted, allowed, widening)
            keys = nearest_of_shots(self._rows, distances, numbers)
            best = best_of_each(keys, videos=among.videos)[:count]
            # Frames that tie with the last one fetched may be missing, and would make the answer depend on row order.
            if (wanted == available and is_exhaustive) or (len(best) == count and best[-1][0] < distances[-1]):
                rows = rows_at(self._rows, [key["number"] for _, key in best])
                return [(distance, row) for (distance, _), row in zip(best, rows, strict=True)]
            widening *= 4 if len(numbers) < wanted or wanted == available else 1
            wanted *= max(4, 2 * count // max(len(best), 1))

    def search(
        self, query: np.ndarray, count: int, allowed: np.ndarray | None = None, widening: float = 1.0
    ) -> tuple[list[float], pa.Array, bool]:
        """The distances and numbers of the nearest rows, and whether all rows were looked at."""
        lists = int(self._notes.get("lists") or 0)
        probes = min(round(float(self._notes.get("probes") or 0) * widening), lists)
        parameters = faiss.SearchParametersIVF(nprobe=probes) if lists else faiss.SearchParameters()
        if allowed is not None:
            bitmap = np.packbits(allowed, bitorder="little")
            # FAISS does not keep the selector or its bitmap alive, so these names do.
            parameters.sel = selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))  # noqa: F841
        squares, numbers = self._index.search(query[None], count, params=parameters)
        squares += residuals(self._index, query[None])[0] + float(self._notes.get("residual") or 0)
        return np.sqrt(squares[numbers >= 0].clip(0)).tolist(), pa.array(numbers[numbers >= 0]), probes == lists
