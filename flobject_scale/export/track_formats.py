"""The files that each format of `export tracks` makes of a video."""

import heapq
import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import ClassVar

import numpy as np
from pycocotools import mask as rle

from flobject_scale.errors import MissingError
from flobject_scale.export.categories import Categories
from flobject_scale.export.folder import Row
from flobject_scale.export.tracked_video import Cutout, TrackedVideo
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import tracks_overlay
from flobject_scale.media.encode import write_mp4
from flobject_scale.media.images import encode_indexed_mask
from flobject_scale.names import TrackFormat
from flobject_scale.progress import Advance
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.folder import Folder

INFO = {"description": "Model-labelled tracks, found by Flobject Scale"}

_STEM = r"[^/.][^/]*"
_MOT_LINE = "%d,%d,%.2f,%.2f,%.2f,%.2f,%.3f,-1,-1,-1"
_MOST_VALUES = 254  # DAVIS's tools take 255 for unlabelled pixels
_INSTANCES = "instances.json"
_CLIP_FRAMES = 1000  # each instance has an entry for every frame of its video, so a long one is divided
_QUALITY = 95
_FILES_AT_ONCE = 16  # each waits for a disk's sync or for a bucket's answer
_DEFAULT_RATE = 25


class Writer(ABC):
    """Writes videos' tracks into a folder, in one format. A `stem` names one video's files."""

    names: ClassVar[str]  # a regular expression for the paths that it writes

    def __init__(self, catalogue: Catalogue, out: Folder) -> None:
        self.out = out

    @abstractmethod
    def paths(self, video: TrackedVideo, stem: str) -> list[str]:
        """Return the paths in the folder that `write` will fill."""

    @abstractmethod
    def write(self, video: TrackedVideo, stem: str, advance: Advance) -> None:
        """Write a video's files, and call `advance` with each share of it that is done."""

    def listed_tracks(self, video: TrackedVideo) -> list[Row]:
        """Return what the manifest says of a video's tracks."""
        return video.tracks

    def finish(self, kept_ids: Collection[str]) -> None:  # noqa: B027
        """Write what all videos share. The sources of `kept_ids` keep what the last export wrote about them."""

    def _write_files(self, files: Iterator[tuple[str, bytes]]) -> None:
        """Write many small files, each given as its path and its bytes."""
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            while batch := list(islice(files, _FILES_AT_ONCE)):
                list(threads.map(lambda file: self.out.write(*file), batch))


class MotWriter(Writer):
    """STEM.txt: MOTChallenge's lines."""

    names = rf"{_STEM}\.txt"

    def paths(self, video: TrackedVideo, stem: str) -> list[str]:
        return [f"{stem}.txt"]

    def write(self, video: TrackedVideo, stem: str, advance: Advance) -> None:
        lines = video.mot_lines()
        with self.out.storage.writing(f"{self.out.uri}/{stem}.txt") as path:
            np.savetxt(path, lines, _MOT_LINE)
        advance(1)


class DavisWriter(Writer):
    """STEM/NNNNN.png: an indexed mask of every frame."""

    names = rf"{_STEM}/\d{{5,}}\.png"

    def paths(self, video: TrackedVideo, stem: str) -> list[str]:
        return [f"{stem}/{frame:05d}.png" for frame in range(len(video.times))]

    def write(self, video: TrackedVideo, stem: str, advance: Advance) -> None:
        values = pixel_values(video.tracks)
        empty = encode_indexed_mask(video.painted({}, values))

        def files() -> Iterator[tuple[str, bytes]]:
            for path, masks in zip(self.paths(video, stem), video.masks(), strict=True):
                yield path, encode_indexed_mask(video.painted(masks, values)) if masks else empty
                advance(1 / len(video.times))

        self._write_files(files())

    def listed_tracks(self, video: TrackedVideo) -> list[Row]:
        values = pixel_values(video.tracks)
        return [track | {"value": values[track["id"]]} for track in video.tracks]


def pixel_values(tracks: Iterable[Row]) -> dict[int, int]:
    """Return each track's value in an indexed mask, by its id. The tracks are in order of their starts.

    An id that fits is its own value. A later track takes the value that has been free for longest.
    """
    ends = dict.fromkeys(range(1, _MOST_VALUES + 1), 0.0)  # of each value's latest track
    values = {}
    later_tracks = []
    for track in tracks:
        if track["id"] in ends:
            values[track["id"]] = track["id"]
            ends[track["id"]] = track["end"]
        else:
            later_tracks.append(track)
    queue = sorted((end, value) for value, end in ends.items())
    for track in later_tracks:
        end, value = queue[0]
        values[track["id"]] = value
        heapq.heapreplace(queue, (max(end, track["end"]), value))
    return values


class VideoWriter(Writer):
    """STEM.mp4: the video without its sound, with each track's id and its mask, or else its box, drawn on it."""

    names = rf"{_STEM}\.mp4"

    def paths(self, video: TrackedVideo, stem: str) -> list[str]:
        return [f"{stem}.mp4"]

    def write(self, video: TrackedVideo, stem: str, advance: Advance) -> None:
        pictures = video.pictures(range(len(video.times)), video.size)
        all_lines = video.mot_lines()
        lines_by_frame = np.split(all_lines, all_lines[:, 0].searchsorted(np.arange(1, len(video.times)), "right"))

        def drawn() -> Iterator[tuple[float, np.ndarray]]:
            for (time, picture), masks, lines in zip(pictures, video.masks(), lines_by_frame, strict=True):
                boxes = {int(number): box for number, *box in lines[:, 1:6].tolist()}
                yield time, tracks_overlay(picture, masks, boxes)
                advance(1 / len(video.times))

        with self.out.storage.writing(f"{self.out.uri}/{stem}.mp4") as path:
            write_mp4(path, drawn(), video.source.rate or _DEFAULT_RATE)


class CocoWriter(Writer):
    """instances.json, as YouTube-VIS has it, and its pictures STEM/NNNNN.jpg.

    One of its "videos" is a clip: a source's first thousand frames, or the next. A clip with no track is left out.
    """

    names = rf"{_STEM}/\d{{5,}}\.jpg|instances\.json"

    def __init__(self, catalogue: Catalogue, out: Folder) -> None:
        super().__init__(catalogue, out)
        self._categories = Categories(catalogue)
        self._used_categories: set[int] = set()
        self._clips: list[Row] = []
        self._annotation_count = 0
        self._annotations = tempfile.TemporaryFile()  # noqa: SIM115  # their JSON may not fit in memory

    def paths(self, video: TrackedVideo, stem: str) -> list[str]:
        return [_INSTANCES, *(path for clip in _clips_of(video) for path in _picture_paths(stem, clip))]

    def write(self, video: TrackedVideo, stem: str, advance: Advance) -> None:
        clip_count = len(self._clips)
        position = self._annotations.tell()
        clips = _clips_of(video)
        all_masks = video.masks()
        done = 0
        try:
            for frames in clips:
                paths = _picture_paths(stem, frames)
                pictures = (jpeg.encode(picture, _QUALITY) for _, picture in video.pictures(frames, video.size))
                self._write_files(zip(paths, pictures, strict=True))
                masks = islice(all_masks, frames.start - done, frames.stop - done)
                self._add(_clip(video, frames, paths), _instances(video, len(frames), masks))
                done = frames.stop
                advance(1 / len(clips))
        except BaseException:
            del self._clips[clip_count:]
            self._annotations.truncate(self._annotations.seek(position))
            raise
        if not clips:
            advance(1)

    def finish(self, kept_ids: Collection[str]) -> None:
        if kept_ids:
            self._add_earlier(kept_ids)
        categories = self._categories.listed(self._used_categories)
        header = json.dumps({"info": INFO, "licenses": [], "categories": categories, "videos": self._clips})
        uri = f"{self.out.uri}/{_INSTANCES}"
        with self._annotations, self.out.storage.writing(uri) as path, open(path, "wb") as file:
            file.write(f'{header.removesuffix("}")}, "annotations": ['.encode())
            self._annotations.seek(0)
            shutil.copyfileobj(self._annotations, file)
            file.write(b"]}")

    def _add(self, clip: Row, instances: Iterable[Row]) -> None:
        """Add a clip and its instances, and give each its id."""
        clip_id = len(self._clips) + 1
        self._clips.append(clip | {"id": clip_id})
        for instance in instances:
            self._annotation_count += 1
            category_id = self._categories.id_of(instance["group"])
            self._used_categories.add(category_id)
            ids = {"id": self._annotation_count, "video_id": clip_id, "category_id": category_id}
            if self._annotations.tell():
                self._annotations.write(b",")
            self._annotations.write(json.dumps(instance | ids, separators=(",", ":")).encode())

    def _add_earlier(self, source_ids: Collection[str]) -> None:
        """Add what the folder's instances.json has of some sources, unless it has been deleted or spoilt."""
        with suppress(MissingError, ValueError, LookupError, TypeError):
            earlier = json.loads(self.out.read(_INSTANCES))
            clips = {clip["id"]: clip for clip in earlier["videos"] if clip["source_id"] in source_ids}
            instances: dict[int, list[Row]] = {clip_id: [] for clip_id in clips}
            for instance in earlier["annotations"]:
                if instance["video_id"] in clips:
                    instances[instance["video_id"]].append(instance)
            for clip_id, clip in clips.items():
                self._add(clip, instances[clip_id])


def _clips_of(video: TrackedVideo) -> list[range]:
    """Return the frames of each clip that has a track."""
    starts: set[int] = set()
    for span in video.spans:
        starts.update(range(span.start - span.start % _CLIP_FRAMES, span.stop, _CLIP_FRAMES))
    return [range(start, min(start + _CLIP_FRAMES, len(video.times))) for start in sorted(starts)]


def _picture_paths(stem: str, frames: range) -> list[str]:
    return [f"{stem}/{frame:05d}.jpg" for frame in frames]


def _clip(video: TrackedVideo, frames: range, paths: list[str]) -> Row:
    """Return a clip as one of YouTube-VIS's videos, without its id."""
    width, height = video.size
    origin = {"source": video.source.source, "source_id": video.source.source_id, "first_frame": frames.start}
    return {"width": width, "height": height, "length": len(frames), "file_names": paths, **origin}


def _instances(video: TrackedVideo, length: int, all_masks: Iterable[Mapping[int, Cutout]]) -> list[Row]:
    """Return the tracks of a clip as YouTube-VIS's annotations, without their ids, from each frame's masks."""
    width, height = video.size
    tracks = {track["id"]: track for track in video.tracks}
    instances: dict[int, Row] = {}
    for frame, masks in enumerate(all_masks):
        for number, cutout in masks.items():
            if number not in instances:
                instance = {name: tracks[number][name] for name in ("track_id", "group", "score")}
                instance |= {"width": width, "height": height, "length": length, "iscrowd": 0}
                instances[number] = instance | {name: [None] * length for name in ("segmentations", "bboxes", "areas")}
            mask = np.zeros((height, width), bool, order="F")
            mask[cutout.window] = cutout.mask
            code = rle.encode(mask)
            instance = instances[number]
            instance["segmentations"][frame] = {"size": [height, width], "counts": code["counts"].decode()}
            instance["bboxes"][frame] = rle.toBbox(code).tolist()
            instance["areas"][frame] = int(rle.area(code))
    return list(instances.values())


WRITERS: dict[TrackFormat, type[Writer]] = {
    "mot": MotWriter,
    "davis": DavisWriter,
    "coco": CocoWriter,
    "video": VideoWriter,
}
