"""Stand-ins for the tasks that build an index and the table of shots."""

from functools import partial

from benchmarks.simulation.extraction import pieces_in
from benchmarks.simulation.stand_ins import StandIn
from flobject_scale.encoders.encoding import index_encoder
from flobject_scale.search.index import building
from flobject_scale.shots.table import ShotsTable
from flobject_scale.stages import filling, table_files
from flobject_scale.stages.coverage import Coverage, with_coverage
from flobject_scale.stages.table import Choice, Context, ShardRequest
from flobject_scale.store.entries import frame_id


class Blocks(StandIn):
    name = "building._build"
    work = ("frames",)

    def amounts(self, function, task, result):
        return {"frames": result.counts["frames"], "bytes": result.size}

    def result(self, world, function, task):
        outbox, place, _ = function.args
        frames = sum(shard.usable for shard in task)
        size = frames * world.calibration.ratio(self.name, "bytes", "frames")
        span = task[0].first, task[-1].span[1]
        return world.file(outbox, place, "arrow", size, span=span, counts={"rows": frames, "frames": frames})

    def trials(self, work):
        encoder = index_encoder(work, work.indexes[0])
        shard = next(work.catalogue.shards.rows())
        build = partial(building._build, work.outbox, f"index/{encoder.recipe.key}", encoder)
        return [(build, [[shard] * count for count in (1, 1, 8, 32)])]


class MergingTables(StandIn):
    name = "table_files._merged"
    work = ("files",)

    def amounts(self, function, task, result):
        return {"files": len(task)}

    def result(self, world, function, task):
        counts = {name: sum(file.counts.get(name, 0) for file in task) for name in task[0].counts}
        fields = {"recipe": task[0].recipe, "span": table_files._hull(task), "counts": counts, "notes": task[0].notes}
        place = task[0].path.rpartition("/")[0]
        return task, world.file(function.args[0], place, "parquet", sum(file.size for file in task), **fields)

    def trials(self, work):
        file = work.state.newest("shots")
        return [(partial(table_files._merged, work.outbox), [[file] * count for count in (2, 2, 8, 32)])]


class ChoosingShots(StandIn):
    name = "filling._choose:shots"
    work = ("frames",)

    def amounts(self, function, task, result):
        return {"frames": task.shard.frames}

    def result(self, world, function, task):
        rows = []
        first_row = 0
        for _, number, total, frames in pieces_in(world, task.shard):
            if number == total - 1:
                rows += range(first_row, first_row + frames)
            first_row += frames
        return task.shard.key, Choice([rows] if rows else [])

    def trials(self, work):
        choose = partial(filling._choose, ShotsTable(), Context(work.catalogue, work.settings))
        request = ShardRequest(next(work.catalogue.shards.rows()), Coverage.EVERY_FRAME, None, [], [])
        return [(choose, [request] * 3)]


class Shots(StandIn):
    name = "filling._compute:shots"
    work = ("frames",)

    def amounts(self, function, task, result):
        return {"frames": len(task.rows), "bytes": result.file.size, "shots": result.file.counts["rows"]}

    def result(self, world, function, task):
        table, _, outbox = function.args
        frame_ids = [
            frame_id(source_id, second)
            for source_id, number, total, frames in pieces_in(world, task.shard)
            for second in range(frames if number == total - 1 else 0)
        ]
        size = len(task.rows) * world.calibration.ratio(self.name, "bytes", "frames")
        counts = {"rows": round(len(task.rows) * world.calibration.ratio(self.name, "shots", "frames"))}
        file = world.file(outbox, table.place, "parquet", size, recipe=table.recipe, counts=counts)
        return filling._Output(
            task.shard, frame_ids, with_coverage(file, Coverage.SOME, task.shard.span), True, None, {}
        )
