"""Whether a video file was cut short.

Demuxers end such a file silently, and declared durations are often wrong in whole files. The sizes that a container
records for its own parts are reliable.
"""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple


class Mp4Box(NamedTuple):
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
        is_long = header[:4] == b"\0\0\0\1"
        length = int.from_bytes(header[8:] if is_long else header[:4])
        if length < 8:  # this box runs to the end, or a maker's trailer begins
            return
        yield Mp4Box(header[4:8], position + (16 if is_long else 8), position + length)
        position += length


def is_cut_short(file: IO[bytes], format_name: str) -> bool:
    size = file.seek(0, os.SEEK_END)

    def at(position: int, length: int) -> bytes:
        file.seek(position)
        return file.read(length)

    match format_name.split(",")[0]:
        case "mov":
            return any(box.end > size and box.kind in (b"mdat", b"moof", b"moov") for box in mp4_boxes(file))
        case "matroska":
            head = at(0, 1024)
            start = head.find(b"\x18\x53\x80\x67") + 4  # the segment, which is followed by its length
            width = 9 - head[start].bit_length()
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(head[start : start + width]) & unknown
            return start > 3 and length != unknown and start + width + length > size
        case "avi":
            position = 0
            while (header := at(position, 8)).startswith(b"RIFF"):
                length = int.from_bytes(header[4:], "little")
                if length != 0xFFFFFFFF and position + 8 + length > size:
                    return True
                position += 8 + length + length % 2
        case "mpegts":
            tail = at(max(size - 408, 0), 408)
            layouts = ((188, 188), (192, 188), (204, 204))  # a packet's size, and its length from the sync byte on
            return not any(tail[-last::-packet][:2] == b"GG" for packet, last in layouts)
        case "ogg":
            tail = at(max(size - 2**16, 0), 2**16)
            page = tail[tail.rfind(b"OggS") :]  # its header, then the lengths of its segments, then those
            return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        case "asf":  # a copy may take its whole size first; packets are padded with zeros, but are shorter than this
            return not any(at(max(size - 2**16, 0), 2**16))
        case "gif":  # the last block's end, and the trailer
            return not at(max(size - 512, 0), 512).rstrip(b"\0").endswith(b"\0;")
        case "flv":
            length = int.from_bytes(at(size - 4, 4))  # each tag is followed by its own length
            return length + 4 > size or int.from_bytes(at(size - 3 - length, 3)) + 11 != length
    return False
