"""A video's sound over a span of its picture's clock."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import Any, cast

import av
import numpy as np
from av.container import OutputContainer
from av.stream import Discard, Disposition

from flobject_scale.media.video.channels import SoundTrack, decoded_layout, sound_tracks
from flobject_scale.media.video.container import sound_streams
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.media.video.track import Track

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_BITS_A_CHANNEL = 80_000
_WARM_UP_SECONDS = 0.3  # that are decoded first, since each packet builds on the last
_MOST_PACKET_SECONDS = 1
_MOST_SECONDS_APART = 5  # seconds by which sound may lie after its picture in a file
_MOST_WAITING_SECONDS = 30  # that one channel waits for another of its track, before that one counts as silent
_MOST_DRIFT_SECONDS = 0.015  # by which a frame's time may be off before silence is added or sound dropped


class _TrackWithSound(Track):
    """A picture track that queues the packets of the file's sound streams as it reads past them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sounds = sound_streams(self.stream)
        self.sound_queue = deque[tuple[av.Packet, float]]()  # each with what to add to its timestamps, in seconds
        for sound in self.sounds:
            sound.discard = Discard.default
            self.demuxed_streams.append(sound)

    def _demuxed(self) -> Iterator[av.Packet]:
        """Yield the picture's packets. Queue those of sound, each with the seconds to add to get a player's time."""
        for packet in super()._demuxed():
            if packet.stream is self.stream:
                yield packet
            elif (packet.pos or math.inf) >= self.first_position:
                self.sound_queue.append((packet, (self.offset - self.origin) * self.tick))


def sound_packets(reader: PieceReader, seconds: float, out: OutputContainer) -> Iterator[av.Packet]:
    """Add AAC tracks to `out` for all of a video's sound, and return their packets for the reader's span.

    The tracks are added at once, and last so many `seconds`, with silence after the span. The sound is decoded and
    encoded as the packets are taken.
    """
    start, end = reader.bounds
    attempts = replace(reader, track_of=_TrackWithSound).tracks()
    for attempt, has_sought in attempts:
        track = cast(_TrackWithSound, attempt)
        if not track.sounds:
            break
        picture_packets = track.packets()
        first_pts = next((packet.pts for packet in picture_packets if packet.pts is not None), None)
        if has_sought and (first_pts is None or track.seconds(first_pts) > start - _WARM_UP_SECONDS):
            continue  # the seek landed too late, and the next attempt starts further back
        encoders = [_Encoder(sound_track, out, start, seconds) for sound_track in sound_tracks(track.sounds)]
        encoders[0].stream.disposition = Disposition.default
        return _encoded(_decoded(track, picture_packets, start, end, reader), encoders, attempts)
    return iter(())


def _decoded(
    track: _TrackWithSound, picture_packets: Iterator[av.Packet], start: float, end: float, reader: PieceReader
) -> Iterator[tuple[int, av.AudioFrame, float | None]]:
    """Yield the span's frames of all sound streams in the order of the file, each with its stream's index and time.

    Reading `picture_packets` is what fills the track's queue of sound. It stops once all streams are past `end`.
    """
    streams_before_end = {sound.index for sound in track.sounds}
    for picture in chain(picture_packets, [None]):
        reader.on_frame()
        while track.sound_queue:
            packet, shift = track.sound_queue.popleft()
            index = packet.stream.index
            time = None if packet.pts is None else float(packet.pts * (packet.time_base or 0)) + shift
            # A time far beyond the end may be false, and so does not end its stream.
            if time is not None and end <= time < end + _MOST_SECONDS_APART:
                streams_before_end.discard(index)
            is_wanted = time is None or start - _WARM_UP_SECONDS - _MOST_PACKET_SECONDS <= time < end
            if is_wanted and index in streams_before_end:
                for frame in _frames_of(packet, track):
                    yield index, frame, None if frame.time is None else frame.time + shift
        is_past = picture and picture.pts is not None and track.seconds(picture.pts) > end + _MOST_SECONDS_APART
        if is_past or not streams_before_end:
            return


def _frames_of(packet: av.Packet, track: Track) -> list[av.AudioFrame]:
    """Return a packet's frames. One that cannot be decoded leaves a gap."""
    try:
        return cast(list[av.AudioFrame], packet.decode())
    except av.FFmpegError as error:
        track.rule_out_memory(error)
        return []


def _encoded(
    frames: Iterator[tuple[int, av.AudioFrame, float | None]], encoders: list["_Encoder"], attempts: Generator
) -> Iterator[av.Packet]:
    """Offer each (stream index, frame, time) to every encoder, and yield their packets.

    `attempts` is the suspended generator that holds the video open. It is closed after the last packet.
    """
    for index, frame, time in frames:
        for encoder in encoders:
            yield from encoder.add(index, frame, time)
    for encoder in encoders:
        yield from encoder.finish()
    attempts.close()


class _Samples:
    """A queue of one stream's samples. Positions count samples from the span's start, and gaps are silence."""

    def __init__(self, stream: av.AudioStream, rate: int, start: float) -> None:
        self._layout = decoded_layout(stream)
        self._rate = rate
        self._start = start
        self._resamplers: dict[tuple, av.AudioResampler] = {}
        self._blocks = deque[tuple[int, np.ndarray]]()  # each with its position; samples by channels
        self._position: int | None = None  # of the next frame, if it follows on
        self.end = 0  # the position up to which the samples are known

    def add(self, frame: av.AudioFrame, time: float | None) -> None:
        """Resample a frame, and queue its samples directly after those of the last frame.

        If its `time`, in seconds, is clearly elsewhere, they go there instead. Frames are dropped until one has a time.
        """
        if time is not None:
            position = round((time - self._start) * self._rate)
            if self._position is None or abs(position - self._position) > _MOST_DRIFT_SECONDS * self._rate:
                self._position = position
        if self._position is None:
            return
        input_format = frame.format.name, frame.layout.name, frame.rate
        if input_format not in self._resamplers:
            self._resamplers[input_format] = av.AudioResampler("flt", self._layout, self._rate)
        frame.pts = None
        for converted in self._resamplers[input_format].resample(frame):
            self._blocks.append((self._position, converted.to_ndarray().reshape(converted.samples, -1)))
            self._position += converted.samples
            self.end = max(self.end, self._position)

    def take(self, start: int, stop: int) -> np.ndarray:
        """Return the (stop - start, channels) samples between two positions, and forget all before `stop`."""
        taken = np.zeros((stop - start, self._layout.nb_channels), np.float32)
        while self._blocks and self._blocks[0][0] < stop:
            position, samples = self._blocks[0]
            first = max(position, start)
            wanted = samples[first - position : stop - position]
            taken[first - start : first - start + len(wanted)] = wanted
            if position + len(samples) > stop:
                break
            self._blocks.popleft()
        return taken


class _Encoder:
    """Encodes exactly a span's samples as one AAC track."""

    def __init__(self, track: SoundTrack, out: OutputContainer, start: float, seconds: float) -> None:
        first = track.streams[0]
        rate = max(stream.rate if stream.rate in _AAC_RATES else 48000 for stream in track.streams)
        self.stream = out.add_stream("aac", rate, {"aac_coder": "fast"}, layout=track.layout)
        self.stream.bit_rate = _BITS_A_CHANNEL * len(track.channels)
        if first.language:
            self.stream.metadata["language"] = first.language
        self._samples_by_stream = {stream.index: _Samples(stream, rate, start) for stream in track.streams}
        self._channels = track.channels
        self._total_samples = round(seconds * rate)
        self._position = 0

    def add(self, index: int, frame: av.AudioFrame, time: float | None) -> Iterator[av.Packet]:
        """Take in a frame if it is from one of the track's streams, and yield the packets that are then complete."""
        if index in self._samples_by_stream:
            self._samples_by_stream[index].add(frame, time)
            ends = [queue.end for queue in self._samples_by_stream.values()]
            # Encode as far as all of the streams have got. One that lags too far counts as silent meanwhile.
            least_end = max(ends) - _MOST_WAITING_SECONDS * self.stream.rate
            yield from self._encode_up_to(max(min(ends), least_end))

    def finish(self) -> Iterator[av.Packet]:
        """Pad the track with silence to the end of the span, and yield the remaining packets."""
        yield from self._encode_up_to(self._total_samples)
        yield from self.stream.encode(None)

    def _encode_up_to(self, end: int) -> Iterator[av.Packet]:
        """Encode the span's samples up to number `end`, a second at a time, and yield their packets."""
        rate = self.stream.rate
        while self._position < min(end, self._total_samples):
            stop = min(end, self._total_samples, self._position + rate)
            samples = np.hstack([queue.take(self._position, stop) for queue in self._samples_by_stream.values()])
            planes = np.ascontiguousarray(samples.T[self._channels.start : self._channels.stop])
            frame = av.AudioFrame.from_ndarray(planes, "fltp", self.stream.layout.name)
            frame.rate = rate
            frame.pts = self._position
            frame.time_base = Fraction(1, rate)
            self._position = stop
            yield from self.stream.encode(frame)
