"""The Parquet tables of frames and features, and the arrays inside their cells."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flobject_scale.errors import MissingError
from flobject_scale.store.folder import File, Folder

ROW_GROUP = 64

# Columns that are read together are neighbours, so that one request fetches them.
FRAMES = pa.schema(
    [
        ("frame_id", pa.string()),
        ("source", pa.string()),
        ("time", pa.float64()),
        ("shot_start", pa.float64()),
        ("shot_end", pa.float64()),
        ("content_hash", pa.int64()),
        ("blank", pa.bool_()),
        ("moving", pa.bool_()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("crop", pa.list_(pa.float32())),
        ("gap", pa.float64()),
        ("camera", pa.list_(pa.float64())),
        ("flow", pa.list_(pa.float32())),
        ("motion", pa.list_(pa.float32())),
        ("image", pa.binary()),
        ("next_image", pa.binary()),
        ("dense_flow", pa.list_(pa.float32())),
    ]
)

FEATURES = pa.schema(
    [
        ("frame_id", pa.string()),
        ("gist", pa.list_(pa.float32())),
        ("learned", pa.list_(pa.float32())),
        ("words", pa.list_(pa.uint16())),
    ]
)


def table_of(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Arrays become flat lists, in row-major order."""
    columns = {name: [row.get(name) for row in rows] for name in schema.names}
    flat = {name: [v.ravel() if isinstance(v, np.ndarray) else v for v in values] for name, values in columns.items()}
    return pa.table(flat, schema)


def encoded(table: pa.Table, row_group: int | None = ROW_GROUP) -> bytes:
    """The finished file. Only that is ever uploaded: a writer that fails midway still closes a valid Parquet file."""
    sink = io.BytesIO()
    names = table.schema.names
    pq.write_table(
        table,
        sink,
        row_group_size=row_group,
        compression="zstd",
        use_dictionary=[name for name in names if pa.types.is_string(table.schema.field(name).type)],
        use_byte_stream_split=[
            f"{name}.list.element" for name in ("flow", "motion", "dense_flow", "gist", "learned") if name in names
        ],
        write_statistics=[name for name in ("frame_id", "source", "time") if name in names],
        write_page_checksum=True,
    )
    return sink.getvalue()


def read(folder: Folder, file: File) -> pa.Table:
    """The whole table, checked against the log."""
    return pq.ParquetFile(pa.BufferReader(folder.fetch(file))).read(use_threads=False)


def read_rows(
    folder: Folder, file: File, columns: Sequence[str], rows: Sequence[int] | np.ndarray | None = None
) -> Iterator[pa.Table]:
    """Some columns, a row group at a time. With ascending `rows`, only those, and only their groups are fetched."""
    wanted = None if rows is None else np.asarray(rows)
    with _opened(folder, file) as parquet:
        for group in range(parquet.num_row_groups) if wanted is None else np.unique(wanted // ROW_GROUP):
            table = parquet.read_row_group(group, columns, use_threads=False)
            yield table if wanted is None else table.take(wanted[wanted // ROW_GROUP == group] % ROW_GROUP)


def read_group(folder: Folder, file: File, group: int, columns: Sequence[str]) -> pa.Table:
    with _opened(folder, file) as parquet:
        return parquet.read_row_group(group, list(columns), use_threads=False)


def footer(folder: Folder, file: File) -> dict[bytes, bytes]:
    with _opened(folder, file) as parquet:
        return parquet.schema_arrow.metadata


@contextmanager
def _opened(folder: Folder, file: File) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(folder.open(file), page_checksum_verification=True, pre_buffer=True)
    except MissingError:
        raise folder.damage(file, "missing") from None
    except (pa.ArrowException, OSError):
        raise folder.damage(file, "damaged") from None


def read_columns(folder: Folder, file: File, columns: Sequence[str]) -> pa.Table:
    return pa.concat_tables(read_rows(folder, file, columns))


def arrays_in(column: pa.ChunkedArray) -> list[np.ndarray]:
    """Each row's list, as a flat array."""
    return [cell.values.to_numpy() for cell in column]


def packed(arrays: Mapping[str, Any]) -> bytes:
    sink = io.BytesIO()
    np.savez(sink, allow_pickle=False, **arrays)
    return sink.getvalue()


def unpacked(data: bytes) -> Mapping[str, np.ndarray]:
    return np.load(io.BytesIO(data), allow_pickle=False)
