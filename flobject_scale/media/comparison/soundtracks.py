"""Whether each of two videos has all of the other's sound, judged by spectrograms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple, cast

import av
import cv2
import numpy as np
from av.stream import Discard
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import rfft
from scipy.ndimage import uniform_filter1d

from flobject_scale.media.comparison.alignment import TimeMap
from flobject_scale.media.comparison.measures import SoundLoss
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video import animation
from flobject_scale.media.video.container import open_video
from flobject_scale.media.video.track import Track

_RATE = 48_000
_WINDOW = 2048  # samples
_HOP = _WINDOW // 2  # from one column of a spectrogram to the next
_STEP = _HOP / _RATE
_TAPER = np.blackman(_WINDOW).astype(np.float32)
_BAND_STARTS = np.unique(np.rint(np.geomspace(60, 20_000, 56) * _WINDOW / _RATE).astype(int))
_IS_SPEECH = _BAND_STARTS[:-1] * _RATE / _WINDOW < 4000  # the bands that every codec keeps
_SILENCE = -70  # decibels below full scale
_AUDIBLE = 45  # decibels below a track's loudest sounds
_NOTICED = 30  # and below which a codec may add a sound of its own, such as a pre-echo
_LOST_SOUND, _LOST_BAND = 6, 15  # decibels
_LOST_SHARE = 0.15  # of a passage's power
_MOST_LAG = 12  # columns by which two files' sound may be out of step, and still be compared
_IN_STEP = 5  # columns; encoders delay the sound by less
_PASSAGE = 7  # columns
_LONGEST_GAP = 10  # seconds; a longer step in the timestamps is a jump of the clock
_STEREO = 1e-3  # the power of the difference between left and right, over that of their sum
_SAME_COURSE = 0.5  # the correlation of two spectrograms' changes
_MIX, _LEFT, _RIGHT = range(3)


class _Sound(NamedTuple):
    start: float
    levels: np.ndarray  # (3, columns, bands) of decibels, for the mix of all channels, the left and the right
    channels: int
    width: float  # as for _STEREO


class _Listener:
    """Makes the spectrograms of one sound track from its frames."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self._resamplers: dict[tuple, av.AudioResampler] = {}
        self._waiting = [np.zeros((3, 0), np.float32)]
        self._columns = [np.zeros((3, 0, len(_BAND_STARTS) - 1), np.float16)]
        self._start: float | None = None
        self._count = 0  # of samples
        self._powers = np.zeros(2)  # of the sum of left and right, and of their difference
        self._channels = 0

    def hear(self, frame: av.AudioFrame) -> None:
        time = None if frame.time is None else frame.time - self._origin
        if self._start is None:
            self._start = time or 0.0
        elif time is not None and 2 * _STEP < (gap := time - self._start - self._count / _RATE) < _LONGEST_GAP:
            self._add(np.zeros((3, round(gap * _RATE)), np.float32))
        self._channels = max(self._channels, frame.layout.nb_channels)
        kind = frame.format.name, frame.layout.name, frame.rate
        if kind not in self._resamplers:
            self._resamplers[kind] = av.AudioResampler("fltp", None, _RATE)
        frame.pts = None
        for converted in self._resamplers[kind].resample(frame):
            planes = cast(Sequence[bytes], converted.planes)
            channels = np.array([np.frombuffer(plane, np.float32, converted.samples) for plane in planes])
            left, right = channels[0], channels[:2][-1]
            self._powers += np.square(left + right).sum(), np.square(left - right).sum()
            self._add(np.array([channels.mean(axis=0), left, right]))

    def track(self) -> _Sound | None:
        """Return what was heard, unless that is silence."""
        self._transform()
        levels = np.concatenate(self._columns, axis=1)
        if levels.max(initial=_SILENCE) <= _SILENCE:
            return None
        return _Sound(self._start or 0.0, levels, self._channels, self._powers[1] / (self._powers[0] + 1e-12))

    def _add(self, samples: np.ndarray) -> None:
        self._waiting.append(samples)
        self._count += samples.shape[1]
        if len(self._waiting) > 256:
            self._transform()

    def _transform(self) -> None:
        samples = np.nan_to_num(np.concatenate(self._waiting, axis=1))
        if samples.shape[1] < _WINDOW:
            return
        windows = sliding_window_view(samples, _WINDOW, axis=1)[:, ::_HOP]
        self._waiting = [samples[:, windows.shape[1] * _HOP :]]
        spectra = rfft(windows * _TAPER) / _TAPER.sum()
        powers = np.add.reduceat(np.square(np.abs(spectra)), _BAND_STARTS, axis=2)[..., :-1]
        self._columns.append((10 * np.log10(powers + 1e-12)).astype(np.float16))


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
    times = clock(other.start + _STEP * np.arange(other.levels.shape[1]))
    columns = np.rint((times - own.start) / _STEP).astype(int)
    wanted = other.levels[_MIX].astype(np.float32)
    is_audible = _is_audible(wanted)
    mix = own.levels[_MIX]
    lags = range(-_MOST_LAG, _MOST_LAG + 1)
    courses = {lag: _course_likeness(_at(mix, columns + lag), wanted, is_audible) for lag in lags}
    lag = max(courses, key=lambda lag: (courses[lag], -abs(lag)))

    # Left and right are compared apart, as a voice on one side may be faint in the mix.
    signals = (_MIX, _LEFT, _RIGHT) if own.channels == other.channels > 1 and own.width > _STEREO else (_MIX,)
    gaps = [_gaps(_at(own.levels[signal], columns + lag), other.levels[signal]) for signal in signals]
    has_fewer_channels = own.channels < other.channels > 2 or (other.width > _STEREO and own.width < other.width / 10)
    return SoundLoss(
        passages=any(passages for passages, _ in gaps) or courses[lag] < _SAME_COURSE,
        frequencies=gaps[_MIX][1],
        channels=bool(has_fewer_channels),
        timing=abs(lag) > _IN_STEP,
    )


def _at(levels: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return columns of a spectrogram. A few at either end are an encoder's to trim, and beyond those is silence."""
    is_inside = (columns >= -_MOST_LAG) & (columns < len(levels) + _MOST_LAG)
    return np.where(is_inside[:, None], levels[columns.clip(0, len(levels) - 1)].astype(np.float32), np.float32(-120))


def _loud_level(levels: np.ndarray) -> float:
    return float(np.quantile(levels.max(axis=1), 0.95))


def _is_audible(levels: np.ndarray) -> np.ndarray:
    return levels > max(_loud_level(levels) - _AUDIBLE, _SILENCE)


def _gaps(own: np.ndarray, wanted: np.ndarray) -> tuple[bool, bool]:
    """Tell whether a spectrogram lacks some passage of another that is aligned with it, and whether some band."""
    wanted = wanted.astype(np.float32)
    is_audible = _is_audible(wanted)
    if not is_audible.any():
        return False, False
    is_loud = wanted >= np.quantile(wanted[is_audible], 0.8)
    gain = np.median((wanted - own)[is_loud])
    if gain > _AUDIBLE:  # it is silent, and not merely quieter
        return True, False
    shortfall = wanted - gain - cv2.dilate(own, np.ones((3, 1), np.uint8))

    powers = 10 ** (wanted / 10) * is_audible * _IS_SPEECH
    powers[:_IN_STEP] = powers[-_IN_STEP:] = 0  # an encoder fades in and out
    lost = uniform_filter1d((powers * (shortfall > _LOST_SOUND)).sum(axis=1), _PASSAGE)
    present = uniform_filter1d(powers.sum(axis=1), _PASSAGE)
    is_noticed = lost > 10 ** ((_loud_level(wanted) - _NOTICED) / 10)
    is_used = is_audible.mean(axis=0) > 0.05
    is_missing = (is_audible & (shortfall > _LOST_BAND)).sum(axis=0) > is_audible.sum(axis=0) / 2
    return bool(np.any(is_noticed & (lost > _LOST_SHARE * present))), bool(np.any(is_used & is_missing))


def _course_likeness(first: np.ndarray, second: np.ndarray, is_audible: np.ndarray) -> float:
    """Return the correlation of how two spectrograms' audible cells depart from their bands' means, or 1 if steady."""
    is_both = is_audible & (first > _SILENCE)
    counts = is_both.sum(axis=0).clip(1)
    first, second = ((levels - (levels * is_both).sum(axis=0) / counts)[is_both] for levels in (first, second))
    if not len(second) or second.std() < 4:
        return 1.0
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
