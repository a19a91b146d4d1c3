"""Writing shards, and the one way to write them again: merged, or without some sources."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.store import tables
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import Blob, Folder, Outbox
from flobject_scale.store.log import RecipeKey

PARTNER_COLUMNS = ("gap", "camera", "flow", "motion", "next_image", "dense_flow")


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
    frames = _joined(task.outbox.folder, (shard.file for shard in task.shards))
    if task.without:
        frames = frames.filter(~tables.is_of(frames, pa.array(task.without)))
    if task.unpaired:
        frames = as_stills(frames, tables.is_of(frames, pa.array(task.unpaired)))
    return task, put_in_place_of(task.outbox, task.shards, frames)


def put_in_place_of(outbox: Outbox, shards: Sequence[Shard], frames: pa.Table) -> Shard | None:
    """Write some of the frames of neighbouring shards, with their features, as one shard. With no frames, none."""
    if not len(frames):
        return None
    merged = put_frames(outbox, frames)
    is_kept = pc.field("frame_id").isin(frames["frame_id"].combine_chunks())
    for key in shards[0].features:
        files = (shard.features[key] for shard in shards)
        table = _joined(outbox.folder, files, ["frame_id", RecipeKey.parse(key).encoder])
        merged = with_features(outbox, merged, {key: table.filter(is_kept).sort_by("frame_id")})
    return merged.numbered(shards[0].first, shards[-1].span[1])


def as_stills(frames: pa.Table, chosen: np.ndarray) -> pa.Table:
    """Return the frames with the chosen rows' second pictures, and all that came from those, taken out."""
    is_still = pa.array(chosen)
    columns = {name: pc.if_else(is_still, None, frames[name]) for name in PARTNER_COLUMNS}
    columns["moving"] = pc.and_not(frames["moving"], is_still)
    return pa.table({name: columns.get(name, frames[name]) for name in frames.column_names}, frames.schema)


def _joined(folder: Folder, files: Iterable[Blob], columns: list[str] | None = None) -> pa.Table:
    return pa.concat_tables([tables.read(folder, file, columns) for file in files], promote_options="default")
