"""Reading and writing Parquet, and the schema of the frames table."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flobject_scale.errors import MissingError
from flobject_scale.files.storage import is_in_bucket
from flobject_scale.store.caching import once_for_all_threads
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.parquet import ParquetReader, RangeParquetReader

ROW_GROUP = 64
_BOUNDS = ("start", "end", "clean_start", "clean_end")

_CORNERS = [(name, pa.int32()) for name in ("left", "top", "right", "bottom")]
MOVEMENTS = pa.list_(pa.struct([("start", pa.float64()), ("end", pa.float64()), *_CORNERS]))

# Columns that are read together are neighbours, so that one request fetches them.
FRAMES = pa.schema(
    [
        ("frame_id", pa.string()),
        ("source", pa.string()),
        ("time", pa.float64()),
        ("shot_start", pa.float64()),
        ("shot_end", pa.float64()),
        ("shot", pa.struct([("begins", pa.string()), *((name, pa.float64()) for name in _BOUNDS)])),
        ("content_hash", pa.int64()),
        ("blank", pa.bool_()),
        ("moving", pa.bool_()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("crop", pa.list_(pa.float32())),
        ("movements", MOVEMENTS),
        ("object_speed", pa.float32()),
        ("gap", pa.float64()),
        ("camera", pa.list_(pa.float64())),
        ("flow", pa.list_(pa.float32())),
        ("motion", pa.list_(pa.float32())),
        ("image", pa.binary()),
        ("camera_path", pa.list_(pa.float32())),
        ("next_image", pa.binary()),
        ("dense_flow", pa.list_(pa.float32())),
    ]
)

_CACHED_GROUPS = 64  # about 100 MB, or 4,000 pictures: labelled images are asked for again and again
_LIGHT_COLUMNS = ("frame_id", "time", "shot_start", "shot_end", "blank", "moving", "width", "height")
_TAIL_BYTES = 2**18  # enough for the footer of a full frames file
ID_LENGTH = 32  # of a source's id, with which its frames' ids begin


def table_of(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Build a table from rows. A missing field is null, and a NumPy array becomes a flat list in row-major order."""
    columns = {}
    for name in schema.names:
        values = (row.get(name) for row in rows)
        columns[name] = [value.ravel() if isinstance(value, np.ndarray) else value for value in values]
    return pa.table(columns, schema)


def encoded(table: pa.Table, order: pa.Array | None = None, row_group: int | None = ROW_GROUP) -> bytes:
    """Return a table as the bytes of a Parquet file. With `order`, the rows at those indices are written.

    It is built in memory, because a Parquet writer that fails midway still closes a valid file.
    """
    sink = io.BytesIO()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=[field.name for field in table.schema if pa.types.is_string(field.type)],
        use_byte_stream_split=[
            f"{field.name}.list.element" for field in table.schema if field.type == pa.list_(pa.float32())
        ],
        write_statistics=[name for name in ("frame_id", "source", "time") if name in table.schema.names],
        write_page_checksum=True,
    ) as writer:
        if order is None:
            writer.write_table(table, row_group)
        else:  # a group at a time, to spare a copy of the whole
            batch = table.combine_chunks()
            for start in range(0, len(table), ROW_GROUP):
                writer.write_table(batch.take(order[start : start + ROW_GROUP]))
    return sink.getvalue()


def read(folder: Folder, file: Blob, columns: list[str] | None = None) -> pa.Table:
    """Read a whole Parquet file, after checking its size and digest against the log."""
    return ParquetReader.of(folder.fetch(file)).read(columns).replace_schema_metadata()


def source_ids(table: pa.Table) -> pa.ChunkedArray:
    """Return the source id of each row, which is how its `frame_id` begins."""
    return pc.utf8_slice_codeunits(table["frame_id"], 0, ID_LENGTH)


def shot_keys(table: pa.Table) -> list[tuple[str, float | None]]:
    """Return a key for each row that the frames of one shot share."""
    return list(zip(source_ids(table).to_pylist(), table["shot_start"].to_pylist(), strict=True))


def is_of(table: pa.Table, wanted: pa.Array) -> np.ndarray:
    """Tell for each row whether its frame is of one of the wanted source ids."""
    return pc.is_in(source_ids(table), wanted).to_numpy()


def find_frame(folder: Folder, file: Blob, frame_id: str, columns: tuple[str, ...]) -> dict[str, Any] | None:
    """Return some columns of one frame's row in a frames file, or None if the file does not have it."""
    rows = frames_between(folder, file, frame_id, frame_id, columns)
    return {name: rows[0][name] for name in columns if name in rows[0]} if rows else None


def frames_between(folder: Folder, file: Blob, first: str, last: str, columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return `frame_id` and some columns of the rows whose ids are from `first` to `last`, both included."""
    ranges = enumerate(_id_ranges(folder, file))
    groups = [group for group, (lowest, highest) in ranges if lowest <= last and first <= highest]
    heavy = tuple(name for name in columns if name not in _LIGHT_COLUMNS)
    if heavy and len(groups) == 1:  # its rows are almost surely wanted, so one round trip does for both parts
        [only] = groups
        reads = [partial(_light_columns, folder, file, only), partial(_cached_group, folder, file, only, heavy)]
        folder.map_reads(lambda read: read(), reads)

    def rows_in(group: int) -> list[dict[str, Any]]:
        light = _light_columns(folder, file, group)
        positions = [row for row, frame_id in enumerate(light["frame_id"]) if first <= frame_id <= last]
        names = [name for name in ("frame_id", *columns) if name in light]
        rows = [{name: light[name][position] for name in names} for position in positions]
        if heavy and rows:
            table = _cached_group(folder, file, group, heavy)
            for row, position in zip(rows, positions, strict=True):
                row.update({name: table[name][position].as_py() for name in table.column_names})
        return rows

    return [row for rows in folder.map_reads(rows_in, groups) for row in rows]


@once_for_all_threads(256)
def _id_ranges(folder: Folder, file: Blob) -> list[tuple[str, str]]:
    """Return the lowest and highest `frame_id` of each row group, from the file's footer."""
    with _opened(folder, file, keeps_footer=True) as parquet:
        columns = (parquet.metadata.row_group(group).column(0) for group in range(parquet.metadata.num_row_groups))
        return [(column.statistics.min, column.statistics.max) for column in columns]


@once_for_all_threads(1024)
def _light_columns(folder: Folder, file: Blob, group: int) -> dict[str, list[Any]]:
    """Return a row group's small columns, which come in one request and serve most lookups."""
    with _opened(folder, file, keeps_footer=True) as parquet:
        return parquet.read_group(group, _LIGHT_COLUMNS).to_pydict()


@once_for_all_threads(_CACHED_GROUPS)
def _cached_group(folder: Folder, file: Blob, group: int, columns: tuple[str, ...]) -> pa.Table:
    with _opened(folder, file, keeps_footer=True) as parquet:
        return parquet.read_group(group, columns)


@once_for_all_threads(_CACHED_GROUPS)
def _tail(folder: Folder, file: Blob) -> bytes:
    """Return the end of a file, which has its footer."""
    return folder.storage.read(f"{folder.uri}/{file.path}", max(file.size - _TAIL_BYTES, 0), file.size)


def _read_range(folder: Folder, file: Blob, keeps_footer: bool, start: int, stop: int) -> bytes:
    """Return a range of a file's bytes. With `keeps_footer`, one near the end comes from a cache."""
    tail_start = max(file.size - _TAIL_BYTES, 0)
    if keeps_footer and start >= tail_start:
        return _tail(folder, file)[start - tail_start : stop - tail_start]
    return folder.storage.read(f"{folder.uri}/{file.path}", start, stop)


def read_rows(
    folder: Folder, file: Blob, columns: Sequence[str], rows: Sequence[int] | np.ndarray | None = None
) -> Iterator[pa.Table]:
    """Yield some columns of a Parquet file, a row group at a time.

    Given ascending row numbers in `rows`, it yields only those rows, and reads only the groups that have them.
    """
    with _opened(folder, file) as parquet:
        if rows is None:
            yield from parquet.read_groups(range(parquet.metadata.num_row_groups), columns)
        else:
            groups, positions = np.divmod(np.asarray(rows), ROW_GROUP)
            numbers = np.unique(groups).tolist()
            for group, table in zip(numbers, parquet.read_groups(numbers, columns), strict=True):
                yield table.take(positions[groups == group])


def read_group(folder: Folder, file: Blob, group: int, columns: Sequence[str]) -> pa.Table:
    """Read some columns of one row group."""
    with _opened(folder, file) as parquet:
        return parquet.read_group(group, columns)


def footer(folder: Folder, file: Blob) -> dict[bytes, bytes]:
    """Return the key-value metadata in a Parquet file's footer."""
    with _opened(folder, file) as parquet:
        return parquet.schema.metadata


@contextmanager
def _opened(folder: Folder, file: Blob, *, keeps_footer: bool = False) -> Iterator[ParquetReader]:
    """Open a Parquet file for reading parts of it. A failure in the block is reported as damage to the store."""
    try:
        if is_in_bucket(folder.uri):
            yield RangeParquetReader(partial(_read_range, folder, file, keeps_footer), file.size)
        else:
            yield ParquetReader(folder.open(file))
    except MissingError:
        raise folder.damage(file, "missing") from None
    except (pa.ArrowException, OSError):
        raise folder.damage(file, "damaged") from None


def read_columns(folder: Folder, file: Blob, columns: Sequence[str]) -> pa.Table:
    """Read some columns of every row, without fetching the rest of the file."""
    return pa.concat_tables(read_rows(folder, file, columns))


def arrays_in(column: pa.ChunkedArray) -> list[np.ndarray]:
    """Return each row of a column of lists as a flat NumPy array."""
    return [cell.values.to_numpy() for cell in column]


def packed(arrays: Mapping[str, Any]) -> bytes:
    """Return named arrays as the bytes of an .npz file."""
    sink = io.BytesIO()
    np.savez(sink, allow_pickle=False, **arrays)
    return sink.getvalue()


def unpacked(data: bytes) -> Mapping[str, np.ndarray]:
    """Return the arrays in the bytes of an .npz file, by name. Pickles are refused."""
    return np.load(io.BytesIO(data), allow_pickle=False)
