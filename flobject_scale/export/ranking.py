"""Keeping the best few clips of each shot or source."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.shots.where import Where
from flobject_scale.shots.windows import SLACK
from flobject_scale.store.catalogue import Catalogue


class Ranking:
    """Orders clips by an expression, highest first.

    By default, a search's best hits come first, and otherwise the clips with the fewest flags, then those in which
    things move most, and then the sharpest.
    """

    def __init__(self, catalogue: Catalogue, expression: str | None) -> None:
        self._expression = None if expression is None else Where(catalogue, expression, pa.float64())

    def best_of_each(self, group: str, count: int, clips: pa.Table) -> pa.Table:
        """Return the `count` best clips for each value of the column `group`. None overlaps a better one."""
        groups = clips[group].to_pylist()
        starts = clips["start"].to_numpy()
        ends = clips["end"].to_numpy()
        kept = defaultdict[str, list[int]](list)
        for row in self._best_first(clips).tolist():
            better = kept[groups[row]]
            if len(better) < count:
                overlaps = np.minimum(ends[better], ends[row]) - np.maximum(starts[better], starts[row])
                if not (overlaps > SLACK).any():
                    better.append(row)
        return clips.take(pa.array(sorted(row for rows in kept.values() for row in rows), pa.int64()))

    def _best_first(self, clips: pa.Table) -> pa.Array:
        """Return the clips' row numbers, from the best down. Equal clips keep their order."""
        if self._expression:
            criteria = {"value": self._expression.values_for(clips)}
        else:
            criteria = {
                "score": clips["score"],
                "few_flags": pc.negate(pc.list_value_length(clips["flags"])),
                "object_motion": clips["object_motion"],
                "sharpness": clips["sharpness"],
            }
        return pc.sort_indices(pa.table(criteria), [(name, "descending") for name in criteria])
