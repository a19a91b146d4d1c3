"""Encoding a clip's frames with x264, upright and at the size and in the colours of the first."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain

import av
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from flobject_scale.media.colour import BT709, HDR
from flobject_scale.media.video.clips.timing import Schedule, Stamped
from flobject_scale.media.video.filtering import filtered
from flobject_scale.media.video.render import Renderer, has_alpha, orientation, settle_matrix
from flobject_scale.settings import Clips

# x264's bytes depend on its number of threads. So that follows from the clip alone, and not from the machine.
_THREADS = 3
_LEAST_THREADED_PIXELS = 200_000  # of a sized clip, whose source keeps the decoder's threads busy
_MOST_DELAYED = 2  # frames that x264 decodes before it shows the first


def encoded_packets(
    schedule: Schedule, rate: Fraction, pixel_shape: Fraction, settings: Clips, out: OutputContainer
) -> Iterator[av.Packet]:
    """Add a picture track to `out`, and return the packets that x264 makes of the frames."""
    first = next(schedule.frames)
    # With its AVX-512 code for rate control, x264 gives other bytes from one run to the next.
    options = {"crf": str(settings.crf), "preset": settings.preset, "x264-params": "cpu-independent=1"}
    stream = out.add_stream("libx264", rate, options)
    is_light = settings.size and first.frame.width * first.frame.height < _LEAST_THREADED_PIXELS
    stream.codec_context.thread_count = 1 if is_light else _THREADS
    encoder = _PictureEncoder(stream, first.frame, pixel_shape, schedule.tick)
    return _with_short_delay(encoder.packets(chain([first], schedule.frames)), math.ceil(1 / rate / schedule.tick))


def _with_short_delay(packets: Iterator[av.Packet], usual_step: int) -> Iterator[av.Packet]:
    """Yield x264's packets, of which the first are decoded no more than a usual frame's ticks apart.

    x264 starts decoding as early as its first frames last, which after a slide would add to the track's length.
    """
    for number, packet in enumerate(packets):
        if number < _MOST_DELAYED and packet.dts is not None:
            packet.dts = max(packet.dts, (number - _MOST_DELAYED) * usual_step)
        yield packet


class _PictureEncoder:
    """Encodes frames upright, and all at the size and in the colours of the first."""

    def __init__(self, stream: av.VideoStream, first: av.VideoFrame, pixel_shape: Fraction, tick: Fraction) -> None:
        """Set the stream up from the first frame. `tick` is the seconds that timestamps count."""
        is_turned = orientation(first)[0]
        self._stream = stream
        self._tick = tick
        self._size = (first.height, first.width) if is_turned else (first.width, first.height)
        self._goes_through_rgb = not first.format.name.startswith("yuv") or has_alpha(first) or first.color_trc in HDR
        self._renderer = Renderer()
        self._scaler = VideoReformatter()
        self._durations: dict[int, int] = {}  # of the frames in the encoder, by their timestamps
        settle_matrix(first)

        context = stream.codec_context
        context.width, context.height = self._size
        context.time_base = tick
        context.thread_type = "FRAME"
        is_odd = any(side % 2 for side in self._size)
        context.pix_fmt = "yuv444p" if is_odd else "yuv420p"  # the only way to keep an odd size
        context.sample_aspect_ratio = 1 / pixel_shape if is_turned else pixel_shape
        context.colorspace = BT709 if self._goes_through_rgb else first.colorspace
        context.color_primaries = BT709 if self._goes_through_rgb else first.color_primaries
        context.color_trc = BT709 if self._goes_through_rgb else first.color_trc
        context.color_range = ColorRange.MPEG

    def packets(self, frames: Iterator[Stamped]) -> Iterator[av.Packet]:
        """Encode frames, and yield their packets."""
        previous = None
        for frame, pts, duration in frames:
            if frame is not previous:
                converted = self._converted(frame)
                previous = frame
            converted.pts = pts
            converted.time_base = self._tick
            converted.pict_type = PictureType.NONE  # x264 would otherwise copy the source's frame types
            self._durations[pts] = duration
            yield from self._encode(converted)
        yield from self._encode(None)

    def _converted(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return a frame upright, and in the track's size and format. One that is so already is returned itself."""
        if self._goes_through_rgb:
            frame = av.VideoFrame.from_ndarray(self._renderer.render(frame, *self._size), "rgb24")
        elif filters := _turning_filters(frame):
            frame = filtered(frame, *filters)
        # RGB goes back to YUV by BT.709's matrix. A frame that is YUV already keeps its own.
        matrix = Colorspace.ITU709 if self._goes_through_rgb else None
        pixel_format = self._stream.codec_context.pix_fmt
        return self._scaler.reformat(
            frame, *self._size, pixel_format, dst_colorspace=matrix, dst_color_range="MPEG", threads=1
        )

    def _encode(self, frame: av.VideoFrame | None) -> Iterator[av.Packet]:
        """Yield the packets that a frame releases, or with none, those that are left, each with its duration."""
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0, 1)
            yield packet


def _turning_filters(frame: av.VideoFrame) -> list[str]:
    """Return the FFmpeg filters that turn and mirror a frame, as far as it needs them."""
    names = ("transpose=cclock_flip", "hflip", "vflip")
    return [name for name, is_needed in zip(names, orientation(frame), strict=True) if is_needed]
