"""The indexes. New frames are appended as new shards, and a shard that is out of date is rebuilt."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.analysis.spaces import Space, current_space
from flobject_scale.index.shard import FRAME_COLUMNS, ShardFiles, put_shard
from flobject_scale.names import SEARCH_KINDS
from flobject_scale.stages.work import Work, batched_by
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox

_SHARD_ROWS = 50_000


class _Build(NamedTuple):
    outbox: Outbox
    space: Space
    shards: list[tuple[File, File]]  # frames, and their features


def refresh_indexes(work: Work) -> None:
    """Those that the store already has."""
    for by in SEARCH_KINDS:
        if work.state.of_kind(f"index/{by}"):
            build_index(work, by)


def build_index(work: Work, by: str) -> None:
    state, space, features = work.state, current_space(work.folder, work.state, by), work.features_by_shard()
    stale = [
        shard
        for shard in ShardFiles.all_in(state, by)
        if not state.files.keys() >= {*shard.rows.inputs}
        or (space and shard.rows.recipe != space.recipe)
        or (by == "learned" and not work.settings.features.is_learned)
    ]
    if stale:
        with work.writer.transaction():  # so that no search finds the gap between old shards and new
            work.commit(drop=[file for shard in stale for file in (shard.rows, shard.vectors)])
            build_index(work, by)
        return
    if space is None:
        return
    lacking = [shard for shard in state.unindexed(by) if shard.path in features and space.can_use(features[shard.path])]
    if not lacking:
        return
    batches = batched_by(lacking, "usable", _SHARD_ROWS)
    tasks = [_Build(work.writer.outbox, space, [(shard, features[shard.path]) for shard in batch]) for batch in batches]
    with work.progress.task(f"index by {by}", sum(shard.counts["usable"] for shard in lacking), "frames") as advance:
        for built in work.pool.map(_build, tasks):
            work.commit([built.rows, built.vectors])
            advance(built.rows.counts["frames"])


def _build(task: _Build) -> ShardFiles:
    folder, space = task.outbox.folder, task.space
    vectors, rows = [], []
    for frames, features in task.shards:
        table = tables.read_columns(folder, frames, [*FRAME_COLUMNS, "blank", "moving"])
        usable, kept = np.flatnonzero(~table["blank"].to_numpy()), []
        for cells in space.stored_cells(frames, features, usable):
            vectors.append(space.vectors(cells))
            kept += cells if space.rescores else []
        columns = {name: table[name].take(usable) for name in FRAME_COLUMNS}
        columns |= {
            "moving": table["moving"].take(usable),
            "shard": [frames.path] * len(usable),
            "row": usable,
        }
        rows.append(pa.table(columns | ({"cell": kept} if kept else {})))
    covers = [frames for frames, _ in task.shards]
    return put_shard(
        task.outbox, space.by, space.recipe, np.concatenate(vectors), space.bound, pa.concat_tables(rows), covers
    )
