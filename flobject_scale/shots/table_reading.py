"""Reading the files of the shots table by row group, so that a few sources' shots cost only their own groups."""

import threading

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from flobject_scale.store.folder import File, Folder
from flobject_scale.store.parquet import ParquetReader

# Each page of a list would otherwise read the same files again.
_CACHED_FILE_BYTES = 2**25
_CACHED_GROUP_BYTES = 2**27
_CACHED_FILES = 64  # with their source ids, which take about 1 MB for each


def groups_with(folder: Folder, file: File, source_ids: pa.Array | None, columns: tuple[str, ...]) -> list[pa.Table]:
    """Return some columns of a file's row groups that have shots of any of these sources. None means all groups."""
    if source_ids is None:
        return [_group(folder, file, number, columns) for number in range(_group_count(folder, file))]
    return [
        _group(folder, file, number, columns)
        for number, ids in enumerate(_source_ids_by_group(folder, file))
        if pc.any(pc.is_in(ids, source_ids)).as_py()
    ]


@cached(LRUCache(_CACHED_FILE_BYTES, getsizeof=len), lock=threading.Lock())
def _content(folder: Folder, file: File) -> bytes:
    return folder.fetch(file)


@cached(LRUCache(_CACHED_FILES), lock=threading.Lock())
def _group_count(folder: Folder, file: File) -> int:
    return ParquetReader.of(_content(folder, file)).metadata.num_row_groups


@cached(LRUCache(_CACHED_FILES), lock=threading.Lock())
def _source_ids_by_group(folder: Folder, file: File) -> list[pa.Array]:
    reader = ParquetReader.of(_content(folder, file))
    groups = range(reader.metadata.num_row_groups)
    return [pc.unique(reader.read_group(number, ["source_id"])["source_id"]) for number in groups]


@cached(LRUCache(_CACHED_GROUP_BYTES, getsizeof=pa.Table.get_total_buffer_size), lock=threading.Lock())
def _group(folder: Folder, file: File, number: int, columns: tuple[str, ...]) -> pa.Table:
    return ParquetReader.of(_content(folder, file)).read_group(number, list(columns)).replace_schema_metadata()
