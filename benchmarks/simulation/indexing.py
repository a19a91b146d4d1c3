"""Stand-ins for the tasks that build an index."""

from functools import partial

from benchmarks.simulation.stand_ins import StandIn
from flobject_scale.encoders.encoding import index_encoder
from flobject_scale.search.index import building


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
