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
    """Copy a damaged file to `damaged/`, with a list of the sources whose pictures it may hold."""
    copy = f"{_PLACE}/{path.replace('/', '-')}"
    _write_ids(folder, copy, source_ids)
    folder.write(copy, folder.read(path))


def scrub(work: Work, removed: Sequence[Source]) -> None:
    """Take removed sources' pictures out of the copies in `damaged/`.

    A copy that may show one is cut down to the readable rows of the sources that stay, or deleted if it has none.
    """
    folder = work.folder
    copies = [path for path in folder.paths(_PLACE, hidden=True) if not path.endswith(_IDS)]
    for copy in copies:
        if not _may_show_removed(work.catalogue, copy, removed):
            continue
        groups = [group for group in _kept_rows(work.catalogue, folder.read(copy)) if len(group)]
        if groups:
            table = pa.concat_tables(groups)
            folder.write(copy, tables.encoded(table))
            _write_ids(folder, copy, set(_source_ids(table).to_pylist()))
        else:
            work.progress.note(f"{copy} may have shown what was removed, and none of it was readable, so it is deleted")
            folder.delete(copy)
            folder.delete(copy + _IDS)


def _write_ids(folder: Folder, copy: str, source_ids: Set[str]) -> None:
    """Write the list of a copy's source ids beside it."""
    folder.write(copy + _IDS, "\n".join(sorted(source_ids)).encode())


def _may_show_removed(catalogue: Catalogue, copy: str, removed: Sequence[Source]) -> bool:
    """Tell whether the copy of a damaged file at the path `copy` may hold a picture that has been removed.

    It goes by the list of source ids beside the copy. `removed` are the sources that this command has just removed.
    """
    has_removed_images = any(source.kind == "image" for source in removed)
    ids = set()
    with suppress(MissingError):
        ids = set(catalogue.folder.read(copy + _IDS).decode().split())
    if not ids:  # with no list, assume the worst. A file of labels can only be about images
        return has_removed_images if "labels" in copy else bool(removed)
    stored = catalogue.sources.get_many(ids)
    if stored.keys() != ids:
        return True
    # A removed image may be the second picture of a pair that stays.
    return has_removed_images and any(source.kind == "image" for source in stored.values())


def _kept_rows(catalogue: Catalogue, data: bytes) -> Iterator[pa.Table]:
    """Yield each readable row group of a damaged Parquet file, with only the rows of sources that the store has."""
    with suppress(pa.ArrowException, OSError):
        parquet = ParquetReader.of(data)
        # A pair's second picture may be an image that was removed, so none is kept.
        columns = [name for name in parquet.schema.names if name != "next_image"]
        for number in range(parquet.metadata.num_row_groups):
            with suppress(pa.ArrowException, OSError, KeyError):
                group = parquet.read_group(number, columns).replace_schema_metadata()
                ids = _source_ids(group)
                stored_ids = pa.array(list(catalogue.current_names(ids.to_pylist())), pa.string())
                yield group.filter(pc.is_in(ids, stored_ids))


def _source_ids(table: pa.Table) -> pa.ChunkedArray:
    """Return the source id of each row, in a table of frames or of labels."""
    return tables.source_ids(table) if "frame_id" in table.column_names else table["source_id"]
