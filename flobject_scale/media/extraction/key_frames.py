"""Decoding key frames and the frame after each, and reading nothing else where the container has an index."""

import math
from collections.abc import Iterator

import av
from av.container import InputContainer
from av.video.frame import PictureType

from flobject_scale.media.pieces import Entry
from flobject_scale.media.video.track import Track

_INDEXED = ("mov", "matroska", "avi")
_MOST_PACKETS = 40  # that are decoded for one pair, with frames reordered as far as they can be


class KeyTrack(Track):
    """A track of its first key frame, and then of those from `start` on that are `spacing` seconds apart."""

    def __init__(
        self, start: float, spacing: float, container: InputContainer, stream: av.VideoStream, jumps: tuple[Entry, ...]
    ) -> None:
        super().__init__(container, stream, jumps)
        self._start, self._spacing = start, spacing
        self._can_seek = container.format.name.startswith(_INDEXED) and not jumps

    def returns_before(self, time: float, horizon: float) -> bool:
        return False  # leaps are the rule here

    def _decoded(self, from_keyframe: bool) -> Iterator[av.VideoFrame]:
        due, pair = -math.inf, None
        for packet in self.packets():
            ticks = packet.dts if packet.pts is None or self.is_avi else packet.pts
            if packet.is_keyframe and ticks is not None and (time := self.seconds(ticks)) >= due:
                due, pair = self._start if time < self._start else time + self._spacing, pair or _Pair()
                pair.expect_key()
            if pair:
                errors = self.errors
                yield from pair.take(self._frames_of(packet), packet.is_discard)
                if not packet.is_keyframe and pair.is_before_key:
                    self.errors = errors  # frames that are shown before a key frame may refer to earlier ones
                if pair.is_over:
                    pair = None
                    self._pass_on(max(due, self.seconds(ticks or 0) + self.tick))
        if pair:
            yield from pair.take(self._frames_of(None), False)

    def _pass_on(self, time: float) -> None:
        """Go to the first key frame from a time on. Where that fails, the packets up to it are read and dropped."""
        self.decoder.flush_buffers()
        try:
            if self._can_seek:
                self.container.seek(self.origin + math.ceil(time / self.tick), stream=self.stream, backward=False)
        except av.FFmpegError as error:
            self.rule_out_memory(error)


class _Pair:
    """Follows the decoder's output until it has given each key frame that went in, and one frame more."""

    def __init__(self) -> None:
        self.is_before_key, self.is_over, self._was_hidden = True, False, False
        self._keys = self._packets = 0

    def expect_key(self) -> None:
        self._keys, self._packets = self._keys + 1, 0

    def take(self, frames: list[av.VideoFrame], is_hidden: bool) -> Iterator[av.VideoFrame]:
        self._packets, self._was_hidden = self._packets + (not is_hidden), self._was_hidden or is_hidden
        self.is_over = self._packets >= _MOST_PACKETS
        for frame in frames:
            if self.is_before_key and (frame.pict_type != PictureType.B or self._was_hidden):
                self.is_before_key = False
                frame.key_frame = True  # type: ignore[misc]  # an edit list may hide the true one
            if not self.is_before_key:
                self.is_over |= not self._keys
                self._keys = max(self._keys - frame.key_frame, 0)
                yield frame
