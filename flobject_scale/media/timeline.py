"""A video's frames with the times that a player shows, and its division into pieces that decode independently."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

import av

from flobject_scale.errors import BadInputError
from flobject_scale.media.clock import Clock
from flobject_scale.media.container import BUFFER_BYTES, frame_bytes, frame_shape, open_video
from flobject_scale.media.pieces import PIECE_SECONDS, Entry, Piece
from flobject_scale.media.track import LEAP_SECONDS, Timed, Track
from flobject_scale.media.truncation import is_cut_short, mp4_boxes

MAX_HOURS = 1000
_LEAD_INS = (1, 10, 60)  # seconds before a piece to seek to, tried in turn; then the start of the file
_PROBED_BYTES = 5_000_000  # FFmpeg may read so many on opening, and indexes them as if the clock never jumped


class _StepBackError(Exception):
    """The clock of a file that is no stream runs backwards, so its index cannot be trusted."""


def survey(file: IO[bytes]) -> list[Piece]:
    """The pieces of a video, found without decoding. The end is measured, as declared durations can be anything."""
    is_fragmented = any(kind == b"moof" for kind, _ in mp4_boxes(file))
    entries: dict[int, Entry] = {}
    jumps: tuple[Entry, ...] = ()
    try:
        with open_video(file) as (container, stream):
            format_name, shape, size = container.format.name, frame_shape(stream), frame_bytes(stream)
            may_jump = is_fragmented or format_name.startswith(("flv", "matroska"))
            track = Track(container, stream)
            facts, end = (stream.codec_context.codec.canonical_name, track.rate), None
            if track.is_stream or _seek_last_keyframe(track, may_jump):
                entries, end = _scan(track, may_jump)
        if end is None:  # as in a file that was cut short
            with open_video(file) as (container, stream):
                entries, end = _scan(Track(container, stream), may_jump)
    except _StepBackError:
        with open_video(file) as (container, stream):
            jumps = tuple(_jumps(Track(container, stream)))
        with open_video(file) as (container, stream):
            entries, end = _scan(Track(container, stream, jumps), may_jump=False)
    if end is None:
        raise BadInputError("its video track is empty")
    count = int(max(end, 0) // PIECE_SECONDS) + 1
    cut_short = is_cut_short(file, format_name)
    pieces, entry = [], None
    for number in range(count):
        entry = entries.get(number, entry)  # a pause can be longer than a piece
        pieces.append(Piece(number, count, entry, cut_short and number == count - 1, end, shape, size, jumps, *facts))
    return pieces


def _seek_last_keyframe(track: Track, may_jump: bool) -> bool:
    """Whether that worked. Where the clock may jump, it is the last in the file's own index: the rest must be read."""
    target = track.origin + round(MAX_HOURS * 3600 / track.tick)
    try:
        if may_jump:
            track.container.seek(track.origin, stream=track.stream)  # Matroska loads its index at the first seek
            keys = [(entry.pos, entry.timestamp) for entry in track.stream.index_entries if entry.is_keyframe]
            if any(later < earlier for (_, earlier), (_, later) in pairwise(sorted(keys))):
                return False
            if not keys or keys[-1][0] < _PROBED_BYTES:
                return False
            target = target if track.is_mp4 else keys[-1][1]
        track.container.seek(target, stream=track.stream)
    except av.FFmpegError as error:
        track.rule_out_memory(error)
        return False
    return True


def _scan(track: Track, may_jump: bool) -> tuple[dict[int, Entry], float | None]:
    """Read to the end. Returns where each piece is entered if no index tells, and the last frame's time."""
    entries: dict[int, Entry] = {}
    end, clock = None, Clock()
    for packet in track.packets():
        ticks = track.offset if track.is_bare else packet.dts if packet.pts is None else packet.pts
        if may_jump and ticks is not None:
            if clock.steps_back(track.seconds(ticks), packet.is_keyframe):
                raise _StepBackError
            clock.advance(track.seconds(ticks))
        time = (end or 0.0) if ticks is None or track.is_hidden(packet) else track.seconds(ticks)
        end = max(time, end or 0.0)
        if (track.is_stream or track.jumps) and packet.is_keyframe and ticks is not None and packet.pos is not None:
            entries[int((time + _LEAD_INS[0]) // PIECE_SECONDS) + 1] = Entry(packet.pos, track.offset)
    if end and end > MAX_HOURS * 3600:
        raise BadInputError(f"its timestamps run past the limit of {MAX_HOURS:,} hours")
    return entries, end


def _jumps(track: Track) -> Iterator[Entry]:
    """The packets at which the clock jumps, each with the offset that makes it run on."""
    clock, offset = Clock(), 0
    for packet in track.packets():
        if packet.pts is not None and packet.pos is not None:
            if clock.latest is not None and clock.jumps((packet.pts + offset) * track.tick, packet.is_keyframe):
                offset = round(clock.latest / track.tick) + track.usual_step - packet.pts
                yield Entry(packet.pos, offset)
            clock.advance((packet.pts + offset) * track.tick)


@dataclass
class PieceReader:
    """Iterates over one piece's frames. Afterwards, `end`, `errors` and `is_mistimed` say how that went."""

    file: IO[bytes]
    piece: Piece
    on_frame: Callable[[], None] = lambda: None
    seek: bool = True
    span: tuple[float, float] | None = None  # a part of the piece, if not all
    track_of: Callable[..., Track] = Track
    buffer_bytes: int = BUFFER_BYTES
    pixel_shape: float = 1.0  # width over height
    end: float = 0.0
    errors: int = 0
    is_mistimed: bool = False  # whether frames were dropped for their times

    def __iter__(self) -> Iterator[Timed]:
        start, stop = self.span or self.piece.span
        for lead_in in (*(_LEAD_INS if start and self.seek else ()), None):
            with open_video(self.file, self.buffer_bytes) as (container, stream):
                track = self.track_of(container, stream, self.piece.jumps)
                self.pixel_shape = float(stream.sample_aspect_ratio or 1)
                if lead_in is not None and not self._enter(track, start, lead_in):
                    continue
                landed, errors_before, latest = lead_in is None, None, start
                for timed in track.frames(from_keyframe=lead_in is not None):
                    self.on_frame()
                    if not landed and timed.time >= start:
                        break  # the seek overshot
                    landed = True
                    self.is_mistimed |= errors_before is not None and track.mistimed > 0
                    track.mistimed = 0
                    if timed.time >= stop:
                        if errors_before is not None and timed.time - latest > LEAP_SECONDS:
                            self.is_mistimed |= track.returns_before(stop, timed.time + PIECE_SECONDS)
                        self.end = timed.time
                        return
                    if timed.time >= start:
                        errors_before = track.errors if errors_before is None else errors_before
                        self.errors += timed.frame.is_corrupt + track.errors - errors_before
                        self.end, errors_before = round(timed.time + timed.duration, 6), track.errors
                        latest = timed.time
                        yield timed
                if landed:
                    self.errors += track.errors - (errors_before or 0)
                    self.is_mistimed |= track.mistimed > 0
                    return

    def _enter(self, track: Track, start: float, lead_in: int) -> bool:
        try:
            if track.jumps:
                if not self.piece.entry or lead_in == _LEAD_INS[-1]:
                    return False
                track.first_position = self.piece.entry.position
                if lead_in == _LEAD_INS[0]:  # that time may occur twice; the next try reads up to the entry instead
                    target = track.origin + round((start - lead_in) / track.tick) - self.piece.entry.offset
                    track.container.seek(target, stream=track.stream)
            elif not track.is_stream:
                target = track.origin + round((start - lead_in) / track.tick)
                track.container.seek(target, stream=track.stream)
            elif self.piece.entry and lead_in == _LEAD_INS[0]:
                track.container.seek(self.piece.entry.position, unsupported_byte_offset=True)
                track.offset = self.piece.entry.offset
            else:
                return False
        except av.FFmpegError as error:
            track.rule_out_memory(error)
            return False
        return True
