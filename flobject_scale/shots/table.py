"""The shots table. A video's shots are all made with the last shard that has frames of it."""

import shlex
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from flobject_scale import quality
from flobject_scale.progress import Progress
from flobject_scale.shots.joining import ShotPart, parts_in, shots_from
from flobject_scale.shots.looks import LOOK
from flobject_scale.shots.table_reading import groups_with
from flobject_scale.stages.coverage import Coverage, Covered
from flobject_scale.stages.filling import fill
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, Row, ShardRequest, frame_ids_at
from flobject_scale.stages.work import Work, timed
from flobject_scale.store import tables
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Shard, Source, serials_of, source_id_of
from flobject_scale.store.folder import File, Folder
from flobject_scale.store.log import State

SHOTS = pa.schema(
    [
        *((name, pa.string()) for name in ("source_id", "source")),
        *((name, pa.float64()) for name in ("start", "end")),
        ("begins", pa.string()),
        *((name, pa.float64()) for name in ("clean_start", "clean_end", "motion", "camera_motion", "object_motion")),
        ("flags", pa.list_(pa.string())),
        ("frame_id", pa.string()),
        ("parts", pa.list_(pa.float64())),
        ("events", tables.MOVEMENTS),
        *((name, pa.float64()) for name in quality.COLUMN_NAMES),
        *((name, pa.float64()) for name in ("first_frame", "last_frame")),  # the times of stored frames
        ("crop", pa.list_(pa.float32())),
        ("looks", pa.list_(LOOK)),
    ]
)

_MOST_LOOKED_UP = 20_000  # sources; for more, it costs less to read every file
_CACHED_LOOKS = 200_000  # of shots that no file has yet


def _size_in_cache(shots: list[Row]) -> int:
    return 1 + sum(len(shot["looks"]) for shot in shots)


# A `Source` has its receipts, so a video that gains or loses frames has another key.
_recent_shots = LRUCache[tuple[Folder, Source], list[Row]](_CACHED_LOOKS, getsizeof=_size_in_cache)
_recent_lock = threading.Lock()


class ShotsTable(DerivedTable):
    """The derived table of whole shots."""

    stage = "shots"
    place = "shots"
    schema = SHOTS
    recipe = "6"
    seconds_a_frame = 0.003
    is_by_source = True

    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return the frames of the videos that end in the shard, all as one group."""
        frames = tables.read_columns(context.folder, request.shard.file, ["frame_id", "time"])
        is_video = frames["time"].is_valid().to_numpy()
        videos = context.catalogue.sources.get_many(pc.unique(tables.source_ids(frames.filter(is_video))).to_pylist())
        ending = [source_id for source_id, video in videos.items() if max(video.serials) < request.shard.span[1]]
        rows = np.flatnonzero(tables.is_of(frames, pa.array(ending, pa.string()))).tolist()
        seconds = self.seconds_a_frame * sum(videos[source_id].frames for source_id in ending)
        return Choice([rows] if rows else [], core_seconds=seconds)

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Return all shots of the videos that those rows are of, from their frames in this and earlier shards."""
        source_ids = map(source_id_of, frame_ids_at(context.folder, shard, rows))
        videos = context.catalogue.sources.get_many(source_ids)
        by_video = _work_out_shots(context.catalogue, videos)
        shots = pa.Table.from_pylist([row for key in sorted(videos) for row in by_video[key]], SHOTS)
        return Result(shots, serials=serials_of(videos.values()))

    def replaceable(self, state: State) -> list[File]:
        """Return all files, since a video may have shots from before it was whole, or before its shard was merged."""
        return self.files(state)


@timed("shots")
def update_shots(work: Work) -> None:
    """Bring the shots table up to date."""
    fill(work, ShotsTable())


def stored_shots(
    catalogue: Catalogue,
    condition: pc.Expression | None = None,
    source_ids: Collection[str] | None = None,
    *,
    with_looks: bool = False,
) -> pa.Table:
    """Return the shots that meet the `condition`, of some sources or, with None, of all.

    Shots are read from the table's files. Those of a video that it does not cover yet, or only as an older release
    wrote it, are worked out from its stored frames.
    With `source_ids`, only the files and frames of those sources are touched. The column `looks` is large, and is left
    out unless it is asked for.
    """
    table = ShotsTable()
    files = [file for file in table.files(catalogue.state) if table.is_current(file)]
    covered = Covered(files, Coverage.EVERY_FRAME)
    if condition is None:
        condition = pc.scalar(True)
    if source_ids is not None:
        condition &= _is_of(source_ids)
    # Find the sources that may lack shots: those in the shards that the table does not cover, or the few asked for.
    if source_ids is None or len(source_ids) > _MOST_LOOKED_UP:
        sources = sources_in(catalogue, (shard for shard, _ in covered.due_shards(catalogue)))
    else:
        sources = list(catalogue.sources.get_many(source_ids).values())
        serials = serials_of(sources)
        files = [file for file in files if file.covers_any(serials)]

    unstored = [source for source in sources if _lacks_shots(source, covered)]
    if unstored and has_outdated_shots(catalogue):
        _warn_once(catalogue.folder.uri)
    # A file may have shots from when such a video was only partly extracted. Those rows are left out.
    is_current = ~_is_of([video.source_id for video in unstored])
    wanted = None if source_ids is None else pa.array(source_ids, pa.string())
    columns = tuple(name for name in SHOTS.names if with_looks or name != "looks")
    groups_by_file = (groups_with(catalogue.folder, file, wanted, columns) for file in files)
    from_files = [pa.concat_tables(groups).filter(condition & is_current) for groups in groups_by_file if groups]
    return pa.concat_tables([*from_files, _unstored_shots(catalogue, unstored).select(columns).filter(condition)])


def has_outdated_shots(catalogue: Catalogue) -> bool:
    """Tell whether some of the table's files are from an older release, so that queries cannot use them."""
    table = ShotsTable()
    return not all(map(table.is_current, table.files(catalogue.state)))


@cache
def _warn_once(store_uri: str) -> None:
    remedy = f"run `flobject index --store {shlex.quote(store_uri)}` once"
    Progress().note(f"warning: this store's shots are from an earlier release, which makes queries slow; {remedy}")


def durations_of(shots: pa.Table) -> pa.ChunkedArray:
    """Return each shot's length in seconds, rounded so that a bound such as 2.0 compares as written."""
    return pc.round(pc.subtract(shots["end"], shots["start"]), 4)


def parts_of(shots: pa.Table) -> pa.Table:
    """Return a row for each part of the shots: its `source_id`, its `shot_start`, and its shot's `row` in `shots`.

    Frames carry the first two, so this table leads from a frame to its shot.
    """
    parts = shots["parts"].combine_chunks()
    rows = pc.list_parent_indices(parts)
    return pa.table({"source_id": shots["source_id"].take(rows), "shot_start": parts.flatten(), "row": rows})


def _is_of(source_ids: Collection[str]) -> pc.Expression:
    """Return the condition that a row's `source_id` is one of these."""
    return pc.field("source_id").isin(pa.array(source_ids, pa.string()))


def sources_in(catalogue: Catalogue, shards: Iterable[Shard]) -> list[Source]:
    """Return the sources that have frames in the shards."""
    source_ids = set[str]()
    for ids in catalogue.folder.map_reads(partial(_source_ids_in, catalogue.folder), shards):
        source_ids.update(ids)
    return list(catalogue.sources.get_many(source_ids).values())


def _source_ids_in(folder: Folder, shard: Shard) -> list[str]:
    return pc.unique(tables.source_ids(tables.read_columns(folder, shard.file, ["frame_id"]))).to_pylist()


def _lacks_shots(source: Source, covered: Covered) -> bool:
    """Tell whether a source is a video whose shots no file has, as the table does not cover its last shard."""
    if source.kind != "video" or not source.serials:
        return False
    last = max(source.serials)
    return (last, last + 1) not in covered


def _unstored_shots(catalogue: Catalogue, videos: Sequence[Source]) -> pa.Table:
    """Return the shots of videos that no file has. They are cached, so that a server beside a run decodes each once."""
    with _recent_lock:
        rows_by_id = {video.source_id: _recent_shots.get((catalogue.folder, video)) for video in videos}
    uncached = {video.source_id: video for video in videos if rows_by_id[video.source_id] is None}
    computed = _work_out_shots(catalogue, uncached)
    with _recent_lock:
        for source_id, rows in computed.items():
            if _size_in_cache(rows) <= _CACHED_LOOKS:
                _recent_shots[catalogue.folder, uncached[source_id]] = rows
    rows_by_id |= computed
    return pa.Table.from_pylist([row for rows in rows_by_id.values() for row in rows or ()], SHOTS)


def _work_out_shots(catalogue: Catalogue, videos: Mapping[str, Source]) -> dict[str, list[Row]]:
    """Return each video's rows of the table, by source id. It decodes all of their stored frames."""
    parts = defaultdict[str, list[ShotPart]](list)
    folder = catalogue.folder
    shards = catalogue.shards_of(videos.values())
    for by_video in folder.map_reads(lambda shard: parts_in(folder, shard, videos), shards):
        for source_id, shard_parts in by_video.items():
            parts[source_id] += shard_parts
    return {source_id: list(shots_from(parts[source_id], video)) for source_id, video in videos.items()}
