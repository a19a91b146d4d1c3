"""Decoding key frames and the frame after each, and reading nothing else where the container has an index."""

import math
from collections.abc import Iterator

import av
from av.container import InputContainer
from av.video.frame import PictureType

from flobject_scale.media.pieces import Entry
from flobject_scale.media.video.track import Track

_INDEXED = ("mov", "matroska", "avi")  # formats in which a seek finds the next key frame
_MOST_PACKETS = 40  # that are decoded for one key frame and the next, with frames reordered as far as they can be


class KeyTrack(Track):
    """A track that decodes only some key frames, each with the frame after it.

    They are its first key frame, and then those from `start` on that are at least `spacing` seconds apart.
    """

    def __init__(
        self, start: float, spacing: float, container: InputContainer, stream: av.VideoStream, jumps: tuple[Entry, ...]
    ) -> None:
        super().__init__(container, stream, jumps)
        self._start = start
        self._spacing = spacing
        self._can_seek = container.format.name.startswith(_INDEXED) and not jumps

    def returns_before(self, time: float, horizon: float) -> bool:
        """Return False without looking: this track leaps on purpose, so a leap is no sign of a false time."""
        return False

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        """Yield only the wanted key frames, each with the frame after it, and skip the packets in between.

        A burst of decoding starts at a wanted key frame, and lasts until the frame after that has come out, which can
        take several packets. `from_keyframe` is ignored.
        """
        next_key_time = -math.inf
        burst = None
        for packet in self.packets():
            ticks = packet.dts if packet.pts is None or self.is_avi else packet.pts
            if packet.is_keyframe and ticks is not None and self.seconds(ticks) >= next_key_time:
                time = self.seconds(ticks)
                next_key_time = self._start if time < self._start else time + self._spacing
                burst = burst or _Burst()
                burst.expect_key()
            if burst:
                errors_before = self.errors
                yield from burst.take(self._frames_of(packet), packet.is_discard)
                if not packet.is_keyframe and burst.is_before_key:
                    self.errors = errors_before  # no damage: this frame may refer to ones that were skipped
                if burst.is_over:
                    burst = None
                    self._leap_to(max(next_key_time, self.seconds(ticks or 0) + self.tick))
        if burst:
            yield from burst.take(self._frames_of(None), is_hidden=False)

    def _leap_to(self, time: float) -> None:
        """Go to the first key frame from a time on. Where that fails, the packets up to it are read and dropped."""
        self.decoder.flush_buffers()
        try:
            if self._can_seek:
                self.container.seek(self.origin + math.ceil(time / self.tick), stream=self.stream, backward=False)
        except av.FFmpegError as error:
            self.rule_out_memory(error)


class _Burst:
    """Follows the decoder's output until it has given each key frame that went in, and one frame more."""

    def __init__(self) -> None:
        self.is_before_key = True  # whether the first key frame has yet to come out
        self.is_over = False
        self._has_hidden_packet = False
        self._awaited_keys = 0
        self._packets = 0  # since the last key frame

    def expect_key(self) -> None:
        """Note that a key frame's packet is about to go into the decoder."""
        self._awaited_keys += 1
        self._packets = 0

    def take(self, frames: list[av.VideoFrame], is_hidden: bool) -> Iterator[av.VideoFrame]:
        """Yield the frames that one packet released, except B-frames that are shown before the first key frame.

        It sets `is_over` once a frame has followed the last awaited key frame, or too many packets have gone in.
        `is_hidden` says whether an MP4's edit list leaves that packet out. If one has hidden the key frame, the first
        frame to come out is marked as the key frame instead.
        """
        if is_hidden:
            self._has_hidden_packet = True
        else:
            self._packets += 1
        self.is_over = self._packets >= _MOST_PACKETS
        for frame in frames:
            if self.is_before_key:
                if frame.pict_type == PictureType.B and not self._has_hidden_packet:
                    continue
                self.is_before_key = False
                frame.key_frame = True  # type: ignore[misc]
            if not self._awaited_keys:
                self.is_over = True
            elif frame.key_frame:
                self._awaited_keys -= 1
            yield frame
