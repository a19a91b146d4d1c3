"""What a video's container says about its timecode and the date of its recording."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import IO

from flobject_scale.media.video.container import position_kept
from flobject_scale.media.video.timecode import LABEL, Timecode
from flobject_scale.media.video.track import Track
from flobject_scale.media.video.truncation import mp4_boxes

_DATE_TAGS = ("creation_time", "com.apple.quicktime.creationdate", "modification_date", "date")  # MXF has the third
_SAMPLE_DESCRIPTIONS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
_TMCD_DESCRIPTION = struct.Struct(">12x4s16xII")  # the first entry's format, time scale and frame duration


def first_timecode(track: Track, file: IO[bytes]) -> str | None:
    """Return the first frame's timecode label, such as 01:00:00:12, or None if the file has none.

    An MP4's timecode track has a rate of its own: cameras often count 25 or 30 frames a second beside 50 or 60
    pictures. The label is then converted to the picture's rate.
    """
    label = next(filter(LABEL.fullmatch, _tags_named(track, "timecode")), None)
    if label is None or track.declared_rate is None or not track.is_mp4:
        return label
    with position_kept(file):
        label_rate = _timecode_track_rate(file)
    rate = Timecode.of(track.declared_rate).rate
    if label_rate is None or round(label_rate) == round(rate):
        return label
    return Timecode.of(label_rate, label).recounted(rate).at(0)


def recording_date(track: Track) -> datetime | None:
    """Return when the video was made. A date without a zone is taken as UTC."""
    for name in _DATE_TAGS:
        for text in _tags_named(track, name):
            with suppress(ValueError):
                date = datetime.fromisoformat(text)
                return date.replace(tzinfo=date.tzinfo or UTC)
    return None


def _tags_named(track: Track, name: str) -> Iterator[str]:
    """Yield the values of a tag, in any case: from the picture track, the container, and then any data tracks."""
    of_data_tracks = [stream.metadata for stream in track.container.streams.data]
    for tags in (track.stream.metadata, track.container.metadata, *of_data_tracks):
        yield from (value for key, value in tags.items() if key.lower() == name)


def _timecode_track_rate(file: IO[bytes]) -> float | None:
    """Return the rate at which FFmpeg writes out the label of an MP4's timecode track. PyAV does not expose it."""
    for start in _contents_of(file, _SAMPLE_DESCRIPTIONS):
        file.seek(start)
        data = file.read(_TMCD_DESCRIPTION.size).ljust(_TMCD_DESCRIPTION.size, b"\0")
        kind, time_scale, frame_duration = _TMCD_DESCRIPTION.unpack(data)
        if kind == b"tmcd" and 0 < frame_duration <= time_scale:
            return time_scale / frame_duration
    return None


def _contents_of(file: IO[bytes], path: Sequence[bytes], start: int = 0, stop: int | None = None) -> Iterator[int]:
    """Yield the file position of the contents of each MP4 box at a path of nested types, such as moov/trak."""
    for box in mp4_boxes(file, start, stop):
        if box.kind != path[0]:
            continue
        if len(path) > 1:
            yield from _contents_of(file, path[1:], box.start, box.end)
        else:
            yield box.start
