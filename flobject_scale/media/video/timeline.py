"""A video's frames with the times that a player shows, and its division into pieces that decode independently."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, takewhile
from typing import IO

import av

from flobject_scale.errors import BadInputError
from flobject_scale.media.pieces import MARGIN_SECONDS, PIECE_SECONDS, Entry, Piece
from flobject_scale.media.video import animation
from flobject_scale.media.video.clock import Clock
from flobject_scale.media.video.container import BUFFER_BYTES, frame_bytes, frame_shape, open_video
from flobject_scale.media.video.tags import first_timecode
from flobject_scale.media.video.track import LEAP_SECONDS, Timed, Track
from flobject_scale.media.video.truncation import is_cut_short, mp4_boxes

MAX_HOURS = 1000
_LEAD_INS = (1, 10, 60)  # seconds before a piece to seek to, tried in turn; then the start of the file
_PROBED_BYTES = 5_000_000  # FFmpeg may read so many on opening, and indexes them as if the clock never jumped


class _StepBackError(Exception):
    """The clock of a file that is no stream runs backwards, so its index cannot be trusted."""


def survey(file: IO[bytes], on_frame: Callable[[], None] = lambda: None) -> list[Piece]:
    """Return a video's pieces, found without decoding. The end is measured, as declared durations can be anything."""
    if pieces := animation.survey_animation(file, on_frame):
        return pieces
    is_fragmented = any(box.kind == b"moof" for box in mp4_boxes(file))
    entries: dict[int, Entry] = {}
    jumps: tuple[Entry, ...] = ()
    try:
        with open_video(file) as (container, stream):
            format_name = container.format.name
            may_jump = is_fragmented or format_name.startswith(("flv", "matroska"))
            track = Track(container, stream)
            header = _header_of(track, file)
            end = None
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
    whole = header._replace(total=count, last_time=end, jumps=jumps, suits_browsers=header.suits_browsers and not jumps)
    entry = None
    for number in range(count):
        entry = entries.get(number, entry)  # a pause can be longer than a piece
        is_cut = cut_short and number == count - 1
        pieces.append(whole._replace(number=number, entry=entry, cut_short=is_cut))
    return pieces


def _header_of(track: Track, file: IO[bytes]) -> Piece:
    """Return a piece with the facts that the file's header gives."""
    is_for_browsers = track.container.format.name.startswith(("mov", "matroska"))
    return Piece(
        shape=frame_shape(track.stream),
        frame_bytes=frame_bytes(track.stream),
        codec=track.stream.codec_context.codec.canonical_name,
        rate=track.rate,
        timecode=first_timecode(track, file),
        suits_browsers=is_for_browsers and abs(track.origin * track.tick) < 0.05,
        declared_rate=track.declared_rate,
        first_time=track.start_time,
    )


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
            entries[int((time + MARGIN_SECONDS + _LEAD_INS[0]) // PIECE_SECONDS) + 1] = Entry(packet.pos, track.offset)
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
    margin: float = 0  # seconds more on each side; the last frame before those comes too
    pixel_shape: float = 1.0  # width over height
    end: float = 0.0
    errors: int = 0
    is_mistimed: bool = False  # whether frames were dropped for their times
    track: Track | None = field(default=None, init=False)  # the one being read; an animation has none

    @property
    def bounds(self) -> tuple[float, float]:
        """The start and stop of what is read, without the margins."""
        return self.span or self.piece.span

    def __iter__(self) -> Iterator[Timed]:
        start, stop = self.bounds
        if self.piece.codec in animation.CODECS:
            yield from self._within(animation.animation_frames(self.file), None, start, stop)
            return
        for track, has_sought in self.tracks():
            frames = track.frames(from_keyframe=has_sought)
            first = list(islice(frames, 1))
            if not has_sought or (first and first[0].time <= start - self.margin):  # or else the seek overshot
                yield from self._within(chain(first, frames), track, start, stop)
                return

    def tracks(self) -> Generator[tuple[Track, bool], None, None]:
        """Yield the track entered ever further before the span, and whether that took a seek. The last is whole."""
        start = self.bounds[0] - self.margin
        for lead_in in (*(_LEAD_INS if start > 0 and self.seek else ()), None):
            with open_video(self.file, self.buffer_bytes) as (container, stream):
                track = self.track = self.track_of(container, stream, self.piece.jumps)
                self.pixel_shape = float(stream.sample_aspect_ratio or 1)
                track.first_time = start if lead_in == _LEAD_INS[0] else -math.inf
                if lead_in is None or self._enter(track, start, lead_in):
                    yield track, lead_in is not None

    def _within(self, frames: Iterator[Timed], track: Track | None, start: float, stop: float) -> Iterator[Timed]:
        """Yield the span's frames and those of its margins, and count only its own flaws."""
        earlier, latest, errors = None, None, 0
        for timed in frames:
            self.on_frame()
            if track:
                self.is_mistimed |= latest is not None and track.mistimed > 0
                self.errors += 0 if latest is None or timed.time >= stop else track.errors - errors
                track.mistimed, errors = 0, track.errors
            if timed.time < start - self.margin:
                earlier = timed if self.margin else None  # a slide may have been up for any time
                continue
            if earlier:
                yield earlier
                earlier = None
            if timed.time >= stop:
                self.end = timed.time
                if track and latest is not None and timed.time - latest > LEAP_SECONDS:
                    self.is_mistimed |= track.returns_before(stop, timed.time + PIECE_SECONDS)
                elif self.margin:
                    for later in takewhile(lambda later: later.time < stop + self.margin, chain([timed], frames)):
                        self.on_frame()
                        yield later
                return
            if timed.time >= start:
                self.errors += timed.frame.is_corrupt
                self.end, latest = round(timed.time + timed.duration, 6), timed.time
            yield timed
        if track:
            self.errors += track.errors - (0 if latest is None else errors)
            self.is_mistimed |= track.mistimed > 0

    def _enter(self, track: Track, start: float, lead_in: int) -> bool:
        if (track.jumps or track.is_stream) and not self.piece.entry:
            return lead_in == _LEAD_INS[0]  # the packets before it are read, and not decoded
        try:
            if track.jumps and self.piece.entry:
                if lead_in == _LEAD_INS[-1]:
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
