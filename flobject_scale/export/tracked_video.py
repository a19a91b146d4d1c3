"""A video's tracks at every one of its frames, in the pixels that a player shows. Exports and evaluation share this."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, repeat
from typing import NamedTuple

import cv2
import numpy as np
import pyarrow as pa

from flobject_scale.arguments import Filters
from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.export.folder import Row
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.shots.choosing import ShotChooser
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.track_tables import tracklets_of
from flobject_scale.tracks.inbetween import Outline, masks_through
from flobject_scale.tracks.listing import chosen_tracks, paths_in
from flobject_scale.tracks.untracked import untracked_videos
from flobject_scale.vision.boxes import boxes_at

_ROUNDING_SECONDS = 0.002  # by which a frame's end may pass the next one's time
_SMOOTHING = 0.6  # the Gaussian's deviation before a mask is enlarged, in its pixels. A line 1 px wide survives it
_MARGIN = 2  # pixels around a mask, for that Gaussian
# The filters that are about tracks. A video none of whose tracks passes them is still chosen, and has no track.
_NO_LIMIT_ON_TRACKS = Filters(labels=[], start=None, end=None, min_duration=None, max_duration=None)

Size = tuple[int, int]  # width and height


class Cutout(NamedTuple):
    """A mask, without the empty part of its frame."""

    window: tuple[slice, slice]  # rows and columns
    mask: np.ndarray  # bool, of the window's size


class TrackedVideo:
    """A video with its chosen tracks. Frames are numbered from 0, and a track's id is the number in its `track_id`.

    The file is opened when it is first needed, which raises `BadInputError` or `UnavailableError` if it is unusable.
    """

    def __init__(self, catalogue: Catalogue, settings: Settings, source: Source, tracks: pa.Table) -> None:
        self.source = source
        self._catalogue = catalogue
        self._settings = settings
        self._table = tracks
        self._pieces: Sequence[Piece] = ()

    @cached_property
    def tracks(self) -> list[Row]:
        """Each track's `id`, `track_id`, `start`, `end`, `group` and `score`, in order of their starts."""
        rows = self._table.select(["track_id", "start", "end", "group", "score"]).to_pylist()
        return [
            {"id": int(row["track_id"].rpartition("-t")[2]), **row, "score": round(row["score"], 3)} for row in rows
        ]

    @property
    def times(self) -> np.ndarray:
        """The time of each frame."""
        return self._timeline[0]

    @property
    def size(self) -> Size:
        """The width and height that a player shows."""
        return self._timeline[1]

    @cached_property
    def spans(self) -> list[range]:
        """The frames of each track."""
        spans = []
        for track in self.tracks:
            first, stop = self.times.searchsorted(np.array([track["start"], track["end"]]) - _ROUNDING_SECONDS)
            spans.append(range(first, stop))
        return spans

    def mot_lines(self) -> np.ndarray:
        """Return every box as (n, 7), in order: frame counted from 1, id, x, y, width, height and score."""
        parts = [np.empty((0, 7))]
        for track, frames, (times, boxes) in zip(self.tracks, self.spans, paths_in(self._table), strict=True):
            part = np.empty((len(frames), 7))
            part[:, 0] = np.add(frames, 1)
            part[:, 1] = track["id"]
            part[:, 2:6] = boxes_at(times, boxes, self.times[frames.start : frames.stop]).round(2)
            part[:, 6] = track["score"]
            parts.append(part)
        lines = np.concatenate(parts)
        return lines[np.lexsort((lines[:, 1], lines[:, 0]))]

    def masks(self) -> Iterator[dict[int, Cutout]]:
        """Yield each frame's masks by id. No two overlap, and none is empty. Only frames with tracks are decoded."""
        done = 0
        if self.tracks:
            tracklets = tracklets_of(
                self._catalogue, self.source, ["tracklet_id", "width", "height", "times", "boxes", "masks"]
            )
            footage_size = tracklets["width"][0].as_py(), tracklets["height"][0].as_py()
            rows = {tracklet_id: row for row, tracklet_id in enumerate(tracklets["tracklet_id"].to_pylist())}
            for frames, positions in _overlapping(self.spans):
                yield from repeat({}, frames.start - done)
                ids = [self.tracks[position]["id"] for position in positions]
                members = [self._table["tracklets"][position].as_py() for position in positions]
                outlines = [_outline(tracklets, [rows[member] for member in own]) for own in members]
                for masks in masks_through(outlines, self.pictures(frames, footage_size)):
                    cutouts = {ids[number]: _cutout(mask, self.size) for number, mask in masks.items()}
                    yield {number: cutout for number, cutout in cutouts.items() if cutout.mask.any()}
                done = frames.stop
        yield from repeat({}, len(self.times) - done)

    def pictures(self, frames: range, size: Size) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the time and RGB picture of each of some frames. One that cannot be decoded gets the next picture."""
        times = self.times[frames.start : frames.stop].tolist()
        decoded = self._open().pictures(times[0], math.nextafter(times[-1], math.inf), size)
        latest = -math.inf
        for time in times:
            while latest < time:
                following = next(decoded, None)
                if following is None:
                    raise BadInputError(f"it has no frame at {time:.2f} s")
                latest, picture = following
            yield time, picture

    def painted(self, masks: Mapping[int, Cutout], values: Mapping[int, int]) -> np.ndarray:
        """Return a frame's masks as one (height, width) uint8 picture, with the value that each id is given."""
        picture = np.zeros(self.size[::-1], np.uint8)
        for number, (window, mask) in masks.items():
            picture[window][mask] = values[number]
        return picture

    @cached_property
    def _timeline(self) -> tuple[np.ndarray, Size]:
        return self._open().timeline(is_intact=self.source.outcome == "done")

    def _open(self) -> Video:
        """Open the file. The handle is not kept, as it holds some of the file's bytes."""
        file = self._catalogue.unchanged_file(self.source, self._settings.source)
        if not file:
            raise UnavailableError("it is missing, changed or out of reach; `flobject relocate` follows a move")
        video = Video.open(file, self._settings, self._pieces)
        self._pieces = video.pieces
        return video


def tracked_videos(
    catalogue: Catalogue, settings: Settings, filters: Filters, min_score: float, zone: Sequence[float] | None = None
) -> tuple[list[TrackedVideo], list[Source]]:
    """Return the videos that have a shot which passes the filters: those that have been tracked, and the others."""
    tracks = chosen_tracks(catalogue, filters, settings.source, ["times", "boxes", "tracklets"], min_score, zone)
    by_source = {}
    first = 0
    for source_id, rows in groupby(tracks["source_id"].to_pylist()):
        count = len(list(rows))
        by_source[source_id] = tracks.slice(first, count)
        first += count

    shots = ShotChooser(catalogue, filters | _NO_LIMIT_ON_TRACKS, settings.source).all()
    sources = catalogue.sources.get_many(shots["source_id"].unique().to_pylist())
    untracked = untracked_videos(catalogue, list(sources.values()))
    for source in untracked:
        del sources[source.source_id]
    videos = [
        TrackedVideo(catalogue, settings, source, by_source.get(source.source_id, tracks.slice(0, 0)))
        for source in sorted(sources.values(), key=lambda source: source.source)
        if source.kind == "video"
    ]
    return videos, untracked


def _overlapping(spans: Sequence[range]) -> list[tuple[range, list[int]]]:
    """Merge spans of frames that touch, which are in order of their starts. Each result has its spans' positions."""
    merged: list[tuple[range, list[int]]] = []
    for position, span in enumerate(spans):
        if merged and span.start <= merged[-1][0].stop:
            whole, positions = merged[-1]
            positions.append(position)
            merged[-1] = range(whole.start, max(whole.stop, span.stop)), positions
        elif span:
            merged.append((span, [position]))
    return merged


def _outline(all_tracklets: pa.Table, rows: Sequence[int]) -> Outline:
    """Put one track's rows of tracklets together. Of a frame that two of them share, the first one's mask is kept."""
    tracklets = pa.concat_tables(all_tracklets.slice(row, 1) for row in rows)  # `take` would copy every chunk
    all_times, all_boxes = zip(*paths_in(tracklets), strict=True)
    masks = [mask for of_tracklet in tracklets["masks"].to_pylist() for mask in of_tracklet]
    times, kept = np.unique(np.concatenate(all_times), return_index=True)
    return Outline(times, np.concatenate(all_boxes)[kept], [masks[position] for position in kept])


def _cutout(mask: np.ndarray, size: Size) -> Cutout:
    """Cut a whole frame's boolean mask to its box, after enlarging it smoothly to a frame of that size."""
    values = np.ascontiguousarray(mask).view(np.uint8)
    x, y, width, height = cv2.boundingRect(values)
    if mask.shape[::-1] == size or not width:
        window = np.s_[y : y + height, x : x + width]
        return Cutout(window, mask[window])

    first = np.maximum(np.array([x, y]) - _MARGIN, 0)
    stop = np.minimum(np.array([x + width, y + height]) + _MARGIN, mask.shape[::-1])
    soft = cv2.GaussianBlur(255 * values[first[1] : stop[1], first[0] : stop[0]], (0, 0), _SMOOTHING)
    scale = np.divide(size, mask.shape[::-1])
    left, top = np.rint(first * scale).astype(int).tolist()
    right, bottom = np.rint(stop * scale).astype(int).tolist()
    shift = (first + 0.5) * scale - 0.5 - (left, top)  # where the centre of the first pixel goes
    transform = np.column_stack([np.diag(scale), shift])
    enlarged = cv2.warpAffine(soft, transform, (right - left, bottom - top), borderMode=cv2.BORDER_REPLICATE)
    return Cutout(np.s_[top:bottom, left:right], enlarged > 128)
