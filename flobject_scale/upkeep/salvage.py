"""Reading what is still right in a damaged frames file.

Each page of a column has a checksum, so damage is found in one column of one row group. Among pictures and flow,
`content_hash` then tells the rows apart.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from flobject_scale.media.extraction.rows import content_hash
from flobject_scale.store.legacy.rows import never_written
from flobject_scale.store.parquet import ParquetReader
from flobject_scale.store.shards import PARTNER_COLUMNS, as_stills
from flobject_scale.store.tables import FRAMES

_MAGIC = b"PAR1"
_HASHED = ("image", "flow", "motion")
_UNREADABLE = (pa.ArrowException, OSError, UnicodeError)


def readable_frames(data: bytes, size: int) -> pa.Table:
    """Return the rows of a damaged frames file that are provably right. A row may have lost its flow.

    `size` is the file's size before the damage.
    """
    # Cut off anything that was appended, and restore the four constant bytes that end every Parquet file.
    data = data[: size - len(_MAGIC)] + _MAGIC
    return pa.concat_tables([FRAMES.empty_table(), *_readable_groups(data)])


def _readable_groups(data: bytes) -> Iterator[pa.Table]:
    """Yield the sound rows of each row group. If the footer is unreadable, there are none."""
    try:
        checked = ParquetReader.of(data)
        unchecked = ParquetReader.of(data, checks_pages=False)
    except _UNREADABLE:
        return
    for group in range(checked.metadata.num_row_groups):
        with suppress(*_UNREADABLE):
            yield _readable_rows(checked, unchecked, group)


def _readable_rows(checked: ParquetReader, unchecked: ParquetReader, group: int) -> pa.Table:
    """Return the rows of one row group that can be trusted. A pair whose flow cannot be trusted becomes a still.

    The two readers are of the same file, with and without checksums. A damaged column of pictures, flow or motion is
    read unchecked, and each row's `content_hash` then shows whether that row is right. Damage to another of a pair's
    columns makes all rows stills, and damage to any other column loses the whole group.
    """
    count = checked.metadata.row_group(group).num_rows
    columns = {}
    damaged = set()
    for field in FRAMES:
        column = _column(checked, group, field, count)
        if column is None:
            damaged.add(field.name)
            if field.name in _HASHED:  # each row's hash will tell which values are right
                column = _column(unchecked, group, field, count)
        columns[field.name] = column
    damaged -= never_written(checked.schema, FRAMES)
    damaged_essentials = damaged - {"image", *PARTNER_COLUMNS}
    if damaged_essentials or columns["image"] is None:
        return FRAMES.empty_table()

    filled = [pa.nulls(count, field.type) if columns[field.name] is None else columns[field.name] for field in FRAMES]
    table = pa.table(filled, FRAMES)
    if not damaged:
        return table
    is_proved = _matches_hash(table)
    if damaged - set(_HASHED):  # a column such as `next_image`, which the hash does not cover
        table = as_stills(table, np.ones(count, bool))
    elif damaged != {"image"}:  # flow or motion
        table = as_stills(table, ~is_proved)
    return table.filter(is_proved) if "image" in damaged else table


def _column(parquet: ParquetReader, group: int, field: pa.Field, count: int) -> pa.ChunkedArray | None:
    """Return one column of a row group, or None if it cannot be read as it was written."""
    with suppress(*_UNREADABLE):
        table = parquet.read_group(group, [field.name])
        table.validate(full=True)
        if table.schema.types == [field.type] and len(table) == count:
            return table[0]
    return None


def _matches_hash(table: pa.Table) -> np.ndarray:
    """Tell for each row whether its picture, flow and motion still give its `content_hash`."""
    matches = []
    for row in table.select(["content_hash", *_HASHED]).to_pylist():
        arrays = [np.array(row[name], np.float32) for name in ("flow", "motion") if row[name] is not None]
        matches.append(content_hash(row["image"] or b"", *arrays) == row["content_hash"])
    return np.array(matches, bool)
