"""The shots table. A video's shots are all made with the last shard that has frames of it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from flobject_scale.settings import Settings
from flobject_scale.shots.joining import Part, parts_in, shots_from
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.stages.filling import fill
from flobject_scale.stages.table import Choice, Context, DerivedTable, Request, Result, frame_ids_at
from flobject_scale.stages.table_files import forget_sources
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, source_id_of

SHOTS = pa.schema(
    [
        *((name, pa.string()) for name in ("source_id", "source")),
        *((name, pa.float64()) for name in ("start", "end")),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("clean_start", "clean_end", "motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("frame_id", pa.string()),
        ("parts", pa.list_(pa.float64())),
    ]
)


class Shots(DerivedTable):
    stage = "shots"
    place = "shots"
    schema = SHOTS
    recipe = ""
    seconds_a_frame = 0.0003

    def choose(self, context: Context, request: Request) -> Choice:
        """Return the frames of the videos that end in the shard, all as one group."""
        frames = tables.read_columns(context.folder, request.shard.file, ["frame_id", "time"])
        is_video = frames["time"].is_valid().to_numpy()
        videos = context.catalogue.sources.get_many(pc.unique(tables.source_ids(frames.filter(is_video))).to_pylist())
        ending = [key for key, video in videos.items() if max(video.serials) < request.shard.span[1]]
        rows = np.flatnonzero(tables.is_of(frames, pa.array(ending, pa.string()))).tolist()
        return Choice([rows] if rows else [])

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        source_ids = map(source_id_of, frame_ids_at(context.folder, shard, rows))
        videos = context.catalogue.sources.get_many(source_ids)
        parts = defaultdict[str, list[Part]](list)
        for own_shard in context.catalogue.shards_of(videos.values()):
            for key, own in parts_in(context.folder, own_shard, videos).items():
                parts[key] += own
        shots = [row for key, video in sorted(videos.items()) for row in shots_from(parts[key], video)]
        return Result(pa.Table.from_pylist(shots, SHOTS))

    def supersede(self, work: Work, shard: Shard, frame_ids: Sequence[str]) -> None:
        """Drop the shots that these videos had before they were whole, or before their shard was merged."""
        if work.state.of_kind(self.place):
            videos = work.catalogue.sources.get_many(map(source_id_of, frame_ids))
            forget_sources(work, videos.values(), place=self.place)


@timed("shots")
def update_shots(work: Work) -> None:
    fill(work, Shots())


def stored_shots(catalogue: Catalogue, condition: pc.Expression, serials: Sequence[int] | None = None) -> pa.Table:
    """Return the shots that pass, of the sources in some shards or all. Those that no file has yet are worked out."""
    fresh = _not_yet_stored(catalogue)
    is_stored = ~pc.field("source_id").isin(pc.unique(fresh["source_id"]))
    files = (file for file in catalogue.state.of_kind(Shots.place) if serials is None or file.covers_any(serials))
    parts = [tables.read(catalogue.folder, file).filter(condition & is_stored) for file in files]
    return pa.concat_tables([*parts, fresh.filter(condition)])


@cached(LRUCache(1), key=lambda catalogue: (catalogue.folder, catalogue.state.length, catalogue.total("checksum")))
def _not_yet_stored(catalogue: Catalogue) -> pa.Table:
    table = Shots()
    context = Context(catalogue, Settings())
    parts = [SHOTS.empty_table()]
    for shard, _ in Covered(table.files(catalogue.state), Coverage.EVERY_FRAME).due_shards(catalogue):
        choice = table.choose(context, Request(shard, Coverage.EVERY_FRAME, None, (), ()))
        parts += [table.compute(context, shard, rows).rows for rows in choice.groups]
    return pa.concat_tables(parts)
