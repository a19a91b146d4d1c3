"""What the decoder's process makes of a span's frames for `handle.Video`: pictures, their times, or an excerpt."""

import math
from collections.abc import Iterator
from itertools import chain, islice, pairwise

import numpy as np

from flobject_scale.errors import BadInputError
from flobject_scale.media.encode import encode_mp4
from flobject_scale.media.pieces import Footage, Proxy
from flobject_scale.media.video.render import Renderer, display_size
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.picture import working_size

_EXCERPT_LONG_SIDE = 640
_EXCERPT_RATE = 25
_PROXY_SHORT_SIDE = 112
_PROXY_MIN_STEP = 1 / 31  # seconds between its frames
_ROUNDING_SECONDS = 0.01  # by which a container may have rounded a frame's time


def first_frame(reader: PieceReader) -> np.ndarray:
    """Return the span's first frame, as (height, width, 3) RGB at the size that a player shows."""
    timed = next(iter(reader), None)
    if timed is None:
        raise BadInputError(f"it has no frame at {reader.bounds[0]:.2f} s")
    width, height = display_size(timed.frame, reader.pixel_shape)
    return Renderer().render(timed.frame, round(width), round(height))


def frame_times(reader: PieceReader, count: int) -> list[float]:
    """Return the times of the span's first `count` frames."""
    return [timed.time for timed in islice(reader, count)]


def excerpt(reader: PieceReader) -> bytes:
    """Encode the span as a small MP4."""
    return encode_mp4(_at_constant_rate(reader), _EXCERPT_RATE)


def _at_constant_rate(reader: PieceReader) -> Iterator[np.ndarray]:
    """Yield an excerpt's RGB pictures, all of the first one's size. Frames are repeated or dropped to fit its rate."""
    start, end = reader.bounds
    renderer = Renderer()
    size = None
    yielded = 0
    for timed in reader:
        if size is None:
            shown_size = display_size(timed.frame, reader.pixel_shape)
            scale = min(_EXCERPT_LONG_SIDE / max(shown_size), 1)
            size = [max(round(side * scale), 2) for side in shown_size]
        shown_until = min(timed.time + timed.duration, end)
        pictures_needed = max(round((shown_until - start) * _EXCERPT_RATE), 1)
        if pictures_needed > yielded:
            yield from [renderer.render(timed.frame, *size)] * (pictures_needed - yielded)
            yielded = pictures_needed
    if not yielded:
        raise BadInputError("it has no frame at that time")


def proxy(reader: PieceReader, keys_every: float, key_size: int) -> Proxy:
    """Return the span's frames small and grey, about 30 a second at most.

    One every `keys_every` seconds also comes in colour, at the working size `key_size`.
    """
    renderer = Renderer()
    times: list[float] = []
    lumas: list[np.ndarray] = []
    colour_pictures: dict[int, np.ndarray] = {}
    next_key_time = -math.inf
    for frame, time, _ in reader:
        if times and time < times[-1] + _PROXY_MIN_STEP:
            continue
        shown_size = display_size(frame, reader.pixel_shape)
        if time >= next_key_time and math.isfinite(keys_every):
            colour_pictures[len(times)] = renderer.render(frame, *working_size(*shown_size, key_size))
            next_key_time = time + keys_every - _ROUNDING_SECONDS
        times.append(time)
        lumas.append(renderer.luma(frame, *working_size(*shown_size, _PROXY_SHORT_SIDE)))
    return Proxy(np.array(times), lumas, colour_pictures, min(reader.end, reader.bounds[1]))


def footage(reader: PieceReader, rate: float, size: tuple[int, int]) -> Footage:
    """Return the span's first and last frames, and about `rate` a second between them, at that width and height."""
    renderer = Renderer()
    times: list[float] = []
    pictures: list[np.ndarray] = []
    partners: list[np.ndarray] = []
    gaps: list[float] = []
    previous = None
    for timed, following in pairwise(chain(reader, [None])):
        assert timed
        is_due = not times or timed.time >= times[-1] + 1 / rate - timed.duration / 2
        if is_due or following is None:
            partner = following or previous or timed
            times.append(timed.time)
            pictures.append(renderer.render(timed.frame, *size))
            partners.append(renderer.luma(partner.frame, *size))
            gaps.append(partner.time - timed.time)
        previous = timed
    return Footage(np.array(times), pictures, partners, np.array(gaps))
