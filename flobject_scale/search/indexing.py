"""Building indexes a block and a segment at a time, so that an interruption costs only the work in flight."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from flobject_scale.cluster.work import Work, runs_of, timed
from flobject_scale.encoders.base import Encoder
from flobject_scale.encoders.encoding import index_encoder, retire_recipes
from flobject_scale.search.blocks import BLOCK_ROWS, Block
from flobject_scale.store import mirror
from flobject_scale.store.entries import Shard, Source
from flobject_scale.store.folder import File, Folder, Outbox
from flobject_scale.store.index_files import FLAT_ROWS, IndexFiles, span_of

_MOST_UNCODED_BLOCKS = 8
_CODED_A_TASK = 2**20
_SMALL_SEGMENT, _SEGMENT_ROWS = 2**19, 2**23  # a full one of the compact type is about 1 GB
_TRAINING_BYTES = 2 * 10**9
_REQUANTIZED_AT = 4  # times the frames that the quantizer was made for
_MOST_TOMBSTONES = 0.25  # of a segment


class _Coding(NamedTuple):
    outbox: Outbox
    place: str
    quantizer: File
    blocks: list[File]


@timed("index")
def update_indexes(work: Work, since: int = 0) -> None:
    """Add the shards from a serial on to each index that lacks them, or to the one that is to replace it."""
    for by in work.indexes:
        encoder = index_encoder(work, by)
        is_servable = encoder and encoder.recipe.key == work.state.indexes.get(by)
        if encoder and (is_servable or not since) and _add_blocks(work, encoder, since) and not since:
            _update_codes(work, encoder.recipe.key)
            _serve(work, encoder)
    if not since:
        retire_recipes(work)
    mirror.drop_unlisted(work.folder, work.state.of_kind("index"))


def forget_sources(work: Work, sources: Sequence[Source]) -> None:
    """Put tombstones in place of the sources' vectors. Their short codes stay until a segment is next written."""
    serials, ids = sorted({n for source in sources for n in source.serials}), [each.source_id for each in sources]
    for key in work.state.recipes:
        files = IndexFiles.of(work.state, key)
        touched = [block for block in files.blocks if block.covers_any(serials)]
        for old, new in work.pool.map(partial(_bury, work.outbox, files.place, ids), touched):
            work.commit([new], [old])


def drop_spans(work: Work, keys: Iterable[str], start: int, stop: int) -> None:
    """Drop the blocks that have any of these serials, and their codes, so that they are built again."""
    for files in (IndexFiles.of(work.state, key) for key in keys):
        blocks = [block for block in files.blocks if block.overlaps(start, stop)]
        work.commit(drop=[*blocks, *(segment for segment in files.segments if segment.overlaps(start, stop))])


@timed("index")
def compact_indexes(work: Work) -> None:
    """Join small blocks, and purge tombstones and their codes."""
    for key in work.state.indexes.values():
        for segment, blocks in IndexFiles.of(work.state, key).by_segment().items():
            if any(map(_needs_joining, _joinable(work, blocks))):
                _rebuild(work, key, segment, blocks)
        _merge_segments(work, key, lambda *_: True)


def _add_blocks(work: Work, encoder: Encoder, since: int) -> bool:
    """Return whether the index then has all those shards. It cannot while the encoder has yet to see some."""
    key, stored = encoder.recipe.key, encoder.stored.recipe.key
    files = IndexFiles.of(work.state, key)
    gaps = [list(work.catalogue.shards_in(*gap)) for gap in files.gaps(since, work.serial)]
    if any(stored not in shard.features for gap in gaps for shard in gap):
        return False
    if runs := [run for gap in gaps for run in runs_of(gap, lambda shard: shard.usable, BLOCK_ROWS)]:
        work.commit(recipes=work.state.recipes | {key: encoder.recipe})
        frames = sum(shard.usable for run in runs for shard in run)
        with work.progress.task(f"index by {encoder.name}", frames, "frames") as advance:
            for block in work.pool.map(partial(_build, work.outbox, files.place, encoder), runs):
                # A store's first index answers as it grows. A later one waits until it is whole.
                is_first = not any(work.state.indexes.values())
                work.commit([block], indexes=work.state.indexes | {encoder.name: key} if is_first else None)
                advance(block.counts["frames"])
    return bool(runs or files.blocks)


def _serve(work: Work, encoder: Encoder) -> None:
    old = work.state.of_kind(f"index/{encoder.name}")  # of format 1
    if old or work.state.indexes.get(encoder.name) != encoder.recipe.key:
        work.commit(drop=old, indexes=work.state.indexes | {encoder.name: encoder.recipe.key})


def _update_codes(work: Work, key: str) -> None:
    files, kind = IndexFiles.of(work.state, key), work.settings.index.kind
    if kind == "flat" and files.quantizer:
        work.commit(drop=[files.quantizer, *files.segments])
    uncoded = IndexFiles.of(work.state, key).by_segment()[None]
    is_due = kind != "flat" and sum(block.counts["frames"] for block in uncoded) >= FLAT_ROWS
    if is_due or sum(block.counts["rows"] < FLAT_ROWS for block in uncoded) > _MOST_UNCODED_BLOCKS:
        _join_blocks(work, files.place, uncoded)
    if kind == "flat" or files.frames < FLAT_ROWS or not (is_due or files.segments):
        return
    quantizer = _quantizer(work, IndexFiles.of(work.state, key))
    for segment, blocks in IndexFiles.of(work.state, key).by_segment().items():
        if segment is None:
            _code(work, key, blocks * is_due, None)
        elif sum(block.counts["frames"] for block in blocks) < (1 - _MOST_TOMBSTONES) * segment.counts["rows"]:
            _rebuild(work, key, segment, blocks)
        elif segment.recipe != quantizer.sha256:
            _code(work, key, blocks, segment)
    # A large segment is not written again for the sake of a small one, so each code is copied a few times in all.
    _merge_segments(work, key, lambda earlier, later: _rows(earlier) <= max(2 * _rows(later), _SMALL_SEGMENT))


def _quantizer(work: Work, files: IndexFiles) -> File:
    """Return the index's quantizer, after training a new one if the settings or the corpus's size call for that."""
    old, settings = files.quantizer, work.settings.index
    recipe = f"{settings.kind}-{settings.recall}"
    if old and old.recipe == recipe and files.frames < _REQUANTIZED_AT * old.counts["frames"]:
        return old
    work.progress.note(f"index: learning a quantizer for {files.frames:,} frames")
    with work.pool.reserving(_TRAINING_BYTES if files.frames > _CODED_A_TASK else 0):
        [new] = work.pool.map(partial(_train, work.outbox, settings.kind, settings.recall, recipe), [files])
    work.commit([new], [old] if old else [])
    return new


def _code(work: Work, key: str, blocks: list[File], replaced: File | None) -> None:
    """Give blocks their codes. Those that had a segment get their new ones in one commit."""
    files, new = IndexFiles.of(work.state, key), []
    if not (blocks and files.quantizer):
        work.commit(drop=[replaced]) if replaced else None
        return
    between = [span_of(segment)[0] for segment in files.segments if segment != replaced]
    runs = runs_of(
        blocks,
        _rows,
        _CODED_A_TASK,
        lambda *pair: not any(span_of(*pair)[0] <= start < span_of(*pair)[1] for start in between),
    )
    tasks = [_Coding(work.outbox, files.place, files.quantizer, run) for run in runs]
    with work.progress.task("index: codes", sum(block.counts["frames"] for block in blocks), "frames") as advance:
        for segment in work.pool.map(_encode, tasks):
            new.append(segment) if replaced else work.commit([segment])
            advance(segment.counts["rows"])
    if replaced:
        work.commit(new, [replaced])


def _rebuild(work: Work, key: str, segment: File | None, blocks: list[File]) -> None:
    """Join blocks without their tombstones. That renumbers their rows, so their segment changes in the same commit."""
    if segment is None:
        _join_blocks(work, f"index/{key}", blocks)
        return
    with work.writer.transaction():
        _join_blocks(work, f"index/{key}", blocks)
        _code(work, key, IndexFiles.of(work.state, key).by_segment()[segment], segment)


def _joinable(work: Work, blocks: list[File]) -> Iterable[list[File]]:
    """Yield runs of blocks that fit into one. No shard lies between them, so neither does a block."""

    def are_neighbours(earlier: File, later: File) -> bool:
        start, stop = span_of(earlier)[1], span_of(later)[0]
        return start == stop or not _is_taken(work, earlier, start, stop)

    return runs_of(blocks, lambda block: block.counts["frames"], BLOCK_ROWS, are_neighbours)


def _is_taken(work: Work, block: File, start: int, stop: int) -> bool:
    others = work.state.of_kind(block.path.rpartition("/")[0])
    return any(work.catalogue.shards_in(start, stop)) or any(
        other.span and start <= other.span[0] < stop for other in others
    )


def _rows(file: File) -> int:
    return file.counts["rows"]


def _needs_joining(run: list[File]) -> bool:
    return len(run) > 1 or run[0].counts["frames"] < run[0].counts["rows"]


def _join_blocks(work: Work, place: str, blocks: list[File]) -> None:
    runs = list(filter(_needs_joining, _joinable(work, blocks)))
    for run, block in work.pool.map(partial(_join, work.outbox, place), runs) if runs else ():
        work.commit([block], run)


def _merge_segments(work: Work, key: str, is_worthwhile: Callable[[File, File], bool]) -> None:
    while True:
        files = IndexFiles.of(work.state, key)
        uncoded = files.by_segment()[None]

        def can_follow(earlier: File, later: File, uncoded: list[File] = uncoded) -> bool:
            is_apart = any(block.overlaps(*span_of(earlier, later)) for block in uncoded)
            return earlier.recipe == later.recipe and not is_apart and is_worthwhile(earlier, later)

        runs = [run for run in runs_of(files.segments, _rows, _SEGMENT_ROWS, can_follow) if len(run) > 1]
        if not runs:
            return
        with work.pool.reserving(3 * max(sum(file.size for file in run) for run in runs)):
            for run, segment in work.pool.map(partial(_merge, work.outbox, files.place), runs):
                work.commit([segment], run)


def _build(outbox: Outbox, place: str, encoder: Encoder, shards: list[Shard]) -> File:
    block = Block.joined(Block.of_shard(outbox.folder, shard, encoder) for shard in shards)
    return block.put(outbox, place, (shards[0].first, shards[-1].span[1]))


def _bury(outbox: Outbox, place: str, source_ids: list[str], file: File) -> tuple[File, File]:
    return file, Block.read(outbox.folder, file).without(source_ids).put(outbox, place, file.span)


def _join(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    blocks = (Block.read(outbox.folder, file) for file in files)
    return files, Block.joined(block.take(block.is_live) for block in blocks).put(outbox, place, span_of(*files))


def _train(outbox: Outbox, kind: str, recall: float, recipe: str, files: IndexFiles) -> File:
    from flobject_scale.search import codes

    quantizer = codes.train(_sample(outbox.folder, files, codes.sample_size(files.frames)), files.frames, kind, recall)
    counts = {"frames": files.frames}
    return outbox.put(files.place, "faiss", quantizer.data, recipe=recipe, counts=counts, notes=quantizer.notes)


def _sample(folder: Folder, files: IndexFiles, count: int) -> np.ndarray:
    """Return about so many vectors, from up to a hundred blocks spread over the index."""
    chosen = files.blocks[:: -(-len(files.blocks) // 100)]
    share, random, parts = count / max(sum(f.counts["frames"] for f in chosen), 1), np.random.default_rng(0), []
    for block in (Block.read(folder, file) for file in chosen):
        live = np.flatnonzero(block.is_live)
        parts.append(block.vectors[np.sort(random.permutation(live)[: int(np.ceil(share * len(live)))])])
    return np.concatenate(parts)


def _encode(task: _Coding) -> File:
    from flobject_scale.search import codes

    def live_vectors(file: File) -> tuple[np.ndarray, np.ndarray]:
        block = Block.read(task.outbox.folder, file)
        rows = np.flatnonzero(block.is_live)
        return block.vectors[rows], span_of(file)[0] << codes.ROW_BITS | rows

    data = codes.encoded(task.outbox.folder.fetch(task.quantizer), map(live_vectors, task.blocks))
    counts = {"rows": sum(file.counts["frames"] for file in task.blocks)}
    recipe, notes = task.quantizer.sha256, task.quantizer.notes
    return task.outbox.put(
        task.place, "faiss", data, recipe=recipe, span=span_of(*task.blocks), counts=counts, notes=notes
    )


def _merge(outbox: Outbox, place: str, files: list[File]) -> tuple[list[File], File]:
    from flobject_scale.search import codes

    data, counts = codes.merged(map(outbox.folder.fetch, files)), {"rows": sum(f.counts["rows"] for f in files)}
    first = files[0]
    return files, outbox.put(
        place, "faiss", data, recipe=first.recipe, span=span_of(*files), counts=counts, notes=first.notes
    )
