"""Counting what each step of an export's choice removes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.shots.table import durations_of
from flobject_scale.stages.work import evenly_spaced

EXAMPLES = 8  # of the clips that a step removes


@dataclass(frozen=True)
class Side:
    """What one side of a split has."""

    name: str
    clips: int
    hours: float
    sources: int


@dataclass(frozen=True)
class Step:
    """A filter or another option, with what it removes from the clips that reach it, and what it leaves."""

    name: str
    removed_clips: int
    removed_hours: float
    clips: int
    hours: float
    sides: tuple[Side, ...] = ()  # once the clips are split


class Funnel:
    """A table of clips that steps narrow down. `rejected` has a few of the clips that each step removed."""

    def __init__(self, name: str, clips: pa.Table) -> None:
        self.steps: list[Step] = []
        self.rejected: dict[str, pa.Table] = {}
        self.side_names: Sequence[str] = ()  # set by the step that adds the column `split`
        self.replace(name, clips)

    def replace(self, name: str, clips: pa.Table) -> None:
        """Go on with other rows, such as the windows of the shots so far. Only lost hours count as removed."""
        self.clips = clips
        hours = _hours(clips)
        lost_hours = max(self.steps[-1].hours - hours, 0.0) if self.steps else 0.0
        self.steps.append(Step(name, 0, round(lost_hours, 6), len(clips), hours))

    def narrow(self, name: str, keep: Callable[[pa.Table], pa.Table]) -> None:
        """Go on with the rows that `keep` returns. It may shorten them, and add columns."""
        numbered = self.clips.append_column("number", pa.array(np.arange(len(self.clips))))
        kept = keep(numbered)
        removed = np.setdiff1d(numbered["number"], kept["number"], assume_unique=True)
        if len(removed):
            self.rejected[name] = examples_of(self.clips, removed.tolist(), EXAMPLES)
        self.clips = kept.drop_columns("number")
        hours = _hours(kept)
        sides = tuple(_side_of(kept, side) for side in self.side_names)
        self.steps.append(Step(name, len(removed), round(self.steps[-1].hours - hours, 6), len(kept), hours, sides))


def examples_of(clips: pa.Table, rows: Sequence[int], count: int) -> pa.Table:
    """Return up to `count` of the clips in those rows, evenly spaced."""
    return clips.take(pa.array(evenly_spaced(rows, count), pa.int64()))


def _side_of(clips: pa.Table, name: str) -> Side:
    clips = clips.select(["source_id", "start", "end", "split"]).filter(pc.field("split") == name)
    return Side(name, len(clips), _hours(clips), pc.count_distinct(clips["source_id"]).as_py())


def _hours(clips: pa.Table) -> float:
    return round(pc.sum(durations_of(clips), min_count=0).as_py() / 3600, 6)
