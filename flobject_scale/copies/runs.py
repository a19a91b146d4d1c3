"""Joining pieces of one alignment."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Piece = TypeVar("Piece")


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
