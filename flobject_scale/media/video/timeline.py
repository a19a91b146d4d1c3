"""A video's frames with the times that a player shows, and its division into pieces that decode independently."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, takewhile
from typing import IO, NamedTuple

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
_STARTS_AT_ZERO = 0.05  # seconds; browsers may disagree with us on a clock that starts later
_PROBED_BYTES = 5_000_000  # FFmpeg may read so many on opening, and indexes them as if the clock never jumped


class _StepBackError(Exception):
    """The clock of a file that is no stream runs backwards, so its index cannot be trusted."""


class _Scan(NamedTuple):
    """What reading a video's packets to the end finds."""

    entries: dict[int, Entry]  # where to enter each piece, by its number, if no index tells
    last_time: float | None  # of the last frame; None if there was no packet


def survey(file: IO[bytes], on_frame: Callable[[], None] = lambda: None) -> list[Piece]:
    """Return a video's pieces, found by reading its packets without decoding them.

    The end is measured, as declared durations can be anything. If the clock turns out to step back, the whole file is
    read twice more: to list the clock's jumps, and then to scan it with those mended.
    """
    pieces = animation.survey_animation(file, on_frame)
    if pieces:
        return pieces
    is_fragmented = any(box.kind == b"moof" for box in mp4_boxes(file))
    scan = _Scan({}, None)
    jumps: tuple[Entry, ...] = ()
    try:
        with open_video(file) as (container, stream):
            format_name = container.format.name
            may_jump = is_fragmented or format_name.startswith(("flv", "matroska"))
            track = Track(container, stream)
            header = _header_of(track, file)
            # A format with no index, such as MPEG-TS, is read whole. Of others, the tail is enough, if a seek finds it.
            if track.is_stream or _seek_last_keyframe(track, may_jump):
                scan = _scan(track, may_jump)
        if scan.last_time is None:  # the tail had no packets, as in a truncated file, so read from the start
            with open_video(file) as (container, stream):
                scan = _scan(Track(container, stream), may_jump)
    except _StepBackError:
        with open_video(file) as (container, stream):
            jumps = tuple(_jumps(Track(container, stream)))
        with open_video(file) as (container, stream):
            scan = _scan(Track(container, stream, jumps), may_jump=False)
    if scan.last_time is None:
        raise BadInputError("its video track is empty")
    whole = header._replace(last_time=scan.last_time, jumps=jumps, suits_browsers=header.suits_browsers and not jumps)
    return _divided(whole, scan.entries, is_cut_short(file, format_name))


def _divided(whole: Piece, entries: dict[int, Entry], cut_short: bool) -> list[Piece]:
    """Divide a whole video into its pieces, of which only the last can be `cut_short`.

    `entries` says where to start reading each piece, by its number. A piece that has none, as in a long pause of the
    recording, takes that of the piece before.
    """
    total = int(max(whole.last_time, 0) // PIECE_SECONDS) + 1
    pieces = []
    entry = None
    for number in range(total):
        entry = entries.get(number, entry)
        is_last = number == total - 1
        pieces.append(whole._replace(number=number, total=total, entry=entry, cut_short=cut_short and is_last))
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
        suits_browsers=is_for_browsers and abs(track.origin * track.tick) < _STARTS_AT_ZERO,
        declared_rate=track.declared_rate,
        first_time=track.start_time,
    )


def _seek_last_keyframe(track: Track, may_jump: bool) -> bool:
    """Seek to the last key frame, so that only the tail need be scanned. Return False if the whole file must be.

    Where the clock may jump, that is the last key frame in the file's own index, and only if the index is in order.
    """
    target = track.origin + round(MAX_HOURS * 3600 / track.tick)  # beyond the end of any video
    try:
        if may_jump:
            track.container.seek(track.origin, stream=track.stream)  # Matroska loads its index at the first seek
            keyframes = [(entry.pos, entry.timestamp) for entry in track.stream.index_entries if entry.is_keyframe]
            steps_back = any(later < earlier for (_, earlier), (_, later) in pairwise(sorted(keyframes)))
            if not keyframes or steps_back:
                return False
            last_position, last_timestamp = keyframes[-1]
            if last_position < _PROBED_BYTES:  # FFmpeg may have made this index itself, ignoring any jumps
                return False
            if not track.is_mp4:
                target = last_timestamp
        track.container.seek(target, stream=track.stream)
    except av.FFmpegError as error:
        track.rule_out_memory(error)
        return False
    return True


def _scan(track: Track, may_jump: bool) -> _Scan:
    """Read a track's remaining packets without decoding them, and find its last frame's time.

    If the file has no usable index, also note the key frame at which each piece can be entered. With `may_jump`, raise
    `_StepBackError` if the clock steps back.
    """
    entries: dict[int, Entry] = {}
    last_time = None
    clock = Clock()
    needs_entries = track.is_stream or bool(track.jumps)
    for packet in track.packets():
        stamp = packet.dts if packet.pts is None else packet.pts
        ticks = track.offset if track.is_bare else stamp  # a bare stream has no timestamps, so its packets are counted
        if may_jump and ticks is not None:
            if clock.steps_back(track.seconds(ticks), packet.is_keyframe):
                raise _StepBackError
            clock.advance(track.seconds(ticks))
        time = last_time or 0.0  # a packet that has no time, or is not shown, does not move the end
        if ticks is not None and not track.is_hidden(packet):
            time = track.seconds(ticks)
        last_time = max(time, last_time or 0.0)
        if needs_entries and packet.is_keyframe and ticks is not None and packet.pos is not None:
            # Later key frames overwrite earlier ones, so each piece gets the last before its margin and lead-in.
            next_piece = int((time + MARGIN_SECONDS + _LEAD_INS[0]) // PIECE_SECONDS) + 1
            entries[next_piece] = Entry(packet.pos, track.offset)
    if last_time and last_time > MAX_HOURS * 3600:
        raise BadInputError(f"its timestamps run past the limit of {MAX_HOURS:,} hours")
    return _Scan(entries, last_time)


def _jumps(track: Track) -> Iterator[Entry]:
    """Read a whole track, and yield each place where its clock jumps, with the offset that makes it run on."""
    clock = Clock()
    offset = 0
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
    on_frame: Callable[[], None] = lambda: None  # called for each frame, as a sign of life
    may_seek: bool = True  # False decodes from the start of the file
    span: tuple[float, float] | None = None  # seconds to read in place of the piece's own. They start in it
    track_of: Callable[..., Track] = Track  # takes the container, the stream and the jumps
    buffer_bytes: int = BUFFER_BYTES
    margin: float = 0  # seconds more on each side; the last frame before those comes too
    starts_with_showing: bool = False  # whether the last frame before the span comes too, even with no margin
    pixel_shape: float = 1.0  # width over height
    end: float = 0.0  # of the last frame in the span
    errors: int = 0  # damaged frames and packets in the span
    is_mistimed: bool = False  # whether frames were dropped for their times
    track: Track | None = field(default=None, init=False)  # the one being read; an animation has none

    @property
    def bounds(self) -> tuple[float, float]:
        """The start and stop of what is read, without the margins."""
        return self.span or self.piece.span

    def __iter__(self) -> Iterator[Timed]:
        """Yield the frames of the span and its margins. If a seek lands too late, it is tried again further back."""
        if self.piece.codec in animation.CODECS:
            yield from self._within(animation.animation_frames(self.file), None)
            return
        start = self.bounds[0] - self.margin
        for track, has_sought in self.tracks():
            frames = track.frames(from_keyframe=has_sought)
            first = list(islice(frames, 1))  # empty if there is no frame
            starts_early_enough = bool(first) and first[0].time <= start
            if starts_early_enough or not has_sought:
                yield from self._within(chain(first, frames), track)
                return

    def tracks(self) -> Generator[tuple[Track, bool], None, None]:
        """Yield attempts at reaching the span: a newly opened track, and whether it skips the start of the file.

        The first attempt aims a short lead-in before the span, later ones further back, and the last reads from the
        start of the file. A seek can land too late, so the caller takes the first track that begins early enough. Each
        attempt sets `self.track` and `self.pixel_shape`, and its video stays open until the next.
        """
        start = self.bounds[0] - self.margin
        lead_ins = _LEAD_INS if start > 0 and self.may_seek else ()
        for lead_in in (*lead_ins, None):
            with open_video(self.file, self.buffer_bytes) as (container, stream):
                track = self.track_of(container, stream, self.piece.jumps)
                # The first attempt decodes from the last key frame before the span. If that gave no frame early
                # enough, later ones decode all that they read.
                track.decode_from = start if lead_in == _LEAD_INS[0] else -math.inf
                self.track = track
                self.pixel_shape = float(stream.sample_aspect_ratio or 1)
                if lead_in is None or self._seek_before(track, start, lead_in):
                    yield track, lead_in is not None

    def _within(self, frames: Iterator[Timed], track: Track | None) -> Iterator[Timed]:
        """Yield the frames of the span and its margins, after the last frame before them if there is a margin.

        It sets `self.end`, `self.errors` and `self.is_mistimed`, from the span alone. `track` is where the frames come
        from, or None for an animation.
        """
        start, stop = self.bounds
        before_margin = None  # the last frame before the margin. A slide may have been up for any time
        last_time = None  # the time of the last frame so far in the span itself
        errors_seen = 0  # the track's count at the last frame
        for timed in frames:
            self.on_frame()
            if track:
                if last_time is not None:  # the span has begun, so the track's faults since the last frame count
                    self.is_mistimed |= track.mistimed > 0
                    if timed.time < stop:
                        self.errors += track.errors - errors_seen
                track.mistimed = 0
                errors_seen = track.errors
            if timed.time < start - self.margin:
                before_margin = timed if self.margin or self.starts_with_showing else None
                continue
            if before_margin:
                yield before_margin
                before_margin = None
            if timed.time >= stop:
                self.end = timed.time
                if track and last_time is not None and timed.time - last_time > LEAP_SECONDS:
                    # A leap out of the span may be a false time, with more of the span's frames behind it.
                    self.is_mistimed |= track.returns_before(stop, timed.time + PIECE_SECONDS)
                elif self.margin:
                    yield from self._until(stop + self.margin, chain([timed], frames))
                return
            if timed.time >= start:
                self.errors += timed.frame.is_corrupt
                self.end = round(timed.time + timed.duration, 6)
                last_time = timed.time
            yield timed
        if before_margin and self.starts_with_showing:  # the file's last frame is still up
            self.end = round(before_margin.time + before_margin.duration, 6)
            yield before_margin
        if track:  # the file ended in the span. If it gave no frame there, any of its errors may be why
            self.errors += track.errors if last_time is None else track.errors - errors_seen
            self.is_mistimed |= track.mistimed > 0

    def _until(self, stop: float, frames: Iterator[Timed]) -> Iterator[Timed]:
        """Yield the frames before a time."""
        for timed in takewhile(lambda timed: timed.time < stop, frames):
            self.on_frame()
            yield timed

    def _seek_before(self, track: Track, start: float, lead_in: int) -> bool:
        """Move a new track to about `lead_in` seconds before `start`. Return False if this attempt is of no use.

        A file with a valid index is sought by time. Any other relies on the piece's entry, the key frame that the
        survey noted for it. That leaves only one or two ways to try, so the remaining lead-ins return False.
        """
        entry = self.piece.entry
        is_first_attempt = lead_in == _LEAD_INS[0]
        target = track.origin + round((start - lead_in) / track.tick)
        try:
            if not (track.jumps or track.is_stream):  # the file's index can be trusted
                track.container.seek(target, stream=track.stream)
                return True
            if not entry:  # stay at the start; the packets before the span are then read, but not decoded
                return is_first_attempt
            if track.jumps:
                # A timestamp may occur twice in this file, so the seek can go wrong. The next attempt makes none, and
                # reads from the start of the file, passing over the packets before the entry.
                track.first_position = entry.position
                if is_first_attempt:
                    track.container.seek(target - entry.offset, stream=track.stream)
                return lead_in != _LEAD_INS[-1]
            if is_first_attempt:  # a format with no index, such as MPEG-TS, is entered by byte position
                track.container.seek(entry.position, unsupported_byte_offset=True)
                track.offset = entry.offset
            return is_first_attempt
        except av.FFmpegError as error:
            track.rule_out_memory(error)
            return False
