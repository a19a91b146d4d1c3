"""A proxy of part of a video: nearly every frame, small and grey, and now and then one in colour."""

import math
from collections.abc import Callable
from typing import IO

import numpy as np

from flobject_scale.media.pieces import Piece, Proxy
from flobject_scale.media.video.render import Renderer, display_shape
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.picture import working_shape

_SIDE = 112  # the short one
_LEAST_STEP = 1 / 31


def proxy_of(
    file: IO[bytes],
    piece: Piece,
    span: tuple[float, float],
    every: float,
    size: int,
    on_frame: Callable[[], None],
) -> Proxy:
    """Return the proxy of a span that starts in the piece. Its key pictures are `every` seconds apart, at that size."""
    reader, renderer = PieceReader(file, piece, on_frame, span=span), Renderer()
    times, lumas, keys, due = list[float](), list[np.ndarray](), dict[int, np.ndarray](), -math.inf
    for frame, time, _ in reader:
        if times and time < times[-1] + _LEAST_STEP:
            continue
        shape = display_shape(frame, reader.pixel_shape)
        if time >= due and math.isfinite(every):
            keys[len(times)], due = renderer.render(frame, *working_shape(*shape, size)), time + every - 0.01
        times.append(time)
        lumas.append(renderer.luma(frame, *working_shape(*shape, _SIDE)))
    return Proxy(np.array(times), lumas, keys, min(reader.end, span[1]))
