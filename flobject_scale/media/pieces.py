"""What goes to and from the decoder's process. These types stand apart, so that a driver need not load FFmpeg."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

PIECE_SECONDS = 120
MARGIN_SECONDS = 3  # that are read on each side of a piece, to see the transitions at its ends
# Raised whenever a release can read more or gives other rows. What an earlier one refused is then tried once more.
READER_VERSION = 6


class Entry(NamedTuple):
    """A packet that no index leads to: a key frame of a stream, or the first after a jump of the clock."""

    position: int  # in bytes
    offset: int  # the correction to the stream's clock there, in its ticks


class Piece(NamedTuple):
    """Two minutes of a video, with what the survey found out about the whole. The default is a whole video."""

    number: int = 0
    total: int = 1  # the video's pieces
    entry: Entry | None = None  # where to start reading, if no index tells
    cut_short: bool = False  # whether the file is truncated in this piece
    last_time: float = 0.0  # of the whole video
    shape: tuple[int, int] = (0, 0)  # width and height as coded, at the start of the video
    frame_bytes: int = 0  # of one decoded frame of that shape
    jumps: tuple[Entry, ...] = ()  # of the whole video's clock, if it is not a stream
    codec: str = ""
    rate: float = 25.0  # frames a second, for the decoder; a guess if the header tells none
    timecode: str | None = None  # of the first frame, if the file has one
    suits_browsers: bool = False  # they know its container, and agree with us on its clock, which runs on from 0
    declared_rate: float | None = None  # frames a second, only if the file tells
    first_time: float = 0.0  # of the whole video's first frame, which may come after the start of its sound

    @property
    def span(self) -> tuple[float, float]:
        """Its start and stop in seconds. The last piece runs to the end of the file, wherever that is."""
        stop = math.inf if self.number == self.total - 1 else (self.number + 1) * PIECE_SECONDS
        return self.number * PIECE_SECONDS, stop


def piece_at(pieces: Iterable[Piece], time: float) -> Piece:
    """Return the piece from which decoding reaches that time."""
    return next(piece for piece in pieces if time < piece.span[1])


class Extracted(NamedTuple):
    """The result of extracting one piece or image."""

    rows: list[dict[str, Any]]  # columns of the frames table, without the source's identity
    flaw: str = ""  # why some of the piece may be missing


class Clip(NamedTuple):
    """A span to write as a video file. Times are in seconds."""

    start: float
    end: float
    path: str  # of the local file to write
    threads: int  # the cores that writing it may use; 0 for all
    crop: tuple[float, ...] = (0, 0, 1, 1)  # the box inside its black bars: left, top, right and bottom, as fractions


class ClipFacts(NamedTuple):
    """What a written clip turned out to hold."""

    frames: int
    width: int
    height: int
    has_sound: bool


class Footage(NamedTuple):
    """Some frames of a span, a few a second, for tracking. Each comes with the frame that its flow leads to."""

    times: Any  # an array of seconds
    pictures: list[Any]  # RGB, of the whole frame
    partners: list[Any]  # a slightly later frame of the same size, or for the last one perhaps an earlier
    gaps: Any  # an array of the seconds to each partner; 0 where the span has one frame only


class Proxy(NamedTuple):
    """A span of a video at a small size, for matching."""

    times: Any  # an array of seconds
    lumas: list[Any]  # each frame, small and grey
    keys: dict[int, Any]  # some in colour, by their numbers
    end: float
