"""Which frames of a piece are kept, with which partner, in which shot."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, pairwise
from typing import IO, Any, NamedTuple

import av

from flobject_scale.media.container import open_video, position_kept
from flobject_scale.media.forecast import Forecast
from flobject_scale.media.key_frames import KeyTrack
from flobject_scale.media.pieces import Extracted, Piece
from flobject_scale.media.render import Renderer, display_shape
from flobject_scale.media.rows import row_of, working_picture
from flobject_scale.media.shots import Frame, frames_in_context, look_unrelated
from flobject_scale.media.skipping import CannotSkipError, SkippingTrack
from flobject_scale.media.thumbnails import thumbnail_of
from flobject_scale.media.timeline import PieceReader
from flobject_scale.media.track import Timed
from flobject_scale.settings import Extract
from flobject_scale.vision.flow import NOMINAL_GAP

MAX_SHOT_SECONDS = 30
MAX_GAP_SECONDS = 0.5  # flow over a longer gap is not to be trusted
_KEY_BUFFER_BYTES = 32 * 2**10
_SLACK = 0.002  # some containers round times to milliseconds


class Shown(NamedTuple):
    frame: av.VideoFrame
    time: float


class Sample(NamedTuple):
    first: Shown
    starts_shot: bool
    partner: Shown | None = None


def extract_piece(
    file: IO[bytes],
    piece: Piece,
    settings: Extract,
    on_frame: Callable[[], None] = lambda: None,
    *,
    seek: bool = True,
    skip: bool = True,
) -> Extracted:
    """Return a piece's rows. `seek` and `skip` only save time."""

    def extracted(reader: PieceReader, forecast: Forecast) -> Extracted:
        frames = frames_in_context(reader, lambda: forecast.is_used)
        shots = _shots(reader, _samples(frames, settings.every, forecast), settings)
        return _extracted(reader, shots, reader.end)

    def open_again() -> av.VideoStream:
        with position_kept(file):
            return opened.enter_context(open_video(file))[1]

    if settings.frames == "key":
        return _from_key_frames(file, piece, settings, on_frame)
    if skip:
        with suppress(CannotSkipError), ExitStack() as opened:
            forecast = Forecast(settings.every, on_frame)
            track_of = partial(SkippingTrack, forecast, open_again)
            return extracted(PieceReader(file, piece, on_frame, seek, track_of=track_of), forecast)
    return extracted(PieceReader(file, piece, on_frame, seek), Forecast(settings.every, on_frame))


def _from_key_frames(file: IO[bytes], piece: Piece, settings: Extract, on_frame: Callable[[], None]) -> Extracted:
    (start, stop), spacing = piece.span, settings.every - _SLACK
    track_of = partial(KeyTrack, start, spacing)
    reader = PieceReader(file, piece, on_frame, track_of=track_of, buffer_bytes=_KEY_BUFFER_BYTES)
    shots = _shots(reader, _key_samples(reader, spacing), settings)
    return _extracted(reader, shots, min(max(reader.end, round(piece.last_time + 1 / piece.rate, 6)), stop))


def _shots(reader: PieceReader, samples: Iterable[Sample], settings: Extract) -> list[list[dict[str, Any]]]:
    renderer = Renderer()
    shots: list[list[dict[str, Any]]] = []
    for first, starts_shot, partner in samples:
        if starts_shot:
            shots.append([])
        shots[-1].append(_row(first, partner, renderer, reader.pixel_shape, settings))
    return shots


def _extracted(reader: PieceReader, shots: list[list[dict[str, Any]]], end: float) -> Extracted:
    bounds = pairwise([*(shot[0]["time"] for shot in shots), end])
    rows = [row | _part(row["time"], *span) for shot, span in zip(shots, bounds, strict=True) for row in shot]
    return Extracted(rows, _flaw(reader, max(end, reader.piece.span[0])))


def _row(first: Shown, partner: Shown | None, renderer: Renderer, pixel_shape: float, settings: Extract) -> dict:
    shape = display_shape(first.frame, pixel_shape)
    picture, view = working_picture(partial(renderer.render, first.frame), *shape, settings)
    second = gap = luma = None
    if partner:
        luma = None if settings.keep_pairs else view.of(partial(renderer.luma, first.frame))
        second = view.of(partial(renderer.render if settings.keep_pairs else renderer.luma, partner.frame))
        gap = round(partner.time - first.time, 6)
    return row_of(picture, view.box, second, gap, settings, luma) | {"time": first.time}


def _flaw(reader: PieceReader, end: float) -> str:
    if reader.piece.cut_short:
        return f"the file is cut short at {end:.1f} s"
    if reader.errors:
        return f"some frames before {end:.1f} s are damaged"
    return f"some frames before {end:.1f} s are left out, as their times are false" if reader.is_mistimed else ""


def _samples(frames: Iterable[Frame], every: float, forecast: Forecast) -> Iterator[Sample]:
    """Yield a shot's first frame and one every so often after it, each with the later frame nearest the nominal gap."""
    waiting: list[Sample] = []
    shot_start = due = 0.0
    for frame in frames:
        time, is_cut = frame.time, frame.starts_shot
        forecast.observe(frame, is_cut)
        if is_cut:
            yield from waiting
            waiting, shot_start, due = [], time, time
        for number, sample in enumerate(waiting):
            if _is_better_partner(sample, time) and not frame.is_repeat:
                waiting[number] = sample._replace(partner=Shown(frame.picture, time))
        while waiting and _is_settled(waiting[0], time):
            yield waiting.pop(0)
        if time >= due - _SLACK and not frame.is_repeat:
            waiting.append(Sample(Shown(frame.picture, time), is_cut))
            due = shot_start + every * (math.floor((time - shot_start + 2 * _SLACK) / every) + 1)
    yield from waiting


def _key_samples(frames: Iterable[Timed], spacing: float) -> Iterator[Sample]:
    """Yield key frames that far apart, each with the next frame. One that is unlike the last starts a shot."""
    due, last = -math.inf, None
    for timed, following in pairwise(chain(frames, [None])):
        if timed and timed.frame.key_frame and timed.time >= due:
            own = thumbnail_of(timed.frame)
            sample = Sample(Shown(timed.frame, timed.time), last is None or look_unrelated(last, own))
            is_near = following and _is_better_partner(sample, following.time)
            if following and is_near and not look_unrelated(own, thumbnail_of(following.frame)):
                sample = sample._replace(partner=Shown(following.frame, following.time))
            yield sample
            due, last = timed.time + spacing, own


def _is_better_partner(sample: Sample, time: float) -> bool:
    def miss(other: float) -> float:
        return abs(other - sample.first.time - NOMINAL_GAP)

    fits = 0 < time - sample.first.time <= MAX_GAP_SECONDS + _SLACK
    return fits and (sample.partner is None or miss(time) < miss(sample.partner.time))


def _is_settled(sample: Sample, time: float) -> bool:
    """Whether no frame after that time is a better partner."""
    return time - sample.first.time >= NOMINAL_GAP - _SLACK and not _is_better_partner(sample, time)


def _part(time: float, start: float, end: float) -> dict[str, float]:
    """Return the bounds of the shot at a time. A long shot is divided into equal parts, so that each can be a hit."""
    parts = max(math.ceil((end - start - _SLACK) / MAX_SHOT_SECONDS), 1)
    edges = [round(start + (end - start) * part / parts, 6) for part in range(parts + 1)]
    part = sum(edge <= time for edge in edges[1:-1])
    return {"shot_start": edges[part], "shot_end": edges[part + 1]}
