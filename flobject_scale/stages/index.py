"""The scene index. New frames are appended as new shards, and a shard that has lost frames is rebuilt."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.index.shard import FRAME_COLUMNS, ShardFiles, put_shard
from flobject_scale.stages.work import Work, batched_by
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox

_SHARD_ROWS = 50_000


class _Build(NamedTuple):
    outbox: Outbox
    shards: list[tuple[File, File]]  # frames, and their features


def build_index(work: Work) -> None:
    state, features = work.state, work.features_by_shard()
    stale = [shard for shard in ShardFiles.all_in(state, "gist") if not state.files.keys() >= {*shard.rows.inputs}]
    if stale:
        with work.writer.transaction():  # so that no search finds the gap between old shards and new
            work.commit(drop=[file for shard in stale for file in (shard.rows, shard.vectors)])
            build_index(work)
        return
    lacking = [shard for shard in state.unindexed("gist") if shard.path in features]
    if not lacking:
        return
    batches = batched_by(lacking, "usable", _SHARD_ROWS)
    tasks = [_Build(work.writer.outbox, [(shard, features[shard.path]) for shard in batch]) for batch in batches]
    with work.progress.task("index", sum(shard.counts["usable"] for shard in lacking), "frames") as advance:
        for built in work.pool.map(_build, tasks):
            work.commit([built.rows, built.vectors])
            advance(built.rows.counts["frames"])


def _build(task: _Build) -> ShardFiles:
    from flobject_scale.vision.gist import scene_vectors

    vectors, rows = [], []
    for frames, features in task.shards:
        table = tables.read_columns(task.outbox.folder, frames, [*FRAME_COLUMNS, "blank"])
        usable = np.flatnonzero(~table["blank"].to_numpy())
        gists = tables.arrays_in(tables.read(task.outbox.folder, features)["gist"])
        vectors.append(scene_vectors(np.stack(gists)[usable]))
        table = table.select(FRAME_COLUMNS).replace_schema_metadata().take(usable)
        rows.append(table.append_column("shard", [[frames.path] * len(usable)]).append_column("row", [usable]))
    covers = [frames for frames, _ in task.shards]
    return put_shard(task.outbox, "gist", np.concatenate(vectors), pa.concat_tables(rows), covers)
