"""The most memory that a worker and its decoder need for an input. The factors are measured, and rounded up."""

import os
from contextlib import suppress
from typing import IO

from flobject_scale.errors import BadInputError
from flobject_scale.media.pieces import PIECE_SECONDS, Piece
from flobject_scale.settings import Extract

_IDLE_BYTES = 420_000_000  # of a worker and its decoder, with their libraries loaded
_FRAMES_HELD = 20  # the codec's references, and the frames on each side of a possible cut
_COPIES = 5  # rows are made, sent to the worker, put in a table and encoded
_MOST_ROWS_A_SECOND = 60
_SHOTS_A_SECOND = 0.5  # each shot may add a row
_WIDEST_ASPECT = 4  # of a stored picture
# For each pixel of a stored picture:
_ROW_BYTES = 0.6  # its JPEG and the flow grids
_PAIR_BYTES = 8.3  # with `keep_pairs`, also two floats of dense flow and another JPEG


def for_video(piece: Piece, settings: Extract) -> int:
    """Return the bytes that extracting one piece of a video needs, for decoded frames and for the rows."""
    seconds = min(piece.last_time + 1, PIECE_SECONDS)
    rows_a_second = 1 / settings.every + _SHOTS_A_SECOND  # one every so many seconds, and one for each shot
    rows = seconds * min(rows_a_second, _MOST_ROWS_A_SECOND)
    aspect = max(piece.shape) / max(min(piece.shape), 1)
    pixels = settings.size**2 * min(aspect, _WIDEST_ASPECT)  # of a stored picture, whose short side is `size`
    bytes_a_pixel = _ROW_BYTES + _PAIR_BYTES if settings.keep_pairs else _ROW_BYTES
    return round(_IDLE_BYTES + _FRAMES_HELD * piece.frame_bytes + _COPIES * rows * pixels * bytes_a_pixel)


def image_size(file: IO[bytes]) -> tuple[int, int]:
    """Return an image's upright width and height, or zeros where its header is bad. The decoder will say so."""
    from flobject_scale.media.images import upright_size

    with suppress(BadInputError):
        return upright_size(file)[:2]
    return 0, 0


def for_image(file: IO[bytes], width: int, height: int) -> int:
    """Return the bytes that decoding an image of that size needs. The file must be at its start."""
    is_jpeg = file.read(2) == b"\xff\xd8"
    bytes_a_pixel = 3 if is_jpeg else 8  # a JPEG is decoded at a reduced size
    file_size = file.seek(0, os.SEEK_END)
    return _IDLE_BYTES + file_size + width * height * bytes_a_pixel
