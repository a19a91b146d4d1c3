"""Copying a span's H.264 packets into a clip, where that is exact."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import IO, cast

import av
from av.container import OutputContainer

from flobject_scale.media.colour import HDR
from flobject_scale.media.pieces import Clip, ClipFacts, Piece
from flobject_scale.media.video.clips.decoding import MOST_REORDERED, ClipTrack
from flobject_scale.media.video.clips.muxing import nominal_rate, write_mp4
from flobject_scale.media.video.clips.timing import counts_before, step_of
from flobject_scale.media.video.render import orientation
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.media.video.track import Track

_LEAST_HEADER_BYTES = 5  # of an H.264 track's extradata, which says how its NAL units are delimited
# Types of H.264's NAL units.
_IDR = 5  # a key frame that nothing refers across
_PARAMETER_SETS = (7, 8)


class _CannotCopyError(Exception):
    """The span's packets do not stand alone, so it must be encoded again."""


def copy_clip(
    open_file: Callable[[], IO[bytes]], piece: Piece, clip: Clip, on_frame: Callable[[], None]
) -> ClipFacts | None:
    """Write a clip from its source's own packets, or return None if that cannot be done.

    It must start exactly on an IDR frame, and need no frame from beyond its end.
    """
    if piece.codec != "h264":
        return None
    reader = PieceReader(open_file(), piece, on_frame, span=(clip.start, clip.end), track_of=ClipTrack)
    with closing(reader.tracks()) as attempts, suppress(_CannotCopyError):
        track = cast(ClipTrack, next(attempts)[0])
        packets = _own_packets(track, clip, step_of(piece))
        first = next(packets)
        decoder = replace(reader, file=open_file())
        timed = next(iter(decoder), None)
        if not timed or timed.time != clip.start or not _is_as_shown(timed.frame):
            return None

        def pictures(out: OutputContainer) -> Iterator[av.Packet]:
            stream = out.add_stream_from_template(track.stream)
            # The template has only the bitstream's pixel shape.
            stream.codec_context.sample_aspect_ratio = cast(ClipTrack, decoder.track).pixel_shape_at(clip.start)
            stream.codec_context.framerate = nominal_rate(piece)
            return _moved(chain([first], packets), stream)

        return write_mp4(clip.path, pictures, replace(reader, file=open_file()), clip.end - clip.start, track)
    return None


def _is_as_shown(frame: av.VideoFrame) -> bool:
    """Tell whether any player shows a frame as it is coded: 8-bit 4:2:0, and not HDR, interlaced or turned."""
    is_ordinary = frame.format.name in ("yuv420p", "yuvj420p") and frame.color_trc not in HDR
    return is_ordinary and not frame.interlaced_frame and not any(orientation(frame))


def _own_packets(track: Track, clip: Clip, step: float) -> Iterator[av.Packet]:
    """Yield a clip's packets, at least one, with times that count from its start. Or raise `_CannotCopyError`."""
    header = track.stream.codec_context.extradata or b""
    lacks_true_times = track.is_bare or track.is_avi or bool(track.jumps)
    if lacks_true_times or track.crop or len(header) < _LEAST_HEADER_BYTES or clip.end <= clip.start:
        raise _CannotCopyError
    track.decode_from = clip.start
    packets = track.packets_from_keyframe()
    first = next(packets, None)
    if not first or first.pts is None or track.seconds(first.pts) != clip.start or not _is_idr(first, header):
        raise _CannotCopyError
    for packet in _retimed(_packets_before(chain([first], packets), track, clip, step), track, first.pts):
        if packet.is_keyframe and _changes_parameters(packet, header):
            raise _CannotCopyError
        yield packet


def _moved(packets: Iterable[av.Packet], stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets as those of another track."""
    for packet in packets:
        packet.stream = stream
        yield packet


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


def _packets_before(packets: Iterable[av.Packet], track: Track, clip: Clip, step: float) -> Iterator[av.Packet]:
    """Yield the packets that are shown before a clip's end. Raise `_CannotCopyError` if they are not exactly the clip.

    That is so if one is flawed, is shown before its start, or comes after a packet that is shown past its end. It is
    also so if the clip has too little of the last frame, which an encoded one would leave out.
    """
    times_past_end: list[float] = []
    last = (clip.start, clip.start)  # the time of the latest frame, and its own end
    for packet in packets:
        if packet.pts is None or packet.is_corrupt or packet.is_discard or packet.has_sidedata("new_extradata"):
            raise _CannotCopyError
        time = track.seconds(packet.pts)
        if time >= clip.end:
            times_past_end.append(time)
            if len(times_past_end) > MOST_REORDERED:
                break
        elif times_past_end or time < clip.start:
            raise _CannotCopyError
        else:
            last = max(last, (time, track.seconds(packet.pts + (packet.duration or track.usual_step))))
            yield packet
    last_time, own_end = last
    if not counts_before(clip.end, last_time, min(times_past_end, default=own_end), step):
        raise _CannotCopyError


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
