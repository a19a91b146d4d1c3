"""An index shard: vectors in FAISS, and a table that says which frame each one is."""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.log import State

Found = tuple[float, dict[str, Any]]  # a distance, and a row of the index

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


@dataclass(frozen=True)
class Among:
    """Which frames a search may return."""

    sources: pa.ChunkedArray | None = None
    shots: pa.Table | None = None  # with `source` and `shot_start`
    without: Collection[str] = ()  # sources
    videos: bool = False  # only moving pairs, and one hit for each source

    def allows(self, rows: pa.Table) -> np.ndarray:
        allowed = rows["moving"].to_numpy() if self.videos else np.ones(len(rows), bool)
        if self.sources is not None:
            allowed = allowed & pc.is_in(rows["source"], self.sources).to_numpy()
        if self.shots is not None:
            allowed = allowed & pc.is_in(shot_keys(rows), shot_keys(self.shots)).to_numpy()
        if self.without:
            allowed = allowed & ~pc.is_in(rows["source"], pa.array(list(self.without))).to_numpy()
        return allowed


def video_of(source: str, time: float | None) -> str:
    """Listed pairs in one folder are most likely frames of one film."""
    return posixpath.dirname(source) if time is None else source


def shot_keys(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(rows["source"], rows["shot_start"].cast(pa.string()).fill_null(""), "\n")


class Shard:
    def __init__(self, folder: Folder, files: ShardFiles) -> None:
        self._rows = tables.read(folder, files.rows).combine_chunks()
        self._index = faiss.deserialize_index(np.frombuffer(folder.fetch(files.vectors), np.uint8))

    def nearest(self, query: np.ndarray, count: int, among: Among) -> list[Found]:
        """The `best_of_each` of the nearest `count` shots or videos."""
        allowed, videos = among.allows(self._rows), among.videos
        bitmap = np.packbits(allowed, bitorder="little")
        parameters = faiss.SearchParameters()
        selector = None if allowed.all() else faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        parameters.sel = selector  # FAISS does not keep the selector or its bitmap alive, so these names do
        wanted, available = count * _FRAMES_A_SHOT, int(allowed.sum())
        while available:
            wanted = min(wanted, available)
            squares, numbers = self._index.search(query[None], wanted, params=parameters)
            distances, numbers = np.sqrt(squares[numbers >= 0].clip(0)).tolist(), numbers[numbers >= 0]
            keys = self._rows.select(["source", "time", "shot_start"]).take(numbers).append_column("number", [numbers])
            best = best_of_each(zip(distances, keys.to_pylist(), strict=True), videos=videos)[:count]
            # Frames that tie with the last one fetched may be missing, and would make the answer depend on row order.
            if wanted == available or (len(best) == count and best[-1][0] < distances[-1]):
                rows = self._rows.take([key["number"] for _, key in best]).to_pylist()
                return [(distance, row) for (distance, _), row in zip(best, rows, strict=True)]
            wanted *= 4
        return []


def best_of_each(found: Iterable[Found], *, videos: bool) -> list[Found]:
    """The nearest frame of each shot or video, nearest first."""
    best: dict[tuple[str, float | None], Found] = {}
    for distance, row in sorted(found, key=lambda pair: (pair[0], pair[1]["source"], pair[1]["time"] or 0.0)):
        key = (video_of(row["source"], row["time"]), None) if videos else (row["source"], row["shot_start"])
        best.setdefault(key, (distance, row))
    return list(best.values())
