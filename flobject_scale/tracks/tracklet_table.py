"""The derived table of tracklets: each window is decoded from its source, and followed."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import BadInputError, StorageError, UnavailableError
from flobject_scale.files.storage import Info, storage_for
from flobject_scale.media import jpeg
from flobject_scale.media.pieces import PIECE_SECONDS, Footage, Piece
from flobject_scale.media.video.handle import Video
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.settings import Settings
from flobject_scale.shots.table import ShotsTable
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, Row, ShardRequest, frame_ids_at
from flobject_scale.store import tables
from flobject_scale.store.entries import Shard, Source, source_id_of
from flobject_scale.store.folder import File, Folder, versioned
from flobject_scale.store.track_tables import TRACKLETS, rows_about
from flobject_scale.tracks import following
from flobject_scale.tracks.motion import outruns_sampling
from flobject_scale.tracks.tracklet import MOST_LINES, RATE, WINDOW_SECONDS, Tracklet
from flobject_scale.tracks.windows import Window, nearest_frame, unknown_events, windows_of

_PORTRAIT_QUALITY = 85
_SURVEYS_KEPT = 4
# One core's seconds for each second of footage:
_MODEL_SECONDS = 0.6  # with learned features
_FOLLOWING_SECONDS = 0.35  # for each million pixels of the footage
_DECODING_SECONDS = 0.08  # for each million pixels of the source

Size = tuple[int, int]  # width and height


class _Survey(NamedTuple):
    """What a worker keeps of a video between its windows."""

    pieces: tuple[Piece, ...]
    shown_size: Size  # with the rotation and the shape of pixels that a player applies


class Tracklets(DerivedTable):
    """The table of tracklets. For the runner, a window is the stored frame nearest to its middle."""

    stage = "track"
    place = "tracklets"
    schema = TRACKLETS
    unit = "windows"
    sample_factor = 25
    memory = 2 * 10**9

    def __init__(self, model: File | None, *, uses_gpus: bool) -> None:
        """Without a model it can only estimate the work."""
        self._model = model
        # Events come with the shots, so the recipe of those is part of this one.
        self.recipe = versioned(f"{model.sha256[:16] if model else ''}{ShotsTable.recipe}", following.VERSION)
        self.uses_gpus = uses_gpus

    def choose(self, context: Context, request: ShardRequest) -> Choice:
        """Return the frames of the shard's windows that are not done. Those of a video that is not at hand stay due."""
        videos = videos_in(context, request.shard, request.source_ids)
        ready = {video: times for video, times in videos.items() if not unknown_events(video)}
        done = done_windows(context.folder, request.current, ready)
        is_complete = len(ready) == len(videos)
        groups: list[list[int]] = []
        seconds = 0.0
        for video, windows_by_row in _windows_by_row(context, ready):
            due = {
                row: windows
                for row, windows in windows_by_row.items()
                if any(window.id_under(self.recipe) not in done for window in windows)
            }
            if due and not context.catalogue.unchanged_file(video, context.settings.source):
                is_complete = False
            else:
                groups += ([row] for row in due)
                footage_seconds = sum(window.end - window.start for windows in due.values() for window in windows)
                seconds += footage_seconds * cost_of_a_second(video.width, video.height, context.settings)
        return Choice(sorted(groups), is_complete, seconds)

    def compute(self, context: Context, shard: Shard, rows: list[int]) -> Result:
        """Follow the windows of those frames. A video that cannot be read is skipped from there on."""
        assert self._model
        analyzer = _analyzer(context.folder, self._model, context.settings)
        frame_ids = dict(zip(rows, frame_ids_at(context.folder, shard, rows), strict=True))
        videos = videos_in(context, shard, set(map(source_id_of, frame_ids.values())))
        results: list[Row] = []
        skipped = {}
        for video, windows_by_row in _windows_by_row(context, videos):
            try:
                for row in sorted(windows_by_row.keys() & frame_ids.keys()):
                    found = [self._rows_of(context, video, window, analyzer) for window in windows_by_row[row]]
                    results += (fields | {"frame_id": frame_ids[row]} for of_window in found for fields in of_window)
            except (BadInputError, StorageError) as error:
                skipped[video.source_id] = str(error)
        return Result(tables.table_of(results, TRACKLETS), skipped=skipped)

    def _rows_of(self, context: Context, video: Source, window: Window, analyzer: Analyzer) -> list[Row]:
        """Return a row for each tracklet of a window, or else one that only records that it is done."""
        window_id = window.id_under(self.recipe)
        window_columns = {"window_id": window_id, "shot_start": window.shot_start}
        rows: list[Row] = []
        for footage, survey in _footage_of(context, video, window):
            source_width, source_height = survey.shown_size
            sizes = {"source_width": source_width, "source_height": source_height}
            for tracklet in following.follow(footage, analyzer) if len(footage.times) > 1 else ():
                end = min(_end_of_frame(tracklet.path.times[-1], footage, survey.pieces[0].rate), window.shot_end)
                own_columns = {"tracklet_id": f"{window_id}-{len(rows) + 1}", "end": round(end, 6)}
                rows.append(window_columns | sizes | own_columns | _fields_of(tracklet))
            del footage  # before the next is decoded
        return rows or [window_columns]


def videos_in(context: Context, shard: Shard, source_ids: Collection[str] | None) -> dict[Source, dict[int, float]]:
    """Return the videos in a shard, all or those among some ids, each with its frames' times by their row numbers."""
    frames = tables.read_columns(context.folder, shard.file, ["frame_id", "time"])
    times = defaultdict[str, dict[int, float]](dict)
    all_ids = tables.source_ids(frames).to_pylist()
    for row, (source_id, time) in enumerate(zip(all_ids, frames["time"].to_pylist(), strict=True)):
        if time is not None and (source_ids is None or source_id in source_ids):
            times[source_id][row] = time
    videos = context.catalogue.sources.get_many(times)
    return {videos[source_id]: of_video for source_id, of_video in times.items()}


def done_windows(folder: Folder, files: Iterable[File], videos: Collection[Source]) -> set[str]:
    """Return the ids of those videos' windows that some files of tracklets have rows for."""
    parts = rows_about(folder, files, ["window_id"], videos)
    return {window_id for part in parts for window_id in part["window_id"].to_pylist()}


def _windows_by_row(
    context: Context, videos: Mapping[Source, Mapping[int, float]]
) -> Iterator[tuple[Source, dict[int, list[Window]]]]:
    """Yield each of `videos_in` a shard with its windows there, by the row of the stored frame that stands for them.

    A window belongs to the last piece with frames that starts before its middle. A piece is never divided between
    shards, so the choice of frame does not depend on their layout.
    """
    windows = windows_of(context.catalogue, [video.source_id for video in videos])
    for video, times in videos.items():
        pieces = _pieces_with_frames(video)
        rows_by_piece = defaultdict[int, list[int]](list)
        for row in sorted(times, key=times.__getitem__):
            rows_by_piece[video.piece_at(times[row])].append(row)
        windows_by_row = defaultdict[int, list[Window]](list)
        for window in windows.get(video.source_id, ()):
            piece = pieces[max(bisect_right(pieces, video.piece_at(window.middle)) - 1, 0)]
            if rows := rows_by_piece.get(piece):
                shot = window.shot_start, window.shot_end
                position = nearest_frame([times[row] for row in rows], window.middle, shot)
                windows_by_row[rows[position]].append(window)
        yield video, windows_by_row


def _pieces_with_frames(video: Source) -> list[int]:
    return sorted(receipt.piece for receipt in video.receipts if receipt.frames)


def _footage_of(context: Context, video: Source, window: Window) -> Iterator[tuple[Footage, _Survey]]:
    """Yield a window's footage. Where things outrun its rate, that is doubled, and a long window comes in halves."""
    footage, survey = _decode(context, video, window.start, window.end, RATE)
    if not outruns_sampling(footage):
        yield footage, survey
        return
    del footage
    is_long = window.end - window.start > WINDOW_SECONDS / 2
    for start, end in pairwise([window.start, window.middle, window.end] if is_long else [window.start, window.end]):
        yield _decode(context, video, start, end, 2 * RATE)


def _decode(context: Context, video: Source, start: float, end: float, rate: float) -> tuple[Footage, _Survey]:
    """Return a span's footage, and its video's survey. Raises unless the file is the one that was extracted."""
    settings = context.settings
    file = context.catalogue.unchanged_file(video, settings.source)
    if not file:
        raise UnavailableError("its file is gone, changed or out of reach")
    survey = _survey(file, settings, _pieces_with_frames(video)[0])
    handle = Video.open(file, settings, survey.pieces)
    footage = handle.footage(start, end, rate, _footage_size(survey.shown_size))
    if storage_for(file.uri, settings.source).stat(file.uri).version != file.version:
        raise UnavailableError("it changed while it was read")
    return footage, survey


@lru_cache(maxsize=_SURVEYS_KEPT)
def _survey(file: Info, settings: Settings, first_piece: int) -> _Survey:
    """Survey a video, and decode the first frame of a piece, since only a frame tells its size as a player shows it."""
    video = Video.open(file, settings)
    height, width = video.frame_at(first_piece * PIECE_SECONDS).shape[:2]
    return _Survey(video.pieces, (width, height))


@lru_cache(maxsize=1)
def _analyzer(folder: Folder, model: File, settings: Settings) -> Analyzer:
    return Analyzer.from_bytes(folder.fetch(model), settings.flat()).with_weights_of(settings)


def _footage_size(shown_size: Size) -> Size:
    """Return the size at which a video is followed: its own, or less if it has more than `MOST_LINES`."""
    scale = min(MOST_LINES / min(shown_size), 1)
    return round(shown_size[0] * scale), round(shown_size[1] * scale)


def cost_of_a_second(width: int | None, height: int | None, settings: Settings) -> float:
    """Return about how many seconds one core needs to track one second of a video, whose size may be unknown."""
    model_seconds = _MODEL_SECONDS if settings.features.feature_set.has_tokens else 0
    size = width or 1280, height or 720
    following_seconds = _FOLLOWING_SECONDS * np.prod(_footage_size(size)) / 1e6
    decoding_seconds = _DECODING_SECONDS * np.prod(size) / 1e6
    return float(model_seconds + following_seconds + decoding_seconds)


def _end_of_frame(time: float, footage: Footage, rate: float) -> float:
    """Return when one of the footage's frames ends. A video's `rate` may vary, so its partner can come sooner."""
    gap = abs(footage.gaps[np.abs(footage.times - time).argmin()])
    return time + min(1 / rate, gap or math.inf)


def _fields_of(tracklet: Tracklet) -> Row:
    """Return the columns that hold a tracklet's path, portrait and masks."""
    portrait = tracklet.portrait
    return vars(tracklet.path) | {
        "portrait_time": portrait.time,
        "portrait": jpeg.encode(portrait.picture, _PORTRAIT_QUALITY),
        "portrait_mask": rle.encode(np.asfortranarray(portrait.mask, np.uint8))["counts"].decode(),
        "masks": tracklet.masks,
    }
