"""Joining pieces of one alignment."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from flobject_scale.media.comparison.alignment import TimeMap

Piece = TypeVar("Piece")

_GAP = 0.15  # seconds; a longer one may hold other footage
_SAME_MOMENT = 0.25  # seconds by which two clocks may disagree where they meet
_SHOWS_DRIFT = 30  # seconds that a piece must add to a run, for their offsets' difference to be a matter of speed


def joined_runs(pieces: Iterable[Piece], join: Callable[[Piece, Piece], Piece | None]) -> list[Piece]:
    """Return the runs of pieces, given in order of time. `join` extends a run by a piece that goes on from it."""
    runs: list[Piece] = []
    for piece in pieces:
        for number, run in enumerate(runs):
            if longer := join(run, piece):
                runs[number] = longer
                break
        else:
            runs.append(piece)
    return runs


def continued_clock(
    run: tuple[float, float], run_clock: TimeMap, piece: tuple[float, float], piece_clock: TimeMap
) -> TimeMap | None:
    """Return the clock of a run and a later piece together, or None if the piece does not go on from the run.

    Each is a start and an end.
    """
    meeting = (piece[0] + min(run[1], piece[1])) / 2
    if piece[0] > run[1] + _GAP or abs(run_clock(meeting) - piece_clock(meeting)) > _SAME_MOMENT:
        return None
    if piece[1] - run[1] < _SHOWS_DRIFT or run_clock == piece_clock:
        return run_clock if run[1] - run[0] >= piece[1] - piece[0] else piece_clock
    speed = (piece_clock(piece[1]) - run_clock(run[0])) / (piece[1] - run[0])
    return TimeMap(run_clock(run[0]) - speed * run[0], speed)
