"""Copies of damaged files. Their videos may be gone, and then the rows that can still be read are all there is."""

from collections.abc import Iterator, Set
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flobject_scale.errors import MissingError
from flobject_scale.store import tables
from flobject_scale.store.folder import Folder

_PLACE = "damaged"
_NAMES = ".sources.txt"  # beside a copy: the files whose pictures it holds


def set_aside(folder: Folder, path: str, sources: Set[str]) -> None:
    copy = f"{_PLACE}/{path.replace('/', '-')}"
    folder.write(copy + _NAMES, "\n".join(sorted(sources)).encode())
    folder.write(copy, folder.read(path))


def scrub(folder: Folder, removed: Set[str]) -> None:
    """Cut each copy that may show a removed source down to the other sources' readable rows."""
    for copy in [path for path in folder.paths(_PLACE, hidden=True) if not path.endswith(_NAMES)]:
        sources = None
        with suppress(MissingError):
            sources = set(folder.read(copy + _NAMES).decode().split("\n")) - {""}
        if sources and sources.isdisjoint(removed):
            continue
        if rows := [group for group in _other_rows(folder.read(copy), removed) if len(group)]:
            table = pa.concat_tables(rows)
            folder.write(copy, tables.encoded(table))
            folder.write(copy + _NAMES, "\n".join(sorted(set(table["source"].to_pylist()))).encode())
        else:
            folder.delete(copy)
            folder.delete(copy + _NAMES)


def _other_rows(data: bytes, removed: Set[str]) -> Iterator[pa.Table]:
    with suppress(pa.ArrowException, OSError):
        parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        columns = [name for name in parquet.schema_arrow.names if name != "next_image"]  # it may be a removed one
        for number in range(parquet.num_row_groups):
            with suppress(pa.ArrowException, OSError):
                group = parquet.read_row_group(number, columns).replace_schema_metadata()
                yield group.filter(pc.invert(pc.is_in(group["source"], pa.array(list(removed)))))
