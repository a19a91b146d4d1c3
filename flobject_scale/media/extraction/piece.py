"""Extracting a piece's rows.

Rows are drafted as the frames go by. Only then are the shots and events known, and the few rows that turn out wrong or
missing are made by decoding their frames again.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np

from flobject_scale.media.extraction.frames import frames_in_context
from flobject_scale.media.extraction.key_frames import KeyTrack
from flobject_scale.media.extraction.moving import unsampled_events, with_camera_path, with_movements
from flobject_scale.media.extraction.rows import View, row_of
from flobject_scale.media.extraction.sampling import (
    MAX_GAP_SECONDS,
    FrameToStore,
    ShotEvidence,
    Shown,
    key_samples,
    samples,
)
from flobject_scale.media.extraction.watching import Watched, Watcher
from flobject_scale.media.pieces import MARGIN_SECONDS, Extracted, Piece
from flobject_scale.media.shot_detection.dividing import SLACK, Section, Transition, sections
from flobject_scale.media.shot_detection.gradual import Timelapse
from flobject_scale.media.video import animation
from flobject_scale.media.video.render import Renderer, display_size
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.settings import Extract
from flobject_scale.vision.bars import content_box, may_have_bars, shared_box
from flobject_scale.vision.picture import Box, grey

_KEY_BUFFER_BYTES = 32 * 2**10
_WORTH_A_SEEK = 10  # seconds to the next wanted frame


class _RowSpec(NamedTuple):
    """All that a row depends on: the times of its frame and of that frame's partner, and the box inside its bars."""

    time: float
    partner_time: float | None
    box: Box


class _Draft(NamedTuple):
    """A row that was made before its shot was known."""

    spec: _RowSpec
    row: dict[str, Any]
    uncropped: np.ndarray | None  # the picture in grey, bars and all, if it may have any
    content_box: Box  # as found in this picture alone


class _SectionPlan(NamedTuple):
    """A section, with the rows that it should have, and what moves in it."""

    section: Section
    specs: list[_RowSpec]  # in order of time
    watched: Watched | None  # None in a pass over key frames


def extract_piece(
    file: IO[bytes], piece: Piece, settings: Extract, on_frame: Callable[[], None] = lambda: None, *, seek: bool = True
) -> Extracted:
    """Decode a piece, find its shots, and return the rows of its sampled frames.

    `seek=False` decodes from the start of the file, which gives the same rows more slowly.
    """
    if settings.frames == "key" and piece.codec not in animation.CODECS:
        return _from_key_frames(file, piece, settings, on_frame)
    reader = PieceReader(file, piece, on_frame, may_seek=seek, margin=MARGIN_SECONDS)
    evidence = ShotEvidence(Timelapse(piece.span[0] - MARGIN_SECONDS), Watcher(reader))
    row_maker = _RowMaker(reader, settings)
    row_maker.draft(samples(frames_in_context(reader), piece.span, settings.every, evidence))
    return row_maker.finish(evidence, reader.end)


def _from_key_frames(file: IO[bytes], piece: Piece, settings: Extract, on_frame: Callable[[], None]) -> Extracted:
    """Extract a piece's rows from its key frames alone, each paired with the next frame."""
    start, stop = piece.span
    spacing = settings.every - SLACK
    track_of = partial(KeyTrack, start, spacing)
    reader = PieceReader(file, piece, on_frame, track_of=track_of, buffer_bytes=_KEY_BUFFER_BYTES)
    evidence = ShotEvidence()
    if start > 0:
        # This stands for the earlier pieces' frames, so that the first shot here continues theirs.
        evidence.times.append(-math.inf)
    row_maker = _RowMaker(reader, settings)
    row_maker.draft(key_samples(reader, spacing, evidence))
    video_end = round(piece.last_time + 1 / piece.rate, 6)
    return row_maker.finish(evidence, end=min(max(reader.end, video_end), stop))


class _RowMaker:
    """Makes one piece's rows in two steps: `draft`, while it is decoded, and then `finish`."""

    def __init__(self, reader: PieceReader, settings: Extract) -> None:
        self._reader = reader
        self._settings = settings
        self._renderer = Renderer()
        self._drafts: list[_Draft] = []

    def draft(self, sampled: Iterable[FrameToStore]) -> None:
        """Make a provisional row for each sample, cropped by a guess at its shot's black bars.

        The guess is the last sample's box, unless a cut lies between them or that box does not suit this picture. The
        uncropped picture is kept too, so that `finish` can settle on one box for the whole shot.
        """
        box = Box()
        for first, follows_cut, partner in sampled:
            picture = self._picture(first, Box())
            uncropped = None
            picture_box = Box()
            if self._settings.crop_bars and may_have_bars(picture):
                uncropped = grey(picture)
                picture_box = content_box(uncropped)
                continues_barred_shot = box != Box() and not follows_cut  # `Box()` is the whole frame
                still_fits = continues_barred_shot and shared_box([uncropped], [Box()], box) == box
                if not still_fits:
                    box = shared_box([uncropped], [picture_box], box)
            else:
                box = Box()
            row = self._row(first, partner, box, picture if box == Box() else None)
            spec = _RowSpec(first.time, partner.time if partner else None, box)
            self._drafts.append(_Draft(spec, row, uncropped, picture_box))

    def finish(self, evidence: ShotEvidence, end: float) -> Extracted:
        """Divide the piece into shots, make the rows that they need and no draft gives, and add the shots' columns.

        `end` is when the piece's last frame ends.
        """
        plans = list(self._plans(evidence, end))
        rows = {draft.spec: draft.row for draft in self._drafts}
        rows |= self._decode_again([spec for plan in plans for spec in plan.specs if spec not in rows])
        finished = []
        for section, specs, watched in plans:
            made = [rows[spec] for spec in specs if spec in rows]
            if watched and made:
                made = with_movements([with_camera_path(row, watched) for row in made], section, watched)
            finished += [row | section.part_at(row["time"]) | {"shot": section._asdict()} for row in made]
        return Extracted(finished, _flaw(self._reader, max(end, self._reader.piece.span[0])))

    def _plans(self, evidence: ShotEvidence, end: float) -> Iterator[_SectionPlan]:
        """Yield each section of the piece, with the specification of each row that it should have.

        Drafts that lie in a transition are dropped. The rest of a section's drafts get one crop box between them. A
        section with no draft left gets a row for its middle frame, and so does an event that falls between two drafts.
        """
        if not evidence.times:
            return
        times = [draft.spec.time for draft in self._drafts]
        transitions = evidence.transitions()
        box = Box()
        for section in sections(transitions, evidence.times, self._reader.piece.span, end):
            drafts = self._drafts[bisect_left(times, section.clean_start) : bisect_left(times, section.clean_end)]
            box = _box_for(drafts, usual=box)
            specs = [draft.spec._replace(box=box) for draft in drafts] or [_middle_of(section, evidence.times, box)]
            watched = None
            if evidence.watcher:
                watched = evidence.watcher.watched(*_shot_bounds(section, transitions, evidence.times, end))
                for event in unsampled_events(watched, section, [spec.time for spec in specs]):
                    during = section._replace(clean_start=event.start, clean_end=event.end)
                    specs.append(_middle_of(during, evidence.times, box))
            specs = sorted((_with_clean_partner(spec, section, end) for spec in specs), key=attrgetter("time"))
            yield _SectionPlan(section, specs, watched)

    def _decode_again(self, specs: list[_RowSpec]) -> Iterator[tuple[_RowSpec, dict[str, Any]]]:
        """Decode the frames of these rows, which are in order of time, and yield each with its row.

        It decodes on from one to the next if that is near, and otherwise seeks.
        """
        reader = self._reader
        queue = deque(specs)
        while queue:
            span = (queue[0].time, math.inf)
            waiting: dict[_RowSpec, Shown] = {}  # the first frames of rows whose partners are yet to come
            for frame, time, _ in PieceReader(reader.file, reader.piece, reader.on_frame, reader.may_seek, span):
                shown = Shown(frame, time)
                while queue and queue[0].time <= time:
                    waiting[queue.popleft()] = shown
                for spec in list(waiting):
                    last_needed_time = spec.partner_time or spec.time
                    if last_needed_time <= time:
                        partner = shown if spec.partner_time else None
                        yield spec, self._row(waiting.pop(spec), partner, spec.box)
                if not waiting and (not queue or queue[0].time > time + _WORTH_A_SEEK):
                    break  # to seek to the next row, if there is one
            else:
                return  # the video has ended

    def _view(self, shown: Shown, box: Box) -> View:
        """Return how to get the working picture of a box in a frame."""
        return View.within(box, *display_size(shown.frame, self._reader.pixel_shape), self._settings.size)

    def _picture(self, shown: Shown, box: Box) -> np.ndarray:
        """Render a box of a frame as RGB, at the working size."""
        return self._view(shown, box).of(partial(self._renderer.render, shown.frame))

    def _row(self, first: Shown, partner: Shown | None, box: Box, picture: np.ndarray | None = None) -> dict[str, Any]:
        """Make the row of a frame, cropped to `box`. Its flow leads to `partner`, a slightly later frame, if given.

        `picture` is the first frame already cropped and resized, if the caller has that.
        """
        if picture is None:
            picture = self._picture(first, box)
        view = self._view(first, box)
        second = luma = None
        if partner and self._settings.keep_pairs:
            second = view.of(partial(self._renderer.render, partner.frame))
        elif partner:  # flow needs only grey, which is cheaper
            luma = view.of(partial(self._renderer.luma, first.frame))
            second = view.of(partial(self._renderer.luma, partner.frame))
        gap = round(partner.time - first.time, 6) if partner else None
        return row_of(picture, box, second, gap, self._settings, luma) | {"time": first.time}


def _box_for(drafts: list[_Draft], usual: Box) -> Box:
    """Return the box inside the black bars of all of a section's drafts. `usual` is that of the section before."""
    pictures = [draft.uncropped for draft in drafts if draft.uncropped is not None]
    if len(pictures) < len(drafts):  # one of them clearly has no bars
        return Box()
    return shared_box(pictures, [draft.content_box for draft in drafts], usual)


def _shot_bounds(
    section: Section, transitions: list[Transition], times: list[float], end: float
) -> tuple[float, float]:
    """Return a section's clean bounds, widened into the piece's margins for as long as its shot lasts there."""
    earlier_ends = [transition.end for transition in transitions if transition.start <= section.start]
    later_starts = [transition.start for transition in transitions if transition.start > section.start]
    return max(earlier_ends, default=times[0]), min(later_starts, default=max(end, times[-1] + SLACK))


def _middle_of(section: Section, times: list[float], box: Box) -> _RowSpec:
    """Specify a row for the middle frame of a section in which no sample fell. `times` are those of all frames.

    Frames in transitions are left out, unless the section has no others. The row's flow leads to the next frame, if
    that is near enough and in no transition.
    """
    has_clean_frames = section.clean_start < section.clean_end
    first = bisect_left(times, section.clean_start if has_clean_frames else section.start)
    stop = bisect_left(times, section.clean_end if has_clean_frames else section.end)
    time, *later_times = times[(first + stop - 1) // 2 : stop]
    has_partner = has_clean_frames and later_times and later_times[0] - time <= MAX_GAP_SECONDS
    return _RowSpec(time, later_times[0] if has_partner else None, box)


def _with_clean_partner(spec: _RowSpec, section: Section, end: float) -> _RowSpec:
    """Drop a row's partner if that is in a transition or the next shot. One just past the piece's `end` is fine."""
    if spec.partner_time and spec.partner_time >= section.clean_end and section.clean_end < end:
        return spec._replace(partner_time=None)
    return spec


def _flaw(reader: PieceReader, end: float) -> str:
    """Return why some of a piece that was read up to `end` may be missing, or "" if none is."""
    if reader.piece.cut_short:
        return f"the file is cut short at {end:.1f} s"
    if reader.errors:
        return f"some frames before {end:.1f} s are damaged"
    if reader.is_mistimed:
        return f"some frames before {end:.1f} s are left out, as their times are false"
    return ""
