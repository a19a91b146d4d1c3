"""The derived table of tracks. A video's tracks are all made with its last shard, once its windows are done."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.objects.groups import FRESH, Centres
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, Row, ShardRequest, frame_ids_at
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, frame_id, serials_of, source_id_of
from flobject_scale.store.folder import File, versioned
from flobject_scale.store.log import State
from flobject_scale.store.track_tables import TRACKS, files_about, rows_about, tracked_ids
from flobject_scale.tracks import joining
from flobject_scale.tracks.tracklet import Path
from flobject_scale.tracks.tracklet_table import done_windows, videos_in
from flobject_scale.tracks.windows import Window, nearest_frame, unknown_events, windows_of
from flobject_scale.vision.boxes import boxes_at

_SIZES = ("source_width", "source_height")
_PATH_COLUMNS = tuple(field.name for field in fields(Path))
_JOINED_COLUMNS = ("window_id", "tracklet_id", "end", "portrait_time", *_SIZES, *_PATH_COLUMNS)
_PORTRAIT_COLUMNS = ("tracklet_id", "portrait", "portrait_mask")
_BATCH_TRACKLETS = 256  # that become Python objects at a time


class Tracks(DerivedTable):
    """The table of tracks, which are joined from the tracklets of one recipe."""

    stage = "join tracks"
    place = "tracks"
    schema = TRACKS
    seconds_a_frame = 0.001
    is_by_source = True
    is_merged_by_its_stage = True

    def __init__(self, followed_by: str, centres: Centres) -> None:
        self._followed_by = followed_by
        self._centres = centres
        self.recipe = versioned(followed_by, joining.VERSION)

    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return a group of frames for each video that ends in the shard, lacks its tracks, and has its tracklets.

        A video without events needs no row, and is due only if it has outdated ones.
        """
        folder = context.folder
        shard = request.shard
        videos = videos_in(context, shard, request.source_ids)
        ending = [video for video in videos if max(video.serials) < shard.span[1]]
        tracked = tracked_ids(folder, request.current, ending)
        untracked = [video for video in ending if video.source_id not in tracked]
        outdated = tracked_ids(folder, request.outdated, untracked)
        windows = windows_of(context.catalogue, [video.source_id for video in untracked])
        done = done_windows(folder, self._tracklet_files(context, untracked), untracked)

        groups = []
        seconds = 0.0
        is_complete = True
        for video in untracked:
            window_ids = [window.id_under(self._followed_by) for window in windows.get(video.source_id, ())]
            if unknown_events(video) or not done.issuperset(window_ids):
                is_complete = False
            elif window_ids or video.source_id in outdated:
                groups.append(list(videos[video]))
                seconds += video.frames * self.seconds_a_frame
        return Choice(groups, is_complete, seconds)

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Return all tracks of the videos that those rows are of."""
        catalogue = context.catalogue
        by_id = catalogue.sources.get_many(map(source_id_of, frame_ids_at(context.folder, shard, rows)))
        videos = [by_id[source_id] for source_id in sorted(by_id)]
        windows = windows_of(catalogue, by_id)
        stored_frames = _stored_frames(context, videos)
        tracklets = defaultdict[str, list[Row]](list)  # by the id of their window
        for table in rows_about(context.folder, self._tracklet_files(context, videos), _JOINED_COLUMNS, videos):
            for tracklet in _tracklets_in(table):
                tracklets[tracklet["window_id"]].append(tracklet)

        results: list[Row] = []
        for video in videos:
            times = stored_frames[video.source_id][:, 0]
            parts = np.unique(stored_frames[video.source_id][:, 1:], axis=0)
            video_columns = {"source": video.source, "stored_frames": video.frames}
            tracks = list(self._tracks_of(windows.get(video.source_id, []), tracklets, times))
            for number, track in enumerate(tracks, 1):
                track |= {"track_id": f"{video.source_id}-t{number}", "parts": _parts_with(track, parts)}
                results.append(video_columns | track)
            if not tracks:
                results.append(video_columns | {"frame_id": frame_id(video.source_id, times[0])})
        results = self._with_portraits(context, videos, results)
        return Result(tables.table_of(results, TRACKS), serials=serials_of(videos))

    def counts(self, rows: pa.Table) -> dict[str, int]:
        """Mark a new file as one that the groups have yet to take in."""
        return {FRESH: len(rows)}

    def replaceable(self, state: State) -> list[File]:
        """Return the files of earlier tracks, and of tracklets of any other recipe."""
        return [*self.files(state), *(file for file in state.of_kind("tracklets") if file.recipe != self._followed_by)]

    def _tracks_of(
        self, windows: Sequence[Window], tracklets: Mapping[str, list[Row]], stored_times: np.ndarray
    ) -> Iterator[Row]:
        """Yield a video's tracks in order. In place of a portrait, each has the id of the tracklet that has it."""
        for shot, shot_windows in groupby(windows, lambda window: (window.shot_start, window.shot_end)):
            members = [row for window in shot_windows for row in tracklets.get(window.id_under(self._followed_by), ())]
            for chain in joining.joined([row["path"] for row in members]) if members else ():
                clearest = members[chain.clearest]
                time = clearest["portrait_time"]
                path = chain.path
                scales = clearest["source_width"] / path.width, clearest["source_height"] / path.height
                boxes = path.boxes * np.tile(scales, 2)
                stored_time = stored_times[nearest_frame(stored_times, time, shot)]
                yield {
                    "frame_id": frame_id(source_id_of(clearest["frame_id"]), stored_time),
                    "shot_start": shot[0],
                    "source_width": clearest["source_width"],
                    "source_height": clearest["source_height"],
                    "start": path.times[0],
                    "end": max(members[position]["end"] for position in chain.members),
                    "score": path.score,
                    "group": self._centres.group_of(path.embedding),
                    "time": time,
                    "box": boxes_at(path.times, boxes, np.array([time])),
                    "times": path.times,
                    "boxes": boxes,
                    "tracklets": [members[position]["tracklet_id"] for position in chain.members],
                    "embedding": path.embedding,
                    "tracklet_id": clearest["tracklet_id"],
                }

    def _with_portraits(self, context: Context, videos: Collection[Source], tracks: list[Row]) -> list[Row]:
        """Return the rows with the portraits of the tracklets that they name. It holds one file's others at most."""
        wanted = pa.array([track["tracklet_id"] for track in tracks if "tracklet_id" in track], pa.string())
        portraits: dict[str | None, Row] = {None: {}}
        for table in rows_about(context.folder, self._tracklet_files(context, videos), _PORTRAIT_COLUMNS, videos):
            chosen = table.filter(pc.is_in(table["tracklet_id"], wanted)).select(list(_PORTRAIT_COLUMNS))
            portraits |= {row["tracklet_id"]: row for row in chosen.to_pylist()}
        return [track | portraits[track.get("tracklet_id")] for track in tracks]

    def _tracklet_files(self, context: Context, videos: Collection[Source]) -> list[File]:
        files = files_about(context.catalogue, "tracklets", videos)
        return [file for file in files if file.recipe == self._followed_by]


def _tracklets_in(table: pa.Table) -> Iterator[Row]:
    """Yield the rows of tracklets, each with a `path` in place of its columns, since Python's floats take much room."""
    for batch in table.filter(table["tracklet_id"].is_valid()).to_batches(_BATCH_TRACKLETS):
        for row in batch.to_pylist():
            path = Path.from_row({name: row.pop(name) for name in _PATH_COLUMNS})
            yield row | {"path": path}


def _stored_frames(context: Context, videos: Collection[Source]) -> dict[str, np.ndarray]:
    """Return each video's stored frames in order, by source id, as (n, 3): the time, and its part's start and end."""
    columns = ["time", "shot_start", "shot_end"]
    by_video = defaultdict[str, list[np.ndarray]](list)
    for _, frames in context.catalogue.rows_of(videos, columns):
        rows = np.column_stack([frames[name] for name in columns])
        for source_id, row in zip(tables.source_ids(frames).to_pylist(), rows, strict=True):
            by_video[source_id].append(row)
    return {source_id: np.unique(rows, axis=0) for source_id, rows in by_video.items()}


def _parts_with(track: Row, parts: np.ndarray) -> list[Row]:
    """Return the parts of shots that a track is in, from the (n, 2) starts and ends of all of its video's."""
    overlapping = parts[(parts[:, 0] < track["end"]) & (parts[:, 1] > track["start"])]
    return [{"shot_start": start, "shot_end": end} for start, end in overlapping.tolist()]
