"""One pass of the decoder over a run of clips."""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any, NamedTuple

import av

from flobject_scale.media.video.clips.timing import Demand, Shown
from flobject_scale.media.video.container import sound_streams
from flobject_scale.media.video.tags import recording_date
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.media.video.track import Timed, Track

MOST_REORDERED = 16  # packets that H.264 may decode before one and show after it
_NEAR_DAMAGE_SECONDS = 0.5  # a gap between frames that is so near to damage is taken for lost frames


class Haste(NamedTuple):
    """Ways to decode faster, which give the same frames as long as the video is intact and progressive."""

    demand: Demand  # H.264 frames that it leaves out are skipped, unless others refer to them
    threads: int


class TooHastyError(Exception):
    """The video has turned out to be damaged or interlaced, and must be decoded again without `Haste`."""


class ClipTrack(Track):
    """A track that notes what clips need beside its frames. Those notes can be read after the video is closed."""

    def __init__(self, *arguments: Any, haste: Haste | None = None) -> None:
        super().__init__(*arguments)
        self.date = recording_date(self)
        self.has_sound = bool(sound_streams(self.stream))
        self.damage_times: list[float] = []
        self._shapes = [(-math.inf, _as_fraction(self.stream.sample_aspect_ratio))]  # each with its first time
        self._haste = None if self.is_avi or self.is_bare else haste  # these are timed by counting frames
        if self._haste and not self.is_stream:  # threads would tell of a stream's new shape too late
            self.decoder.thread_count = self._haste.threads
            self.decoder.thread_type = "FRAME"

    def pixel_shape_at(self, time: float) -> Fraction:
        """Return a pixel's width over its height at a time that decoding has reached."""
        return next(shape for since, shape in reversed(self._shapes) if since <= time)

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        """Yield the decoder's frames, less those that can be skipped, and note the times of damage."""
        packets = self.packets_from_keyframe() if from_keyframe else self.packets()
        if self._haste and self.decoder.name == "h264":
            packets = self._skipping(packets, self._haste.demand)
        time = 0.0
        errors = self.errors
        for packet in chain(packets, [None]):
            if packet and packet.pts is not None:
                time = self.seconds(packet.pts)
            frames = self._frames_of(packet)
            is_damaged = self.errors > errors or any(part.is_corrupt for part in (packet, *frames) if part)
            errors = self.errors
            if self._haste and (is_damaged or any(frame.interlaced_frame for frame in frames)):
                raise TooHastyError
            if is_damaged:
                self.damage_times.append(time)
            yield from frames

    def _skipping(self, packets: Iterator[av.Packet], demand: Demand) -> Iterator[av.Packet]:
        """Yield the packets, and before each, tell the decoder whether it may skip it.

        A frame is shown until the next in time, whose packet can come before or after its own. So this reads ahead.
        """
        waiting = deque[av.Packet]()
        stamps: list[int] = []  # of the latest packets, in order

        def released() -> av.Packet:
            packet = waiting.popleft()
            is_needed = True
            if packet.pts is not None and (following := bisect_right(stamps, packet.pts)) < len(stamps):
                is_needed = demand.includes(self.seconds(packet.pts), self.seconds(stamps[following]))
            self.decoder.skip_frame = "DEFAULT" if is_needed else "NONREF"
            return packet

        for packet in packets:
            waiting.append(packet)
            if packet.pts is not None and not self.is_hidden(packet):
                insort(stamps, packet.pts)
                del stamps[: -3 * MOST_REORDERED]
            if len(waiting) > MOST_REORDERED:
                yield released()
        while waiting:
            yield released()

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode a packet, and note its time if the shape of the pixels changes with it, as PyAV's frames lack that."""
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


def track_of(reader: PieceReader) -> ClipTrack | None:
    """Return the track that a reader has begun on. An animation has none."""
    return reader.track if isinstance(reader.track, ClipTrack) else None


def pixel_shape_at(reader: PieceReader, time: float) -> Fraction:
    """Return a pixel's width over its height at a time that the reader has reached."""
    track = track_of(reader)
    return track.pixel_shape_at(time) if track else Fraction(1)


def shown_frames(reader: PieceReader) -> Iterator[Shown]:
    """Yield a reader's frames. Each is shown until the next, unless frames were lost between them."""
    for timed, following in pairwise(chain(reader, [None])):
        assert timed
        own_end = round(timed.time + timed.duration, 6)
        # After the last, the reader has the time of the frame beyond its span, or else the end of the file.
        until = following.time if following else reader.end
        yield Shown(timed.frame, timed.time, own_end if _are_lost_after(timed, until, reader) else until)


def _are_lost_after(timed: Timed, next_time: float, reader: PieceReader) -> bool:
    """Tell whether damage, and not a variable rate, explains a gap between a frame and the next."""
    track = track_of(reader)
    if not track or next_time - timed.time < 1.5 * timed.duration:
        return False
    earliest = timed.time - _NEAR_DAMAGE_SECONDS
    return any(earliest <= time <= next_time + _NEAR_DAMAGE_SECONDS for time in track.damage_times)
