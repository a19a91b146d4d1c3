"""Writing shards, and the one way to write them again: merged, or without some sources."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Blob, Outbox

_OF_THE_PARTNER = ("camera", "flow", "motion", "next_image", "dense_flow")


class Rewrite(NamedTuple):
    outbox: Outbox
    shards: Sequence[Shard]  # neighbours, with the same encoders
    without: Sequence[str] = ()  # source ids, like the next
    unpaired: Sequence[str] = ()  # whose second pictures go


def put_frames(outbox: Outbox, frames: pa.Table) -> Shard:
    """Write a frames file, sorted so that its footer tells where a frame is. The shard has yet to be numbered."""
    file = outbox.put("frames", "parquet", tables.encoded(frames, pc.sort_indices(frames["frame_id"])))
    return Shard(
        last="",
        first=0,
        file=Blob.of(file),
        memory=frames.nbytes,
        frames=len(frames),
        pairs=len(frames) - frames["flow"].null_count,
        usable=len(frames) - pc.sum(frames["blank"]).as_py(),
        moving=pc.sum(frames["moving"]).as_py(),
    )


def with_features(outbox: Outbox, shard: Shard, features: Mapping[str, pa.Table]) -> Shard:
    """Write encoders' tables, by their recipes' keys, and return the shard that lists them."""
    files = {key: Blob.of(outbox.put(f"features/{key}", "parquet", tables.encoded(t))) for key, t in features.items()}
    return shard.model_copy(update={"features": shard.features | files})


def rewrite(task: Rewrite) -> tuple[Rewrite, Shard | None]:
    """Return the task, and the shard that replaces its shards if any frame is left."""
    without = pa.array(task.without, pa.string())

    def kept(files: Iterable[Blob], columns: list[str] | None = None) -> pa.Table:
        table = pa.concat_tables(
            [tables.read(task.outbox.folder, file, columns) for file in files], promote_options="default"
        )
        return table.filter(~tables.is_of(table, without)) if task.without else table

    if not len(frames := kept(shard.file for shard in task.shards)):
        return task, None
    merged = put_frames(task.outbox, _unpaired(frames, task.unpaired) if task.unpaired else frames)
    for key in task.shards[0].features:
        table = kept((shard.features[key] for shard in task.shards), ["frame_id", key.rpartition("-")[0]])
        merged = with_features(task.outbox, merged, {key: table.sort_by("frame_id")})
    return task, merged.numbered(task.shards[0].first, task.shards[-1].span[1])


def _unpaired(frames: pa.Table, source_ids: Sequence[str]) -> pa.Table:
    is_still = pa.array(tables.is_of(frames, pa.array(source_ids)))
    columns = {name: pc.if_else(is_still, None, frames[name]) for name in _OF_THE_PARTNER}
    columns["moving"] = pc.and_not(frames["moving"], is_still)
    return pa.table({name: columns.get(name, frames[name]) for name in frames.column_names}, frames.schema)
