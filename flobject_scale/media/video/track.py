"""The packets and frames of a picture track, on one clock that runs forwards."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from operator import attrgetter
from typing import NamedTuple

import av
from av.container import InputContainer

from flobject_scale.media.memory import require_room
from flobject_scale.media.pieces import Entry
from flobject_scale.media.video.clock import MAX_STEP_BACK, MAX_STEP_FORWARD
from flobject_scale.media.video.container import BARE_STREAMS, TIMED_STREAMS, crop_of, decoder_of, frame_shape
from flobject_scale.media.video.filtering import filtered

LEAP_SECONDS = 1  # a step this long may be a false timestamp
_MAX_RATE = 1000  # this is the tick of a clock in milliseconds, and not a frame rate
_MAX_READ_ERRORS = 100
_MOST_HELD = 1000  # packets
_FILLER_BYTES = 8


@dataclass(eq=False)
class Skipped:
    """Stands in for a frame that was not decoded."""

    pts: int
    duration: int
    fill: Callable[[], None]  # sets `frame`
    frame: av.VideoFrame | None = None
    dts, is_corrupt = None, False

    def decoded(self) -> av.VideoFrame:
        if self.frame is None:
            self.fill()
        assert self.frame is not None
        return self.frame


class Timed(NamedTuple):
    frame: av.VideoFrame  # or, from a track that skips, `Skipped`
    time: float
    duration: float


class Track:
    """The packets of the picture track, with the clock's jumps and gaps mended. Times here are in its ticks."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, jumps: tuple[Entry, ...] = ()) -> None:
        self.container, self.stream, self.jumps = container, stream, jumps
        self.decoder, self.crop = decoder_of(stream), crop_of(stream)
        self.is_mp4 = container.format.name.startswith("mov")
        self.is_avi = container.format.name == "avi"
        self.is_bare = container.format.name in BARE_STREAMS
        self.is_stream = self.is_bare or container.format.name in TIMED_STREAMS
        self.tick = float(stream.time_base or 1)
        self.origin = 0 if self.is_bare else round((container.start_time or 0) / av.time_base / self.tick)
        rate = stream.codec_context.framerate if self.is_bare else stream.guessed_rate
        self.rate = float(rate if rate and rate < _MAX_RATE else 25)
        rates = [rate] if self.is_bare else [rate, stream.average_rate]
        self.declared_rate = next((float(rate) for rate in rates if rate and rate < _MAX_RATE), None)
        self.usual_step = max(round(1 / self.rate / self.tick), 1)
        self.offset = 0  # added to the file's timestamps; in a bare stream, the clock itself
        self.demuxed_streams: list[av.stream.Stream] = [stream]
        self.first_position = 0  # packets before it are passed over
        self.first_time = -math.inf  # decoding starts at the last key frame up to this many seconds
        self.errors = 0
        self.mistimed = 0  # frames that were dropped for a time far out of order

    @property
    def start_time(self) -> float:
        """The seconds at which the first frame is shown, as far as the header tells."""
        if self.is_bare or self.stream.start_time is None:
            return 0.0
        delay = self.stream.codec_context.reorder_depth * self.usual_step if self.is_avi else 0  # see `_stamped`
        return max(self.seconds(self.stream.start_time + delay), 0.0)

    def seconds(self, ticks: int) -> float:
        return round((ticks - self.origin) * self.tick, 6)

    def packets(self) -> Iterator[av.Packet]:
        previous = None
        packets = self._demuxed()
        for packet in dropwhile(lambda packet: (packet.pos or 0) < self.first_position, packets):
            if self.is_bare:
                # Display order is unknown until decoding, so only key frames get a time. The rest follow on.
                packet.pts, packet.dts = self.offset if packet.is_keyframe else None, None
            elif self.is_stream:
                if packet.dts is not None:
                    step = 0 if previous is None else packet.dts - previous
                    if not -MAX_STEP_BACK <= step * self.tick <= MAX_STEP_FORWARD:
                        self.offset += self.usual_step - step
                    previous = packet.dts
                    packet.dts += self.offset
                if packet.pts is not None:
                    packet.pts += self.offset
            elif self.jumps:
                if packet.pos is not None:
                    passed = bisect_right(self.jumps, packet.pos, key=attrgetter("position"))
                    self.offset = self.jumps[passed - 1].offset if passed else 0
                packet.pts, packet.dts = (None if at is None else at + self.offset for at in (packet.pts, packet.dts))
            yield packet
            self.offset += self.usual_step if self.is_bare else 0

    def packets_from_keyframe(self) -> Iterator[av.Packet]:
        """Yield the packets from the last key frame up to `first_time`, or else from the first."""
        packets, held = dropwhile(lambda packet: not _is_entry(packet), self.packets()), list[av.Packet]()
        for packet in packets:
            is_past = packet.pts is not None and self.seconds(packet.pts) > self.first_time
            held = [] if _is_entry(packet) and packet.pts is not None and not is_past else held
            held.append(packet)
            if is_past or len(held) > _MOST_HELD:
                break
        yield from held
        yield from packets

    def frames(self, *, from_keyframe: bool) -> Iterator[Timed]:
        ticks = None
        for frame, stamp in self._stamped(self._decoded(from_keyframe)):
            if ticks is None:
                ticks = next(known for known in (stamp, frame.pts, self.origin) if known is not None)
            elif stamp is None or (self.is_bare and stamp <= ticks):
                ticks += self.usual_step
            elif stamp > ticks:
                ticks = stamp
            else:
                self.mistimed += (ticks - stamp) * self.tick > MAX_STEP_BACK
                continue  # a player drops a frame whose time has passed
            step = self.usual_step if self.is_bare else frame.duration or self.usual_step
            yield Timed(frame, max(self.seconds(ticks), 0.0), step * self.tick)

    def is_hidden(self, packet: av.Packet) -> bool:
        """Whether an edit list leaves a packet out. FFmpeg marks the fragment after a step back in the same way."""
        return packet.is_discard and not self.jumps

    def returns_before(self, time: float, horizon: float) -> bool:
        """Whether the packets still to come go back before a time, sooner than they reach the horizon."""
        if self.is_bare or self.is_avi:
            return False
        stamps = (packet.pts for packet in self.packets() if packet.pts is not None and not self.is_hidden(packet))
        return any(later < time for later in takewhile(lambda later: later < horizon, map(self.seconds, stamps)))

    def rule_out_memory(self, error: av.FFmpegError | None = None) -> None:
        """Raise MemoryError if a lack of memory is, or may be, why FFmpeg failed."""
        if isinstance(error, MemoryError):
            raise error
        require_room(math.prod(frame_shape(self.stream)))

    def _stamped(self, frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, int | None]]:
        """Yield each frame with its timestamp. A lone one far ahead is dropped, or all that follow would be late."""
        previous, doubtful = None, None
        for frame in frames:
            # AVI records no display times: they are those of the packets that release the frames.
            stamps = (frame.dts,) if self.is_avi else (frame.pts, frame.dts)
            stamp = next((stamp for stamp in stamps if stamp is not None), None)
            if doubtful and stamp is not None and (doubtful[1] - stamp) * self.tick > MAX_STEP_BACK:
                self.mistimed += 1
            elif doubtful:
                previous = doubtful[1]
                yield doubtful
            if stamp is not None and previous is not None and (stamp - previous) * self.tick > LEAP_SECONDS:
                doubtful = frame, stamp
            else:
                previous, doubtful = stamp, None
                yield frame, stamp
        if doubtful:
            yield doubtful

    def _demuxed(self) -> Iterator[av.Packet]:
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from (packet for packet in self.container.demux(self.demuxed_streams) if packet.size)
                return
            except av.FFmpegError as error:
                self.rule_out_memory(error)
                self.errors += 1

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        for packet in self.packets_from_keyframe() if from_keyframe else self.packets():
            yield from self._frames_of(packet)
        yield from self._frames_of(None)

    def _frames_of(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that a packet releases, or with none, those that are left. A failure is counted."""
        try:
            return self._decode(_unmarked(packet) if self.jumps and packet and packet.is_discard else packet)
        except av.FFmpegError as error:
            self.rule_out_memory(error)
            self.errors += packet is not None
            return []

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        frames = (
            self.stream.decode(packet) if self.decoder is self.stream.codec_context else self.decoder.decode(packet)
        )
        if any(frame.is_corrupt for frame in frames):
            self.rule_out_memory()
        return [filtered(frame, self.crop) for frame in frames] if self.crop else frames


def _is_entry(packet: av.Packet) -> bool:
    """Whether decoding can start there. Xvid pads an AVI with fillers, which its index marks as key frames."""
    return packet.is_keyframe and packet.size > _FILLER_BYTES


def _unmarked(packet: av.Packet) -> av.Packet:
    """Copy a packet without its discard flag, which cannot be cleared in place."""
    copy = av.Packet(packet.size)  # with the padding that decoders need
    copy.update(bytes(packet))
    for name in ("stream", "time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    return copy
