"""A video's sound over a span of its picture's clock."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer
from av.stream import Discard, Disposition

from flobject_scale.media import animation
from flobject_scale.media.timeline import PieceReader
from flobject_scale.media.track import Track

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}  # any other is mixed down to stereo
_BITS_A_CHANNEL = 80_000
_WARM_UP = 0.3  # seconds that are decoded first, since each packet builds on the last
_LONGEST_PACKET = 1
_MOST_APART = 5  # seconds by which sound may lie after its picture in a file
_DRIFT = 0.015  # seconds by which a frame's time may be off before silence is added or sound dropped


class _SoundingTrack(Track):
    """A picture track that sets aside the packets of the main sound track, each with its time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        usable = [each for each in self.container.streams.audio if each.codec_context and each.codec_context.channels]
        self.sound = max(usable, key=lambda each: bool(each.disposition & Disposition.default), default=None)
        self.heard = deque[tuple[av.Packet, float]]()  # with what to add to its timestamps, in seconds
        if self.sound:
            self.sound.discard = Discard.default
            self.demuxed_streams.append(self.sound)

    def _demuxed(self) -> Iterator[av.Packet]:
        for packet in super()._demuxed():
            if packet.stream is self.stream:
                yield packet
            elif (packet.pos or math.inf) >= self.first_position:
                self.heard.append((packet, (self.offset - self.origin) * self.tick))


def sound_packets(reader: PieceReader, out: OutputContainer) -> Iterator[av.Packet]:
    """Add an AAC track if the video has sound, and return its packets for the reader's span."""
    start, end = reader.span or reader.piece.span
    tracks = replace(reader, track_of=_SoundingTrack).tracks() if reader.piece.codec not in animation.CODECS else ()
    for each, has_sought in tracks:
        track = cast(_SoundingTrack, each)
        if not track.sound:
            break
        pictures = track.packets()
        first = next((packet.pts for packet in pictures if packet.pts is not None), None)
        if has_sought and (first is None or track.seconds(first) > start - _WARM_UP):
            continue  # the seek overshot
        source = track.sound.codec_context
        rate, layout = source.rate if source.rate in _AAC_RATES else 48000, _LAYOUTS.get(source.channels, "stereo")
        stream = out.add_stream("aac", rate, {"aac_coder": "fast"}, layout=layout)
        stream.bit_rate = _BITS_A_CHANNEL * stream.channels
        frames = _decoded(track, pictures, start, end, reader)
        return _encoded(_evenly(frames, rate, layout, start, end), stream, keeping_open=tracks)
    return iter(())


def _decoded(
    track: _SoundingTrack, pictures: Iterator[av.Packet], start: float, end: float, reader: PieceReader
) -> Iterator[tuple[av.AudioFrame, float | None]]:
    for picture in chain(pictures, [None]):
        reader.on_frame()
        while track.heard:
            packet, shift = track.heard.popleft()
            time = None if packet.pts is None else float(packet.pts * (packet.time_base or 0)) + shift
            if time is not None and end <= time < end + _MOST_APART:
                return
            if time is None or start - _WARM_UP - _LONGEST_PACKET <= time < end:
                with suppress(av.InvalidDataError):  # it leaves a gap
                    for frame in cast(list[av.AudioFrame], packet.decode()):
                        yield frame, None if frame.time is None else frame.time + shift
        if picture and picture.pts is not None and track.seconds(picture.pts) > end + _MOST_APART:
            return


def _evenly(
    frames: Iterator[tuple[av.AudioFrame, float | None]], rate: int, layout: str, start: float, end: float
) -> Iterator[np.ndarray]:
    """Yield exactly the span's samples, by channel, with silence where the source has none."""
    resamplers, total, given = dict[tuple, av.AudioResampler](), round((end - start) * rate), 0
    channels, position = av.AudioLayout(layout).nb_channels, None

    def silence(count: int) -> Iterator[np.ndarray]:
        return (np.zeros((channels, min(rate, count - at)), np.float32) for at in range(0, count, rate))

    for frame, time in frames:
        if time is not None and (position is None or abs(position / rate + start - time) > _DRIFT):
            position = round((time - start) * rate)
        if position is None:
            continue
        if (kind := (frame.format.name, frame.layout.name, frame.rate)) not in resamplers:
            resamplers[kind] = av.AudioResampler("fltp", layout, rate)
        frame.pts = None
        for converted in resamplers[kind].resample(frame):
            yield from silence(min(position, total) - given)
            given = max(given, min(position, total))
            samples = converted.to_ndarray()[:, max(given - position, 0) : max(total - position, 0)]
            position, given = position + converted.samples, given + samples.shape[1]
            yield from [samples] * bool(samples.size)
    yield from silence(total - given)


def _encoded(blocks: Iterator[np.ndarray], stream: av.AudioStream, keeping_open: object) -> Iterator[av.Packet]:
    position = 0
    for samples in blocks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", stream.layout.name)
        frame.rate, frame.pts, frame.time_base = stream.rate, position, Fraction(1, stream.rate)
        position += frame.samples
        yield from stream.encode(frame)
    yield from stream.encode(None)
