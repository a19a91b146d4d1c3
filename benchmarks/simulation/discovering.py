"""Stand-ins for the tasks of `discover`, and for those of the groups and indexes that `track` shares with it."""

from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.simulation.extraction import pieces_in
from benchmarks.simulation.stand_ins import StandIn
from benchmarks.simulation.tables import MadeUpTable, merged_file
from flobject_scale.encoders.builtin import model_file
from flobject_scale.objects import groups, indexing, sampling
from flobject_scale.objects.discovery import Objects
from flobject_scale.stages.coverage import Coverage
from flobject_scale.stages.table import Choice, Context
from flobject_scale.store.entries import frame_id
from flobject_scale.store.object_tables import has_tracks

_KINDS = 200  # of thing, in the whole corpus
_SOURCE_IDS = "one source of each shard"


class MadeUpMembers:
    """What the made-up tables of objects and of tracks have in common."""

    def note_a_source(self, shard):
        self.world.contents.setdefault(_SOURCE_IDS, []).append(pieces_in(self.world, shard)[0][0])

    def counts(self, rows):
        return {groups.FRESH: len(rows)}


class MadeUpObjects(MadeUpMembers, MadeUpTable):
    stage = command = "discover"
    coverage = Coverage.EVERY_SHOT
    trial_groups = 16

    @staticmethod
    def of(work):
        features = work.settings.features
        return Objects(model_file(work.state, features), groups.Centres.of(work.catalogue, features), uses_gpus=False)

    def choose(self, context, request):
        self.note_a_source(request.shard)
        share = self.world.calibration.ratio("filling_task.choose:discover", "chosen", "frames")
        return Choice([[row] for row in range(round(share * request.shard.frames))])


def _rows(files):
    return sum(file.counts["rows"] for file in files)


def _rows_within(span, file):
    start, stop = file.span
    return file.counts["rows"] * (min(stop, span[1]) - max(start, span[0])) / (stop - start)


def _trial_batches(work):
    file = max(work.state.of_kind("objects"), key=lambda file: file.size)
    return [[file] * count for count in (1, 1, 4, 16)]


class Sampling(StandIn):
    name = "sampling._members_below"
    command = "discover"
    work = ("rows",)

    def amounts(self, function, task, result):
        return {"rows": _rows(task), "width": len(result["embedding"][0]) if len(result) else 0}

    def result(self, world, function, task):
        """Half of the rows count as likely. Their embeddings scatter around those of some kinds of thing."""
        _, bound = function.args
        width = max(call["width"] for call in world.calibration.calls[self.name]) or 2
        random = np.random.default_rng(world.random.getrandbits(32))
        count = min(random.binomial(_rows(task), min(bound / 2**32, 1) / 2), sampling._MOST_CLUSTERED)
        kinds = np.random.default_rng(0).standard_normal((_KINDS, width), np.float32)
        vectors = kinds[random.integers(_KINDS, size=count)] + 0.7 * random.standard_normal((count, width), np.float32)
        frame_ids = [frame_id(source_id, 0) for source_id in world.random.choices(world.contents[_SOURCE_IDS], k=count)]
        checksums = random.integers(2**32, size=count, dtype=np.uint32)
        return pa.table([list(vectors), frame_ids, checksums, [has_tracks(task[0])] * count], sampling.SAMPLE)

    def trials(self, work):
        """The real objects have groups by now, so it is the command's own task that gives the embeddings' width."""
        return [(partial(sampling._members_below, work.folder, 0), _trial_batches(work))]


class Regrouping(StandIn):
    name = "groups._regrouped"
    command = "discover"
    work = ("rows",)

    def amounts(self, function, task, result):
        return {"rows": _rows(task)}

    def result(self, world, function, task):
        return task, merged_file(world, function.args[0], task)

    def trials(self, work):
        centres = groups.Centres.of(work.catalogue, work.settings.features)
        return [(partial(groups._regrouped, work.outbox, centres), _trial_batches(work))]


class MemberBlocks(StandIn):
    name = "indexing._put_block"
    command = "discover"
    work = ("shards",)

    def amounts(self, function, task, result):
        return {"shards": len(task[0]), "rows": result.counts["rows"], "bytes": result.size}

    def result(self, world, function, task):
        _, outbox, recipe, _ = function.args
        shards, files = task
        span = shards[0].first, shards[-1].span[1]
        rows = round(sum(_rows_within(span, file) for file in files))
        size = rows * world.calibration.ratio(self.name, "bytes", "rows")
        fields = {"span": span, "counts": {"rows": rows, "frames": rows}}
        return world.file(outbox, f"index/{recipe.key}", "arrow", size, **fields)

    def trials(self, work):
        context = Context(work.catalogue, work.settings)
        put = partial(indexing._put_block, context, work.outbox, indexing.object_index(work.state))
        shard = max(work.catalogue.shards.rows(), key=lambda shard: shard.frames)
        files = [file for file in work.state.of_kind("objects") if file.overlaps(*shard.span)]
        tasks = [([shard] * count, files * count) for count in (1, 1, 8, 32)]
        return [(partial(put, indexing._objects_block), tasks)]
