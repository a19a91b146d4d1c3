"""Reading and writing Parquet, and the schema of the frames table."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flobject_scale.errors import MissingError
from flobject_scale.files.storage import S3_SCHEME
from flobject_scale.store.folder import Blob, Folder
from flobject_scale.store.parquet import ParquetReader, RangeParquetReader

ROW_GROUP = 64
_BOUNDS = ("start", "end", "clean_start", "clean_end")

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
        ("gap", pa.float64()),
        ("camera", pa.list_(pa.float64())),
        ("flow", pa.list_(pa.float32())),
        ("motion", pa.list_(pa.float32())),
        ("image", pa.binary()),
        ("next_image", pa.binary()),
        ("dense_flow", pa.list_(pa.float32())),
    ]
)

_CACHED_GROUPS = 64  # about 100 MB, or 4,000 pictures: labelled images are asked for again and again
ID_LENGTH = 32  # of a source's id, with which its frames' ids begin


def table_of(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Arrays become flat lists, in row-major order."""
    columns = {name: [row.get(name) for row in rows] for name in schema.names}
    flat = {name: [v.ravel() if isinstance(v, np.ndarray) else v for v in values] for name, values in columns.items()}
    return pa.table(flat, schema)


def encoded(table: pa.Table, order: pa.Array | None = None, row_group: int | None = ROW_GROUP) -> bytes:
    """Return the finished file. Only that is ever uploaded: a writer that fails midway still closes a valid one."""
    sink, names = io.BytesIO(), table.schema.names
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=[field.name for field in table.schema if pa.types.is_string(field.type)],
        use_byte_stream_split=[
            f"{field.name}.list.element" for field in table.schema if field.type == pa.list_(pa.float32())
        ],
        write_statistics=[name for name in ("frame_id", "source", "time") if name in names],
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
    """Return the whole table, checked against the log."""
    return ParquetReader.of(folder.fetch(file)).read(columns).replace_schema_metadata()


def source_ids(table: pa.Table) -> pa.ChunkedArray:
    return pc.utf8_slice_codeunits(table["frame_id"], 0, ID_LENGTH)


def shot_keys(table: pa.Table) -> list[tuple[str, float | None]]:
    """Return a key for each row that the frames of one shot share."""
    return list(zip(source_ids(table).to_pylist(), table["shot_start"].to_pylist(), strict=True))


def is_of(table: pa.Table, wanted: pa.Array) -> np.ndarray:
    """Tell for each row whether its frame is of one of the wanted source ids."""
    return pc.is_in(source_ids(table), wanted).to_numpy()


def find_frame(folder: Folder, file: Blob, frame_id: str, columns: tuple[str, ...]) -> dict[str, Any] | None:
    for group, (lowest, highest) in enumerate(_id_ranges(folder, file)):
        if lowest <= frame_id <= highest and (row := _group_ids(folder, file, group).get(frame_id)) is not None:
            return _cached_group(folder, file, group, columns).slice(row, 1).to_pylist()[0]
    return None


def frames_between(folder: Folder, file: Blob, first: str, last: str, columns: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return the rows whose ids are from one to another, with `frame_id`."""
    rows: list[dict[str, Any]] = []
    for group, (lowest, highest) in enumerate(_id_ranges(folder, file)):
        if lowest <= last and first <= highest:
            wanted = {key: row for key, row in _group_ids(folder, file, group).items() if first <= key <= last}
            found = _cached_group(folder, file, group, columns).take(pa.array(wanted.values(), pa.int32())).to_pylist()
            rows += (row | {"frame_id": key} for key, row in zip(wanted, found, strict=True))
    return rows


@lru_cache(maxsize=256)
def _id_ranges(folder: Folder, file: Blob) -> list[tuple[str, str]]:
    with _opened(folder, file) as parquet:
        columns = (parquet.metadata.row_group(group).column(0) for group in range(parquet.metadata.num_row_groups))
        return [(column.statistics.min, column.statistics.max) for column in columns]


@lru_cache(maxsize=1024)
def _group_ids(folder: Folder, file: Blob, group: int) -> dict[str, int]:
    return {key: row for row, key in enumerate(read_group(folder, file, group, ["frame_id"])[0].to_pylist())}


@lru_cache(maxsize=_CACHED_GROUPS)
def _cached_group(folder: Folder, file: Blob, group: int, columns: tuple[str, ...]) -> pa.Table:
    return read_group(folder, file, group, columns)


def read_rows(
    folder: Folder, file: Blob, columns: Sequence[str], rows: Sequence[int] | np.ndarray | None = None
) -> Iterator[pa.Table]:
    """Yield some columns, a row group at a time. With ascending `rows`, only those rows' groups are fetched."""
    wanted = None if rows is None else np.asarray(rows)
    with _opened(folder, file) as parquet:
        for group in range(parquet.metadata.num_row_groups) if wanted is None else np.unique(wanted // ROW_GROUP):
            table = parquet.read_group(int(group), columns)
            yield table if wanted is None else table.take(wanted[wanted // ROW_GROUP == group] % ROW_GROUP)


def read_group(folder: Folder, file: Blob, group: int, columns: Sequence[str]) -> pa.Table:
    with _opened(folder, file) as parquet:
        return parquet.read_group(group, columns)


def footer(folder: Folder, file: Blob) -> dict[bytes, bytes]:
    with _opened(folder, file) as parquet:
        return parquet.schema.metadata


@contextmanager
def _opened(folder: Folder, file: Blob) -> Iterator[ParquetReader]:
    try:
        if folder.uri.startswith(S3_SCHEME):
            yield RangeParquetReader(partial(folder.storage.read, f"{folder.uri}/{file.path}"), file.size)
        else:
            yield ParquetReader(folder.open(file))
    except MissingError:
        raise folder.damage(file, "missing") from None
    except (pa.ArrowException, OSError):
        raise folder.damage(file, "damaged") from None


def read_columns(folder: Folder, file: Blob, columns: Sequence[str]) -> pa.Table:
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
