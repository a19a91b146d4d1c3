"""Searching an index of store format 1, until a writer replaces it. Each shard of it is a whole FAISS index."""

import faiss
import numpy as np
import pyarrow as pa

from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.index.blocks import frames_in
from flobject_scale.search.index.codes import open_index
from flobject_scale.search.index.nearest import Found, Index
from flobject_scale.store import mirror
from flobject_scale.store.folder import File, Folder

_TEXTONS_A_FRAME = 32 * 32


class Format1Index(Index):
    def __init__(self, folder: Folder, shards: list[tuple[File, File]]) -> None:
        self._folder, self._shards, self._opened = folder, shards, dict[File, tuple[pa.RecordBatch, faiss.Index]]()
        self.files = [file for shard in shards for file in shard]

    def nearest(self, query: np.ndarray, count: int, allowed: FrameFilter, wider: int = 1) -> tuple[Found, bool]:
        parts, horizon = list[Found](), np.inf
        for rows_file, file in self._shards:
            if file not in self._opened:
                table = pa.ipc.open_file(mirror.mapped(self._folder, rows_file, pa.memory_map)).get_batch(0)
                self._opened[file] = table, open_index(self._folder, file)
            (table, index), lists = self._opened[file], int(file.notes.get("lists") or 0)
            probes = min(int(file.notes.get("probes") or 0) * wider, lists)
            parameters = faiss.SearchParametersIVF(nprobe=probes) if lists else None
            squares, numbers = index.search(query[None], min(count, len(table)), params=parameters)
            squares += _left_out(index, query) + float(file.notes.get("residual") or 0)
            rows = table.take(numbers[numbers >= 0])
            frames = frames_in(rows.append_column("source_id", rows["identity"].cast(pa.string())))
            cells = (
                rows["cell"].flatten().to_numpy().reshape(-1, _TEXTONS_A_FRAME) if "cell" in rows.schema.names else None
            )
            found = Found(np.sqrt(squares[numbers >= 0].clip(0)), frames, cells)
            parts.append(found.take(allowed.allows(frames)))
            if len(frames) < len(table):  # the shard has more, beyond its last
                horizon = min(horizon, found.distances.max(initial=0))
        found = Found.best(parts, count, horizon)
        return found, horizon == np.inf and len(found.frames) < count


def _left_out(index: faiss.Index, query: np.ndarray) -> float:
    """Return the squared length of the part of a vector that an index's PCA drops."""
    if not isinstance(index, faiss.IndexPreTransform):
        return 0
    reduction = faiss.downcast_VectorTransform(index.chain.at(0))
    whole, kept = query - faiss.vector_to_array(reduction.mean), reduction.apply(query[None])
    return float(np.square(whole).sum() - np.square(kept).sum())
