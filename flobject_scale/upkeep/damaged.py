"""Copies of damaged files. Their videos may be gone, and then the rows that can still be read are all there is."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import MissingError
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.folder import Folder
from flobject_scale.store.parquet import ParquetReader

_PLACE = "damaged"
_IDS = ".sources.txt"  # beside a copy: the ids of the sources whose pictures it holds


def set_aside(folder: Folder, path: str, source_ids: Set[str]) -> None:
    copy = f"{_PLACE}/{path.replace('/', '-')}"
    folder.write(copy + _IDS, "\n".join(sorted(source_ids)).encode())
    folder.write(copy, folder.read(path))


def scrub(work: Work, removed: Sequence[Source]) -> None:
    """Cut each copy that may show a source which the store no longer has down to the others' readable rows."""
    catalogue, folder = work.catalogue, work.folder
    has_images = any(source.kind == "image" for source in removed)  # which may be second in a pair
    for copy in [path for path in folder.paths(_PLACE, hidden=True) if not path.endswith(_IDS)]:
        ids = set()
        with suppress(MissingError):
            ids = set(folder.read(copy + _IDS).decode().split())
        sources = catalogue.sources.get_many(ids)
        if ids:
            may_show_one = sources.keys() != ids or any(each.kind == "image" for each in sources.values() if has_images)
        else:  # labels, or a copy with no list of ids beside it
            may_show_one = has_images if "labels" in copy else bool(removed)
        if not may_show_one:
            continue
        if groups := [group for group in _kept_rows(catalogue, folder.read(copy)) if len(group)]:
            table = pa.concat_tables(groups)
            folder.write(copy, tables.encoded(table))
            folder.write(copy + _IDS, "\n".join(sorted(set(_source_ids(table).to_pylist()))).encode())
        else:
            work.progress.note(f"{copy} may have shown what was removed, and none of it was readable, so it is deleted")
            folder.delete(copy)
            folder.delete(copy + _IDS)


def _kept_rows(catalogue: Catalogue, data: bytes) -> Iterator[pa.Table]:
    with suppress(pa.ArrowException, OSError):
        parquet = ParquetReader.of(data)
        columns = [name for name in parquet.schema.names if name != "next_image"]  # it may be a removed one
        for number in range(parquet.metadata.num_row_groups):
            with suppress(pa.ArrowException, OSError, KeyError):
                ids = _source_ids(group := parquet.read_group(number, columns).replace_schema_metadata())
                kept = pa.array(list(catalogue.current_names(ids.to_pylist())), pa.string())
                yield group.filter(pc.is_in(ids, kept))


def _source_ids(table: pa.Table) -> pa.ChunkedArray:
    return tables.source_ids(table) if "frame_id" in table.column_names else table["source_id"]
