"""Fewer, larger files with the same rows."""

from dataclasses import dataclass

from flobject_scale import pipeline
from flobject_scale.ingest.rewriting import merge_all_shards
from flobject_scale.search.index.building import compact_indexes
from flobject_scale.stages.table_files import merge_files
from flobject_scale.stages.work import Work, timed
from flobject_scale.store.layout import MERGED_TABLES


@dataclass(frozen=True)
class Compacted:
    files_before: int
    files_after: int


@timed("compact")
def compact(work: Work) -> Compacted:
    """Join small files and purge tombstones. Each step is a commit, so an interruption loses one at most."""
    pipeline.index(work)
    before = _file_count(work)
    work.writer.needs_garbage_collection = True
    compact_indexes(work)  # first, as shards are not joined across the edge of a block
    merge_all_shards(work)
    pipeline.update(work, "shots")  # a merged shard may span unused serials, which must be marked as complete too
    for place in MERGED_TABLES:
        merge_files(work, place=place)
    return Compacted(before, _file_count(work))


def _file_count(work: Work) -> int:
    return len(work.state.files) + work.catalogue.total("files")
