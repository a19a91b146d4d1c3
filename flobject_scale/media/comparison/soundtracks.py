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
_COLUMN_SECONDS = _HOP / _RATE
_TAPER = np.blackman(_WINDOW).astype(np.float32)
# The first FFT bin of each band. They are evenly spaced in pitch, from 60 Hz to 20 kHz.
_BAND_STARTS = np.unique(np.rint(np.geomspace(60, 20_000, 56) * _WINDOW / _RATE).astype(int))
_IS_SPEECH = _BAND_STARTS[:-1] * _RATE / _WINDOW < 4000  # the bands that every codec keeps
_SILENCE = -70  # decibels below full scale
_AUDIBLE = 45  # decibels below a track's loudest sounds
_NOTICED = 30  # and below which a codec may add a sound of its own, such as a pre-echo
_LOST_SOUND = 6  # decibels by which a sound must be fainter to count as lost
_LOST_BAND = 15  # and a whole band
_USED_BAND = 0.05  # the share of the time for which a band must be audible to be missed
_STEADY_DECIBELS = 4  # the standard deviation, in decibels, of a sound that neither rises nor falls
_MOST_WAITING = 256  # blocks of samples that are transformed together
_LOST_SHARE = 0.15  # of a passage's power
_MOST_LAG = 12  # columns by which two files' sound may be out of step, and still be compared
_CODEC_DELAY_COLUMNS = 5  # columns; encoders delay the sound by less
_PASSAGE = 7  # columns
_LONGEST_GAP = 10  # seconds; a longer step in the timestamps is a jump of the clock
_LEAST_STEREO_WIDTH = 1e-3  # a track with less has the same sound on both sides
_LOST_WIDTH_FACTOR = 10  # a track that is so many times narrower has lost the stereo
_LOUD_QUANTILE = 0.8  # of the audible cells, above which two tracks' volumes are compared
_NO_SOUND = -120  # decibels
_LEAST_CORRELATION = 0.5  # the correlation of two spectrograms' changes
_MIX, _LEFT, _RIGHT = range(3)


class _Sound(NamedTuple):
    """The spectrograms of one sound track."""

    start: float  # seconds
    levels: np.ndarray  # (3, columns, bands) of decibels, for the mix of all channels, the left and the right
    channels: int
    stereo_width: float  # the power of the difference between left and right, over that of their sum


class _SpectrogramBuilder:
    """Makes the spectrograms of one sound track from its frames."""

    def __init__(self, origin: float) -> None:
        self._origin = origin  # the timestamp, in seconds, that a player shows as 0
        self._resamplers: dict[tuple, av.AudioResampler] = {}
        self._waiting = [np.zeros((3, 0), np.float32)]  # samples that are not yet transformed
        self._columns = [np.zeros((3, 0, len(_BAND_STARTS) - 1), np.float16)]
        self._start: float | None = None
        self._count = 0  # of samples
        self._powers = np.zeros(2)  # of the sum of left and right, and of their difference
        self._channels = 0

    def add_frame(self, frame: av.AudioFrame) -> None:
        """Resample a frame, and add its mix, left and right channels to the spectrograms."""
        self._fill_gap_before(None if frame.time is None else frame.time - self._origin)
        self._channels = max(self._channels, frame.layout.nb_channels)
        kind = frame.format.name, frame.layout.name, frame.rate
        if kind not in self._resamplers:
            self._resamplers[kind] = av.AudioResampler("fltp", None, _RATE)
        frame.pts = None
        for converted in self._resamplers[kind].resample(frame):
            planes = cast(Sequence[bytes], converted.planes)
            channels = np.array([np.frombuffer(plane, np.float32, converted.samples) for plane in planes])
            left = channels[0]
            right = channels[1] if len(channels) > 1 else left
            self._powers += np.square(left + right).sum(), np.square(left - right).sum()
            self._add_samples(np.array([channels.mean(axis=0), left, right]))

    def finish(self) -> _Sound | None:
        """Return the track's spectrograms, or None if it is silent."""
        self._transform()
        levels = np.concatenate(self._columns, axis=1)
        if levels.max(initial=_SILENCE) <= _SILENCE:
            return None
        sum_power, difference_power = self._powers
        stereo_width = difference_power / (sum_power + 1e-12)
        return _Sound(self._start or 0.0, levels, self._channels, stereo_width)

    def _fill_gap_before(self, time: float | None) -> None:
        """Note the first frame's time. If a later frame comes after a gap, fill that with silence."""
        if self._start is None:
            self._start = time or 0.0
        elif time is not None:
            gap = time - self._start - self._count / _RATE
            if 2 * _COLUMN_SECONDS < gap < _LONGEST_GAP:
                self._add_samples(np.zeros((3, round(gap * _RATE)), np.float32))

    def _add_samples(self, samples: np.ndarray) -> None:
        """Queue (3, n) samples, and transform the queue once it is long."""
        self._waiting.append(samples)
        self._count += samples.shape[1]
        if len(self._waiting) > _MOST_WAITING:
            self._transform()

    def _transform(self) -> None:
        """Turn the queued samples into columns of decibels by band, with a short-time FFT. The rest stay queued."""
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
    """Decode all of a video's sound, and return the spectrograms of each track that is not silent."""
    if piece.codec in animation.CODECS:
        return []
    with open_video(file) as (container, picture):
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        origin = (container.start_time or 0) / av.time_base
        builders = {stream.index: _SpectrogramBuilder(origin) for stream in streams}
        picture.discard = Discard.all
        for stream in streams:
            stream.discard = Discard.default
        reader = Track(container, picture)
        reader.demuxed_streams[:] = streams
        for packet in reader.packets() if streams else ():
            on_frame()
            with suppress(av.InvalidDataError):  # it leaves a gap
                for frame in cast(list[av.AudioFrame], packet.decode()):
                    builders[packet.stream.index].add_frame(frame)
    sounds = [builder.finish() for builder in builders.values()]
    return [sound for sound in sounds if sound]


def _loss(tracks: list[_Sound], wanted: list[_Sound], clock: TimeMap) -> SoundLoss:
    """Return what one file's sound `tracks` lack of the `wanted` tracks of another file.

    `clock` maps the other file's time to this one's. Each wanted track is compared with the track that has the fewest
    kinds of loss against it. The result has every kind of loss that any of those comparisons finds.
    """
    if not tracks:
        return SoundLoss(everything=bool(wanted))
    losses = [SoundLoss()]
    for wanted_track in wanted:
        losses.append(min((_track_loss(track, wanted_track, clock) for track in tracks), key=sum))
    return SoundLoss(*(any(flags) for flags in zip(*losses, strict=True)))


def _track_loss(track: _Sound, wanted: _Sound, clock: TimeMap) -> SoundLoss:
    """Return what one sound track lacks of the `wanted` track of another file, once any small lag is undone.

    `clock` maps the wanted track's time to this one's.
    """
    times = clock(wanted.start + _COLUMN_SECONDS * np.arange(wanted.levels.shape[1]))
    columns = np.rint((times - track.start) / _COLUMN_SECONDS).astype(int)
    lag, correlation = _best_lag(track.levels[_MIX], columns, wanted.levels[_MIX].astype(np.float32))

    # Left and right are compared apart, as a voice on one side may be faint in the mix.
    is_stereo = track.channels == wanted.channels > 1 and track.stereo_width > _LEAST_STEREO_WIDTH
    signals = (_MIX, _LEFT, _RIGHT) if is_stereo else (_MIX,)
    losses = [
        _missing_sound(_columns_at(track.levels[signal], columns + lag), wanted.levels[signal]) for signal in signals
    ]
    lacks_surround = wanted.channels > max(track.channels, 2)
    lacks_stereo = (
        wanted.stereo_width > _LEAST_STEREO_WIDTH and track.stereo_width < wanted.stereo_width / _LOST_WIDTH_FACTOR
    )
    return SoundLoss(
        passages=any(loss.passages for loss in losses) or correlation < _LEAST_CORRELATION,
        frequencies=losses[_MIX].frequencies,
        channels=bool(lacks_surround or lacks_stereo),
        timing=abs(lag) > _CODEC_DELAY_COLUMNS,
    )


def _best_lag(levels: np.ndarray, columns: np.ndarray, wanted: np.ndarray) -> tuple[int, float]:
    """Return the lag, in columns, at which a spectrogram correlates best with `wanted`, and that correlation.

    `columns` has, for each column of `wanted`, the column of `levels` that has the same time. Of equally good lags, the
    smallest is taken.
    """
    is_audible = _is_audible(wanted)
    lags = range(-_MOST_LAG, _MOST_LAG + 1)
    likeness = {lag: _correlation_over_time(_columns_at(levels, columns + lag), wanted, is_audible) for lag in lags}
    best = max(likeness, key=lambda lag: (likeness[lag], -abs(lag)))
    return best, likeness[best]


def _columns_at(levels: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return those columns of a (columns, bands) spectrogram, which may lie outside it.

    Just outside, the end column is repeated, since encoders trim a little. Further out is silence.
    """
    is_inside = (columns >= -_MOST_LAG) & (columns < len(levels) + _MOST_LAG)
    return np.where(
        is_inside[:, None], levels[columns.clip(0, len(levels) - 1)].astype(np.float32), np.float32(_NO_SOUND)
    )


def _loud_level(levels: np.ndarray) -> float:
    """Return the decibels of a spectrogram's loud moments: the 95th percentile of each column's loudest band."""
    return float(np.quantile(levels.max(axis=1), 0.95))


def _is_audible(levels: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that are neither silent nor far below the spectrogram's loud moments."""
    return levels > max(_loud_level(levels) - _AUDIBLE, _SILENCE)


def _missing_sound(levels: np.ndarray, wanted: np.ndarray) -> SoundLoss:
    """Tell whether a spectrogram lacks `passages` or `frequencies` of an aligned one, whatever their volumes.

    Both are (columns, bands) of decibels.
    """
    wanted = wanted.astype(np.float32)
    is_audible = _is_audible(wanted)
    if not is_audible.any():
        return SoundLoss()
    is_loud = wanted >= np.quantile(wanted[is_audible], _LOUD_QUANTILE)
    gain = np.median((wanted - levels)[is_loud])  # the decibels by which `wanted` is louder overall
    if gain > _AUDIBLE:  # it is silent, and not merely quieter
        return SoundLoss(passages=True)
    # A sound may be a column early or late, so each cell is compared with the loudest of three.
    shortfall = wanted - gain - cv2.dilate(levels, np.ones((3, 1), np.uint8))
    return SoundLoss(
        passages=_lacks_a_passage(wanted, is_audible, shortfall), frequencies=_lacks_a_band(is_audible, shortfall)
    )


def _lacks_a_passage(wanted: np.ndarray, is_audible: np.ndarray, shortfall: np.ndarray) -> bool:
    """Tell whether some short passage has lost a noticeable share of its power in the bands of speech.

    All are (columns, bands). `shortfall` has the decibels by which the other spectrogram is fainter than `wanted`.
    """
    powers = 10 ** (wanted / 10) * is_audible * _IS_SPEECH
    powers[:_CODEC_DELAY_COLUMNS] = 0  # an encoder fades in and out
    powers[-_CODEC_DELAY_COLUMNS:] = 0
    lost = uniform_filter1d((powers * (shortfall > _LOST_SOUND)).sum(axis=1), _PASSAGE)
    total = uniform_filter1d(powers.sum(axis=1), _PASSAGE)
    is_noticed = lost > 10 ** ((_loud_level(wanted) - _NOTICED) / 10)
    return bool(np.any(is_noticed & (lost > _LOST_SHARE * total)))


def _lacks_a_band(is_audible: np.ndarray, shortfall: np.ndarray) -> bool:
    """Tell whether a band that is in use falls far short for most of the time that it should be audible."""
    is_used = is_audible.mean(axis=0) > _USED_BAND
    is_missing = (is_audible & (shortfall > _LOST_BAND)).sum(axis=0) > is_audible.sum(axis=0) / 2
    return bool(np.any(is_used & is_missing))


def _correlation_over_time(first: np.ndarray, second: np.ndarray, is_audible: np.ndarray) -> float:
    """Return the correlation of two spectrograms over their audible cells, with each band's mean taken out.

    It tells whether they rise and fall together. If the second is a steady sound, there is nothing to compare, and the
    result is 1.
    """
    is_counted = is_audible & (first > _SILENCE)
    counts = is_counted.sum(axis=0).clip(1)

    def centred(levels: np.ndarray) -> np.ndarray:
        band_means = (levels * is_counted).sum(axis=0) / counts
        return (levels - band_means)[is_counted]

    first = centred(first)
    second = centred(second)
    if not len(second) or second.std() < _STEADY_DECIBELS:
        return 1.0
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
