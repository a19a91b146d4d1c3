"""Opening a video safely, and choosing its picture track."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import av
from av.stream import Discard, Disposition

from flobject_scale.errors import BadInputError

MAX_PIXELS = 100_000_000  # 8K has 35 million
BUFFER_BYTES = 256 * 2**10  # the least that is read after each seek

# Formats whose clock can jump, or that have none. They are entered by byte position.
TIMED_STREAMS = ("mpegts", "mpeg", "dhav")
BARE_STREAMS = ("h264", "hevc", "m4v", "mpegvideo")
# Only containers that hold their own data. Playlists (HLS, DASH, concat) name other files and URLs.
_CONTAINERS = "mov,matroska,avi,flv,asf,ogg,mxf,dv,rm,ivf,nut,gif,yuv4mpegpipe"

# A tag that is not UTF-8 makes av 18 raise unless it is told otherwise. Later releases take it, and no such argument.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

_CROPPING = re.compile(r"^ {6}Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE | re.IGNORECASE)
_LOGGING = threading.Lock()  # the level of FFmpeg's log is the whole process's
_OPTIONS = {
    "format_whitelist": ",".join((_CONTAINERS, *TIMED_STREAMS, *BARE_STREAMS)),
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}


@contextmanager
def open_video(
    file: IO[bytes], buffer_bytes: int = BUFFER_BYTES
) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    """Open a video, and yield its container and its picture track. Other tracks are not read unless asked for."""
    with _open(file, buffer_bytes) as container:
        stream = _picture_track(container)
        if not all(frame_shape(stream)):
            # A decoder that refuses an oversized picture reports its size as 0. Opening the file with no decoders
            # shows the true size, so that `_picture_track` raises the right error.
            with position_kept(file), _open(file, buffer_bytes, codec_whitelist="none") as undecoded:
                _picture_track(undecoded)
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        stream.codec_context.thread_count = 1  # workers are the parallelism, and threads hide decoding errors
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        yield container, stream


@contextmanager
def position_kept(file: IO[bytes]) -> Iterator[None]:
    """Restore a file's position after the block, so that others can read one that a demuxer is in the middle of."""
    position = file.tell()
    yield
    file.seek(position)


def _open(file: IO[bytes], buffer_bytes: int, **options: str) -> av.container.InputContainer:
    """Open a container from its start, if it is of an allowed format. `options` are further ones of FFmpeg's."""
    file.seek(0)
    try:
        return av.open(file, "r", options=_OPTIONS | options, buffer_size=buffer_bytes, **LENIENT_TAGS)
    except MemoryError:
        raise
    except av.FFmpegError:
        raise BadInputError("not a video in a supported container, or its header is damaged") from None


def frame_shape(stream: av.VideoStream) -> tuple[int, int]:
    """Return the width and height as coded."""
    return stream.codec_context.width, stream.codec_context.height


def decoder_of(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return a track's decoder: FFmpeg's default, or libvpx for a transparent WebM, as only that reads its alpha."""
    name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name)
    has_alpha = "1" in (stream.metadata.get("alpha_mode"), stream.metadata.get("ALPHA_MODE"))
    if not (name and has_alpha):
        return stream.codec_context
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return decoder


def crop_of(stream: av.VideoStream) -> str | None:
    """Return a crop filter for the edges that the container says to hide, or None if there are none.

    PyAV does not expose them, so they are read from FFmpeg's description of the file.
    """
    descriptions = _dump_of(stream).split("\n  Stream #0:")[1:]
    description = next((text for text in descriptions if re.match(rf"{stream.index}\D", text)), "")
    cropping = _CROPPING.search(description)
    if not cropping:
        return None
    left, right, top, bottom = map(int, cropping.groups())
    width, height = frame_shape(stream)
    is_usable = any((left, right, top, bottom)) and left + right < width and top + bottom < height
    return f"crop=max(iw-{left + right}\\,1):max(ih-{top + bottom}\\,1):{left}:{top}:exact=1" if is_usable else None


def sound_streams(picture: av.VideoStream) -> list[av.AudioStream]:
    """Return the sound streams that can be decoded. In a broadcast of several programs, those of the picture's own."""
    container = cast(av.container.InputContainer, picture.container)
    usable = [sound for sound in container.streams.audio if sound.codec_context and sound.codec_context.channels]
    if container.format.name != "mpegts":
        return usable
    for program in re.split(r"^  (?:No )?Program\b", _dump_of(picture), flags=re.MULTILINE)[1:]:
        indexes = [int(index) for index in re.findall(r"^ +Stream #0:(\d+)", program, re.MULTILINE)]
        if picture.index in indexes:
            return [sound for sound in usable if sound.index in indexes]
    return usable


def _dump_of(stream: av.VideoStream) -> str:
    """Return FFmpeg's description of a stream's whole file."""
    with _LOGGING:
        av.logging.set_level(av.logging.INFO)
        try:
            return stream.container.dumps_format()  # type: ignore[attr-defined]
        finally:
            # Another thread may be about to log a line, and PyAV would then print a traceback if its level were None.
            av.logging.set_level(av.logging.PANIC)
            av.logging.set_libav_level(av.logging.PANIC)
            av.logging.restore_default_callback()  # which, unlike PyAV's, never waits for the GIL


def frame_bytes(stream: av.VideoStream) -> int:
    """Return the size of one decoded frame, or zero where the header does not tell."""
    pixel_format = stream.codec_context.format
    return math.prod(frame_shape(stream)) * pixel_format.padded_bits_per_pixel // 8 if pixel_format else 0


def _picture_track(container: av.container.InputContainer) -> av.VideoStream:
    """Choose the main video track: one with frames, then the default, then the largest. Cover art never counts."""
    covers = Disposition.attached_pic | Disposition.timed_thumbnails
    tracks = [stream for stream in container.streams.video if not stream.disposition & covers]
    if not tracks:
        raise BadInputError("no video track: it holds only sound or cover art")
    tracks = [stream for stream in tracks if stream.codec_context is not None]
    if not tracks:
        raise BadInputError("its video codec is not supported")

    def merit(stream: av.VideoStream) -> tuple[bool, bool, int]:
        is_empty = not stream.frames and any(track.frames for track in tracks)
        return not is_empty, bool(stream.disposition & Disposition.default), math.prod(frame_shape(stream))

    best = max(tracks, key=merit)
    width, height = frame_shape(best)
    if width * height > MAX_PIXELS:
        raise BadInputError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels a frame")
    return best
