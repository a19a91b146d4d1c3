"""A piece's rows. They are made as frames go by; the few that its shots then turn out to need are fetched again."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any, NamedTuple

import av
import numpy as np

from flobject_scale.media.extraction.forecast import Forecast
from flobject_scale.media.extraction.frames import frames_in_context
from flobject_scale.media.extraction.key_frames import KeyTrack
from flobject_scale.media.extraction.rows import View, row_of
from flobject_scale.media.extraction.sampling import MAX_GAP_SECONDS, Sample, Seen, Shown, key_samples, samples
from flobject_scale.media.extraction.skipping import CannotSkipError, SkippingTrack
from flobject_scale.media.pieces import MARGIN_SECONDS, Extracted, Piece
from flobject_scale.media.shot_detection.dividing import SLACK, Section, sections
from flobject_scale.media.shot_detection.gradual import Timelapse
from flobject_scale.media.video import animation
from flobject_scale.media.video.container import open_video, position_kept
from flobject_scale.media.video.render import Renderer, display_shape
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.settings import Extract
from flobject_scale.vision.bars import content_box, may_have_bars, shared_box
from flobject_scale.vision.picture import Box, grey

_KEY_BUFFER_BYTES = 32 * 2**10
_WORTH_A_SEEK = 10  # seconds


class _Wanted(NamedTuple):
    time: float
    partner: float | None  # its time
    box: Box


class _Draft(NamedTuple):
    made: _Wanted
    row: dict[str, Any]
    whole: np.ndarray | None  # the picture in grey, bars and all, if it may have any
    found: Box


def extract_piece(
    file: IO[bytes],
    piece: Piece,
    settings: Extract,
    on_frame: Callable[[], None] = lambda: None,
    *,
    seek: bool = True,
    skip: bool = True,
) -> Extracted:
    """Return a piece's rows. `seek` and `skip` are there to save time."""

    def extracted(forecast: Forecast, **options: Any) -> Extracted:
        reader = PieceReader(file, piece, on_frame, seek, margin=MARGIN_SECONDS, **options)
        seen, rows = Seen(Timelapse(piece.span[0] - MARGIN_SECONDS)), _Rows(reader, settings)
        frames = frames_in_context(reader, lambda: forecast.is_used)
        rows.draft(samples(frames, piece.span, settings.every, forecast, seen))
        return rows.finished(seen, reader.end)

    def open_again() -> av.VideoStream:
        with position_kept(file):
            return opened.enter_context(open_video(file))[1]

    if settings.frames == "key" and piece.codec not in animation.CODECS:
        return _from_key_frames(file, piece, settings, on_frame)
    if skip:
        with suppress(CannotSkipError), ExitStack() as opened:
            forecast = Forecast(settings.every, on_frame)
            return extracted(forecast, track_of=partial(SkippingTrack, forecast, open_again))
    return extracted(Forecast(settings.every, on_frame))


def _from_key_frames(file: IO[bytes], piece: Piece, settings: Extract, on_frame: Callable[[], None]) -> Extracted:
    (start, stop), spacing = piece.span, settings.every - SLACK
    track_of = partial(KeyTrack, start, spacing)
    reader = PieceReader(file, piece, on_frame, track_of=track_of, buffer_bytes=_KEY_BUFFER_BYTES)
    seen, rows = Seen(times=[-math.inf] * bool(start)), _Rows(reader, settings)  # a later piece's first shot goes on
    rows.draft(key_samples(reader, spacing, seen))
    return rows.finished(seen, min(max(reader.end, round(piece.last_time + 1 / piece.rate, 6)), stop))


class _Rows:
    def __init__(self, reader: PieceReader, settings: Extract) -> None:
        self._reader, self._settings, self._renderer = reader, settings, Renderer()
        self._drafts: list[_Draft] = []

    def draft(self, sampled: Iterable[Sample]) -> None:
        """Make each sample's row, with a guess at its shot's bars."""
        box = Box()
        for first, follows_cut, partner in sampled:
            picture, whole, found = self._picture(first, Box()), None, Box()
            if self._settings.crop_bars and may_have_bars(picture):
                found = content_box(whole := grey(picture))
                is_kept = box != Box() and not follows_cut and shared_box([whole], [Box()], box) == box
                box = box if is_kept else shared_box([whole], [found], box)
            else:
                box = Box()
            row = self._row(first, partner, box, picture if box == Box() else None)
            self._drafts.append(_Draft(_Wanted(first.time, partner and partner.time, box), row, whole, found))

    def finished(self, seen: Seen, end: float) -> Extracted:
        reader, box, times = self._reader, Box(), [draft.made.time for draft in self._drafts]
        wanted: dict[_Wanted, Section] = {}
        for shot in sections(seen.transitions(), seen.times, reader.piece.span, end) if seen.times else ():
            drafts = self._drafts[bisect_left(times, shot.clean_start) : bisect_left(times, shot.clean_end)]
            wholes = [draft.whole for draft in drafts if draft.whole is not None]
            box = shared_box(wholes, [draft.found for draft in drafts], box) if len(wholes) == len(drafts) else Box()
            own = [draft.made._replace(box=box) for draft in drafts] or [_middle_of(shot, seen.times, box)]
            wanted |= {_within(each, shot, end): shot for each in own}
        rows = {draft.made: draft.row for draft in self._drafts}
        rows |= self._fetched([each for each in wanted if each not in rows])
        placed = [
            rows[each] | shot.part_at(each.time) | {"shot": shot._asdict()}
            for each, shot in wanted.items()
            if each in rows
        ]
        return Extracted(placed, _flaw(reader, max(end, reader.piece.span[0])))

    def _fetched(self, wanted: list[_Wanted]) -> Iterator[tuple[_Wanted, dict[str, Any]]]:
        while wanted:
            reader = self._reader
            waiting = dict[_Wanted, Shown]()
            for timed in PieceReader(
                reader.file, reader.piece, reader.on_frame, reader.seek, (wanted[0].time, math.inf)
            ):
                shown = Shown(timed.frame, timed.time)
                while wanted and wanted[0].time <= timed.time:
                    waiting[wanted.pop(0)] = shown
                for each in [each for each in waiting if (each.partner or each.time) <= timed.time]:
                    yield each, self._row(waiting.pop(each), shown if each.partner else None, each.box)
                if not waiting and (not wanted or wanted[0].time > timed.time + _WORTH_A_SEEK):
                    break
            else:
                return

    def _view(self, shown: Shown, box: Box) -> View:
        return View.within(box, *display_shape(shown.frame, self._reader.pixel_shape), self._settings.size)

    def _picture(self, shown: Shown, box: Box) -> np.ndarray:
        return self._view(shown, box).of(partial(self._renderer.render, shown.frame))

    def _row(self, first: Shown, partner: Shown | None, box: Box, picture: np.ndarray | None = None) -> dict[str, Any]:
        renderer, settings, view = self._renderer, self._settings, self._view(first, box)
        picture = self._picture(first, box) if picture is None else picture
        second = gap = luma = None
        if partner:
            luma = None if settings.keep_pairs else view.of(partial(renderer.luma, first.frame))
            second = view.of(partial(renderer.render if settings.keep_pairs else renderer.luma, partner.frame))
            gap = round(partner.time - first.time, 6)
        return row_of(picture, box, second, gap, settings, luma) | {"time": first.time}


def _middle_of(shot: Section, times: list[float], box: Box) -> _Wanted:
    """Choose a frame for a shot that lies between two samples, and has no cut of its own to give it one."""
    is_clean = shot.clean_start < shot.clean_end
    first, stop = (bisect_left(times, each) for each in (shot[3:] if is_clean else (shot.start, shot.end)))
    time, *later = times[(first + stop - 1) // 2 : stop]
    return _Wanted(time, later[0] if is_clean and later and later[0] - time <= MAX_GAP_SECONDS else None, box)


def _within(wanted: _Wanted, shot: Section, end: float) -> _Wanted:
    """Return it without a partner that is in a transition. One just past the piece's own end is fine."""
    is_in_transition = wanted.partner and wanted.partner >= shot.clean_end and shot.clean_end < end
    return wanted._replace(partner=None) if is_in_transition else wanted


def _flaw(reader: PieceReader, end: float) -> str:
    if reader.piece.cut_short:
        return f"the file is cut short at {end:.1f} s"
    if reader.errors:
        return f"some frames before {end:.1f} s are damaged"
    return f"some frames before {end:.1f} s are left out, as their times are false" if reader.is_mistimed else ""
