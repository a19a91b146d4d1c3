"""What the decoder's process gives of every frame of a video: the times that number them, and their pictures."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from cachetools import LRUCache

from flobject_scale.errors import BadInputError
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.render import Renderer, display_size
from flobject_scale.media.video.timeline import PieceReader

_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1")  # in MP4 and Matroska
_CHECKED_FRAMES = 20  # that are decoded, to see whether the packets have their times
_BATCH_BYTES = 2**24

TimedPicture = tuple[float, np.ndarray]

# By their callers' keys. An export reads one video at two sizes at once.
_paused = LRUCache[str, Iterator[TimedPicture]](maxsize=2)


def timeline(reader: PieceReader, is_intact: bool) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the times of all frames, and the width and height at which a player shows the first.

    Of a file that `is_intact` and of a common kind, only the start is decoded. Its packets tell the other times.
    """
    opening: list[float] = []
    for timed in islice(reader, _CHECKED_FRAMES):
        if not opening:
            width, height = display_size(timed.frame, reader.pixel_shape)
        opening.append(timed.time)
    if not opening:
        raise BadInputError("it has no frame")
    size = round(width), round(height)
    if is_intact and _has_plain_packets(reader.piece):
        times = _packet_times(reader)
        times = times[times >= opening[0]]  # those before it lack the frames that they refer to
        if times[: len(opening)].tolist() == opening and np.diff(times).all():
            return times, size
    return np.fromiter((timed.time for timed in reader), float), size


def _has_plain_packets(piece: Piece) -> bool:
    """Tell whether each packet of a video should be one frame, with the time at which it is shown."""
    return piece.suits_browsers and piece.codec in _ONE_FRAME_A_PACKET


def _packet_times(reader: PieceReader) -> np.ndarray:
    """Return the sorted times of the packets that are shown."""
    times = []
    for track, _ in reader.tracks():  # from the start of a file there is only one
        for packet in track.packets():
            reader.on_frame()
            if packet.pts is not None and not track.is_hidden(packet):
                times.append(track.seconds(packet.pts))
    return np.sort(times)


def pictures(reader: PieceReader, size: tuple[int, int], key: str) -> tuple[list[TimedPicture], bool]:
    """Return the span's first few frames as RGB of that width and height, and whether more may follow.

    Decoding then pauses. A later call with the same `key` goes on from there, and need not seek.
    """
    frames = _paused.pop(key, None) or _rendered(reader, size)
    count = _BATCH_BYTES // (3 * size[0] * size[1]) + 1
    batch = list(islice(frames, count))
    has_more = len(batch) == count
    if has_more:
        _paused[key] = frames
    return batch, has_more


def _rendered(reader: PieceReader, size: tuple[int, int]) -> Iterator[TimedPicture]:
    renderer = Renderer()
    for timed in reader:
        yield timed.time, renderer.render(timed.frame, *size)
