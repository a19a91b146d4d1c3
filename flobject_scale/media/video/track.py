"""The packets and frames of a picture track, on one clock that runs forwards."""

import math
from bisect import bisect_right
from collections.abc import Iterator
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
_MOST_HELD = 1000  # packets that are kept while looking for a later key frame
_DEFAULT_RATE = 25
_FILLER_BYTES = 8


class Timed(NamedTuple):
    """A frame, with the seconds at which a player shows it, and for how long."""

    frame: av.VideoFrame
    time: float
    duration: float


class Track:
    """Reads and decodes the picture track, and mends its clock's jumps and gaps.

    A "stream" is a format without an index, such as MPEG-TS. A "bare" one has no timestamps either, such as raw H.264.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream, jumps: tuple[Entry, ...] = ()) -> None:
        self.container = container
        self.stream = stream
        self.jumps = jumps
        self.decoder = decoder_of(stream)
        self.crop = crop_of(stream)
        self.is_mp4 = container.format.name.startswith("mov")
        self.is_avi = container.format.name == "avi"
        self.is_bare = container.format.name in BARE_STREAMS
        self.is_stream = self.is_bare or container.format.name in TIMED_STREAMS
        self.tick = float(stream.time_base or 1)  # seconds. Timestamps count these
        # The timestamp that a player shows as 0.
        self.origin = 0 if self.is_bare else round((container.start_time or 0) / av.time_base / self.tick)
        rate = stream.codec_context.framerate if self.is_bare else stream.guessed_rate
        self.rate = float(rate if rate and rate < _MAX_RATE else _DEFAULT_RATE)
        # `rate` falls back on a default. `declared_rate` is None unless the file itself gives a plausible one.
        rates = [rate] if self.is_bare else [rate, stream.average_rate]
        self.declared_rate = next((float(rate) for rate in rates if rate and rate < _MAX_RATE), None)
        self.usual_step = max(round(1 / self.rate / self.tick), 1)  # ticks from frame to frame
        self.offset = 0  # added to the file's timestamps; in a bare stream, the clock itself
        self.demuxed_streams: list[av.stream.Stream] = [stream]
        self.first_position = 0  # in bytes; packets before it are passed over
        self.decode_from = -math.inf  # decoding starts at the last key frame up to this many seconds
        self.errors = 0  # packets that could not be read or decoded
        self.mistimed = 0  # frames that were dropped for a time far out of order

    @property
    def start_time(self) -> float:
        """The seconds at which the first frame is shown, as far as the header tells."""
        if self.is_bare or self.stream.start_time is None:
            return 0.0
        # AVI stores only decoding times, and frames come out of the decoder as late as it reorders them.
        delay = self.stream.codec_context.reorder_depth * self.usual_step if self.is_avi else 0
        return max(self.seconds(self.stream.start_time + delay), 0.0)

    def seconds(self, ticks: int) -> float:
        """Convert a timestamp to the seconds that a player shows."""
        return round((ticks - self.origin) * self.tick, 6)

    def packets(self) -> Iterator[av.Packet]:
        """Yield the packets from the current position on, with their timestamps mended to run forwards."""
        packets = dropwhile(lambda packet: (packet.pos or 0) < self.first_position, self._demuxed())
        if self.is_bare:
            return self._timed_by_counting(packets)
        if self.is_stream:
            return self._mended_by_steps(packets)
        return self._mended_by_jumps(packets) if self.jumps else packets

    def packets_from_keyframe(self) -> Iterator[av.Packet]:
        """Yield the packets, starting at the last key frame up to the time `decode_from`, or else at the first one.

        Packets are held back until that time has passed, and dropped whenever a later key frame turns up.
        """
        packets = dropwhile(lambda packet: not _can_start_decoding(packet), self.packets())
        held: list[av.Packet] = []  # since the latest key frame
        for packet in packets:
            is_past = packet.pts is not None and self.seconds(packet.pts) > self.decode_from
            if _can_start_decoding(packet) and packet.pts is not None and not is_past:
                held = []
            held.append(packet)
            if is_past or len(held) > _MOST_HELD:
                break
        yield from held
        yield from packets

    def frames(self, *, from_keyframe: bool) -> Iterator[Timed]:
        """Decode the track, and yield frames whose times rise. One that has no timestamp follows on from the last.

        A frame whose time has passed is dropped, and counted in `self.mistimed` if it is far out. `from_keyframe` skips
        the packets before a key frame, as is needed after a seek.
        """
        ticks = None  # the timestamp of the last frame that was yielded
        for frame, stamp in self._stamped(self._decoded(from_keyframe)):
            if ticks is None:
                ticks = next(known for known in (stamp, frame.pts, self.origin) if known is not None)
            elif stamp is None or (self.is_bare and stamp <= ticks):
                ticks += self.usual_step
            elif stamp > ticks:
                ticks = stamp
            else:
                if (ticks - stamp) * self.tick > MAX_STEP_BACK:
                    self.mistimed += 1
                continue  # a player drops a frame whose time has passed
            step = self.usual_step if self.is_bare else frame.duration or self.usual_step
            yield Timed(frame, max(self.seconds(ticks), 0.0), step * self.tick)

    def is_hidden(self, packet: av.Packet) -> bool:
        """Tell whether an MP4's edit list leaves a packet out.

        FFmpeg also marks the packets after a step back of the clock as discarded. So in a file with jumps, the mark is
        ignored.
        """
        return packet.is_discard and not self.jumps

    def returns_before(self, time: float, horizon: float) -> bool:
        """Read on, and tell whether the clock comes back to before `time` without first reaching `horizon`.

        Both are in seconds. AVI and bare streams have no display times of their own, and give False.
        """
        if self.is_bare or self.is_avi:
            return False
        stamps = (packet.pts for packet in self.packets() if packet.pts is not None and not self.is_hidden(packet))
        packet_times = takewhile(lambda packet_time: packet_time < horizon, map(self.seconds, stamps))
        return any(packet_time < time for packet_time in packet_times)

    def rule_out_memory(self, error: av.FFmpegError | None = None) -> None:
        """Raise MemoryError if a lack of memory is, or may be, why FFmpeg failed."""
        if isinstance(error, MemoryError):
            raise error
        require_room(math.prod(frame_shape(self.stream)))

    def _timed_by_counting(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Give timestamps to the key frames of a stream that has none, such as raw H.264, by counting its packets.

        Other packets get none, since the order in which they are shown is unknown until they are decoded.
        """
        for packet in packets:
            packet.pts = self.offset if packet.is_keyframe else None
            packet.dts = None
            yield packet
            self.offset += self.usual_step

    def _mended_by_steps(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Shift a stream's timestamps so that each jump of its decoding times becomes the step of one frame."""
        previous = None
        for packet in packets:
            if packet.dts is not None:
                step = 0 if previous is None else packet.dts - previous
                if not -MAX_STEP_BACK <= step * self.tick <= MAX_STEP_FORWARD:
                    self.offset += self.usual_step - step
                previous = packet.dts
            self._add_offset(packet)
            yield packet

    def _mended_by_jumps(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Shift each packet's timestamps by the offset of the last jump before it in the file."""
        for packet in packets:
            if packet.pos is not None:
                passed = bisect_right(self.jumps, packet.pos, key=attrgetter("position"))
                self.offset = self.jumps[passed - 1].offset if passed else 0
            self._add_offset(packet)
            yield packet

    def _add_offset(self, packet: av.Packet) -> None:
        """Shift a packet's timestamps by the clock's current correction."""
        if packet.pts is not None:
            packet.pts += self.offset
        if packet.dts is not None:
            packet.dts += self.offset

    def _stamped(self, frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, int | None]]:
        """Yield each frame with its timestamp, but drop a lone frame whose timestamp is far ahead of its neighbours.

        Otherwise all that follow it would seem late. Dropped frames are counted in `self.mistimed`.
        """
        previous = None  # the last timestamp that was yielded
        leap = None  # a frame far ahead, with its timestamp. It is held until the next frame confirms or refutes it
        for frame in frames:
            # AVI records no display times: they are those of the packets that release the frames.
            stamp = frame.dts if self.is_avi or frame.pts is None else frame.pts
            if leap:
                _, leap_stamp = leap
                if stamp is not None and (leap_stamp - stamp) * self.tick > MAX_STEP_BACK:
                    self.mistimed += 1
                else:
                    previous = leap_stamp
                    yield leap
                leap = None
            if stamp is not None and previous is not None and (stamp - previous) * self.tick > LEAP_SECONDS:
                leap = frame, stamp
            else:
                previous = stamp
                yield frame, stamp
        if leap:
            yield leap

    def _demuxed(self) -> Iterator[av.Packet]:
        """Yield the packets that hold data. After an error in reading, count it and read on, up to a limit."""
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from (packet for packet in self.container.demux(self.demuxed_streams) if packet.size)
                return
            except av.FFmpegError as error:
                self.rule_out_memory(error)
                self.errors += 1

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        """Yield the decoder's frames in display order, and at the end those that it still holds."""
        for packet in self.packets_from_keyframe() if from_keyframe else self.packets():
            yield from self._frames_of(packet)
        yield from self._frames_of(None)

    def _frames_of(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Return the frames that a packet releases, or with none, those that are left. A failure is counted."""
        try:
            # FFmpeg marks the packets after a step back of the clock as discarded, but they are to be shown.
            if self.jumps and packet and packet.is_discard:
                packet = _unmarked(packet)
            return self._decode(packet)
        except av.FFmpegError as error:
            self.rule_out_memory(error)
            if packet is not None:
                self.errors += 1
            return []

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Decode a packet, and crop its frames as the container says."""
        is_own_decoder = self.decoder is self.stream.codec_context
        frames = self.stream.decode(packet) if is_own_decoder else self.decoder.decode(packet)
        if any(frame.is_corrupt for frame in frames):
            self.rule_out_memory()  # a decoder may report a failed allocation as a corrupt frame
        return [filtered(frame, self.crop) for frame in frames] if self.crop else frames


def _can_start_decoding(packet: av.Packet) -> bool:
    """Whether decoding can start there. Xvid pads an AVI with fillers, which its index marks as key frames."""
    return packet.is_keyframe and packet.size > _FILLER_BYTES


def _unmarked(packet: av.Packet) -> av.Packet:
    """Copy a packet without its discard flag, which cannot be cleared in place."""
    copy = av.Packet(packet.size)  # with the padding that decoders need
    copy.update(bytes(packet))
    for name in ("stream", "time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    return copy
