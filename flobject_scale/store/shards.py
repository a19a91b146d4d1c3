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

PARTNER_COLUMNS = ("object_speed", "gap", "camera", "flow", "motion", "next_image", "dense_flow")


class Rewrite(NamedTuple):
    """A task that writes one shard in place of some."""

    outbox: Outbox
    shards: Sequence[Shard]  # neighbours, with the same encoders
    without: Sequence[str] = ()  # the ids of the sources whose frames are left out
    unpaired: Sequence[str] = ()  # the ids of the pairs whose second pictures are left out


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
    """Write encoders' tables, by their recipes' keys, and return a copy of the shard that lists them."""
    files = dict(shard.features)
    for key, table in features.items():
        files[key] = Blob.of(outbox.put(f"features/{key}", "parquet", tables.encoded(table)))
    return shard.model_copy(update={"features": files})


def rewrite(task: Rewrite) -> tuple[Rewrite, Shard | None]:
    """Carry out a rewrite on a worker. Returns the task with the new shard, or with None if no frame is left."""
    frames = _read_all(task.outbox.folder, (shard.file for shard in task.shards))
    if task.without:
        frames = frames.filter(~tables.is_of(frames, pa.array(task.without)))
    if task.unpaired:
        frames = as_stills(frames, tables.is_of(frames, pa.array(task.unpaired)))
    return task, put_in_place_of(task.outbox, task.shards, frames)


def put_in_place_of(outbox: Outbox, shards: Sequence[Shard], frames: pa.Table) -> Shard | None:
    """Write the shard that replaces some neighbouring shards, and takes over their serials. The caller commits it.

    `frames` are those of their rows that stay, and each encoder's output is cut down to match. Returns None if no frame
    stays.
    """
    if not len(frames):
        return None
    merged = put_frames(outbox, frames)
    is_kept = pc.field("frame_id").isin(frames["frame_id"].combine_chunks())
    for key in shards[0].features:
        files = (shard.features[key] for shard in shards)
        table = _read_all(outbox.folder, files, ["frame_id", RecipeKey.parse(key).encoder])
        merged = with_features(outbox, merged, {key: table.filter(is_kept).sort_by("frame_id")})
    return merged.numbered(shards[0].first, shards[-1].span[1])


def as_stills(frames: pa.Table, chosen: np.ndarray) -> pa.Table:
    """Return the frames with the second picture, flow and motion cleared in the rows of a boolean mask."""
    is_still = pa.array(chosen)
    columns = {name: pc.if_else(is_still, None, frames[name]) for name in PARTNER_COLUMNS}
    columns["moving"] = pc.and_not(frames["moving"], is_still)
    return pa.table({name: columns.get(name, frames[name]) for name in frames.column_names}, frames.schema)


def _read_all(folder: Folder, files: Iterable[Blob], columns: list[str] | None = None) -> pa.Table:
    """Read Parquet files into one table. A column that only some of them have is null for the others."""
    return pa.concat_tables([tables.read(folder, file, columns) for file in files], promote_options="default")
