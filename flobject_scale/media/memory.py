"""Telling a lack of memory from bad data.

Decoders report many a failed allocation as invalid data, or conceal it as they would damage. So their word against an
input counts only if the memory that they could have needed is there.
"""

import numpy as np

_WORKING_BYTES = 64 * 2**20
_BYTES_A_PIXEL = 16  # two pictures in the deepest formats


def require_room(pixels: int = 0) -> None:
    """Raise MemoryError unless there is memory to decode a picture of that size."""
    np.empty(pixels * _BYTES_A_PIXEL + _WORKING_BYTES, np.uint8)  # its pages are never touched
