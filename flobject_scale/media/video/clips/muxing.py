"""A clip's MP4 file: its picture, its sound, its timecode and its date."""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, timedelta
from fractions import Fraction
from itertools import chain, pairwise

import av
from av.container import OutputContainer

from flobject_scale.files.disk import writing_to
from flobject_scale.media.pieces import ClipFacts, Piece
from flobject_scale.media.video.clips.decoding import ClipTrack
from flobject_scale.media.video.clips.timing import ROUNDING_SECONDS, exact_rate
from flobject_scale.media.video.sound import sound_packets
from flobject_scale.media.video.timecode import Timecode
from flobject_scale.media.video.timeline import PieceReader

_MAX_TIMECODE_BASE = 255  # a timecode track has one byte for it
_SAME_RATE = 1e-4  # as 29.97 and 30000/1001 are

# Adds a picture track to the output at once, and returns an iterator that makes its packets.
Pictures = Callable[[OutputContainer], Iterator[av.Packet]]


def write_mp4(
    path: str, pictures: Pictures, sound: PieceReader, seconds: float, track: ClipTrack | None, fps: float | None = None
) -> ClipFacts:
    """Write a file anew, with that picture track and so many seconds of sound interleaved by time.

    `sound` is an unused reader of the clip's span, and `track` is the one that the pictures come from. `fps` is their
    rate, if it is not the source's own.
    """
    frames = 0
    with writing_to(path), av.open(path, "w", "mp4", container_options={"movflags": "faststart"}) as out:
        out.metadata.update(_tags(sound.piece, track, sound.bounds[0], fps))
        tracks = [_lasting(pictures(out), seconds)]
        if track and track.has_sound:
            tracks.append(sound_packets(sound, seconds, out))
        picture = out.streams.video[0]
        for packet in heapq.merge(*tracks, key=_decoding_time):
            sound.on_frame()
            frames += packet.stream is picture
            out.mux(packet)
        return ClipFacts(frames, picture.codec_context.width, picture.codec_context.height, bool(out.streams.audio))


def _lasting(packets: Iterator[av.Packet], seconds: float) -> Iterator[av.Packet]:
    """Yield a picture track's packets, with the last one timed so that the track lasts so many seconds.

    An MP4 stores the steps between decoding times, and only the last packet's duration. Where frames are reordered, a
    slide at the end of a clip would otherwise lose its time.
    """
    first_dts = None
    for packet, following in pairwise(chain(packets, [None])):
        assert packet is not None
        assert packet.pts is not None
        assert packet.dts is not None
        if first_dts is None:
            first_dts = packet.dts
        if following is None:
            packet.dts = max(packet.dts, packet.pts + first_dts)  # or it would be shown beyond the end
            packet.duration = max(round(seconds / packet.time_base) - (packet.dts - first_dts), 1)
        yield packet


def _decoding_time(packet: av.Packet) -> float:
    """Return the seconds at which a packet is decoded."""
    return (packet.dts or 0) * float(packet.time_base or 0)


def nominal_rate(piece: Piece) -> Fraction:
    """Return the rate to declare for a clip that has its source's frames. The muxer reads its timecode at that rate."""
    return exact_rate(Timecode.of(piece.declared_rate).rate if piece.timecode and piece.declared_rate else piece.rate)


def _tags(piece: Piece, track: ClipTrack | None, time: float, fps: float | None) -> dict[str, str]:
    """Return the timecode and the date of the frame at that time, as far as the source has them.

    A clip at another rate gets no timecode, since its frames would count to other labels than the source's.
    """
    tags = {}
    if piece.timecode and piece.declared_rate:
        timecode = Timecode.of(piece.declared_rate, piece.timecode, piece.first_time)
        keeps_rate = not fps or math.isclose(fps, timecode.rate, rel_tol=_SAME_RATE)
        if keeps_rate and timecode.base <= _MAX_TIMECODE_BASE:
            # `at` takes the nearest frame, and a clip with `fps` starts with the one that is showing.
            tags["timecode"] = timecode.at(time + ROUNDING_SECONDS - 0.5 / fps if fps else time)
    if track and track.date:
        with suppress(OverflowError):
            tags["creation_time"] = f"{track.date.astimezone(UTC) + timedelta(seconds=time):%Y-%m-%dT%H:%M:%SZ}"
    return tags
