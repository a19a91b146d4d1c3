"""A span of any video as an upright H.264 MP4 with its sound, timecode and date.

Packets are copied where that is exact.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, timedelta
from fractions import Fraction
from functools import partial
from itertools import chain, groupby
from typing import IO, Any, cast

import av
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from flobject_scale.errors import BadInputError
from flobject_scale.files.disk import writing_to
from flobject_scale.media.colour import BT709, HDR
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.media.video.container import open_video
from flobject_scale.media.video.filtering import chain_for
from flobject_scale.media.video.render import Renderer, has_alpha, orientation, settle_matrix
from flobject_scale.media.video.sound import sound_packets
from flobject_scale.media.video.tags import recording_date
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.media.video.track import Timed, Track
from flobject_scale.settings import Clips

_TICK = Fraction(1, 90_000)
_MOST_REORDERED = 16  # packets that H.264 may decode before one and show after it
_LEAST_HEADER_BYTES = 5  # of an H.264 track's extradata, which says how its NAL units are delimited
_MAX_TIMECODE_BASE = 255  # a timecode track has one byte for it
# Types of H.264's NAL units.
_IDR = 5  # a key frame that nothing refers across
_PARAMETER_SETS = (7, 8)

# Adds a picture track to the output at once, and returns an iterator that makes its packets.
Pictures = Callable[[OutputContainer], Iterator[av.Packet]]


class _CannotCopyError(Exception):
    """The span's packets do not stand alone, so it must be encoded again."""


class _ShapedTrack(Track):
    """A track that notes where the shape of its pixels changes, as PyAV does not give that with each frame."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shapes = [(-math.inf, _as_fraction(self.stream.sample_aspect_ratio))]  # each with its first time

    def pixel_shape_at(self, time: float) -> Fraction:
        """Return a pixel's width over its height at a time that decoding has reached."""
        return next(shape for since, shape in reversed(self._shapes) if since <= time)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode a packet, and note its time if the shape of the pixels changes with it."""
        frames = super()._decode(packet)
        # Only streams leave the shape to the codec. Other containers have one of their own, which overrules it.
        if self.is_stream and packet and packet.pts is not None:
            shape = _as_fraction(self.decoder.sample_aspect_ratio)
            if shape != self._shapes[-1][1]:
                self._shapes.append((self.seconds(packet.pts), shape))
        return frames


def _as_fraction(ratio: Fraction | None) -> Fraction:
    """Return PyAV's ratio as a `Fraction`, or 1 if it is missing."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)


def write_clip(
    files: list[IO[bytes]], piece: Piece, clip: Clip, settings: Clips, on_frame: Callable[[], None]
) -> ClipFacts:
    """Write the frames from `clip.start` up to `clip.end`, by copying packets if possible, or else by encoding.

    `files` are three handles of the video, for decoding its picture, reading its sound, and copying its packets.
    """
    picture_file, sound_file, packet_file = files
    reader = PieceReader(picture_file, piece, on_frame, span=(clip.start, clip.end), track_of=_ShapedTrack)
    frames = iter(reader)
    first = next(frames, None)
    if not first:
        raise BadInputError(f"it has no frame at {clip.start:.2f} s")
    tags = _tags(reader, first.time)
    span = first.time, clip.end

    def write(pictures: Pictures) -> None:
        """Write the whole file anew, with that picture track and the sound interleaved by time."""
        with writing_to(clip.path), av.open(clip.path, "w", "mp4", container_options={"movflags": "faststart"}) as out:
            out.metadata.update(tags)
            tracks = pictures(out), sound_packets(replace(reader, file=sound_file, span=span), out)
            for packet in heapq.merge(*tracks, key=lambda packet: (packet.dts or 0) * (packet.time_base or 0)):
                on_frame()
                out.mux(packet)

    shape = _pixel_shape(reader, first.time)
    if settings.copy_packets and piece.codec == "h264" and _is_as_shown(first.frame):
        with suppress(_CannotCopyError):
            write(partial(_copied_packets, replace(reader, file=packet_file, span=span), shape))
            return _facts_at(clip.path)
    write(partial(_encoded_packets, chain([first], frames), piece, shape, clip, settings))
    # An MP4 declares one pixel shape, but a broadcast may switch from 4:3 to 16:9 a few frames after a cut. That shows
    # only in decoding, so the clip is encoded again if its middle turns out to differ from its first frame.
    middle_shape = _pixel_shape(reader, sum(span) / 2)
    if middle_shape != shape:
        write(partial(_encoded_packets, iter(reader), piece, middle_shape, clip, settings))
    return _facts_at(clip.path)


def _pixel_shape(reader: PieceReader, time: float) -> Fraction:
    """Return a pixel's width over its height at a time that the reader has reached."""
    return reader.track.pixel_shape_at(time) if isinstance(reader.track, _ShapedTrack) else Fraction(1)


def _tags(reader: PieceReader, time: float) -> dict[str, str]:
    """Return the timecode and the date of the frame at that time, as far as the source has them."""
    piece = reader.piece
    tags = {}
    if piece.timecode and piece.declared_rate:
        timecode = Timecode.of(piece.declared_rate, piece.timecode, piece.first_time)
        if timecode.base <= _MAX_TIMECODE_BASE:
            tags["timecode"] = timecode.at(time)
    date = recording_date(reader.track) if reader.track else None
    if date:
        with suppress(OverflowError):
            tags["creation_time"] = f"{date.astimezone(UTC) + timedelta(seconds=time):%Y-%m-%dT%H:%M:%SZ}"
    return tags


def _nominal_rate(piece: Piece) -> Fraction:
    """Return the rate to declare for a clip. The muxer reads its timecode at that rate."""
    rate = Timecode.of(piece.declared_rate).rate if piece.timecode and piece.declared_rate else piece.rate
    return Fraction(rate).limit_denominator(1001)


def _facts_at(path: str) -> ClipFacts:
    """Read back from a written clip its number of frames, its size, and whether it has sound."""
    with open(path, "rb") as file, open_video(file) as (container, stream):
        context = stream.codec_context
        return ClipFacts(stream.frames, context.width, context.height, bool(container.streams.audio))


def _is_as_shown(frame: av.VideoFrame) -> bool:
    """Tell whether any player shows a frame as it is coded: 8-bit 4:2:0, and not HDR, interlaced or turned."""
    is_ordinary = frame.format.name in ("yuv420p", "yuvj420p") and frame.color_trc not in HDR
    return is_ordinary and not frame.interlaced_frame and not any(orientation(frame))


def _copied_packets(reader: PieceReader, pixel_shape: Fraction, out: OutputContainer) -> Iterator[av.Packet]:
    """Add a picture track to `out`, and return the span's own H.264 packets for it.

    The span must start exactly on an IDR frame. This, or the iterator later on, may raise `_CannotCopyError`.
    """
    start, end = reader.bounds
    attempts = reader.tracks()
    track, _ = next(attempts)
    header = track.stream.codec_context.extradata or b""
    lacks_true_times = track.is_bare or track.is_avi or bool(track.jumps)
    if lacks_true_times or track.crop or len(header) < _LEAST_HEADER_BYTES:
        raise _CannotCopyError
    track.decode_from = start
    packets = track.packets_from_keyframe()
    first = next(packets, None)
    if not first or first.pts is None or track.seconds(first.pts) != start or not _is_idr(first, header):
        raise _CannotCopyError
    stream = out.add_stream_from_template(track.stream)
    stream.codec_context.sample_aspect_ratio = pixel_shape  # the template has only the bitstream's
    stream.codec_context.framerate = _nominal_rate(reader.piece)

    def copied(origin: int) -> Iterator[av.Packet]:
        """Yield the span's packets for the new track, with times that count from `origin`."""
        for packet in _retimed(_packets_before(chain([first], packets), track, start, end), track, origin):
            if packet.is_keyframe and _changes_parameters(packet, header):
                raise _CannotCopyError
            packet.stream = stream
            yield packet
        attempts.close()  # it has kept the video open

    return copied(first.pts)


def _retimed(packets: Iterable[av.Packet], track: Track, origin: int) -> Iterator[av.Packet]:
    """Yield packets with display times (pts) that count from the timestamp `origin`, and new decoding times (dts).

    Matroska stores no decoding times, so they are made up: the display times are sorted, and handed out as many packets
    late as the codec reorders frames. Raises `_CannotCopyError` if the result does not rise.
    """
    depth = track.stream.codec_context.reorder_depth
    unused_times = [step * track.usual_step for step in range(-depth, 0)]  # a heap
    last_dts = -math.inf
    for packet in packets:
        pts = cast(int, packet.pts) - origin
        dts = heapq.heappushpop(unused_times, pts)
        if dts <= last_dts:
            raise _CannotCopyError
        last_dts = dts
        packet.pts = pts
        packet.dts = dts
        packet.duration = packet.duration or track.usual_step
        yield packet


def _packets_before(packets: Iterable[av.Packet], track: Track, start: float, end: float) -> Iterator[av.Packet]:
    """Yield the packets that are shown before `end`. Raise `_CannotCopyError` if they may not decode by themselves.

    That is so if one is flawed, is shown before `start`, or comes after a packet that is shown past `end`.
    """
    packets_past_end = 0
    for packet in packets:
        if packet.pts is None or packet.is_corrupt or packet.is_discard or packet.has_sidedata("new_extradata"):
            raise _CannotCopyError
        time = track.seconds(packet.pts)
        if time >= end:
            packets_past_end += 1
            if packets_past_end > _MOST_REORDERED:
                return
        elif packets_past_end or time < start:
            raise _CannotCopyError
        else:
            yield packet


def _changes_parameters(packet: av.Packet, header: bytes) -> bool:
    """Tell whether a packet of a stream has other parameter sets than its header, such as another shape."""
    units = _units_after_start_codes(packet) if _has_start_codes(header) else []
    return any(unit not in header for unit in units if _unit_type(unit[0]) in _PARAMETER_SETS)


def _has_start_codes(header: bytes) -> bool:
    """Tell from a track's header whether its NAL units follow start codes (Annex B), and not lengths as in MP4."""
    return not header.startswith(b"\1")


def _units_after_start_codes(packet: av.Packet) -> list[bytes]:
    """Split an Annex B packet into its NAL units."""
    units = (unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:])
    return [unit for unit in units if unit]


def _unit_type(first_byte: int) -> int:
    """Return the type of an H.264 NAL unit that starts with that byte."""
    return first_byte & 0b11111


def _is_idr(packet: av.Packet, header: bytes) -> bool:
    """Tell whether an H.264 packet holds an IDR frame. The track's header says how its NAL units are delimited."""
    if _has_start_codes(header):
        return any(_unit_type(unit[0]) == _IDR for unit in _units_after_start_codes(packet))
    data = bytes(packet)
    length_bytes = header[4] % 4 + 1  # each unit follows its length, whose size is in the header's fifth byte
    position = 0
    while position + length_bytes < len(data):
        if _unit_type(data[position + length_bytes]) == _IDR:
            return True
        position += length_bytes + int.from_bytes(data[position : position + length_bytes])
    return False


def _encoded_packets(
    frames: Iterator[Timed], piece: Piece, pixel_shape: Fraction, clip: Clip, settings: Clips, out: OutputContainer
) -> Iterator[av.Packet]:
    """Add a picture track to `out`, and return the packets that x264 makes of the frames."""
    first = next(frames)
    # With its AVX-512 code for rate control, x264 gives other bytes from one run to the next.
    options = {"crf": str(settings.crf), "preset": settings.preset, "x264-params": "cpu-independent=1"}
    stream = out.add_stream("libx264", _nominal_rate(piece), options)
    stream.codec_context.thread_count = clip.threads
    stream.codec_context.thread_type = "FRAME"
    encoder = _PictureEncoder(stream, first, pixel_shape, clip.end)
    return encoder.packets(chain([first], frames))


class _PictureEncoder:
    """Encodes frames upright, at their own times, and all at the size and in the colours of the first."""

    def __init__(self, stream: av.VideoStream, first: Timed, pixel_shape: Fraction, end: float) -> None:
        """Set the stream up from the first frame. `end` is the clip's, in the source's seconds."""
        frame = first.frame
        is_turned = orientation(frame)[0]
        self._stream = stream
        self._start = first.time
        self._end = end
        self._size = (frame.height, frame.width) if is_turned else (frame.width, frame.height)
        self._goes_through_rgb = not frame.format.name.startswith("yuv") or has_alpha(frame) or frame.color_trc in HDR
        self._ends: dict[int, int] = {}  # when each frame in the encoder ends, by its timestamp
        settle_matrix(frame)

        context = stream.codec_context
        context.width, context.height = self._size
        context.time_base = _TICK
        is_odd = any(side % 2 for side in self._size)
        context.pix_fmt = "yuv444p" if is_odd else "yuv420p"  # the only way to keep an odd size
        context.sample_aspect_ratio = 1 / pixel_shape if is_turned else pixel_shape
        context.colorspace = BT709 if self._goes_through_rgb else frame.colorspace
        context.color_primaries = BT709 if self._goes_through_rgb else frame.color_primaries
        context.color_trc = BT709 if self._goes_through_rgb else frame.color_trc
        context.color_range = ColorRange.MPEG

    def packets(self, frames: Iterable[Timed]) -> Iterator[av.Packet]:
        """Convert the frames to the track's size and format, and yield their packets."""
        scaler = VideoReformatter()
        pixel_format = self._stream.codec_context.pix_fmt
        # RGB goes back to YUV by BT.709's matrix. A frame that is YUV already keeps its own.
        matrix = Colorspace.ITU709 if self._goes_through_rgb else None
        for frame in _upright(self._stamped(frames)):
            converted = scaler.reformat(
                frame, *self._size, pixel_format, dst_colorspace=matrix, dst_color_range="MPEG", threads=1
            )
            converted.pict_type = PictureType.NONE  # x264 would otherwise copy the source's frame types
            yield from self._encode(converted)
        yield from self._encode(None)

    def _stamped(self, frames: Iterable[Timed]) -> Iterator[av.VideoFrame]:
        """Yield the frames with timestamps from the clip's start, as RGB if need be, and note when each ends."""
        renderer = Renderer()
        previous_pts = None
        for frame, time, duration in frames:
            if self._goes_through_rgb:
                frame = av.VideoFrame.from_ndarray(renderer.render(frame, *self._size), "rgb24")
            pts = round((time - self._start) / _TICK)
            frame.pts = pts
            frame.time_base = _TICK
            self._ends[pts] = round((min(time + duration, self._end) - self._start) / _TICK)
            if previous_pts is not None and previous_pts in self._ends:  # a frame lasts until the next
                self._ends[previous_pts] = pts
            previous_pts = pts
            yield frame

    def _encode(self, frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        """Yield the packets that a frame releases, or with none, those that are left, each with its duration."""
        for packet in self._stream.encode(frame):
            pts = packet.pts or 0
            packet.duration = max(self._ends.pop(pts, 0) - pts, 1)
            yield packet


def _upright(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield the frames deinterlaced, turned and mirrored. A change of format starts a new filter graph."""

    def format_and_filters(frame: av.VideoFrame) -> tuple:
        return frame.width, frame.height, frame.format.name, _upright_filters(frame)

    for (*_, filters), run in groupby(frames, format_and_filters):
        if not filters:
            yield from run
            continue
        first = next(run)
        graph = chain_for(first, *filters)
        for frame in chain([first], run, [None]):
            graph.vpush(frame)
            with suppress(BlockingIOError, EOFError):  # it needs another frame, or has given its last
                while True:
                    yield graph.vpull()


def _upright_filters(frame: av.VideoFrame) -> list[str]:
    """Return the FFmpeg filters that deinterlace, turn and mirror a frame, as far as it needs them."""
    swap, flip_x, flip_y = orientation(frame)
    needs = {
        "bwdif=send_frame": frame.interlaced_frame,
        "transpose=cclock_flip": swap,
        "hflip": flip_x,
        "vflip": flip_y,
    }
    return [name for name, is_needed in needs.items() if is_needed]
