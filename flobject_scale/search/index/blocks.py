"""An index's blocks: which frame each vector is, and the vector in half precision. They are Arrow files.

A removed frame leaves a tombstone, a row of zeros, so that the others keep their numbers.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.encoding import stored_arrays
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.legacy.indexes import ConvertedBlock

BLOCK_ROWS = 2**17
FRAME = np.dtype([("source_id", "S32"), ("time", "f8"), ("shot_start", "f8"), ("shot_end", "f8"), ("moving", "?")])
REPRESENTATIVE = np.dtype([*FRAME.descr, ("first", "f8"), ("last", "f8")])  # of the frames that it stands for
TRACK = np.dtype([*REPRESENTATIVE.descr, ("track_id", "S64")])  # the stored frame nearest to its portrait, and its span
_RECORDS_BY_SIZE = {dtype.itemsize: dtype for dtype in (FRAME, REPRESENTATIVE, TRACK)}
_SMALL_BYTES = 2**24


class IndexBlock:
    """Rows of an index.

    `frames` are (n,) `FRAME`s, `REPRESENTATIVE`s or `TRACK`s, with NaN for a still's times. `vectors` are (n, d)
    float16. `arrays` are (n, m) of whatever else a hit needs, such as an object's box.
    """

    def __init__(self, frames: np.ndarray, vectors: np.ndarray, arrays: np.ndarray | None = None) -> None:
        self.frames = frames
        self.vectors = vectors
        self.arrays = arrays

    @classmethod
    def read(cls, folder: Folder, file: File) -> Self:
        """Read a whole block into memory, checked against the log."""
        if isinstance(file, ConvertedBlock):
            table, vectors, arrays = file.columns(folder)
            return cls(frames_in(table), vectors, arrays)
        return cls.decoded(folder, file, folder.fetch(file))

    @classmethod
    def decoded(cls, folder: Folder, file: File, content: bytes | np.ndarray) -> Self:
        """Parse an Arrow file that `put` wrote, without reading its rows. `folder` and `file` name it in an error."""
        try:
            frame_column, *list_columns = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0).columns
        except (OSError, pa.ArrowException):
            raise folder.damage(file, "damaged") from None
        dtype = _RECORDS_BY_SIZE[frame_column.type.byte_width]
        _, records = frame_column.buffers()  # Arrow's validity bitmap, and then the raw bytes
        frames = np.frombuffer(records or b"", dtype, len(frame_column))
        matrices = [column.values.to_numpy().reshape(-1, column.type.list_size) for column in list_columns]
        return cls(frames, *matrices)

    @classmethod
    def of_shard(cls, folder: Folder, shard: Shard, encoder: Encoder, source_ids: pa.Array | None = None) -> Self:
        """Build a block from a shard's stored features, without blank frames. `source_ids` keeps only those sources."""
        table = read_frame_columns(folder, shard)
        frames = frames_in(table)
        is_kept = ~table["blank"].to_numpy()
        if source_ids is not None:
            is_kept &= tables.is_of(table, source_ids)

        if encoder.is_sparse:  # only representatives have a vector, and the other rows are null
            [column] = tables.read(folder, shard.features[encoder.stored.recipe.key], [encoder.name]).columns
            has_vector = column.is_valid().to_numpy()
            representatives = _representatives(frames[is_kept], has_vector[is_kept])
            values = column.filter(is_kept).combine_chunks().flatten().to_numpy().astype(np.float16)
            return cls(representatives, values.reshape(len(representatives), encoder.width))

        row_groups = list(stored_arrays(folder, shard, encoder))
        vectors = np.concatenate([encoder.vectors(group) for group in row_groups], dtype=np.float16)
        arrays = np.concatenate(row_groups) if encoder.rescores else None
        return cls(frames, vectors, arrays).take(is_kept)

    @classmethod
    def joined(cls, blocks: Iterable["IndexBlock"]) -> Self:
        """Concatenate the rows of several blocks."""
        parts_by_column = zip(*(block.columns for block in blocks), strict=True)
        return cls(*map(np.concatenate, parts_by_column))

    @property
    def is_live(self) -> np.ndarray:
        """An (n,) mask of the rows that are not tombstones."""
        return self.frames["source_id"] != b""

    def take(self, rows: np.ndarray) -> Self:
        """Return a block of some rows, given by their numbers or by a mask."""
        return type(self)(*(column[rows] for column in self.columns))

    def without(self, source_ids: Sequence[str]) -> Self:
        """Return a copy in which those sources' rows are tombstones."""
        is_removed = np.isin(self.frames["source_id"], as_ids(source_ids))
        columns = [column.copy() for column in self.columns]
        for column in columns:
            column[is_removed] = np.zeros((), column.dtype)
        return type(self)(*columns)

    def without_motion(self, source_ids: Sequence[str]) -> Self:
        """Return a copy in which those sources' frames are not marked as moving."""
        frames = self.frames.copy()
        frames["moving"] &= ~np.isin(frames["source_id"], as_ids(source_ids))
        return type(self)(frames, self.vectors, self.arrays)

    def put(self, outbox: Outbox, place: str, span: tuple[int, int] | None, recipe: str = "") -> File:
        """Write the block as an Arrow file in the store's folder `place`. `span` is its range of shard serials."""
        counts = {"rows": len(self.frames), "frames": int(self.is_live.sum())}
        return outbox.put(place, "arrow", self._encoded(), recipe=recipe, span=span, counts=counts)

    def _encoded(self) -> bytes:
        """Return an Arrow file of one batch. Each frame is its record's raw bytes, and each matrix row is a list."""
        frames, *matrices = self.columns
        columns = [pa.Array.from_buffers(pa.binary(frames.itemsize), len(frames), [None, pa.py_buffer(frames)])]
        columns += [pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]) for matrix in matrices]
        batch = pa.record_batch(columns, ["frame", "vector", "array"][: len(columns)])
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return sink.getvalue().to_pybytes()

    @property
    def columns(self) -> list[np.ndarray]:
        if self.arrays is None:
            return [self.frames, self.vectors]
        return [self.frames, self.vectors, self.arrays]


def is_small(file: File) -> bool:
    """Tell whether a block is small enough to be read whole for a search."""
    return file.size < _SMALL_BYTES


def is_converted(file: File) -> bool:
    """Tell whether a block is of an older format of store, and so can only be read whole."""
    return isinstance(file, ConvertedBlock)


def read_frame_columns(folder: Folder, shard: Shard) -> pa.Table:
    """Read the columns of a shard that `frames_in` needs, along with `frame_id` and `blank`."""
    columns = ["frame_id", "time", "shot_start", "shot_end", "moving", "blank"]
    table = tables.read_columns(folder, shard.file, columns)
    return table.append_column("source_id", tables.source_ids(table))


def frames_in(table: pa.Table | Mapping[str, pa.Array]) -> np.ndarray:
    """Convert a table's columns to (n,) `FRAME`s."""
    frames = np.zeros(len(table["time"]), FRAME)
    for name in FRAME.names or ():
        frames[name] = table[name].to_numpy(zero_copy_only=False)
    return frames


def _representatives(frames: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
    """Return the chosen ones of (n,) `FRAME`s as `REPRESENTATIVE`s.

    Each frame is assigned to the nearest chosen frame of its shot, whose `first` and `last` times then include it.
    """
    chosen_rows = np.flatnonzero(is_chosen)
    shots = shot_keys(frames["source_id"], frames["shot_start"])
    rows = np.arange(len(frames))

    following = np.searchsorted(chosen_rows, rows)
    # The next three are (2, n), for the chosen frames before and after each frame.
    neighbours = np.stack([following - 1, following]).clip(0, len(chosen_rows) - 1)  # positions in `chosen_rows`
    neighbour_rows = chosen_rows[neighbours]
    gaps = np.where(shots[neighbour_rows] == shots, np.abs(neighbour_rows - rows), len(rows))  # huge across shots
    assigned = neighbours[gaps.argmin(axis=0), rows]  # (n,), ascending

    # Each representative's frames are therefore one run, whose ends a binary search finds.
    positions = np.arange(len(chosen_rows))
    representatives = np.zeros(len(chosen_rows), REPRESENTATIVE)
    representatives[list(FRAME.names or ())] = frames[chosen_rows]
    representatives["first"] = frames["time"][np.searchsorted(assigned, positions)]
    representatives["last"] = frames["time"][np.searchsorted(assigned, positions, "right") - 1]
    return representatives


def shot_keys(source_ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Pack (n,) source ids and shot starts into (n,) byte strings, which are equal for the frames of one shot."""
    keys = np.zeros(len(starts), [("source_id", "S32"), ("start", "f8")])
    keys["source_id"] = source_ids
    keys["start"] = np.nan_to_num(starts)  # a still has NaN
    return keys.view("S40")


def as_ids(source_ids: Iterable[str]) -> np.ndarray:
    """Return source ids as a sorted array of byte strings, to compare with a block's `source_id`."""
    return np.array(sorted(source_ids), FRAME["source_id"])
