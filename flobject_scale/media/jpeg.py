"""JPEG for the store's own pictures and for overlays. A user's file is decoded by `images`."""

import re

import cv2
import numpy as np

OVERLAY_QUALITY = 90

_MARKER = re.compile(rb"\xff(?P<type>[^\0\xd0-\xd7\xff])")  # not a stuffed byte, a restart marker or padding
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = 0xDA
_PROGRESSIVE_FRAME = 0xC2
_BETWEEN_SCANS = (0xC4, 0xDA, 0xDD)  # Huffman tables, the next scan, and a restart interval
_LAST_COEFFICIENT = b"\x3f"


def encode(picture: np.ndarray, quality: int) -> bytes:
    """Encode an RGB picture."""
    options = (cv2.IMWRITE_JPEG_QUALITY, quality)
    return cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode(data: bytes) -> np.ndarray:
    """Decode to (height, width, 3) RGB."""
    return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))


def end_of_scans(data: bytes) -> int:
    """Return the position at which a JPEG's coded pixels end, or 0 if it is no JPEG, or some of its scans are missing.

    This serves to repair a JPEG that has no end marker: the marker belongs there. A baseline JPEG has one scan of coded
    pixels. A progressive one has several, and is complete once each colour component has had its last.
    """
    if not data.startswith(_START_OF_IMAGE):
        return 0
    position = len(_START_OF_IMAGE)
    has_scan = False
    unfinished: set[int] = set()  # the colour components of a progressive file that need more scans
    while marker := _MARKER.search(data, position):
        marker_type = ord(marker["type"])
        if has_scan and not unfinished:  # this is the first marker after the last scan
            return marker.start()
        if has_scan and marker_type not in _BETWEEN_SCANS:  # the scans stop too early
            return 0
        # A marker's header starts with its own length, in two bytes.
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        header = data[marker.end() + 2 : position]
        if marker_type == _PROGRESSIVE_FRAME:
            unfinished = _component_ids(header)
        elif marker_type == _START_OF_SCAN:
            has_scan = True
            unfinished -= _components_finished_by(header)
    return len(data) if has_scan and not unfinished else 0  # no marker follows, so the last scan runs to the end


def _component_ids(frame_header: bytes) -> set[int]:
    """Return the ids of the colour components that a JPEG's frame header lists."""
    # Six bytes give the precision, height, width and count. Each component then has three bytes, with its id first.
    return set(frame_header[6::3])


def _components_finished_by(scan_header: bytes) -> set[int]:
    """Return the ids of a scan's components if it holds the last bit of their last coefficient, and otherwise none."""
    # The header is a count, two bytes for each component with its id first, the first and the last coefficient, and a
    # byte whose low half is the lowest bit that the scan holds.
    is_last = scan_header[-2:-1] == _LAST_COEFFICIENT and scan_header[-1] % 16 == 0
    return set(scan_header[1:-3:2]) if is_last else set()
