"""A video's frames with the times that a player shows, and its division into pieces that decode independently."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

import av
from av.container import InputContainer

from flobject_scale.errors import BadInputError
from flobject_scale.media.container import BARE_STREAMS, TIMED_STREAMS, frame_bytes, frame_shape, open_video
from flobject_scale.media.pieces import PIECE_SECONDS, Entry, Piece
from flobject_scale.media.truncation import is_cut_short

MAX_HOURS = 1000
_LEAD_INS = (1, 10, 60)  # seconds before a piece to seek to, tried in turn; then the start of the file
_MAX_STEP_SECONDS = 3600  # in a stream, a longer step is a jump of the clock, and a shorter one a pause in recording
_MAX_READ_ERRORS = 100


class Timed(NamedTuple):
    frame: av.VideoFrame
    time: float
    duration: float


class _Track:
    """The packets of the picture track, with the clock's jumps and gaps mended. Times here are in its ticks."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.container, self.stream = container, stream
        self.is_avi = container.format.name == "avi"
        self.is_bare = container.format.name in BARE_STREAMS
        self.is_stream = self.is_bare or container.format.name in TIMED_STREAMS
        self.tick = float(stream.time_base or 1)
        self.origin = 0 if self.is_bare else round((container.start_time or 0) / av.time_base / self.tick)
        rate = stream.codec_context.framerate if self.is_bare else stream.guessed_rate
        self.usual_step = max(round(1 / (rate if rate and rate < 1000 else 25) / self.tick), 1)
        self.offset = 0  # added to the file's timestamps; in a bare stream, the clock itself
        self.errors = 0

    def seconds(self, ticks: int) -> float:
        return round((ticks - self.origin) * self.tick, 6)

    def packets(self) -> Iterator[av.Packet]:
        previous = None
        for packet in self._demuxed():
            if self.is_bare:
                # Display order is unknown until decoding, so only key frames get a time. The rest follow on.
                packet.pts, packet.dts = self.offset if packet.is_keyframe else None, None
            elif self.is_stream:
                if packet.dts is not None:
                    step = 0 if previous is None else packet.dts - previous
                    if not -0.5 <= step * self.tick <= _MAX_STEP_SECONDS:
                        self.offset += self.usual_step - step
                    previous = packet.dts
                    packet.dts += self.offset
                if packet.pts is not None:
                    packet.pts += self.offset
            yield packet
            self.offset += self.usual_step if self.is_bare else 0

    def frames(self, *, from_keyframe: bool) -> Iterator[Timed]:
        ticks = None
        for frame in self._decoded(from_keyframe):
            # AVI records no display times: they are those of the packets that release the frames.
            stamps = (frame.dts,) if self.is_avi else (frame.pts, frame.dts)
            stamp = next((stamp for stamp in stamps if stamp is not None), None)
            if ticks is None:
                ticks = next(known for known in (stamp, frame.pts, self.origin) if known is not None)
            elif stamp is None or (self.is_bare and stamp <= ticks):
                ticks += self.usual_step
            elif stamp > ticks:
                ticks = stamp
            else:
                continue  # a player drops a frame whose time has passed
            step = self.usual_step if self.is_bare else frame.duration or self.usual_step
            yield Timed(frame, max(self.seconds(ticks), 0.0), step * self.tick)

    def _demuxed(self) -> Iterator[av.Packet]:
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from (packet for packet in self.container.demux(self.stream) if packet.size)
                return
            except av.FFmpegError:
                self.errors += 1

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        for packet in self.packets():
            from_keyframe = from_keyframe and not packet.is_keyframe
            if not from_keyframe:
                try:
                    yield from self.stream.decode(packet)
                except av.FFmpegError:
                    self.errors += 1
        with suppress(av.FFmpegError):
            yield from self.stream.decode(None)


def survey(file: IO[bytes]) -> list[Piece]:
    """The pieces of a video, found without decoding. The end is measured, as declared durations can be anything."""
    with open_video(file) as (container, stream):
        track = _Track(container, stream)
        entries, end = _scan(track) if track.is_stream else ({}, _last_time(track))
        format_name, shape, size = container.format.name, frame_shape(stream), frame_bytes(stream)
    if end is None:
        with open_video(file) as (container, stream):
            entries, end = _scan(_Track(container, stream))
    if end is None:
        raise BadInputError("its video track is empty")
    count = int(max(end, 0) // PIECE_SECONDS) + 1
    cut_short = is_cut_short(file, format_name)
    return [
        Piece(number, count, entries.get(number), cut_short and number == count - 1, end, shape, size)
        for number in range(count)
    ]


def _last_time(track: _Track) -> float | None:
    """By a seek to the last key frame. None where that finds nothing, as in a file that was cut short."""
    try:
        track.container.seek(track.origin + round(MAX_HOURS * 3600 / track.tick), stream=track.stream)
    except av.FFmpegError:
        return None
    return _scan(track)[1]


def _scan(track: _Track) -> tuple[dict[int, Entry], float | None]:
    """Read to the end. Returns where each piece of a stream is entered, and the last frame's time."""
    entries: dict[int, Entry] = {}
    end = None
    for packet in track.packets():
        ticks = track.offset if track.is_bare else packet.dts if packet.pts is None else packet.pts
        time = (end or 0.0) if ticks is None or packet.is_discard else track.seconds(ticks)
        if time > MAX_HOURS * 3600:
            raise BadInputError(f"its timestamps run past the limit of {MAX_HOURS:,} hours")
        end = max(time, end or 0.0)
        if track.is_stream and packet.is_keyframe and ticks is not None and packet.pos is not None:
            entries[int((time + _LEAD_INS[0]) // PIECE_SECONDS) + 1] = Entry(packet.pos, track.offset)
    return entries, end


@dataclass
class PieceReader:
    """Iterates over one piece's frames. Afterwards, `end` and `errors` say how that went."""

    file: IO[bytes]
    piece: Piece
    on_frame: Callable[[], None] = lambda: None
    seek: bool = True
    span: tuple[float, float] | None = None  # a part of the piece, if not all
    pixel_shape: float = 1.0  # width over height
    end: float = 0.0
    errors: int = 0

    def __iter__(self) -> Iterator[Timed]:
        start, stop = self.span or self.piece.span
        for lead_in in (*(_LEAD_INS if start and self.seek else ()), None):
            with open_video(self.file) as (container, stream):
                track = _Track(container, stream)
                self.pixel_shape = float(stream.sample_aspect_ratio or 1)
                if lead_in is not None and not self._enter(track, start, lead_in):
                    continue
                landed, errors_before = lead_in is None, None
                for timed in track.frames(from_keyframe=lead_in is not None):
                    self.on_frame()
                    if not landed and timed.time >= start:
                        break  # the seek overshot
                    landed = True
                    if timed.time >= stop:
                        self.end = timed.time
                        return
                    if timed.time >= start:
                        errors_before = track.errors if errors_before is None else errors_before
                        self.errors += timed.frame.is_corrupt + track.errors - errors_before
                        self.end, errors_before = round(timed.time + timed.duration, 6), track.errors
                        yield timed
                if landed:
                    self.errors += track.errors - (errors_before or 0)
                    return

    def _enter(self, track: _Track, start: float, lead_in: int) -> bool:
        try:
            if not track.is_stream:
                target = track.origin + round((start - lead_in) / track.tick)
                track.container.seek(target, stream=track.stream)
            elif self.piece.entry and lead_in == _LEAD_INS[0]:
                track.container.seek(self.piece.entry.position, unsupported_byte_offset=True)
                track.offset = self.piece.entry.offset
            else:
                return False
        except av.FFmpegError:
            return False
        return True
