"""An index's blocks: which frame each vector is, and the vector in half precision. They are memory-mapped Arrow files.

A removed frame leaves a tombstone, a row of zeros, so that the others keep their numbers.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.store import mirror, tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.legacy.indexes import ConvertedBlock

BLOCK_ROWS = 2**17
FRAME = np.dtype([("source_id", "S32"), ("time", "f8"), ("shot_start", "f8"), ("shot_end", "f8"), ("moving", "?")])
REPRESENTATIVE = np.dtype([*FRAME.descr, ("first", "f8"), ("last", "f8")])  # of the frames that it stands for
_MAPPED_BYTES = 2**24  # a smaller file is read whole, and so is checked against the log


class Block:
    """Rows of an index.

    `frames` are (n,) `FRAME`s or `REPRESENTATIVE`s, with NaN for a still's times. `vectors` are (n, d) float16.
    `arrays` are (n, m) of whatever else a hit needs, such as an object's box.
    """

    def __init__(self, frames: np.ndarray, vectors: np.ndarray, arrays: np.ndarray | None = None) -> None:
        self.frames, self.vectors, self.arrays = frames, vectors, arrays

    @classmethod
    def open(cls, folder: Folder, file: File) -> Self:
        if isinstance(file, ConvertedBlock):
            table, vectors, arrays = file.columns(folder)
            return cls(frames_in(table), vectors, arrays)
        source = mirror.mapped(folder, file, pa.memory_map) if is_mapped(file) else folder.fetch(file)
        return cls._decoded(folder, file, source)

    @classmethod
    def read(cls, folder: Folder, file: File) -> Self:
        return cls._decoded(folder, file, folder.fetch(file))

    @classmethod
    def _decoded(cls, folder: Folder, file: File, source: pa.NativeFile | bytes) -> Self:
        try:
            frames, *matrices = pa.ipc.open_file(source).get_batch(0).columns
        except (OSError, pa.ArrowException):
            raise folder.damage(file, "damaged") from None
        rest = (matrix.values.to_numpy().reshape(-1, matrix.type.list_size) for matrix in matrices)
        kind = FRAME if frames.type.byte_width == FRAME.itemsize else REPRESENTATIVE
        return cls(np.frombuffer(frames.buffers()[1] or b"", kind, len(frames)), *rest)

    @classmethod
    def of_shard(cls, folder: Folder, shard: Shard, encoder: Encoder, source_ids: pa.Array | None = None) -> Self:
        """Return the block of a shard's frames that are not blank: all of them, or some sources'."""
        table = tables.read_columns(
            folder, shard.file, ["frame_id", "time", "shot_start", "shot_end", "moving", "blank"]
        )
        kept = ~table["blank"].to_numpy() & (True if source_ids is None else tables.is_of(table, source_ids))
        frames = frames_in(table.append_column("source_id", tables.source_ids(table)))
        if encoder.is_sparse:
            [column] = tables.read(folder, shard.features[encoder.stored.recipe.key], [encoder.name]).columns
            representatives = _representatives(frames[kept], column.is_valid().to_numpy()[kept])
            vectors = column.filter(kept).combine_chunks().flatten().to_numpy().astype(np.float16)
            return cls(representatives, vectors.reshape(len(representatives), encoder.width))
        groups = list(stored_arrays(folder, shard, encoder))
        vectors = np.concatenate([encoder.vectors(group) for group in groups], dtype=np.float16)
        return cls(frames, vectors, np.concatenate(groups) if encoder.rescores else None).take(kept)

    @classmethod
    def joined(cls, blocks: Iterable["Block"]) -> Self:
        return cls(*map(np.concatenate, zip(*(block._columns for block in blocks), strict=True)))

    @property
    def is_live(self) -> np.ndarray:
        return self.frames["source_id"] != b""

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in self._columns))

    def without(self, source_ids: Sequence[str]) -> Self:
        """Return it with tombstones for those sources' frames."""
        is_gone, columns = np.isin(self.frames["source_id"], as_ids(source_ids)), [c.copy() for c in self._columns]
        for column in columns:
            column[is_gone] = np.zeros((), column.dtype)
        return type(self)(*columns)

    def with_stills(self, source_ids: Sequence[str]) -> Self:
        """Return a copy in which those sources' frames are not marked as moving."""
        frames = self.frames.copy()
        frames["moving"] &= ~np.isin(frames["source_id"], as_ids(source_ids))
        return type(self)(frames, self.vectors, self.arrays)

    def put(self, outbox: Outbox, place: str, span: tuple[int, int] | None, recipe: str = "") -> File:
        frames, *matrices = self._columns
        columns = [pa.Array.from_buffers(pa.binary(frames.itemsize), len(frames), [None, pa.py_buffer(frames)])]
        columns += [pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]) for matrix in matrices]
        batch, sink = pa.record_batch(columns, ["frame", "vector", "array"][: len(columns)]), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        counts = {"rows": len(frames), "frames": int(self.is_live.sum())}
        return outbox.put(place, "arrow", sink.getvalue().to_pybytes(), recipe=recipe, span=span, counts=counts)

    @property
    def _columns(self) -> list[np.ndarray]:
        return [self.frames, self.vectors, *([] if self.arrays is None else [self.arrays])]


def is_mapped(file: File) -> bool:
    return file.size >= _MAPPED_BYTES


def frames_in(table: pa.Table | Mapping[str, pa.Array]) -> np.ndarray:
    """Convert a table's columns to (n,) `FRAME`s."""
    frames = np.zeros(len(table["time"]), FRAME)
    for name in FRAME.names or ():
        frames[name] = table[name].to_numpy(zero_copy_only=False)
    return frames


def _representatives(frames: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
    """Return the chosen frames, each standing for those of its shot that it is the nearest to in time."""
    chosen = np.flatnonzero(is_chosen)
    times = frames["time"]
    shots = shot_keys(frames["source_id"], frames["shot_start"])
    rows = np.arange(len(frames))
    # (2, n): the chosen frames before and after each frame, as positions in `chosen`; and how far away they are.
    sides = (np.searchsorted(chosen, rows) - np.array([[1], [0]])).clip(0, len(chosen) - 1)
    gaps = np.where(shots[chosen[sides]] == shots, np.abs(chosen[sides] - rows), len(rows))
    owners = sides[gaps.argmin(axis=0), rows]
    representatives = np.zeros(len(chosen), REPRESENTATIVE)
    representatives[list(FRAME.names or ())] = frames[chosen]
    representatives["first"] = times[np.searchsorted(owners, np.arange(len(chosen)))]
    representatives["last"] = times[np.searchsorted(owners, np.arange(len(chosen)), "right") - 1]
    return representatives


def shot_keys(source_ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return bytes that are equal for the frames of one shot."""
    keys = np.zeros(len(starts), [("source_id", "S32"), ("start", "f8")])
    keys["source_id"], keys["start"] = source_ids, np.nan_to_num(starts)
    return keys.view("S40")


def as_ids(source_ids: Iterable[str]) -> np.ndarray:
    return np.array(sorted(source_ids), FRAME["source_id"])
