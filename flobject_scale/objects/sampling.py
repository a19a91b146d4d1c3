"""The sample of objects and tracks from which new groups are learnt."""

import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.names import LIKELY_SCORE
from flobject_scale.stages.table_files import reading_batches
from flobject_scale.stages.work import Work
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.object_tables import OBJECTS, has_tracks

_MOST_CLUSTERED = 3000
_SPARE = 4  # times as many rows are let through at first, since some have a group or a low score
_CHECKSUMS = 2**32
_COLUMNS = ["embedding", "frame_id"]
SAMPLE = pa.schema([*map(OBJECTS.field, _COLUMNS), ("checksum", pa.uint32()), ("is_track", pa.bool_())])


def ungrouped_sample(work: Work, files: Sequence[File]) -> pa.Table:
    """Return a sample of the likely members in some files that have no group, with the columns of `SAMPLE`.

    It takes those whose embeddings have the lowest checksums, and so does not depend on the order of the files. Workers
    send only those below a bound, which is raised if they are too few.
    """
    share = _SPARE * _MOST_CLUSTERED / max(sum(file.counts["rows"] for file in files), 1)
    while True:
        parts = work.pool.map(partial(_members_below, work.folder, share * _CHECKSUMS), reading_batches(files))
        sample = pa.concat_tables([SAMPLE.empty_table(), *parts])
        if share >= 1 or len(sample) >= _MOST_CLUSTERED:
            return _lowest(sample)
        share *= 2 * _MOST_CLUSTERED / max(len(sample), 1)


def _members_below(folder: Folder, bound: float, files: list[File]) -> pa.Table:
    """Return the rows for the sample from some files, of the members whose checksums are below a bound."""
    read = partial(tables.read_columns, folder, columns=[*_COLUMNS, "score", "group"])
    parts = []
    for file, table in zip(files, folder.map_reads(read, files), strict=True):
        ungrouped = table.filter((pc.field("score") >= LIKELY_SCORE) & pc.field("group").is_null()).select(_COLUMNS)
        checksums = [zlib.crc32(vector.data) for vector in tables.arrays_in(ungrouped["embedding"])]
        columns = [*ungrouped.columns, pa.array(checksums, pa.uint32()), pa.repeat(has_tracks(file), len(ungrouped))]
        parts.append(pa.table(columns, schema=SAMPLE).filter(np.less(checksums, bound)))
    return _lowest(pa.concat_tables(parts))


def _lowest(sample: pa.Table) -> pa.Table:
    order = pc.sort_indices(sample, [("checksum", "ascending"), ("frame_id", "ascending")])
    return sample.take(order[:_MOST_CLUSTERED])
