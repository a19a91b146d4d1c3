"""Where a span of a query lies in a source, and how several such results are combined."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from flobject_scale.copies.matching.runs import continued_clock, joined_runs
from flobject_scale.media.comparison.alignment import TimeMap


class Placement(NamedTuple):
    """A span of a query, in seconds, that has been aligned with a source."""

    query_start: float
    query_end: float
    clock: TimeMap  # from the query's time to the source's
    score: float  # the mean agreement of its pairs of frames, from 0 to 1
    is_ambiguous: bool  # whether another offset would fit about as well
    evidence: float  # for this offset; each change between frames that both sides share gives up to 1
    view: np.ndarray  # 3 x 3, from fractions of the source's frame to fractions of the query's

    @property
    def length(self) -> float:
        return self.query_end - self.query_start

    def overlap(self, other: "Placement") -> float:
        """Return the seconds of the query that both placements cover."""
        return max(min(self.query_end, other.query_end) - max(self.query_start, other.query_start), 0)


def strongest(placements: Iterable[Placement]) -> Placement:
    """Return the placement with the most evidence."""
    return max(placements, key=lambda placement: placement.evidence)


def merge_placements(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Join one source's placements that continue one another, and drop those that better ones cover by half or more."""
    in_order = sorted(placements, key=lambda placement: (placement.query_start, placement.query_end, placement.clock))
    runs = joined_runs(in_order, _extended)
    for run in runs:
        covered = sum(run.overlap(other) for other in runs if _confidence(other) > _confidence(run))
        if covered < run.length / 2:
            yield run


def _extended(run: Placement, later: Placement) -> Placement | None:
    """Return one placement that covers both, or None if the later one does not continue the run."""
    clock = continued_clock(
        (run.query_start, run.query_end), run.clock, (later.query_start, later.query_end), later.clock
    )
    if clock is None:
        return None
    end = max(run.query_end, later.query_end)
    return strongest([run, later])._replace(query_start=run.query_start, query_end=end, clock=clock)


def _confidence(placement: Placement) -> tuple[bool, float, float]:
    """Return a key that is greater for a better placement. In a static scene several tie, and the earliest wins."""
    return not placement.is_ambiguous, placement.evidence, -placement.clock.offset
