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
    """Return an animation's one piece, or an empty list if the file is something else.

    There is only ever one, since each frame builds on all earlier ones.
    """
    header = images.header_of(file)
    if not header or not header.is_animated:
        return []
    codec = f"animated {header.format.lower()}"
    if codec not in CODECS:
        return []
    if header.width * header.height > MAX_PIXELS:
        raise BadInputError(f"{header.width}x{header.height} is over the limit of {MAX_PIXELS:,} pixels a frame")
    count = 0
    last_time = 0.0
    end = 0.0
    for _, seconds in images.animation_frames(file):
        on_frame()
        count += 1
        last_time = end
        end += seconds
    piece = Piece(
        last_time=last_time,
        shape=(header.width, header.height),
        frame_bytes=4 * header.width * header.height,
        codec=codec,
        rate=count / end,
        declared_rate=count / end,
    )
    return [piece]


def animation_frames(file: IO[bytes]) -> Iterator[Timed]:
    """Yield an animation's frames with their times, as a video's are."""
    time = 0.0
    for picture, seconds in images.animation_frames(file):
        yield Timed(av.VideoFrame.from_ndarray(picture(), "rgb24"), round(time, 6), seconds)
        time += seconds
