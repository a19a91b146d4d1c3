"""Whether each of two videos has all of the other's sound, judged by spectrograms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple, cast

import av
import cv2
import numpy as np
from av.stream import Discard

from flobject_scale.media import animation
from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.media.comparison.measures import SoundLoss
from flobject_scale.media.container import open_video
from flobject_scale.media.pieces import Piece
from flobject_scale.media.track import Track

_RATE = 48_000
_WINDOW = 2048  # samples, from one column of a spectrogram to the next
_STEP = _WINDOW / _RATE
_TAPER = np.blackman(_WINDOW).astype(np.float32)
_BAND_STARTS = np.unique(np.rint(np.geomspace(60, 20_000, 56) * _STEP).astype(int))
_SILENCE = -70  # decibels below full scale
_AUDIBLE = 45  # decibels below a track's loudest sounds
_LOST = 15  # decibels
_MOST_LAG = 5  # columns by which two files' sound may be out of step
_PASSAGE = 7  # columns
_LONGEST_GAP = 10  # seconds; a longer step in the timestamps is a jump of the clock
_STEREO = 1e-3  # the power of the difference between left and right, over that of their sum
_SAME_COURSE = 0.5  # the correlation of two spectrograms' changes


class _Sound(NamedTuple):
    start: float
    levels: np.ndarray  # (columns, bands) of decibels
    channels: int
    width: float  # as for _STEREO


class _Listener:
    """Makes the spectrogram of one sound track from its frames."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._resamplers: dict[tuple, av.AudioResampler] = {}
        self._waiting = [np.zeros(0, np.float32)]
        self._columns: list[np.ndarray] = []
        self._start: float | None = None
        self._count = 0  # of samples
        self._powers = np.zeros(2)  # of the sum of left and right, and of their difference
        self._channels = 0

    def hear(self, frame: av.AudioFrame) -> None:
        time = None if frame.time is None else frame.time - self._origin
        if self._start is None:
            self._start = time or 0.0
        elif time is not None and _STEP < (gap := time - self._start - self._count / _RATE) < _LONGEST_GAP:
            self._add(np.zeros(round(gap * _RATE), np.float32))
        self._channels = max(self._channels, frame.layout.nb_channels)
        kind = frame.format.name, frame.layout.name, frame.rate
        if kind not in self._resamplers:
            self._resamplers[kind] = av.AudioResampler("fltp", None, _RATE)
        frame.pts = None
        for converted in self._resamplers[kind].resample(frame):
            planes = cast(Sequence[bytes], converted.planes)
            channels = np.array([np.frombuffer(plane, np.float32, converted.samples) for plane in planes])
            self._powers += np.square(channels[:2].sum(axis=0)).sum(), np.square(np.diff(channels[:2], axis=0)).sum()
            self._add(channels.mean(axis=0))

    def track(self) -> _Sound | None:
        """Return what was heard, unless that is silence."""
        self._transform()
        levels = np.concatenate(self._columns)
        if levels.max(initial=_SILENCE) <= _SILENCE:
            return None
        return _Sound(self._start or 0.0, levels, self._channels, self._powers[1] / (self._powers[0] + 1e-12))

    def _add(self, samples: np.ndarray) -> None:
        self._waiting.append(samples)
        self._count += len(samples)
        if len(self._waiting) > 256:
            self._transform()

    def _transform(self) -> None:
        samples = np.nan_to_num(np.concatenate(self._waiting))
        whole = len(samples) // _WINDOW * _WINDOW
        self._waiting = [samples[whole:]]
        spectra = np.fft.rfft(samples[:whole].reshape(-1, _WINDOW) * _TAPER) / _TAPER.sum()
        powers = np.add.reduceat(np.square(np.abs(spectra)), _BAND_STARTS, axis=1)[:, :-1]
        self._columns.append((10 * np.log10(powers + 1e-12)).astype(np.float32))


def compare_sound(
    files: Sequence[IO[bytes]], pieces: Sequence[Piece], clock: TimeMap, on_frame: Callable[[], None]
) -> tuple[SoundLoss, SoundLoss]:
    """Return what each file lacks of the other's sound. `clock` goes from the first's time to the second's."""
    first, second = (_tracks(file, piece, on_frame) for file, piece in zip(files, pieces, strict=True))
    return _loss(first, second, clock.inverse()), _loss(second, first, clock)


def _tracks(file: IO[bytes], piece: Piece, on_frame: Callable[[], None]) -> list[_Sound]:
    if piece.codec in animation.CODECS:
        return []
    with open_video(file) as (container, picture):
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        listeners = {stream.index: _Listener((container.start_time or 0) / av.time_base) for stream in streams}
        picture.discard = Discard.all
        for stream in streams:
            stream.discard = Discard.default
        reader = Track(container, picture)
        reader.demuxed_streams[:] = streams
        for packet in reader.packets() if streams else ():
            on_frame()
            with suppress(av.InvalidDataError):  # it leaves a gap
                for frame in cast(list[av.AudioFrame], packet.decode()):
                    listeners[packet.stream.index].hear(frame)
    return [track for listener in listeners.values() if (track := listener.track())]


def _loss(own: list[_Sound], others: list[_Sound], clock: TimeMap) -> SoundLoss:
    """Return what some tracks lack of others. `clock` goes from the others' time to their own."""
    if not own:
        return SoundLoss(everything=bool(others))
    losses = [min((_track_loss(track, other, clock) for track in own), key=sum) for other in others]
    return SoundLoss(*(any(kind) for kind in zip(SoundLoss(), *losses, strict=True)))


def _track_loss(own: _Sound, other: _Sound, clock: TimeMap) -> SoundLoss:
    wanted = other.levels
    is_audible = wanted > max(np.quantile(wanted.max(axis=1), 0.95) - _AUDIBLE, _SILENCE)
    times = clock(other.start + _STEP * np.arange(len(wanted)))
    columns = np.rint((times - own.start) / _STEP).astype(int) + _MOST_LAG
    # A few columns at either end are an encoder's to trim. Beyond those, there is silence.
    padded = np.pad(np.pad(own.levels, ((_MOST_LAG,) * 2, (0, 0)), "edge"), ((1, 1), (0, 0)), constant_values=-120)

    def shifted(lag: int) -> np.ndarray:
        return padded[(columns + lag + 1).clip(0, len(padded) - 1)]

    courses = {lag: _course_likeness(shifted(lag), wanted, is_audible) for lag in range(-_MOST_LAG, _MOST_LAG + 1)}
    lag = max(courses, key=lambda lag: (courses[lag], -abs(lag)))
    nearby = cv2.dilate(shifted(lag), np.ones((3, 1), np.uint8))
    is_loud = wanted >= np.quantile(wanted[is_audible], 0.8)
    gain = np.median((wanted - shifted(lag))[is_loud])
    is_lost = is_audible & (nearby + gain < wanted - _LOST)

    powers = 10 ** (wanted / 10) * is_audible
    lost, present = (np.convolve(part.sum(axis=1), np.ones(_PASSAGE), "same") for part in (powers * is_lost, powers))
    is_sounding = np.convolve(is_audible.any(axis=1), np.ones(_PASSAGE), "same") > _PASSAGE / 2
    is_used = is_audible.mean(axis=0) > 0.05
    has_fewer_channels = own.channels < other.channels > 2 or (other.width > _STEREO and own.width < other.width / 10)
    return SoundLoss(
        passages=bool(np.any(is_sounding & (lost > present / 2))) or courses[lag] < _SAME_COURSE,
        frequencies=bool(np.any(is_used & (is_lost.sum(axis=0) > is_audible.sum(axis=0) / 2))),
        channels=bool(has_fewer_channels),
    )


def _course_likeness(first: np.ndarray, second: np.ndarray, is_audible: np.ndarray) -> float:
    """Return the correlation of how two spectrograms' audible cells depart from their bands' means, or 1 if steady."""
    is_both = is_audible & (first > _SILENCE)
    counts = is_both.sum(axis=0).clip(1)
    first, second = ((levels - (levels * is_both).sum(axis=0) / counts)[is_both] for levels in (first, second))
    if not len(second) or second.std() < 4:
        return 1.0
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
