"""Merging small shards, and taking sources' frames out of them. Each new shard is committed as it comes."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import takewhile

from flobject_scale.progress import Advance
from flobject_scale.stages.work import Work, runs_of
from flobject_scale.store.entries import Shard, Source
from flobject_scale.store.shards import Rewrite, rewrite

SHARD_MEMORY = 160 * 2**20  # of a full shard's rows, as `compact` makes them; its file is about 100 MB
_SMALL_MEMORY = 12 * 2**20
_MERGED_MEMORY = 48 * 2**20  # of the shards that a run merges, which later stages take as one task each


def merge_new_shards(work: Work) -> None:
    """Merge the small shards at the end of the store that no encoder has seen yet. Others are not written twice."""
    newest_first = list(takewhile(lambda shard: not shard.features, work.catalogue.shards.backwards()))
    _merge_shards(work, reversed(newest_first), "merge", _SMALL_MEMORY, _MERGED_MEMORY)


def merge_all_shards(work: Work) -> None:
    """Merge all neighbouring shards that fit into a full one."""
    _merge_shards(work, work.catalogue.shards.rows(), "compact", SHARD_MEMORY, SHARD_MEMORY)


def _merge_shards(work: Work, shards: Iterable[Shard], stage: str, small: float, full: float) -> None:
    """Merge runs of neighbouring shards with under `small` bytes of rows, into shards with up to `full` bytes.

    Shards are not merged across a serial at which a block of any index starts or ends. `stage` names the progress bar.
    """
    block_edges = sorted({serial for file in work.state.of_kind("index") if file.span for serial in file.span})

    def can_merge(earlier: Shard, later: Shard) -> bool:
        """Tell whether two shards are small, have the same encoders' output, and share a block in every index."""
        is_one_block = bisect_right(block_edges, earlier.first) == bisect_right(block_edges, later.first)
        are_small = max(earlier.memory, later.memory) < small
        return are_small and is_one_block and earlier.features.keys() == later.features.keys()

    runs = [run for run in runs_of(shards, lambda shard: shard.memory, full, can_merge) if len(run) > 1]
    if runs:
        with work.progress.task(stage, sum(map(len, runs)), "files") as advance:
            _rewrite_all(work, [Rewrite(work.outbox, run) for run in runs], advance)


def drop_frames(work: Work, sources: Sequence[Source], unpaired: Sequence[Source] = ()) -> None:
    """Rewrite shards without the frames of `sources`, and without the second pictures of the pairs in `unpaired`."""
    dropped_ids = _ids_by_serial(sources)
    unpaired_ids = _ids_by_serial(unpaired)
    tasks = []
    for shard in work.catalogue.shards_at(dropped_ids.keys() | unpaired_ids.keys()):
        tasks.append(Rewrite(work.outbox, [shard], _ids_in(shard, dropped_ids), _ids_in(shard, unpaired_ids)))
    if tasks:
        _rewrite_all(work, tasks)


def _ids_by_serial(sources: Iterable[Source]) -> dict[int, list[str]]:
    """Return the sources' ids, by the serial of each shard that has frames of them."""
    by_serial = defaultdict(list)
    for source in sources:
        for serial in source.serials:
            by_serial[serial].append(source.source_id)
    return by_serial


def _ids_in(shard: Shard, ids_by_serial: dict[int, list[str]]) -> list[str]:
    """Return the source ids under all of a shard's serials. A merged shard has several."""
    return [source_id for serial in range(*shard.span) for source_id in ids_by_serial.get(serial, ())]


def _rewrite_all(work: Work, tasks: list[Rewrite], advance: Advance | None = None) -> None:
    """Have the workers rewrite shards, and commit each new shard in place of the old ones as it comes."""
    for results in work.pool.waves(rewrite, deque(tasks)):
        old_shards = [shard for task, _ in results for shard in task.shards]
        work.commit(put=[shard for _, shard in results if shard], delete=old_shards)
        if advance:
            advance(len(old_shards))
