"""Building indexes a block at a time, so that an interruption costs only the work in flight."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.encoding import index_encoder, retire_recipes
from flobject_scale.search.index.blocks import BLOCK_ROWS, Block
from flobject_scale.search.index.segments import IvfBuilder
from flobject_scale.stages.runner import Stage, running
from flobject_scale.stages.work import Work, runs_of, timed
from flobject_scale.store import mirror
from flobject_scale.store.entries import Shard, Source, serials_of
from flobject_scale.store.folder import File, Outbox
from flobject_scale.store.index_files import IndexFiles, read_only_files, span_of

_Edit = Callable[[Block, Sequence[str]], Block]  # of the frames of the sources with these ids


@timed("index")
def update_indexes(work: Work) -> None:
    """Bring each index up to date. Where its recipe has changed, a new one takes over once it is whole."""
    for by in work.indexes:
        if (encoder := index_encoder(work, by)) and _add_blocks(work, encoder):
            IvfBuilder(work, encoder.recipe.key, encoder.foreign_queries).update()
            replaced = read_only_files(work.state, by)
            if replaced or work.state.indexes.get(by) != encoder.recipe.key:
                work.commit(drop=replaced, indexes=work.state.indexes | {by: encoder.recipe.key})
    retire_recipes(work)
    mirror.drop_unlisted(work.folder, work.state.of_kind("index"))


def index_shards(work: Work, since: int) -> None:
    """Add the shards from a serial on to the indexes that answer searches, and do nothing more."""
    for by, key in work.state.indexes.items():
        if (encoder := index_encoder(work, by)) and encoder.recipe.key == key:
            _add_blocks(work, encoder, since)


@timed("index")
def compact_indexes(work: Work) -> None:
    for key in work.state.indexes.values():
        if not any(_lacking(work, key)):
            IvfBuilder(work, key).compact()


def forget_sources(work: Work, sources: Sequence[Source]) -> None:
    """Put tombstones in place of the sources' vectors. Their short codes stay until a segment is next written."""
    _edit_blocks(work, sources, Block.without)


def forget_motion(work: Work, sources: Sequence[Source]) -> None:
    _edit_blocks(work, sources, Block.with_stills)


def drop_spans(work: Work, keys: Iterable[str], start: int, stop: int) -> None:
    """Drop the blocks that have any of these serials, and their codes, so that they are built again."""
    for files in (IndexFiles.of(work.state, key) for key in keys):
        if stale := [file for file in (*files.blocks, *files.segments) if file.overlaps(start, stop)]:
            work.commit(drop=stale)


def _lacking(work: Work, key: str, since: int = 0) -> list[list[Shard]]:
    """Return the shards that an index lacks, in runs that no block interrupts."""
    return [list(work.catalogue.shards_in(*gap)) for gap in IndexFiles.of(work.state, key).gaps(since, work.serial)]


def _add_blocks(work: Work, encoder: Encoder, since: int = 0) -> bool:
    """Add the blocks that an index lacks from a serial on. Return False if it is empty, or features are missing."""
    key, stored = encoder.recipe.key, encoder.stored.recipe.key
    files, gaps = IndexFiles.of(work.state, key), _lacking(work, key, since)
    if any(stored not in shard.features for gap in gaps for shard in gap):
        return False
    runs = [run for gap in gaps for run in runs_of(gap, lambda shard: shard.usable, BLOCK_ROWS)]
    frames = {run[0].first: sum(shard.usable for shard in run) for run in runs}

    def commit(blocks: list[File]) -> int:
        # A store's first index answers as it grows. A later one waits until it is whole.
        is_first = not any(work.state.indexes.values())
        indexes = work.state.indexes | {encoder.name: key} if is_first else None
        work.commit(blocks, recipes=work.state.recipes | {key: encoder.recipe}, indexes=indexes)
        return sum(frames[span_of(block)[0]] for block in blocks)

    if runs:
        with running(work, Stage(f"index by {encoder.name}", sum(frames.values()))) as runner:
            runner.run(partial(_build, work.outbox, files.place, encoder), runs, commit)
    return bool(runs or files.blocks)


def _build(outbox: Outbox, place: str, encoder: Encoder, shards: list[Shard]) -> File:
    block = Block.joined(Block.of_shard(outbox.folder, shard, encoder) for shard in shards)
    return block.put(outbox, place, (shards[0].first, shards[-1].span[1]))


def _edit_blocks(work: Work, sources: Sequence[Source], edit: _Edit) -> None:
    """Rewrite every block, of every index, that has frames of these sources."""
    serials, ids = serials_of(sources), [source.source_id for source in sources]
    for key in work.state.recipes:
        files = IndexFiles.of(work.state, key)
        touched = [block for block in files.blocks if block.covers_any(serials)]
        for old, new in work.pool.map(partial(_edited, work.outbox, files.place, edit, ids), touched):
            work.commit([new], [old])


def _edited(outbox: Outbox, place: str, edit: _Edit, source_ids: list[str], file: File) -> tuple[File, File]:
    return file, edit(Block.read(outbox.folder, file), source_ids).put(outbox, place, file.span)
