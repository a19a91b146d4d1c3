"""The most memory that a worker and its decoder need for an input. The factors are measured, and rounded up."""

from contextlib import suppress
from typing import IO

from flobject_scale.errors import BadInputError
from flobject_scale.media.pieces import PIECE_SECONDS, Piece
from flobject_scale.settings import Extract

_AT_REST = 420_000_000
_FRAMES_HELD = 20  # the codec's references, and the frames on each side of a possible cut
_COPIES = 5  # rows are made, sent to the worker, put in a table and encoded
_MOST_ROWS_A_SECOND = 60


def for_video(piece: Piece, settings: Extract) -> int:
    seconds = min(piece.last_time + 1, PIECE_SECONDS)
    rows = seconds * min(1 / settings.every + 0.5, _MOST_ROWS_A_SECOND)  # each shot adds one
    pixels = settings.size**2 * min(max(piece.shape) / max(min(piece.shape), 1), 4)
    bytes_a_pixel = 0.6 + 8.3 * settings.keep_pairs  # JPEG and grids; two floats and another JPEG
    return round(_AT_REST + _FRAMES_HELD * piece.frame_bytes + _COPIES * rows * pixels * bytes_a_pixel)


def image_size(file: IO[bytes]) -> tuple[int, int]:
    """Return an image's upright width and height, or zeros where its header is bad. The decoder will say so."""
    from flobject_scale.media.images import upright_size

    with suppress(BadInputError):
        return upright_size(file)[:2]
    return 0, 0


def for_image(file: IO[bytes], width: int, height: int) -> int:
    is_jpeg = file.read(2) == b"\xff\xd8"  # which is decoded at a reduced size
    return _AT_REST + file.seek(0, 2) + width * height * (3 if is_jpeg else 8)
