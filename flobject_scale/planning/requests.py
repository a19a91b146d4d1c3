"""About how many requests each stage makes to a bucket, from its numbers of shards, row groups and tasks."""

import math
from typing import NamedTuple

from flobject_scale.planning.trial import Totals
from flobject_scale.store.tables import ROW_GROUP

_SHARD_BYTES = 48 * 2**20
_TASK_SECONDS = 120  # at most, in a derived table's stage
_PAIRS_A_TOKEN_FILE = 64


class Requests(NamedTuple):
    reads: float = 0  # GET, HEAD and LIST
    writes: float = 0  # PUT. Deletions cost nothing, and are left out


class _Rates(NamedTuple):
    """One stage's requests for each unit of its work."""

    fixed: Requests = Requests()
    a_shard: Requests = Requests()
    a_row_group: Requests = Requests()
    a_task: Requests = Requests()
    an_item: Requests = Requests()  # whatever the stage counts its work in


# Every command loads the log, claims the store, lists it and writes the report.
_COMMAND = Requests(reads=200, writes=15)
# A task writes one file, and its commit is one record.
_RESULT = Requests(writes=2)
_RATES = {
    "extract": _Rates(_COMMAND, a_shard=_RESULT, an_item=Requests(reads=2)),  # pieces, whose files must not change
    "features": _Rates(a_shard=Requests(2, 2), a_row_group=Requests(1)),
    "index": _Rates(a_shard=Requests(4), a_row_group=Requests(2)),
    "shots": _Rates(a_shard=Requests(8, 2), a_row_group=Requests(5)),
    "train": _Rates(Requests(200, 20), an_item=Requests(8, 2 / _PAIRS_A_TOKEN_FILE)),  # pairs
    "discover": _Rates(_COMMAND, a_row_group=Requests(3), a_task=Requests(8, 2)),
    "track": _Rates(_COMMAND, a_row_group=Requests(3), a_task=Requests(30, 2), an_item=Requests(3)),  # windows
    "duplicates": _Rates(_COMMAND, a_row_group=Requests(3), a_task=Requests(8, 2)),
    "text": _Rates(_COMMAND, a_shard=Requests(8, 2), a_row_group=Requests(5)),
}


def requests_of(stage: str, totals: Totals, core_seconds: float, items: float, source_reads: float) -> Requests:
    """Return a stage's requests to the store, with the `source_reads` that it makes of the original files."""
    rates = _RATES[stage]
    shards = math.ceil(totals.bytes / _SHARD_BYTES)
    row_groups = totals.frames / ROW_GROUP + shards / 2  # a shard's last one is half full
    tasks = max(shards, math.ceil(core_seconds / _TASK_SECONDS))
    counts = 1, shards, row_groups, tasks, items
    return Requests(
        reads=source_reads + sum(count * rate.reads for count, rate in zip(counts, rates, strict=True)),
        writes=sum(count * rate.writes for count, rate in zip(counts, rates, strict=True)),
    )
