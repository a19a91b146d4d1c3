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
_MOST_REORDERED = 16
_MAX_TIMECODE_BASE = 255  # a timecode track has one byte for it
_IDR, _PARAMETER_SETS = 5, (7, 8)  # types of H.264's units; nothing refers across the first

Pictures = Callable[[OutputContainer], Iterator[av.Packet]]  # adds its track at once, and gives the packets in turn


class _CannotCopyError(Exception):
    """The packets of that span do not stand alone."""


class _ShapedTrack(Track):
    """A track that notes where the shape of its pixels changes, as PyAV does not give that with each frame."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shapes = [(-math.inf, _as_fraction(self.stream.sample_aspect_ratio))]  # each with its first time

    def pixel_shape_at(self, time: float) -> Fraction:
        return next(shape for since, shape in reversed(self._shapes) if since <= time)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        frames = super()._decode(packet)
        # Only streams leave the shape to the codec. Other containers have one of their own, which overrules it.
        if self.is_stream and packet and packet.pts is not None:
            shape = _as_fraction(self.decoder.sample_aspect_ratio)
            if shape != self._shapes[-1][1]:
                self._shapes.append((self.seconds(packet.pts), shape))
        return frames


def _as_fraction(ratio: Fraction | None) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)


def write_clip(
    files: list[IO[bytes]], piece: Piece, clip: Clip, settings: Clips, on_frame: Callable[[], None]
) -> ClipFacts:
    """Write the frames from `clip.start` up to `clip.end`. `files` are three handles of the video."""
    reader = PieceReader(files[0], piece, on_frame, span=(clip.start, clip.end), track_of=_ShapedTrack)
    frames = iter(reader)
    if not (first := next(frames, None)):
        raise BadInputError(f"it has no frame at {clip.start:.2f} s")
    tags = _tags(reader, first.time)
    span = first.time, clip.end

    def write(pictures: Pictures) -> None:
        with writing_to(clip.path), av.open(clip.path, "w", "mp4", container_options={"movflags": "faststart"}) as out:
            out.metadata.update(tags)
            tracks = pictures(out), sound_packets(replace(reader, file=files[1], span=span), out)
            for packet in heapq.merge(*tracks, key=lambda packet: (packet.dts or 0) * (packet.time_base or 0)):
                on_frame()
                out.mux(packet)

    shape = _pixel_shape(reader, first.time)
    with suppress(_CannotCopyError):
        if not (settings.copy_packets and piece.codec == "h264" and _is_as_shown(first.frame)):
            raise _CannotCopyError
        write(partial(_copied, replace(reader, file=files[2], span=span), shape))
        return _facts_at(clip.path)
    write(partial(_encoded, chain([first], frames), piece, shape, clip, settings))
    # An MP4 has one shape. A broadcast often changes its own a few frames after a cut, which is known only now.
    if (middle_shape := _pixel_shape(reader, sum(span) / 2)) != shape:
        write(partial(_encoded, iter(reader), piece, middle_shape, clip, settings))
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
    if date := reader.track and recording_date(reader.track):
        with suppress(OverflowError):
            tags["creation_time"] = f"{date.astimezone(UTC) + timedelta(seconds=time):%Y-%m-%dT%H:%M:%SZ}"
    return tags


def _nominal_rate(piece: Piece) -> Fraction:
    """Return the rate to declare for a clip. The muxer reads its timecode at that rate."""
    rate = Timecode.of(piece.declared_rate).rate if piece.timecode and piece.declared_rate else piece.rate
    return Fraction(rate).limit_denominator(1001)


def _facts_at(path: str) -> ClipFacts:
    with open(path, "rb") as file, open_video(file) as (container, stream):
        context = stream.codec_context
        return ClipFacts(stream.frames, context.width, context.height, bool(container.streams.audio))


def _is_as_shown(frame: av.VideoFrame) -> bool:
    is_ordinary = frame.format.name in ("yuv420p", "yuvj420p") and frame.color_trc not in HDR
    return is_ordinary and not frame.interlaced_frame and not any(orientation(frame))


def _copied(reader: PieceReader, pixel_shape: Fraction, out: OutputContainer) -> Iterator[av.Packet]:
    start, end = reader.bounds
    tracks = reader.tracks()
    track, _ = next(tracks)
    header = track.stream.codec_context.extradata or b""
    if track.is_bare or track.is_avi or track.jumps or track.crop or len(header) < 5:
        raise _CannotCopyError
    track.first_time = start
    packets = track.packets_from_keyframe()
    first = next(packets, None)
    if not first or first.pts is None or track.seconds(first.pts) != start or not _is_idr(first, header):
        raise _CannotCopyError
    stream = out.add_stream_from_template(track.stream)
    stream.codec_context.sample_aspect_ratio = pixel_shape  # the template has only the bitstream's
    stream.codec_context.framerate = _nominal_rate(reader.piece)

    def retimed(origin: int) -> Iterator[av.Packet]:
        # Matroska has no decoding times. They are the display times in order, late by the depth of reordering.
        depth = track.stream.codec_context.reorder_depth
        shown = [step * track.usual_step for step in range(-depth, 0)]
        for packet in _up_to(chain([first], packets), track, start, end):
            if packet.is_keyframe and _changes_parameters(packet, header):
                raise _CannotCopyError
            packet.pts = pts = cast(int, packet.pts) - origin
            packet.dts, packet.stream = heapq.heappushpop(shown, pts), stream
            if packet.dts <= last[0]:
                raise _CannotCopyError
            last[0] = packet.dts
            packet.duration = packet.duration or track.usual_step
            yield packet
        tracks.close()

    last = [-math.inf]
    return retimed(first.pts)


def _up_to(packets: Iterable[av.Packet], track: Track, start: float, end: float) -> Iterator[av.Packet]:
    """Yield the packets that are shown before `end`, if none of them comes after one that is not."""
    later = 0
    for packet in packets:
        if packet.pts is None or packet.is_corrupt or packet.is_discard or packet.has_sidedata("new_extradata"):
            raise _CannotCopyError
        if (time := track.seconds(packet.pts)) >= end:
            if (later := later + 1) > _MOST_REORDERED:
                return
        elif later or time < start:
            raise _CannotCopyError
        else:
            yield packet


def _changes_parameters(packet: av.Packet, header: bytes) -> bool:
    """Tell whether a packet of a stream has other parameter sets than its header, such as another shape."""
    units = _units_after_start_codes(packet) if _has_start_codes(header) else []
    return any(unit not in header for unit in units if unit[0] % 32 in _PARAMETER_SETS)


def _has_start_codes(header: bytes) -> bool:
    return not header.startswith(b"\1")


def _units_after_start_codes(packet: av.Packet) -> list[bytes]:
    units = (unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:])
    return [unit for unit in units if unit]


def _is_idr(packet: av.Packet, header: bytes) -> bool:
    if _has_start_codes(header):
        return any(unit[0] % 32 == _IDR for unit in _units_after_start_codes(packet))
    data, position, length_bytes = bytes(packet), 0, header[4] % 4 + 1
    while position + length_bytes < len(data):
        if data[position + length_bytes] % 32 == _IDR:
            return True
        position += length_bytes + int.from_bytes(data[position : position + length_bytes])
    return False


def _encoded(
    frames: Iterator[Timed], piece: Piece, pixel_shape: Fraction, clip: Clip, settings: Clips, out: OutputContainer
) -> Iterator[av.Packet]:
    first = next(frames)
    frame, is_turned, ends = first.frame, orientation(first.frame)[0], dict[int, int]()
    width, height = (frame.height, frame.width) if is_turned else (frame.width, frame.height)
    is_rendered = not frame.format.name.startswith("yuv") or has_alpha(frame) or frame.color_trc in HDR
    settle_matrix(frame)
    # With its AVX-512 code for rate control, x264 gives other bytes from one run to the next.
    options = {"crf": str(settings.crf), "preset": settings.preset, "x264-params": "cpu-independent=1"}
    stream = out.add_stream("libx264", _nominal_rate(piece), options)
    context = stream.codec_context
    context.width, context.height, context.time_base = width, height, _TICK
    context.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # the only way to keep an odd size
    context.sample_aspect_ratio = 1 / pixel_shape if is_turned else pixel_shape
    context.colorspace, context.color_primaries, context.color_trc = (
        (BT709,) * 3 if is_rendered else (frame.colorspace, frame.color_primaries, frame.color_trc)
    )
    context.color_range, context.thread_count, context.thread_type = ColorRange.MPEG, clip.threads, "FRAME"

    def stamped() -> Iterator[av.VideoFrame]:
        renderer, before = Renderer(), None
        for each, time, duration in chain([first], frames):
            each = av.VideoFrame.from_ndarray(renderer.render(each, width, height), "rgb24") if is_rendered else each
            each.pts, each.time_base = round((time - first.time) / _TICK), _TICK
            ends[each.pts] = round((min(time + duration, clip.end) - first.time) / _TICK)
            if before is not None and before in ends:
                ends[before] = each.pts
            before = each.pts
            yield each

    def packets() -> Iterator[av.Packet]:
        scaler, matrix = VideoReformatter(), Colorspace.ITU709 if is_rendered else None
        for each in chain(_upright(stamped()), [None]):
            if each is not None:
                each = scaler.reformat(
                    each, width, height, context.pix_fmt, dst_colorspace=matrix, dst_color_range="MPEG", threads=1
                )
                each.pict_type = PictureType.NONE
            for packet in stream.encode(each):
                packet.duration = max(ends.pop(packet.pts or 0, 0) - (packet.pts or 0), 1)
                yield packet

    return packets()


def _upright(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield the frames deinterlaced, turned and mirrored."""

    def kind(frame: av.VideoFrame) -> tuple:
        return frame.width, frame.height, frame.format.name, frame.interlaced_frame, orientation(frame)

    for (*_, is_interlaced, turns), alike in groupby(frames, kind):
        steps = zip(
            ("bwdif=send_frame", "transpose=cclock_flip", "hflip", "vflip"), (is_interlaced, *turns), strict=True
        )
        if not (filters := [name for name, is_needed in steps if is_needed]):
            yield from alike
            continue
        graph = chain_for(first := next(alike), *filters)
        for frame in chain([first], alike, [None]):
            graph.vpush(frame)
            with suppress(BlockingIOError, EOFError):
                while True:
                    yield graph.vpull()
