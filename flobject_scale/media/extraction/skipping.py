"""Leaving out the frames that no other refers to, and decoding one after all if it turns out to matter.

Such a frame can only be decoded at its place among the packets, before anything is known of its picture. So a
`Forecast` guesses which will matter. A wrong guess costs time and changes no result: a second decoder then goes through
the kept packets from the last key frame.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from weakref import WeakValueDictionary

import av
from av.container import InputContainer

from flobject_scale.media.extraction.forecast import Forecast
from flobject_scale.media.pieces import Entry
from flobject_scale.media.video.container import frame_shape
from flobject_scale.media.video.track import Skipped, Track

_MIN_PIXELS = 400_000  # a smaller frame is decoded in less time than it takes to make sure that it is not needed
_AHEAD = 12  # packets whose sizes are known before one is decoded
_BEHIND = 64  # packets for which a skipped frame can still be asked for
_MAX_KEPT_BYTES = 32 * 2**20
_LONGEST_RUN = 2  # of skipped frames; a longer one could hide a whole shot
_RECALLED_BEFORE = 10  # frames, as those around a wanted one are soon wanted too


class CannotSkipError(Exception):
    """The track is irregular, and only decoding all of it gives the right frames and flaws."""


class SkippingTrack(Track):
    """A track that yields `Skipped` in place of the frames that it leaves out."""

    def __init__(
        self,
        forecast: Forecast,
        open_again: Callable[[], av.VideoStream],
        container: InputContainer,
        stream: av.VideoStream,
        jumps: tuple[Entry, ...],
    ) -> None:
        super().__init__(container, stream, jumps)
        self._forecast, self._recall = forecast, _Recall(open_again, _RECALLED_BEFORE * self.usual_step)
        is_timed = not (self.is_avi or self.is_bare or jumps or self.crop)
        self._can_skip = is_timed and math.prod(frame_shape(stream)) >= _MIN_PIXELS and _has_safe_skips(stream)
        self._pending: list[tuple[int, int]] = []  # the time and duration of each packet that may have been skipped
        self._highest, self._last, self._run = -math.inf, 0, 0
        forecast.begin(self.rate, self._can_skip)

    def returns_before(self, time: float, horizon: float) -> bool:
        if self._can_skip:  # the packets that were read ahead would be missed
            raise CannotSkipError
        return super().returns_before(time, horizon)

    def packets(self) -> Iterator[av.Packet]:
        return self._previewed(super().packets()) if self._can_skip else super().packets()

    def _previewed(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        ahead = deque[av.Packet]()
        for packet in packets:
            if packet.pts is None or packet.has_sidedata("new_extradata"):
                raise CannotSkipError
            self._forecast.preview(self.seconds(packet.pts), packet.size, packet.is_keyframe)
            ahead.append(packet)
            if len(ahead) > _AHEAD:
                yield ahead.popleft()
        yield from ahead

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        if not self._can_skip:
            return super()._decode(packet)
        if packet is not None:
            self._recall.keep(packet)
            self.stream.codec_context.skip_frame = "NONREF" if self._chooses_to_skip(packet) else "DEFAULT"
        shown: list = []
        for frame in super()._decode(packet):
            if frame.is_corrupt or frame.pts is None:
                raise CannotSkipError
            while self._pending and self._pending[0][0] <= frame.pts:
                pts, duration = heapq.heappop(self._pending)
                if pts < frame.pts:
                    self._forecast.saved += 1
                    shown.append(self._recall.stand_in(pts, duration, self._forecast))
            shown.append(frame)
        if self.errors or self.mistimed or (packet is None and self._pending):
            raise CannotSkipError
        return shown

    def _chooses_to_skip(self, packet: av.Packet) -> bool:
        pts = packet.pts or 0
        is_reordered, self._highest = pts < self._highest, max(pts, self._highest)
        run = self._run + 1 if 0 < pts - self._last < 1.5 * self.usual_step else 1
        skips = is_reordered and run <= _LONGEST_RUN and not packet.is_discard and self._recall.covers(pts)
        skips = skips and not self._forecast.needs(self.seconds(pts))
        self._last, self._run = pts, run if skips else 0
        if skips:
            heapq.heappush(self._pending, (pts, packet.duration or 0))
        return skips


def _has_safe_skips(stream: av.VideoStream) -> bool:
    """Whether it has reordered whole frames, and FFmpeg skips only those that nothing needs."""
    context = stream.codec_context
    header, codec = context.extradata or b"", context.codec.canonical_name
    # An HEVC frame that its own temporal layer does not refer to may still serve a higher one.
    has_one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    is_progressive = context.field_order <= 1
    return bool(context.has_b_frames) and is_progressive and (codec == "h264" or (codec == "hevc" and has_one_layer))


class _Recall:
    """Keeps the packets from a key frame on, and decodes them again on request."""

    def __init__(self, open_again: Callable[[], av.VideoStream], lead: int) -> None:
        self._open_again, self._lead = open_again, lead
        self._stream: av.VideoStream | None = None
        self._packets, self._bytes = deque[av.Packet](), 0
        self._dropped = 0  # packets are numbered from the track's first
        self._keys = deque[tuple[int, int]]()  # the kept key frames' numbers and times
        self._next, self._latest = -1, -math.inf  # the second decoder's next packet, and the last time that it gave
        self._stand_ins = WeakValueDictionary[int, Skipped]()

    def keep(self, packet: av.Packet) -> None:
        number = self._dropped + len(self._packets)
        self._packets.append(packet)
        self._bytes += packet.size
        if packet.is_keyframe:
            self._keys.append((number, packet.pts or 0))
        if len(self._keys) > 1 and self._keys[1][0] < number - _BEHIND:
            self._keys.popleft()
        if self._keys and self._bytes > 2 * _MAX_KEPT_BYTES:
            self._keys.popleft()
        for _ in range((self._keys[0][0] if self._keys else number + 1) - self._dropped):
            self._bytes -= self._packets.popleft().size
            self._dropped += 1

    def covers(self, pts: int) -> bool:
        return bool(self._keys) and self._keys[0][1] < pts and self._bytes <= _MAX_KEPT_BYTES

    def stand_in(self, pts: int, duration: int, forecast: Forecast) -> Skipped:
        self._stand_ins[pts] = skipped = Skipped(pts, duration, partial(self._fill, pts, forecast))
        return skipped

    def _fill(self, pts: int, forecast: Forecast) -> None:
        """Give the stand-in of that time its frame, and those that are passed on the way theirs."""
        if (key := max((number for number, time in self._keys if time <= pts), default=None)) is None:
            raise CannotSkipError
        self._stream = stream = self._stream or self._open_again()
        if self._next < key or self._latest >= pts:
            stream.codec_context.flush_buffers()
            self._next, self._latest = key, -math.inf
        for packet in (*islice(self._packets, self._next - self._dropped, None), None):
            is_early = packet is not None and (packet.pts or 0) < pts - self._lead
            stream.codec_context.skip_frame = "NONREF" if is_early else "DEFAULT"
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                raise CannotSkipError from None
            self._next = -1 if packet is None else self._next + 1
            forecast.missed(len(frames))
            for frame in frames:
                self._latest = frame.pts or 0
                if (skipped := self._stand_ins.get(self._latest)) and not frame.is_corrupt:
                    skipped.frame = frame
            if self._latest >= pts:
                break
        if self._stand_ins[pts].frame is None:
            raise CannotSkipError
