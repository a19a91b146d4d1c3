"""Stand-ins for the tasks that fill and merge derived tables, and what they make up for the table of shots."""

from abc import ABC, abstractmethod
from collections import Counter
from functools import partial
from unittest import mock

import pyarrow as pa

from benchmarks.simulation.extraction import pieces_in
from benchmarks.simulation.stand_ins import STAND_INS, StandIn
from flobject_scale.shots.table import ShotsTable
from flobject_scale.stages import filling_task, table_files
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.filling_task import Job, Share, Task
from flobject_scale.stages.table import Choice, Context, Result, ShardRequest

_EMPTY_BYTES = 2000  # of a Parquet file without rows


class MadeUpTable(ABC):
    """Makes up a derived table's choices and rows. A subclass registers the stand-ins for that table's tasks."""

    stage: str
    command = "run"
    coverage = Coverage.EVERY_FRAME
    work = "frames"  # the amount that the time of computing grows with: the chosen frames, or the new rows
    trial_groups = None  # how many of the real shard's groups a trial computes, if not all

    def __init_subclass__(cls):
        STAND_INS.update((stand_in.name, stand_in) for stand_in in (_Choosing(cls), _Timing(cls), _Filling(cls)))

    def __init__(self, world, real):
        self.world = world
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)

    @staticmethod
    @abstractmethod
    def of(work):
        """The real table."""

    @abstractmethod
    def choose(self, context, request):
        pass

    def row_count(self, shard, rows):
        return round(len(rows) * self.ratio("rows", "frames"))

    def compute(self, context, shard, rows):
        return Result(pa.table({"frame_id": pa.nulls(self.row_count(shard, rows))}))

    def counts(self, rows):
        return {}

    def put_rows(self, outbox, place, rows, recipe, span, counts={}, notes={}):  # noqa: B006  # as the real one
        size = max(len(rows) * self.ratio("bytes", "rows"), _EMPTY_BYTES)
        fields = {"recipe": recipe, "span": span, "counts": {**counts, "rows": len(rows)}, "notes": notes}
        return self.world.file(outbox, place, "parquet", size, **fields)

    def ratio(self, amount, other):
        """One amount over another, in the table's real tasks."""
        return self.world.calibration.ratio(f"filling_task.run_task:{self.stage}", amount, other)


class _TableStandIn(StandIn):
    function_name: str

    def __init__(self, made_up):
        self.name = f"filling_task.{self.function_name}:{made_up.stage}"
        self.command = made_up.command
        self._made_up = made_up

    def _trial_parts(self, work):
        """The real table, its context, and a request for all of the largest real shard."""
        table = self._made_up.of(work)
        shard = max(work.catalogue.shards.rows(), key=lambda shard: shard.frames)
        request = ShardRequest(shard, self._made_up.coverage, None, [], [])
        return table, Context(work.catalogue, work.settings), request


class _Choosing(_TableStandIn):
    function_name = "choose"
    work = ("frames",)

    def amounts(self, function, task, result):
        return {"frames": task.shard.frames, "chosen": result[1].frames}

    def result(self, world, function, task):
        table, context = function.args
        return task.shard.first, self._made_up(world, table).choose(context, task)

    def trials(self, work):
        table, context, request = self._trial_parts(work)
        return [(partial(filling_task.choose, table, context), [request] * 3)]


class _Timing(_TableStandIn):
    function_name = "time_a_frame"
    work = ("calls",)

    def amounts(self, function, task, result):
        return {"calls": 1, "seconds_a_frame": result}

    def result(self, world, function, task):
        return world.calibration.ratio(self.name, "seconds_a_frame", "calls")

    def trials(self, work):
        table, context, request = self._trial_parts(work)
        choice = table.choose(context, request)
        if choice.core_seconds or table.seconds_a_frame:
            return []
        return [(partial(filling_task.time_a_frame, table, context), [(request.shard, choice.groups[0])] * 2)]


class _Filling(_TableStandIn):
    """It runs the real task, with the made-up table."""

    function_name = "run_task"

    @property
    def work(self):
        return "chosen_shards", self._made_up.work

    def amounts(self, function, task, result):
        files = [done.file for done in result.done if done.frames]
        return {
            "chosen_shards": sum(share.choice is None for share in task.shares),
            "frames": sum(done.frames for done in result.done),
            "rows": sum(file.counts["rows"] for file in files),
            "bytes": sum(file.size for file in files),
        }

    def result(self, world, function, task):
        table, job = function.args
        made_up = self._made_up(world, table)
        with mock.patch.object(filling_task, "put_rows", made_up.put_rows):
            return filling_task.run_task(made_up, job, task)

    def note_seconds(self, result, seconds):
        result.seconds = seconds

    def trials(self, work):
        """Tasks that only choose, and tasks that only compute."""
        table, context, request = self._trial_parts(work)
        shard = request.shard
        groups = table.choose(context, request).groups[: self._made_up.trial_groups]
        choosing = [Task([Share(shard, shard.span)] * count, {shard.first: request}, 0) for count in (1, 3)]
        computing = [Task([Share(shard, shard.span, Choice(groups))] * count, {}, 0) for count in (1, 1, 2)]
        job = Job(context, work.outbox, Coverage.SOME, seconds_a_frame=1)
        return [(partial(filling_task.run_task, table, job), computing + choosing)]


def ending_videos(world, shard):
    """Yield the id, the rows in a shard, and about the number of all frames, of each video that ends in that shard."""
    first_row = 0
    for source_id, number, total, frames in pieces_in(world, shard):
        if number == total - 1:
            yield source_id, range(first_row, first_row + frames), frames * total
        first_row += frames


class Shots(MadeUpTable):
    stage = ShotsTable.stage
    work = "rows"

    @staticmethod
    def of(work):
        return ShotsTable()

    def choose(self, context, request):
        videos = list(ending_videos(self.world, request.shard))
        rows = [row for _, rows, _ in videos for row in rows]
        return Choice([rows] if rows else [], True, self.real.seconds_a_frame * sum(frames for *_, frames in videos))

    def row_count(self, shard, rows):
        frames = sum(frames for *_, frames in ending_videos(self.world, shard))
        return round(frames * self.ratio("rows", "frames"))


def merged_file(world, outbox, files):
    """The made-up file that takes the place of some."""
    counts = sum((Counter(file.counts) for file in files), Counter())
    size = max(sum(file.size for file in files if file.counts["rows"]), _EMPTY_BYTES)
    span = table_files._hull(files) if files[0].span else None
    notes = {name: note for file in files for name, note in file.notes.items()}
    fields = {"recipe": files[0].recipe, "span": span, "notes": notes, "counts": {"rows": 0, **counts}}
    merged = world.file(outbox, files[0].path.rpartition("/")[0], "parquet", size, **fields)
    if files[0].path in world.contents:
        world.contents[merged.path] = [rows for file in files for rows in world.contents[file.path]]
    return merged


class MergingTables(StandIn):
    name = "table_files._merged"
    work = ("files",)

    def amounts(self, function, task, result):
        return {"files": len(task)}

    def result(self, world, function, task):
        return task, merged_file(world, function.args[0], task)

    def trials(self, work):
        file = work.state.newest("shots")
        return [(partial(table_files._merged, work.outbox), [[file] * count for count in (2, 2, 8, 32)])]
