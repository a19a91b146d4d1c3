"""Building indexes a block at a time, so that an interruption costs only the work in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.encoding import index_encoder, retire_recipes
from flobject_scale.search.index.blocks import BLOCK_ROWS, IndexBlock
from flobject_scale.search.index.segments import IvfBuilder
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store.entries import Shard, Source, serials_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import IndexFiles, read_only_files, span_of

_SHARDS_AT_ONCE = 8

_Edit = Callable[[IndexBlock, Sequence[str]], IndexBlock]  # of the frames of the sources with these ids


@timed("index")
def update_indexes(work: Work) -> None:
    """Bring each index up to date. Where its recipe has changed, a new one takes over once it is whole.

    Blocks of vectors are added first, and then their short codes. The takeover drops any files that an older format of
    store had for that index.
    """
    for by in work.indexes:
        encoder = index_encoder(work, by)
        if not encoder:
            continue
        is_whole = _add_blocks(work, encoder)
        if not is_whole:
            continue
        key = encoder.recipe.key
        IvfBuilder(work, key, encoder.foreign_queries).update()
        replaced = read_only_files(work.state, by)
        if replaced or work.state.indexes.get(by) != key:
            work.commit(drop=replaced, indexes=work.state.indexes | {by: key})
    retire_recipes(work)


def index_shards(work: Work, since: int) -> None:
    """Add blocks for the shards from serial `since` on to the indexes in use. They get no short codes yet."""
    for by, key in work.state.indexes.items():
        encoder = index_encoder(work, by)
        if encoder and encoder.recipe.key == key:
            _add_blocks(work, encoder, since)


@timed("index")
def compact_indexes(work: Work) -> None:
    """Join the small files of each index that lacks no shard."""
    for key in work.state.indexes.values():
        if not any(_unindexed_shards(work, key)):
            IvfBuilder(work, key).compact()


def forget_vectors(work: Work, sources: Sequence[Source]) -> None:
    """Put tombstones in place of the sources' vectors. Their short codes stay until a segment is next written."""
    _edit_blocks(work, sources, IndexBlock.without)


def forget_motion(work: Work, sources: Sequence[Source]) -> None:
    """Mark the sources' frames as not moving, in every index."""
    _edit_blocks(work, sources, IndexBlock.without_motion)


def drop_spans(work: Work, keys: Iterable[str], start: int, stop: int) -> None:
    """Drop the blocks and segments that overlap a range of serials, so that they are built again.

    `keys` are the recipe keys of the indexes to drop them from.
    """
    for key in keys:
        files = IndexFiles.of(work.state, key)
        stale = [file for file in (*files.blocks, *files.segments) if file.overlaps(start, stop)]
        if stale:
            work.commit(drop=stale)


def _unindexed_shards(work: Work, key: str, since: int = 0) -> list[list[Shard]]:
    """Return the shards that an index lacks from serial `since` on, as one list for each gap between its blocks."""
    gaps = IndexFiles.of(work.state, key).gaps(since, work.serial)
    return [list(work.catalogue.shards_in(start, stop)) for start, stop in gaps]


def _add_blocks(work: Work, encoder: Encoder, since: int = 0) -> bool:
    """Add the blocks that an index lacks from serial `since` on, and return whether that made it whole.

    If some shard has no features yet, nothing is added, and the result is False. It is also False for an index that
    stays empty.
    """
    key = encoder.recipe.key
    files = IndexFiles.of(work.state, key)
    gaps = _unindexed_shards(work, key, since)
    features_key = encoder.stored.recipe.key
    if any(features_key not in shard.features for gap in gaps for shard in gap):
        return False

    batches: list[list[Shard]] = []  # each becomes one block
    for gap in gaps:
        batches += runs_of(gap, lambda shard: shard.usable, BLOCK_ROWS)
    if not batches:
        return bool(files.blocks)
    frames_by_first_serial = {batch[0].first: sum(shard.usable for shard in batch) for batch in batches}

    def commit(blocks: list[File]) -> int:
        """Commit finished blocks, and return how many frames they cover."""
        # A store's first index answers as it grows. A later one waits until it is whole.
        is_first = not any(work.state.indexes.values())
        indexes = work.state.indexes | {encoder.name: key} if is_first else None
        work.commit(blocks, recipes=work.state.recipes | {key: encoder.recipe}, indexes=indexes)
        return sum(frames_by_first_serial[span_of(block)[0]] for block in blocks)

    with running(work, Stage(f"index by {encoder.name}", sum(frames_by_first_serial.values()))) as runner:
        runner.run(partial(_build, work.outbox, files.place, encoder), batches, commit)
    return True


def _build(outbox: Outbox, place: str, encoder: Encoder, shards: list[Shard]) -> File:
    """Write one block for some consecutive shards. This runs on a worker."""
    folder = outbox.folder
    blocks = folder.map_reads(lambda shard: IndexBlock.of_shard(folder, shard, encoder), shards, _SHARDS_AT_ONCE)
    block = IndexBlock.joined(blocks)
    return block.put(outbox, place, (shards[0].first, shards[-1].span[1]))


def _edit_blocks(work: Work, sources: Sequence[Source], edit: _Edit) -> None:
    """Rewrite every block, of every index, that has frames of these sources."""
    serials = serials_of(sources)
    ids = [source.source_id for source in sources]
    for key in work.state.recipes:
        files = IndexFiles.of(work.state, key)
        touched = [block for block in files.blocks if block.covers_any(serials)]
        for results in work.pool.waves(partial(_edited, work.outbox, files.place, edit, ids), deque(touched)):
            work.commit([new for _, new in results], [old for old, _ in results])


def _edited(outbox: Outbox, place: str, edit: _Edit, source_ids: list[str], file: File) -> tuple[File, File]:
    """Write an edited copy of a block, and return the old file with the new. This runs on a worker."""
    block = edit(IndexBlock.read(outbox.folder, file), source_ids)
    return file, block.put(outbox, place, file.span)
