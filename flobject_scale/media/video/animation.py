"""Animated WebP, PNG and AVIF as videos. Pillow reads them, since FFmpeg lacks the first and the last one's alpha."""

from collections.abc import Callable, Iterator
from typing import IO

import av

from flobject_scale.errors import BadInputError
from flobject_scale.media import images
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.container import MAX_PIXELS
from flobject_scale.media.video.track import Timed

CODECS = ("animated webp", "animated png", "animated avif")


def survey_animation(file: IO[bytes], on_frame: Callable[[], None]) -> list[Piece]:
    """Return the one piece of an animation, or none if the file is something else. Frames build on all earlier ones."""
    header = images.header_of(file)
    if not (header and header.is_animated and (codec := f"animated {header.format.lower()}") in CODECS):
        return []
    if header.width * header.height > MAX_PIXELS:
        raise BadInputError(f"{header.width}x{header.height} is over the limit of {MAX_PIXELS:,} pixels a frame")
    count, last, end = 0, 0.0, 0.0
    for _, seconds in images.animation_frames(file):
        on_frame()
        count, last, end = count + 1, end, end + seconds
    shape = header.width, header.height
    frame_bytes = 4 * header.width * header.height
    rate = count / end
    return [Piece(last_time=last, shape=shape, frame_bytes=frame_bytes, codec=codec, rate=rate, declared_rate=rate)]


def animation_frames(file: IO[bytes]) -> Iterator[Timed]:
    time = 0.0
    for picture, seconds in images.animation_frames(file):
        yield Timed(av.VideoFrame.from_ndarray(picture(), "rgb24"), round(time, 6), seconds)
        time += seconds
