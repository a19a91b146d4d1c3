"""The unit of extraction. These types are apart from the decoders, so that a driver need not load FFmpeg."""

import math
from typing import Any, NamedTuple

PIECE_SECONDS = 120
READER_VERSION = 2  # raised whenever a release can read more, so that what an earlier one refused is tried once more


class Entry(NamedTuple):
    """A packet that no index leads to: a key frame of a stream, or the first after a jump of the clock."""

    position: int  # in bytes
    offset: int  # the correction to the stream's clock there, in its ticks


class Piece(NamedTuple):
    number: int = 0
    total: int = 1
    entry: Entry | None = None
    cut_short: bool = False
    last_time: float = 0.0  # of the whole video
    shape: tuple[int, int] = (0, 0)  # width and height as coded, at the start of the video
    frame_bytes: int = 0  # of one decoded frame of that shape
    jumps: tuple[Entry, ...] = ()  # of the whole video's clock, if it is not a stream
    codec: str = ""
    rate: float = 25.0  # frames a second, as far as the header tells

    @property
    def span(self) -> tuple[float, float]:
        """The last piece runs to the end of the file, wherever that turns out to be."""
        stop = math.inf if self.number == self.total - 1 else (self.number + 1) * PIECE_SECONDS
        return self.number * PIECE_SECONDS, stop


class Extracted(NamedTuple):
    rows: list[dict[str, Any]]  # columns of the frames table, without the source's identity
    flaw: str = ""  # why some of the piece may be missing
