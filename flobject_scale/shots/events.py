"""Events: the spans in which something moves on its own."""

from collections.abc import Collection

import pyarrow as pa

from flobject_scale.shots.table import stored_shots
from flobject_scale.store.catalogue import Catalogue


def event_spans(catalogue: Catalogue, source_ids: Collection[str]) -> pa.Table:
    """Return some videos' events, in order: each one's `source_id`, `start` and `end`. None crosses a change of shot."""
    shots = stored_shots(catalogue, source_ids=source_ids)
    is_moving = ["static" not in flags for flags in shots["flags"].to_pylist()]
    return shots.filter(pa.array(is_moving, pa.bool_())).select(["source_id", "start", "end"])
