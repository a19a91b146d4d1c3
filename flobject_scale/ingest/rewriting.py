"""Merging small shards, and taking sources' frames out of them. Each new shard is committed as it comes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.entries import Shard, Source
from flobject_scale.store.shards import Rewrite, rewrite

SHARD_MEMORY = 160 * 2**20  # of a full shard's rows; its file is about 100 MB


def merge_shards(work: Work, shards: Iterable[Shard], stage: str = "merge") -> None:
    """Join neighbours that have the same encoders' output, and lie in the same block of every index."""
    edges = sorted({serial for file in work.state.of_kind("index") if file.span for serial in file.span})

    def can_follow(earlier: Shard, later: Shard) -> bool:
        is_one_block = bisect_right(edges, earlier.first) == bisect_right(edges, later.first)
        return is_one_block and earlier.features.keys() == later.features.keys()

    if runs := [run for run in runs_of(shards, lambda shard: shard.memory, SHARD_MEMORY, can_follow) if len(run) > 1]:
        with work.progress.task(stage, sum(map(len, runs)), "files") as advance:
            for task in _rewritten(work, [Rewrite(work.outbox, run) for run in runs]):
                advance(len(task.shards))


def drop_frames(work: Work, sources: Sequence[Source], unpaired: Sequence[Source] = ()) -> None:
    """Write the shards of some sources again without them, and without the second pictures of others."""
    tasks = []
    by_serial: dict[int, tuple[list[str], list[str]]] = {}
    for role, group in enumerate((sources, unpaired)):
        for source in group:
            for serial in source.serials:
                by_serial.setdefault(serial, ([], []))[role].append(source.source_id)
    for shard in work.catalogue.shards_at(by_serial):
        own = [by_serial[serial] for serial in range(*shard.span) if serial in by_serial]
        tasks.append(Rewrite(work.outbox, [shard], *([key for ids in own for key in ids[role]] for role in (0, 1))))
    for _ in _rewritten(work, tasks):
        pass


def _rewritten(work: Work, tasks: list[Rewrite]) -> Iterable[Rewrite]:
    for task, shard in work.pool.map(rewrite, tasks) if tasks else ():
        work.commit(put=[shard] if shard else [], delete=task.shards)
        yield task
