"""`Video`: the one handle through which other packages decode parts of a video."""

import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.files.storage import Info
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap
from flobject_scale.media.comparison.measures import Interval, Overview, SpanMeasures
from flobject_scale.media.pieces import Clip, ClipFacts, Footage, Piece, Proxy, piece_at
from flobject_scale.media.sandbox.decoder import Decoder, Readable, shared_decoder
from flobject_scale.settings import Clips, Settings


class Video:
    """A video file with its survey. Times are seconds as a player shows them.

    Making one surveys the file, which for a stream such as MPEG-TS means reading all of it. So keep the handle, or
    give its `pieces` to the next one: all of them, or those in which its spans will start. Surveying and decoding
    happen in the decoder's process, and raise `BadInputError` or `UnavailableError`.
    """

    def __init__(self, file: Readable, decoder: Decoder, pieces: Sequence[Piece] = ()) -> None:
        self._file = file
        self._decoder = decoder
        self.pieces = tuple(pieces or decoder.survey(file))

    @classmethod
    def open(cls, file: Info, settings: Settings, pieces: Sequence[Piece] = ()) -> Self:
        """Open a file on disk or in a bucket, with this process's shared decoder."""
        decoder = shared_decoder(settings.faults.stall_seconds)
        return cls(Readable.from_storage(file, settings.source), decoder, pieces)

    def piece_at(self, time: float) -> Piece:
        """Return the piece from which decoding reaches that time."""
        return piece_at(self.pieces, time)

    def frame_at(self, time: float) -> np.ndarray:
        """Return the first frame from that time on, as (height, width, 3) RGB at the size that a player shows."""
        piece = self.piece_at(time)
        return self._decoder.decode_span("frame", self._file, piece, (time, piece.span[1]))

    def frame_times(self, count: int) -> list[float]:
        """Return the times of the first `count` frames, or of all if there are fewer. It decodes those frames."""
        return self._decoder.decode_span("frame times", self._file, self.pieces[0], (0, math.inf), count)

    def timeline(self, *, is_intact: bool) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the times of all frames, and the width and height that a player shows.

        `is_intact` says that extraction met no damage, which spares most files from being decoded again.
        """
        return self._decoder.decode_span("timeline", self._file, self.pieces[0], (0, math.inf), is_intact)

    def pictures(self, start: float, end: float, size: tuple[int, int]) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the time and RGB picture of every frame of a span, at that width and height. Few are held at once."""
        key = secrets.token_hex()
        while True:
            piece = self.piece_at(start)
            batch, has_more = self._decoder.decode_span("pictures", self._file, piece, (start, end), size, key)
            yield from batch
            if not has_more:
                return
            start = math.nextafter(batch[-1][0], math.inf)

    def excerpt(self, start: float, end: float) -> bytes:
        """Return a span as a small, silent MP4 that a browser plays."""
        return self._decoder.decode_span("excerpt", self._file, self.piece_at(start), (start, end))

    def proxy(self, start: float, end: float, *, keys_every: float = math.inf, key_size: int = 0) -> Proxy:
        """Return nearly every frame of a span, small and grey.

        With `keys_every`, one frame in that many seconds also comes in colour, at the working size `key_size`.
        """
        span = (max(start, 0), end)
        return self._decoder.decode_span("proxy", self._file, self.piece_at(start), span, keys_every, key_size)

    def footage(self, start: float, end: float, rate: float, size: tuple[int, int]) -> Footage:
        """Return about `rate` frames a second of a span, with its first and last, at that width and height."""
        return self._decoder.decode_span("footage", self._file, self.piece_at(start), (start, end), rate, size)

    def write_clips(self, clips: Sequence[Clip], settings: Clips) -> list[ClipFacts | str]:
        """Write spans to local MP4 files, with sound, timecode and date. Return each one's facts, or why it failed.

        Clips that are near each other are decoded together, so give many at once.
        """
        if not clips:
            return []
        try:
            return self._decoder.clips(self._file, self.pieces, clips, settings)
        except (BadInputError, UnavailableError) as error:
            if len(clips) == 1:
                return [str(error)]
        # One of them may have crashed the decoder, and the others must not fail with it.
        return [outcome for clip in clips for outcome in self.write_clips([clip], settings)]

    def overview(self, other: "Video", clock: TimeMap) -> Overview:
        """Compare the sound and extras of two whole videos. `clock` maps this one's time to the other's."""
        return self._decoder.overview([self._file, other._file], [self.pieces, other.pieces], clock)

    def compare_span(self, other: "Video", alignment: FileAlignment, span: Interval) -> SpanMeasures:
        """Decode both videos in step over a span of this one's time, and measure how their frames differ."""
        return self._decoder.compare_span([self._file, other._file], [self.pieces, other.pieces], alignment, span)
