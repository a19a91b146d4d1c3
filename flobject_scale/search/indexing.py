"""The indexes. New frames are appended as new shards, and a shard that is out of date is rebuilt."""

import tempfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from flobject_scale.cluster.work import Work, batched_by, timed
from flobject_scale.encoders.spaces import Space, current_space
from flobject_scale.files.room import writing_in
from flobject_scale.names import SEARCH_KINDS
from flobject_scale.search.build import FLAT_ROWS, build, shard_rows, type_for
from flobject_scale.search.index_rows import FRAME_COLUMNS
from flobject_scale.search.shard import ShardFiles, put_shard
from flobject_scale.settings import Index
from flobject_scale.store import tables
from flobject_scale.store.folder import File, Outbox

_MOST_SMALL_SHARDS = 8  # small shards are held in memory, so they must not pile up


class _Build(NamedTuple):
    outbox: Outbox
    space: Space
    kind: str
    settings: Index
    shards: list[tuple[File, File]]  # frames, and their features


def refresh_indexes(work: Work, *, merge: bool = False) -> None:
    """Those that the store already has."""
    for by in SEARCH_KINDS:
        if work.state.of_kind(f"index/{by}"):
            build_index(work, by, merge=merge)


@timed("index")
def build_index(work: Work, by: str, *, merge: bool = False) -> None:
    """With `merge`, shards that are less than half full are joined."""
    space, kind = current_space(work.folder, work.state, by), _type(work)
    stale = [shard for shard in ShardFiles.all_in(work.state, by) if _is_stale(work, shard, space)]
    limit, most = (shard_rows(kind) // 2, 1) if merge else (FLAT_ROWS, _MOST_SMALL_SHARDS)
    small = [shard for shard in ShardFiles.all_in(work.state, by) if shard.rows.counts["frames"] < limit]
    if space and len(small) > most:
        stale += small
    if not stale:
        _add_lacking(work, by, space)
        return
    with work.writer.transaction():  # so that no search finds the gap between old shards and new
        work.commit(drop={file for shard in stale for file in shard.both})
        _add_lacking(work, by, space)


def _type(work: Work) -> str:
    return type_for(work.state.total("frames", "usable"), work.settings.index)


def _is_stale(work: Work, shard: ShardFiles, space: Space | None) -> bool:
    if not work.state.files.keys() >= {*shard.rows.inputs}:
        return True
    if space is None:
        return shard.rows.recipe.startswith("learned") and not work.settings.features.is_learned
    is_large = shard.rows.counts["frames"] >= FLAT_ROWS
    return shard.rows.recipe != space.recipe or (
        is_large and shard.vectors.recipe != _setup(_type(work), work.settings.index)
    )


def _setup(kind: str, settings: Index) -> str:
    return f"{kind}-{settings.recall}"


def _add_lacking(work: Work, by: str, space: Space | None) -> None:
    features, kind = work.features_by_shard(), _type(work)
    lacking = [s for s in work.state.unindexed(by) if space and s.path in features and space.can_use(features[s.path])]
    if not (space and lacking):
        return
    tasks = [
        _Build(work.writer.outbox, space, kind, work.settings.index, [(shard, features[shard.path]) for shard in batch])
        for batch in batched_by(lacking, "usable", shard_rows(kind))
    ]
    with work.progress.task(f"index by {by}", sum(shard.counts["usable"] for shard in lacking), "frames") as advance:
        for built in work.pool.map(_build, tasks):
            work.commit(built.both)
            advance(built.rows.counts["frames"])


def _build(task: _Build) -> ShardFiles:
    folder, space, parts = task.outbox.folder, task.space, []
    with writing_in(), tempfile.TemporaryFile() as scratch:  # the vectors are four times the size of their index
        for frames, features in task.shards:
            table = tables.read_columns(folder, frames, [*FRAME_COLUMNS, "blank"])
            usable, kept = np.flatnonzero(~table["blank"].to_numpy()).astype(np.int32), []
            for cells in space.stored_cells(frames, features, usable):
                scratch.write(space.vectors(cells).astype(np.float32, copy=False).tobytes())
                kept += cells if space.rescores else []
            columns = {name: table[name].take(usable) for name in FRAME_COLUMNS}
            columns |= {"shard": [frames.path] * len(usable), "row": usable}
            parts.append(pa.table(columns | ({"cell": kept} if kept else {})))
        scratch.flush()
        rows = pa.concat_tables(parts)
        vectors = np.memmap(scratch, np.float32, "r").reshape(len(rows), -1)
        built = build(vectors, space.bound, task.kind, task.settings.recall)
    recipes = space.recipe, _setup(task.kind, task.settings)
    return put_shard(task.outbox, space.by, recipes, built, rows, [frames for frames, _ in task.shards])
