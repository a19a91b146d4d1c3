"""A worker's part in filling a derived table: choosing some shards' frames, computing their rows, and writing them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from flobject_scale.errors import DamagedStoreError, FlobjectError
from flobject_scale.stages.coverage import Coverage, Span, with_coverage
from flobject_scale.stages.table import Choice, Context, DerivedTable, Result, ShardRequest
from flobject_scale.stages.table_files import put_rows
from flobject_scale.stages.work import runs_of
from flobject_scale.store.entries import Shard
from flobject_scale.store.folder import File, Outbox

CHOOSING_SECONDS = 0.3  # for a shard in a bucket
_OVERRUN = 1.5  # times its seconds, that a task may take on before it hands shards back


class Share(NamedTuple):
    """A due shard, or some of its due frames."""

    shard: Shard
    span: Span  # for which the table is complete once the shard is done
    choice: Choice | None = None  # None until its frames are chosen
    is_whole: bool = True


class Task(NamedTuple):
    shares: list[Share]
    requests: dict[int, ShardRequest]  # for the shares without a choice, by their shards' first serials
    seconds: float  # that it should take


class Job(NamedTuple):
    """What all tasks of one stage have in common."""

    context: Context
    outbox: Outbox
    coverage: Coverage  # that a finished shard has. It is `SOME` in a run for only some sources
    seconds_a_frame: float


class Done(NamedTuple):
    """What came of some neighbouring shards, or of a part of one."""

    file: File | None  # None if there is neither a frame nor a coverage to record
    frames: int
    serials: Sequence[int]  # in order, of the shards whose earlier rows the new ones may replace
    shards: list[int]  # by their first serials
    is_complete: bool
    span: Span


@dataclass
class Output:
    done: list[Done] = field(default_factory=list)
    too_long: list[Share] = field(default_factory=list)  # with their choices, for the driver to divide
    unread: list[tuple[Share, ShardRequest, DamagedStoreError]] = field(default_factory=list)
    failure: FlobjectError | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    seconds: float = 0  # that it took
    expected_seconds: float = 0


class _Computed(NamedTuple):
    share: Share
    result: Result | None  # None if no frame was due
    frames: int
    is_complete: bool


def run_task(table: DerivedTable, job: Job, task: Task) -> Output:
    """Choose and compute the frames of a task's shards, and write a file for each run of neighbours."""
    started = time.monotonic()
    output = Output(expected_seconds=CHOOSING_SECONDS * len(task.requests))
    computed = []
    for share in _chosen_shares(table, job, task, output):
        computed.append(_compute(table, job.context, share))
        if result := computed[-1].result:
            output.skipped |= result.skipped
            output.failure = result.failure
        if output.failure:
            break
    output.done = [_write(table, job, run) for run in runs_of(computed, lambda _: 0, 0, _can_share_a_file)]
    output.seconds = time.monotonic() - started
    return output


def choose(table: DerivedTable, context: Context, request: ShardRequest) -> tuple[int, Choice]:
    """Return a shard's first serial, with its due frames."""
    return request.shard.first, table.choose(context, request)


def time_a_frame(table: DerivedTable, context: Context, task: tuple[Shard, list[int]]) -> float:
    return table.time_a_frame(context, *task)


def _chosen_shares(table: DerivedTable, job: Job, task: Task, output: Output) -> Iterator[Share]:
    """Yield the shares that there is time for, each with its choice. The others are noted in `output`."""
    seconds_left = _OVERRUN * task.seconds
    for share in task.shares:
        if share.choice is None:
            request = task.requests[share.shard.first]
            try:
                _, choice = choose(table, job.context, request)
            except DamagedStoreError as error:  # the driver may have replaced a file since it made the request
                output.unread.append((share, request, error))
                continue
            share = share._replace(choice=choice)
            if choice.seconds(job.seconds_a_frame) > seconds_left:
                output.too_long.append(share)
                continue
        assert share.choice
        seconds = share.choice.seconds(job.seconds_a_frame)
        seconds_left = max(seconds_left - seconds, 0)
        output.expected_seconds += seconds
        yield share


def _compute(table: DerivedTable, context: Context, share: Share) -> _Computed:
    """Compute a share's rows. If that fails part of the way, or skips a source, only frames with rows are done."""
    choice = share.choice
    assert choice
    if not choice.groups:
        return _Computed(share, None, 0, choice.is_complete)
    result = table.compute(context, share.shard, [row for group in choice.groups for row in group])
    if result.failure or result.skipped:
        return _Computed(share, result, len(pc.unique(result.rows["frame_id"])), is_complete=False)
    return _Computed(share, result, choice.frames, choice.is_complete and result.is_complete)


def _can_share_a_file(first: _Computed, second: _Computed) -> bool:
    """Tell whether one span and one note of coverage can stand for both."""
    are_neighbours = first.share.span[1] == second.share.span[0]
    return are_neighbours and first.share.is_whole and second.share.is_whole and first.is_complete == second.is_complete


def _write(table: DerivedTable, job: Job, run: list[_Computed]) -> Done:
    """Write the rows of some shares as one file. The driver adds the note of coverage for a divided shard."""
    first = run[0]
    span = first.share.span[0], run[-1].share.span[1]
    coverage = job.coverage if first.is_complete and first.share.is_whole else Coverage.SOME
    results = [computed.result for computed in run if computed.result and computed.frames]
    file = None
    if results:
        rows = pa.concat_tables([result.rows for result in results], promote_options="default")
        notes: Mapping = {name: note for result in results for name, note in result.notes.items()}
        file = put_rows(job.outbox, table.place, rows, table.recipe, span, table.counts(rows), notes)
    elif coverage > Coverage.SOME:
        file = put_rows(job.outbox, table.place, table.schema.empty_table(), table.recipe, span)
    serials = {serial for computed in run if computed.frames for serial in range(*computed.share.shard.span)}
    serials.update(*(result.serials for result in results))
    return Done(
        file=with_coverage(file, coverage, span) if file else None,
        frames=sum(computed.frames for computed in run),
        serials=sorted(serials),
        shards=[computed.share.shard.first for computed in run],
        is_complete=first.is_complete,
        span=span,
    )
