"""Parts of any video: single frames, and an MP4 that a browser plays."""

from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.media.encode import encode_mp4
from flobject_scale.media.video.render import Renderer, display_shape
from flobject_scale.media.video.timeline import PieceReader, survey

_LONG_SIDE, _RATE = 640, 25


def frames_at(file: IO[bytes], times: Sequence[float], on_frame: Callable[[], None]) -> list[np.ndarray]:
    """Return the frame of each time, as RGB at the size that a player shows."""
    pieces, renderer, pictures = survey(file), Renderer(), []
    for time in times:
        piece = next(piece for piece in pieces if time < piece.span[1])
        reader = PieceReader(file, piece, on_frame, span=(time, piece.span[1]))
        if not (timed := next(iter(reader), None)):
            raise BadInputError(f"it has no frame at {time:.2f} s")
        pictures.append(renderer.render(timed.frame, *map(round, display_shape(timed.frame, reader.pixel_shape))))
    return pictures


def excerpt(file: IO[bytes], start: float, end: float, on_frame: Callable[[], None]) -> bytes:
    """Re-encode the frames from `start` to `end` as an MP4."""
    piece = next(piece for piece in survey(file) if start < piece.span[1])
    reader, renderer = PieceReader(file, piece, on_frame, span=(start, end)), Renderer()

    def pictures() -> Iterator[np.ndarray]:
        shown, size = 0, None
        for timed in reader:
            shape = display_shape(timed.frame, reader.pixel_shape)
            size = size or [max(round(side * min(_LONG_SIDE / max(shape), 1)), 2) for side in shape]
            due = max(round((min(timed.time + timed.duration, end) - start) * _RATE), 1)
            if due > shown:
                yield from [renderer.render(timed.frame, *size)] * (due - shown)
                shown = due
        if not shown:
            raise BadInputError("it has no frame at that time")

    return encode_mp4(pictures(), _RATE)
