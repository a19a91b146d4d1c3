"""JPEG for the store's own pictures and for overlays. A user's file is decoded by `images`."""

import re

import cv2
import numpy as np

OVERLAY_QUALITY = 90

_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_START_OF_SCAN, _PROGRESSIVE = 0xDA, 0xC2
_BETWEEN_SCANS = (0xC4, 0xDA, 0xDD)


def encode(picture: np.ndarray, quality: int) -> bytes:
    options = (cv2.IMWRITE_JPEG_QUALITY, quality)
    return cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode(data: bytes) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))


def end_of_scans(data: bytes) -> int:
    """Return where a file's coded pixels end at the latest, or 0 if it is no JPEG, or scans of it are missing."""
    position, seen, unfinished = 2, set[int](), set[int]()
    while data.startswith(b"\xff\xd8") and (marker := _MARKER.search(data, position)):
        kind = marker[0][1]
        if _START_OF_SCAN in seen and not (unfinished and kind in _BETWEEN_SCANS):
            return 0 if unfinished else marker.start()
        seen.add(kind)
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        header = data[marker.end() + 2 : position]
        if kind == _PROGRESSIVE:
            unfinished = set(header[6::3])
        elif kind == _START_OF_SCAN and header[-2:-1] == b"\x3f" and not header[-1] % 16:
            unfinished -= set(header[1:-3:2])  # this is the last bit of their last coefficients
    return len(data) if _START_OF_SCAN in seen and not unfinished else 0
