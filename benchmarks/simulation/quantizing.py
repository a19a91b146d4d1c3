"""Stand-ins for the tasks that make an index's short codes. A small real run has none, so they are timed apart."""

import math
from functools import cache, partial

import numpy as np

from benchmarks.common import sized
from benchmarks.simulation.stand_ins import StandIn
from flobject_scale.search.index import codes, segments
from flobject_scale.search.index.blocks import IndexBlock
from flobject_scale.settings import Index
from flobject_scale.store.index_files import IndexFiles, span_of

_PLACE = "index/trial"
_TRIAL_ROWS = sized(2**15, 2**9)


def _rows(files):
    return sum(file.counts["rows"] for file in files)


@cache
def _trial_block(outbox, real_file):
    """A block of the real run's vectors, each many times over with noise."""
    real = IndexBlock.read(outbox.folder, real_file)
    random = np.random.default_rng(0)
    block = real.take(random.integers(len(real.frames), size=_TRIAL_ROWS))
    block.vectors += (0.02 * random.standard_normal(block.vectors.shape, np.float32)).astype(np.float16)
    return block.put(outbox, _PLACE, (0, 1))


@cache
def _trial_quantizer(outbox, block):
    return segments._train(outbox, Index(), None, segments._Sample(_PLACE, _TRIAL_ROWS, [block]))


def _block(work):
    return _trial_block(work.outbox, IndexFiles.of(work.state, work.state.indexes[work.indexes[0]]).blocks[0])


class Quantizer(StandIn):
    name = "segments._train"
    work = ("sampled", "distances")

    def amounts(self, function, task, result):
        sampled = codes.sample_size(task.frames)
        lists = codes.lists_for(task.frames)
        return {"sampled": sampled, "distances": sampled * lists, "lists": lists, "bytes": result.size}

    def result(self, world, function, task):
        outbox, settings, _ = function.args
        lists = codes.lists_for(task.frames)
        size = lists * world.calibration.ratio(self.name, "bytes", "lists")
        fields = {"recipe": segments._recipe(settings), "counts": {"frames": task.frames}, "notes": {"lists": lists}}
        return world.file(outbox, task.place, "faiss", size, **fields)

    def trials(self, work):
        """The largest is as for an index of ten million frames."""
        sizes = sized((_TRIAL_ROWS, _TRIAL_ROWS, 10**6, 10**7), (_TRIAL_ROWS, _TRIAL_ROWS))
        samples = [
            segments._Sample(_PLACE, frames, [_block(work)] * math.ceil(codes.sample_size(frames) / _TRIAL_ROWS))
            for frames in sizes
        ]
        return [(partial(segments._train, work.outbox, Index(), None), samples)]


class Drawing(StandIn):
    name = "segments._drawn"
    work = ("bytes",)

    def amounts(self, function, task, result):
        return {"bytes": task[1].size}

    def result(self, world, function, task):
        outbox, place, share = function.args
        number, file = task
        return number, world.file(outbox, place, "arrow", share * file.size)

    def trials(self, work):
        return [(partial(segments._drawn, work.outbox, _PLACE, 0.03), [(0, _block(work))] * 3)]


class Codes(StandIn):
    name = "segments._encode"
    work = ("rows",)

    def amounts(self, function, task, result):
        return {"rows": result.counts["rows"], "bytes": result.size}

    def result(self, world, function, task):
        outbox, place, quantizer = function.args
        size = _rows(task) * world.calibration.ratio(self.name, "bytes", "rows")
        fields = {"span": span_of(*task), "counts": {"rows": _rows(task)}, "notes": quantizer.notes}
        return world.file(outbox, place, "faiss", size, recipe=quantizer.sha256, **fields)

    def trials(self, work):
        block = _block(work)
        encode = partial(segments._encode, work.outbox, _PLACE, _trial_quantizer(work.outbox, block))
        return [(encode, [[block] * count for count in (1, 1, 2, 4)])]


class _Joining(StandIn):
    """Several files of an index become one."""

    work = ("bytes",)
    suffix: str

    def amounts(self, function, task, result):
        return {"bytes": sum(file.size for file in task)}

    def result(self, world, function, task):
        outbox, place = function.args
        counts = {name: sum(file.counts[name] for file in task) for name in task[0].counts}
        fields = {"recipe": task[0].recipe, "span": span_of(*task), "counts": counts, "notes": task[0].notes}
        return task, world.file(outbox, place, self.suffix, sum(file.size for file in task), **fields)


class JoiningBlocks(_Joining):
    name = "segments._joined"
    suffix = "arrow"

    def trials(self, work):
        return [(partial(segments._joined, work.outbox, _PLACE), [[_block(work)] * count for count in (1, 1, 2)])]


class MergingSegments(_Joining):
    name = "segments._merged"
    suffix = "faiss"

    def trials(self, work):
        block = _block(work)
        segment = segments._encode(work.outbox, _PLACE, _trial_quantizer(work.outbox, block), [block])
        return [(partial(segments._merged, work.outbox, _PLACE), [[segment] * count for count in (2, 2, 4, 16)])]
