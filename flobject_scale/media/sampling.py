"""Which frames of a piece are kept, with which partner, in which shot."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import IO, Any, NamedTuple

from flobject_scale.media.pieces import Extracted, Piece
from flobject_scale.media.render import Renderer, display_shape
from flobject_scale.media.rows import row_of, working_picture
from flobject_scale.media.shots import mark_cuts
from flobject_scale.media.timeline import PieceReader
from flobject_scale.media.track import Timed
from flobject_scale.settings import Extract
from flobject_scale.vision.flow import NOMINAL_GAP

MAX_SHOT_SECONDS = 30
MAX_GAP_SECONDS = 0.5  # flow over a longer gap is not to be trusted
_SLACK = 0.002  # some containers round times to milliseconds


class Sample(NamedTuple):
    first: Timed
    starts_shot: bool
    partner: Timed | None = None


def extract_piece(
    file: IO[bytes], piece: Piece, settings: Extract, on_frame: Callable[[], None] = lambda: None, *, seek: bool = True
) -> Extracted:
    reader, renderer = PieceReader(file, piece, on_frame, seek), Renderer()
    shots: list[list[dict[str, Any]]] = []
    for first, starts_shot, partner in _samples(mark_cuts(reader), settings.every):
        shape = display_shape(first.frame, reader.pixel_shape)
        picture, view = working_picture(partial(renderer.render, first.frame), *shape, settings)
        second = view.of(partial(renderer.render, partner.frame)) if partner else None
        gap = round(partner.time - first.time, 6) if partner else None
        if starts_shot:
            shots.append([])
        shots[-1].append(row_of(picture, view.box, second, gap, settings) | {"time": first.time})

    bounds = pairwise([*(shot[0]["time"] for shot in shots), reader.end])
    rows = [row | _part(row["time"], *span) for shot, span in zip(shots, bounds, strict=True) for row in shot]
    return Extracted(rows, _flaw(reader))


def _flaw(reader: PieceReader) -> str:
    end = max(reader.end, reader.piece.span[0])
    if reader.piece.cut_short:
        return f"the file is cut short at {end:.1f} s"
    if reader.errors:
        return f"some frames before {end:.1f} s are damaged"
    return f"some frames before {end:.1f} s are left out, as their times are false" if reader.is_mistimed else ""


def _samples(frames: Iterable[tuple[Timed, bool]], every: float) -> Iterator[Sample]:
    """Yield a shot's first frame and one every so often after it, each with the later frame nearest the nominal gap."""
    waiting: list[Sample] = []
    shot_start = due = 0.0
    for timed, is_cut in frames:
        if is_cut:
            yield from waiting
            waiting, shot_start, due = [], timed.time, timed.time
        waiting = [_with_better_partner(sample, timed) for sample in waiting]
        while waiting and timed.time - waiting[0].first.time >= NOMINAL_GAP - _SLACK:
            yield waiting.pop(0)
        if timed.time >= due - _SLACK:
            waiting.append(Sample(timed, is_cut))
            due = shot_start + every * (math.floor((timed.time - shot_start + 2 * _SLACK) / every) + 1)
    yield from waiting


def _with_better_partner(sample: Sample, candidate: Timed) -> Sample:
    def miss(other: Timed) -> float:
        return abs(other.time - sample.first.time - NOMINAL_GAP)

    fits = 0 < candidate.time - sample.first.time <= MAX_GAP_SECONDS + _SLACK
    is_better = fits and (sample.partner is None or miss(candidate) < miss(sample.partner))
    return sample._replace(partner=candidate) if is_better else sample


def _part(time: float, start: float, end: float) -> dict[str, float]:
    """Return the bounds of the shot at a time. A long shot is divided into equal parts, so that each can be a hit."""
    parts = max(math.ceil((end - start - _SLACK) / MAX_SHOT_SECONDS), 1)
    edges = [round(start + (end - start) * part / parts, 6) for part in range(parts + 1)]
    part = sum(edge <= time for edge in edges[1:-1])
    return {"shot_start": edges[part], "shot_end": edges[part + 1]}
