"""About how many requests each stage makes to a bucket, from its numbers of shards, row groups and tasks."""

import math
from typing import NamedTuple

from flobject_scale.planning.trial import Totals
from flobject_scale.store.tables import ROW_GROUP

_SHARD_BYTES = 25e6  # what a full task of extraction gives: about a thousand frames
_TASK_SECONDS = 120  # at most, in a derived table's stage
_LEAST_TASKS = 4  # unless they would be shorter than the next
_LEAST_TASK_SECONDS = 2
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


# The rates are counted from real runs, and `benchmarks.plan` checks them.
_COMMAND = Requests(reads=220, writes=15)  # to load the log, claim the store, list it, and write the report
_RESULT = 2  # writes: a task's file, and the record that commits it
_RATES = {
    # The items are pieces, whose files are checked for changes.
    "extract": _Rates(_COMMAND, a_shard=Requests(writes=_RESULT), an_item=Requests(reads=2)),
    "features": _Rates(a_shard=Requests(2, _RESULT), a_row_group=Requests(reads=1)),
    "index": _Rates(a_shard=Requests(reads=4), a_row_group=Requests(reads=2)),
    "shots": _Rates(a_shard=Requests(8, _RESULT), a_row_group=Requests(reads=5)),
    # Pairs with stored tokens.
    "train": _Rates(Requests(100, 20), an_item=Requests(9, _RESULT / _PAIRS_A_TOKEN_FILE)),
    "discover": _Rates(_COMMAND, a_row_group=Requests(reads=6), a_task=Requests(4, _RESULT)),
    # Windows.
    "track": _Rates(_COMMAND, a_row_group=Requests(reads=6), a_task=Requests(35, _RESULT), an_item=Requests(3, 0)),
    # Pieces, whose candidates' frames are read.
    "duplicates": _Rates(_COMMAND, a_row_group=Requests(reads=6), a_task=Requests(4, _RESULT), an_item=Requests(8, 0)),
    "text": _Rates(_COMMAND, a_shard=Requests(4, _RESULT), a_row_group=Requests(reads=15)),
}


def requests_of(stage: str, totals: Totals, core_seconds: float, items: float, source_reads: float) -> Requests:
    """Return a stage's requests to the store, with the `source_reads` that it makes of the original files."""
    rates = _RATES[stage]
    shards = math.ceil(totals.bytes / _SHARD_BYTES)
    row_groups = totals.frames / ROW_GROUP + shards / 2  # a shard's last one is half full
    tasks = max(shards, core_seconds / _TASK_SECONDS, min(_LEAST_TASKS, core_seconds / _LEAST_TASK_SECONDS))
    counts = 1, shards, row_groups, tasks, items
    return Requests(
        reads=source_reads + sum(count * rate.reads for count, rate in zip(counts, rates, strict=True)),
        writes=sum(count * rate.writes for count, rate in zip(counts, rates, strict=True)),
    )
