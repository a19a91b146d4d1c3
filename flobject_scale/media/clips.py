"""A stretch of any video as an upright H.264 MP4 with its sound. Packets are copied where that is exact."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, groupby
from typing import IO, cast

import av
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from flobject_scale.errors import BadInputError
from flobject_scale.files.disk import writing_to
from flobject_scale.media.colour import BT709, HDR
from flobject_scale.media.container import open_video
from flobject_scale.media.filtering import chain_for
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.media.render import Renderer, has_alpha, orientation, settle_matrix
from flobject_scale.media.sound import sound_packets
from flobject_scale.media.timeline import PieceReader
from flobject_scale.media.track import Timed, Track
from flobject_scale.settings import Clips

_TICK = Fraction(1, 90_000)
_MOST_REORDERED = 16
_IDR, _PARAMETER_SETS = 5, (7, 8)  # types of H.264's units; nothing refers across the first

Pictures = Callable[[OutputContainer], Iterator[av.Packet]]  # adds its track at once, and gives the packets in turn


class _CannotCopyError(Exception):
    """The packets of that stretch do not stand alone."""


def write_clip(
    files: list[IO[bytes]], piece: Piece, clip: Clip, settings: Clips, on_frame: Callable[[], None]
) -> ClipFacts:
    """Write the frames from `clip.start` up to `clip.end`. `files` are three handles of the video."""
    reader = PieceReader(files[0], piece, on_frame, span=(clip.start, clip.end))
    frames = iter(reader)
    if not (first := next(frames, None)):
        raise BadInputError(f"it has no frame at {clip.start:.2f} s")

    def write(pictures: Pictures) -> None:
        with writing_to(clip.path), av.open(clip.path, "w", "mp4", container_options={"movflags": "faststart"}) as out:
            tracks = pictures(out), sound_packets(replace(reader, file=files[1], span=(first.time, clip.end)), out)
            for packet in heapq.merge(*tracks, key=lambda packet: (packet.dts or 0) * (packet.time_base or 0)):
                on_frame()
                out.mux(packet)

    with suppress(_CannotCopyError):
        if not (settings.copy_packets and piece.codec == "h264" and _is_as_shown(first.frame)):
            raise _CannotCopyError
        write(lambda out: _copied(replace(reader, file=files[2], span=(first.time, clip.end)), out))
        return _facts_at(clip.path)
    write(lambda out: _encoded(first, frames, reader, clip, settings, out))
    return _facts_at(clip.path)


def clip_facts(file: IO[bytes]) -> ClipFacts:
    with open_video(file) as (container, stream):
        context = stream.codec_context
        return ClipFacts(stream.frames, context.width, context.height, bool(container.streams.audio))


def _facts_at(path: str) -> ClipFacts:
    with open(path, "rb") as file:
        return clip_facts(file)


def _is_as_shown(frame: av.VideoFrame) -> bool:
    is_ordinary = frame.format.name in ("yuv420p", "yuvj420p") and frame.color_trc not in HDR
    return is_ordinary and not frame.interlaced_frame and not any(orientation(frame))


def _copied(reader: PieceReader, out: OutputContainer) -> Iterator[av.Packet]:
    start, end = reader.span or reader.piece.span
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

    def retimed(origin: int) -> Iterator[av.Packet]:
        # Matroska has no decoding times. They are the display times in order, late by the depth of reordering.
        depth = track.stream.codec_context.reorder_depth
        shown = [step * track.usual_step for step in range(-depth, 0)]
        for packet in _up_to(chain([first], packets), track, start, end):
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


def _is_idr(packet: av.Packet, header: bytes) -> bool:
    data, position, length_bytes = bytes(packet), 0, header[4] % 4 + 1
    if not header.startswith(b"\1"):  # units follow start codes, and a stream may change its parameters among them
        units = [unit.rstrip(b"\0") for unit in data.split(b"\0\0\1")[1:] if unit]
        is_as_declared = all(unit in header for unit in units if unit and unit[0] % 32 in _PARAMETER_SETS)
        return is_as_declared and any(unit[:1] and unit[0] % 32 == _IDR for unit in units)
    while position + length_bytes < len(data):
        if data[position + length_bytes] % 32 == _IDR:
            return True
        position += length_bytes + int.from_bytes(data[position : position + length_bytes])
    return False


def _encoded(
    first: Timed, rest: Iterator[Timed], reader: PieceReader, clip: Clip, settings: Clips, out: OutputContainer
) -> Iterator[av.Packet]:
    frame, is_turned, ends = first.frame, orientation(first.frame)[0], dict[int, int]()
    width, height = (frame.height, frame.width) if is_turned else (frame.width, frame.height)
    is_rendered = not frame.format.name.startswith("yuv") or has_alpha(frame) or frame.color_trc in HDR
    settle_matrix(frame)
    options = {"crf": str(settings.crf), "preset": settings.preset}
    stream = out.add_stream("libx264", Fraction(reader.piece.rate).limit_denominator(1001), options)
    context = stream.codec_context
    context.width, context.height, context.time_base = width, height, _TICK
    context.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # the only way to keep an odd size
    context.sample_aspect_ratio = Fraction(reader.pixel_shape).limit_denominator(1000) ** (-1 if is_turned else 1)
    context.colorspace, context.color_primaries, context.color_trc = (
        (BT709,) * 3 if is_rendered else (frame.colorspace, frame.color_primaries, frame.color_trc)
    )
    context.color_range, context.thread_count, context.thread_type = ColorRange.MPEG, clip.threads, "FRAME"

    def stamped() -> Iterator[av.VideoFrame]:
        renderer, before = Renderer(), None
        for each, time, duration in chain([first], rest):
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
