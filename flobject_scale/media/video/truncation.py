"""Whether a video file was cut short.

Demuxers end such a file silently, and declared durations are often wrong in whole files. The sizes that a container
records for its own parts are reliable.
"""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_OGG_HEADER_BYTES = 27
_OGG_FLAGS_AT = 5  # positions in a page's header
_OGG_SEGMENT_COUNT_AT = 26
_OGG_END_OF_STREAM = 4
_FLV_HEADER_BYTES = 11
_RIFF_UNKNOWN_LENGTH = 0xFFFFFFFF
_MPEGTS_SYNC_BYTE = 0x47


class _PacketLayout(NamedTuple):
    """One variant of the packets of an MPEG transport stream."""

    packet_bytes: int
    sync_at: int  # the position of the sync byte in a packet


_MPEGTS_LAYOUTS = (
    _PacketLayout(packet_bytes=188, sync_at=0),  # plain
    _PacketLayout(packet_bytes=192, sync_at=4),  # M2TS, which puts a timestamp first
    _PacketLayout(packet_bytes=204, sync_at=0),  # DVB, which appends an error-correcting code
)


class Mp4Box(NamedTuple):
    """A box, or atom, of an MP4 file. Positions are in bytes."""

    kind: bytes
    start: int  # of its contents
    end: int  # as it declares, which may be past the end of the file


def mp4_boxes(file: IO[bytes], start: int = 0, stop: int | None = None) -> Iterator[Mp4Box]:
    """Yield the boxes between two positions, by default the top-level ones."""
    size = file.seek(0, os.SEEK_END)
    position = start
    while position + 8 <= min(stop or size, size):
        file.seek(position)
        header = file.read(16)
        is_long = header[:4] == b"\0\0\0\1"  # a length of 64 bits then follows the type
        length = int.from_bytes(header[8:] if is_long else header[:4])
        if length < 8:  # this box runs to the end, or a maker's trailer begins
            return
        yield Mp4Box(header[4:8], position + (16 if is_long else 8), position + length)
        position += length


def is_cut_short(file: IO[bytes], format_name: str) -> bool:
    """Tell whether a file lacks its end. `format_name` is FFmpeg's. A format that cannot tell counts as whole."""
    check = _CHECKS.get(format_name.split(",")[0])
    return check is not None and check(file, file.seek(0, os.SEEK_END))


def _is_mp4_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether a box of media or of its index runs past the end of the file."""
    return any(box.end > size and box.kind in (b"mdat", b"moof", b"moov") for box in mp4_boxes(file))


def _is_matroska_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the segment, which holds all of the media, declares a length past the end of the file."""
    head = _read(file, 0, 1024)
    segment_at = head.find(_MATROSKA_SEGMENT)
    # The segment's length follows its id, as an EBML integer: the first set bit tells its width in bytes, and the bits
    # after that are its value. All ones mean that the length is unknown, as in a live recording.
    start = segment_at + len(_MATROSKA_SEGMENT)
    width = 9 - head[start].bit_length()
    all_ones = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width]) & all_ones
    return segment_at >= 0 and length != all_ones and start + width + length > size


def _is_avi_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether a RIFF chunk declares a length past the end of the file. A large AVI has several."""
    position = 0
    while (header := _read(file, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length != _RIFF_UNKNOWN_LENGTH and position + 8 + length > size:
            return True
        position += 8 + length + length % 2  # a chunk is padded to an even length
    return False


def _is_mpegts_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the file ends inside a packet.

    Packets have a fixed length and a sync byte. The file is whole if, by any layout, its last two have theirs in place.
    """
    tail = _tail(file, size, 2 * max(layout.packet_bytes for layout in _MPEGTS_LAYOUTS))
    for layout in _MPEGTS_LAYOUTS:
        last_sync_at = len(tail) - layout.packet_bytes + layout.sync_at
        previous_sync_at = last_sync_at - layout.packet_bytes
        if previous_sync_at >= 0 and tail[previous_sync_at] == tail[last_sync_at] == _MPEGTS_SYNC_BYTE:
            return False
    return True


def _is_ogg_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the last page is incomplete, or is not marked as the end of its stream."""
    tail = _tail(file, size, 2**16)
    page = tail[tail.rfind(b"OggS") :]  # its header, then a byte for each segment's length, then the segments
    if len(page) < _OGG_HEADER_BYTES or not page[_OGG_FLAGS_AT] & _OGG_END_OF_STREAM:
        return True
    segments_start = _OGG_HEADER_BYTES + page[_OGG_SEGMENT_COUNT_AT]
    return len(page) < segments_start + sum(page[_OGG_HEADER_BYTES:segments_start])


def _is_asf_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the file ends in more zeros than a packet's padding, as an unfinished copy of full size does."""
    return not any(_tail(file, size, 2**16))


def _is_gif_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the file lacks the end of its last block, and the trailer."""
    return not _tail(file, size, 512).rstrip(b"\0").endswith(b"\0;")


def _is_flv_cut(file: IO[bytes], size: int) -> bool:
    """Tell whether the last four bytes, which should repeat the last tag's length, disagree with that tag's header."""
    length = int.from_bytes(_read(file, size - 4, 4))
    if length + 4 > size:
        return True
    tag_start = size - 4 - length
    data_length = int.from_bytes(_read(file, tag_start + 1, 3))  # it follows the byte of the tag's type
    return data_length + _FLV_HEADER_BYTES != length


def _read(file: IO[bytes], position: int, length: int) -> bytes:
    file.seek(position)
    return file.read(length)


def _tail(file: IO[bytes], size: int, length: int) -> bytes:
    """Return the last `length` bytes of a file of that size."""
    return _read(file, max(size - length, 0), length)


_CHECKS = {
    "mov": _is_mp4_cut,
    "matroska": _is_matroska_cut,
    "avi": _is_avi_cut,
    "mpegts": _is_mpegts_cut,
    "ogg": _is_ogg_cut,
    "asf": _is_asf_cut,
    "gif": _is_gif_cut,
    "flv": _is_flv_cut,
}
